"""The plugin guide's backend in two halves, with its engine in an environment of numpy 1.26."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from helpers import ROOT, assert_same, counts, normal, parse, placed, stock, with_weights
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, check_backend, load_backend, transform

pytestmark = [pytest.mark.heavy, pytest.mark.checked]
GUIDE = (ROOT / "docs/plugins.md").read_text("utf-8").partition("## An SDK in another Python")[2]
ENGINE, OURS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[:2]
MODEL = with_weights(
    parse(
        "g (float[N,64] x) => (float[N,64] y) { [m] a = MatMul(x, w) [r] b = Relu(a) [s] y = Add(b, x) }"
    ),
    w=normal(64, 64),
)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder, uv = tmp_path_factory.mktemp("sdk"), (sys.executable, "-m", "uv", "-q")
    older = "--python", ">=3.9,<3.13", "--no-python-downloads", "--no-project"
    if subprocess.run([*uv, "venv", *older, folder], cwd=folder).returncode:
        pytest.skip("numpy 1.26 needs a Python from 3.9 to 3.12")
    install = "pip", "install", "--python", folder, "numpy==1.26.4", "onnx==1.16.2"
    subprocess.run([*uv, *install], check=True)
    return folder


@pytest.fixture(autouse=True)
def _halves(monkeypatch):
    Path("old_engine.py").write_text(ENGINE)
    Path("old_backend.py").write_text(OURS)
    monkeypatch.delitem(sys.modules, "old_backend", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # which must not reach the other Python


def test_it_computes_there_with_nothing_of_ours(old):
    assert len((ENGINE + OURS).splitlines()) < 40
    facts = """
def facts():
    import importlib.util, numpy
    return numpy.__version__, importlib.util.find_spec("onnxifi_py")"""
    Path("old_engine.py").write_text(ENGINE + facts)
    backend = load_backend("old_backend:Old", python=old)
    assert backend.plugin.call("facts") == ["1.26.4", None]
    with Session(transform(MODEL, backend, strict=True)) as session:
        for rows in (1, 500, 0):
            feed = {"x": normal(rows, 64)}
            assert_same(session.run(None, feed), stock(MODEL).run(None, feed), 1e-4)
    assert counts(session) == [(3, 0)]
    assert not backend.plugin.worker.is_running


def test_its_crash_moves_only_the_node(old):
    crash = """
whole = compile
def compile(data, options):
    return (lambda *inputs: __import__("os").abort()) if b"Relu" in data else whole(data, options)"""
    Path("old_engine.py").write_text(ENGINE + crash)
    session, feed = Session(transform(MODEL, f"old_backend:Old:python={old}")), {"x": normal(2, 64)}
    with pytest.warns(OnnxifiWarning, match=r"fails on 'r' \(Relu\): the worker died of SIGABRT"):
        assert_same(session.run(None, feed), stock(MODEL).run(None, feed), 1e-4)
    assert placed(session) == [["m"], ["s"]]


def test_the_kit_checks_it(old):
    found = check_backend(f"old_backend:Old:python={old}", ops=["MatMul"])
    assert {each.status for each in found.outcomes} <= {"right", "declined"}
    assert found.ok, found


def test_what_an_environment_lacks_is_named(old):
    Path("old_engine.py").write_text("import vendor_sdk")
    with pytest.raises(OnnxifiError, match=f"in {old}.*line 1: No module named 'vendor_sdk'"):
        transform(MODEL, f"old_backend:Old:python={old}")
    with pytest.raises(OnnxifiError, match="That Python needs onnxifi-py"):
        load_backend("openvino", python=old)


def test_a_python_without_numpy_is_tried_once(partition):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "empty"], check=True)
    onnx.save(MODEL, "m.onnx")
    done = partition("run", "m.onnx", "-b", "old_backend:Old:python=empty")
    assert (done.status, done.err.count("Traceback")) == (2, 1)
    assert done.err.endswith("Its last output: ModuleNotFoundError: No module named 'numpy'.\n")


def test_a_slip_in_the_engines_half_has_its_kind_and_line():
    Path("old_engine.py").write_text("def compile(data, options):\n    return options['chip']")
    with pytest.raises(OnnxifiError, match=r"KeyError in old_engine\.py, line 2: 'chip'"):
        Session(transform(MODEL, "old_backend:Old"), strict=True)


def test_an_edit_of_the_engines_half_ends_its_trust():
    Path("old_backend.py").write_text(OURS + "    def fingerprint(self): return 'sdk 1'")
    feeds = [{"x": normal(2, 64, seed=seed)} for seed in range(2)]
    with Session(transform(MODEL, "old_backend:Old"), cache="cache") as session:
        for feed in feeds:
            session.run(None, feed)
    assert session.stats()["regions"][0]["check"] == "trusted"
    Path("old_engine.py").write_text(ENGINE.replace("inputs)))", "[2 * x for x in inputs])))"))
    session = Session(transform(MODEL, "old_backend:Old"), cache="cache")
    with pytest.warns(OnnxifiWarning, match="wrongly"):
        assert_same(session.run(None, feed), stock(MODEL).run(None, feed), 1e-4)


def test_a_spec_for_a_files_own_backend_keeps_its_cut(old, partition):
    onnx.save(MODEL, "m.onnx")
    spec = "-b", f"old_backend:Old:python={old}"
    assert partition("m.onnx", *spec, "--deny", "Relu", "-o", "cut.onnx").status == 0
    for command in ("run", "verify"):
        done = partition(command, "cut.onnx", *spec)
        assert (done.status, "2 regions" in done.out, done.err) == (0, True, "")
    assert "Wrote 3 pieces" in partition("split", "cut.onnx", *spec).out
    done = partition("split", "cut.onnx", "-b", "openvino")
    assert ("Wrote 1 piece" in done.out, "made anew for openvino" in done.err) == (True, True)


def test_python_alone_keeps_a_files_options_and_reaches_the_constructor(old, partition):
    Path("old_engine.py").write_text(ENGINE + "def numpy(): return __import__('numpy').__version__")
    more = """
    saved_options = ("chip",)
    def __init__(self, chip="a"):
        self.chip = chip
        assert self.call("numpy") == "1.26.4"
    def precompile(self, subgraph):
        return {".bin": self.chip.encode()}"""
    Path("old_backend.py").write_text(OURS + more)
    spec = f"old_backend:Old:python={old}"
    transform(MODEL, f"{spec},chip=b").save("cut.onnx")
    assert Session("cut.onnx", backends=spec).pieces[0].backend.options == {"chip": "b"}
    for given, chip, note in ((spec, "b", ""), (f"{spec},chip=c", "c", "for old b is set aside")):
        done = partition("split", "cut.onnx", "-b", given, "--compile")
        assert (Path("cut.pieces/piece_0.bin").read_text(), note in done.err) == (chip, True)
