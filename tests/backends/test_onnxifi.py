"""The ONNXIFI C interface, against a library that is compiled here."""

import ctypes
import gc
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import corpus
from helpers import X, assert_same, chain, normal, parse, python, reasons, relative_error, stock
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, check_backend, transform


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc") or os.name != "posix":
        pytest.skip("needs a C compiler and POSIX threads")
    path = tmp_path_factory.mktemp("c") / "libonnxifi.so"
    source = Path(__file__).with_name("c_backend") / "backend.c"
    flags = ["-O3", "-shared", "-fPIC", "-pthread", *shlex.split(os.environ.get("CFLAGS", ""))]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return str(path)


@pytest.fixture
def spec(library):
    return f"onnxifi:library={library}"


def variable(library, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(library), name)


@pytest.mark.heavy
@pytest.mark.slow
def test_resnet50_gives_onnxruntimes_answers(spec, library):
    path, feed = corpus.path("resnet50"), corpus.sample("resnet50")
    part = transform(path, spec, strict=True)
    assert not {left.op for left in part.fallback} & {"Conv", "Gemm", "Relu", "Add"}
    before = variable(library, "finished_runs").value
    results = Session(part).run(None, feed)
    assert variable(library, "finished_runs").value - before == len(part.regions)
    assert relative_error(results[0], stock(path).run(None, feed)[0]) < 1e-4


@pytest.mark.heavy
def test_it_passes_the_kit(spec):
    found = check_backend(spec, ops=["Add", "Conv", "Gemm", "Relu", "Reshape", "Tanh"])
    assert found.ok, found
    assert {o.op for o in found.outcomes if o.status == "right"} >= {"Add", "Conv", "Gemm", "Relu"}


def test_each_refusal_is_the_librarys_own(spec):
    model = parse("""g (float[2, 4] x, float[4] b, double[4] d, bool[4] m) => (float[2, 4] y, double[4] e, bool[4] n) {
        [t] t = Tanh(x) [a] y = Add(t, b) [r] e = Relu(d) [n] n = Not(m) }""")
    assert reasons(transform(model, spec)) == {
        "t": "the library answers: unsupported operator",
        "a": "the library answers: unsupported shape",
        "r": "the library answers: unsupported data type",
        "n": "ONNXIFI has no type BOOL",
    }


def test_open_shapes_and_threads(spec):
    model = chain("Relu", "Neg", "Relu", shape="N, 3")
    session = Session(transform(model, spec, strict=True))
    feeds = [{"x": normal(1 + n % 11, 6, seed=n)[:, ::2]} for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert_same(results, [stock(model).run(None, feed) for feed in feeds])
    assert len(session.regions) == 2


def test_a_hint_gives_the_shape_that_inference_cannot(spec):
    model = parse(
        "g (float[4] x, int64[2] s) => (float[?, ?] y) { [r] r = Reshape(x, s) y = Neg(r) }"
    )
    assert "give it with --shape" in reasons(transform(model, spec))["r"]
    session = Session(transform(model, spec, shapes={"r": (2, 2)}, strict=True))
    assert_same(session.run(None, {"x": X, "s": np.array([2, 2])}), [-X.reshape(2, 2)])
    assert [region.nodes for region in session.regions] == [["r"]]


def test_a_failing_status_is_put_in_words_and_every_handle_is_released(spec, library):
    gc.collect()
    gc.collect()
    handles, status = variable(library, "live_handles"), variable(library, "run_status")
    before = handles.value
    session = Session(transform(chain("Relu"), spec))
    session.run(None, {"x": X})
    assert handles.value == before + 4  # two IDs, the backend and the graph
    status.value = 0x402
    try:
        with pytest.warns(OnnxifiWarning, match=r"onnxRunGraph returned no device memory \(0x0402"):
            assert_same(session.run(None, {"x": X}), [np.maximum(X, 0)])
    finally:
        status.value = 0
    del session
    gc.collect()
    gc.collect()
    assert handles.value == before


@pytest.mark.heavy
def test_handles_are_released_at_exit(spec):
    onnx.save(chain("Relu"), "m.onnx")
    done = python(f"import onnxifi_py as o; s = o.Session(o.transform('m.onnx', {spec!r}))")
    assert (done.status, done.err) == (0, "")


def test_a_file_never_names_the_library(spec, library):
    transform(chain("Relu"), spec).save("p.onnx")
    assert b"libonnxifi" not in Path("p.onnx").read_bytes()
    with pytest.warns(OnnxifiWarning, match="needs its option 'library'"):
        assert not Session("p.onnx").regions
    assert Session("p.onnx", backends=spec, strict=True).regions


def test_its_backends_are_listed(spec, partition):
    out = partition("backends", f"{spec},index=1").out
    for line in ("name: Spare loops", "index=0: Plain loops on", "type: CPU", "interface: 1.0"):
        assert line in out
    with pytest.raises(OnnxifiError, match="offers 0: Plain loops; 1: Spare loops"):
        transform(chain("Relu"), f"{spec},index=2")


def test_what_is_not_such_a_library_is_named():
    with pytest.raises(OnnxifiError, match="cannot be loaded"):
        transform(chain("Relu"), "onnxifi:library=./nothing.so")
    other = next(Path(np.__file__).parent.rglob("*.so"))
    with pytest.raises(OnnxifiError, match="lacks onnxGetBackendIDs"):
        transform(chain("Relu"), f"onnxifi:library={other}")


@pytest.mark.heavy
def test_a_library_may_keep_its_descriptors_and_run_in_the_callers_thread(spec, library):
    onnx.save(
        parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"), "m.onnx"
    )
    code = f"""if True:
        import ctypes, numpy as np, onnxifi_py as o
        ctypes.c_int.in_dll(ctypes.CDLL({library!r}), "borrows_and_blocks").value = 1
        session = o.Session(o.transform("m.onnx", {spec!r}, strict=True))
        print(session.run(None, {{"x": np.float32([10, 20])}})[0], session.stats()["regions"][0]["runs"])"""
    done = python(code, PYTHONMALLOC="debug")  # which overwrites what is freed
    assert done.out == "[11. 22.] 1\n", done.err
