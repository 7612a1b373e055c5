import onnxifi_py  # noqa: F401  (first, so that the engines' telemetry is off)

# isort: split
import onnxruntime
import pytest

pytest.register_assert_rewrite("helpers")
onnxruntime.set_default_logger_severity(4)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXIFI_CACHE", "")


@pytest.fixture
def partition(capfd):
    """The command line, in this process."""
    from helpers import Finished
    from onnxifi_py.cli.main import main

    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return Finished(stop.value.code or 0, *capfd.readouterr())

    return call
