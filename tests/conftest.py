import os

# The tests run side by side, and the idle threads of numpy and torch would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import onnxifi_py  # noqa: F401  (first, so that the engines' telemetry is off)

# isort: split
import functools
import importlib.util
import re

import onnxruntime
import pytest

import corpus
from onnxifi_py import DeclinedError, Session
from onnxifi_py.runtime.offloaded import OffloadedPiece

pytest.register_assert_rewrite("helpers", "parity")
onnxruntime.set_default_logger_severity(4)
if importlib.util.find_spec("torch") is None:  # which only heavy tests need
    collect_ignore = [
        "backends/test_fp8_exports.py",
        "backends/test_torch.py",
        "rewrite/test_trt.py",
    ]


def pytest_itemcollected(item):
    """A test that is run for several backends is heavy for torch."""
    if re.search(r"\[.*\btorch\b", item.name):
        item.add_marker("heavy")


def pytest_collection_modifyitems(items):
    """The longest test comes first, or one core would be idle at the end."""
    items.sort(key=lambda item: not item.name.startswith("test_the_node_tests"))


def pytest_addoption(parser):
    parser.addoption(
        "--declining",
        action="store_true",
        help="Make OpenVINO decline every run. Each test of offloading to it must then fail.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The fallback makes a dead backend look right, so fail a test in which a region only declined."""
    latest, call = {}, OffloadedPiece.__call__  # each region's counts, with no hold on the region

    def watched(piece, *inputs):
        try:
            return call(piece, *inputs)
        finally:
            if piece.fallback_runs:
                latest[vars(piece).setdefault("token", object())] = piece.stats()

    def decline(*_):
        raise DeclinedError("it was made to")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OffloadedPiece, "__call__", watched)
        if item.config.getoption("--declining"):
            patch.setattr("onnxifi_backends.openvino.runner.Runner.__call__", decline)
        result = yield
    if not any(map(item.get_closest_marker, ("checked", "declines"))):
        idle = [
            each["reason"] for each in latest.values() if each["offloaded"] and not each["runs"]
        ]
        # After a wrong inferred shape, it is compiled again for the next run.
        idle = [reason for reason in idle if not re.search("has shape|incompatible", reason)]
        assert not idle, "a region never computed"
    return result


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch, request):
    if not any(map(request.node.get_closest_marker, ("heavy", "slow"))):
        monkeypatch.setattr(
            corpus, "path", lambda _: pytest.fail("Mark a test of real models heavy.")
        )
    if not request.node.get_closest_marker("checked"):  # a check would hide our backends' faults
        monkeypatch.setattr(
            Session, "__init__", functools.partialmethod(Session.__init__, check="never")
        )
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
