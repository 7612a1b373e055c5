"""External data, large models, and saving safely."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import assert_same, normal, parse, python, stock, with_weights
from onnxifi_py import OnnxifiError, Session, transform

FEED = {"x": normal(300, seed=1)}
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and counters")


def external(path, count=2, seed=0, **options):
    steps = " ".join(
        f"a{i} = Add(v{i}, w{i}) v{i + 1} = {'Neg' if i else 'Tanh'}(a{i})" for i in range(count)
    )
    model = parse(f"g (float[300] x) => (float[300] v{count}) {{ v0 = Mul(x, tiny) {steps} }}")
    with_weights(
        model, tiny=np.float32([2]), **{f"w{i}": normal(300, seed=seed + i) for i in range(count)}
    )
    expected = stock(model).run(None, FEED)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    options = options or {"location": "weights.bin"}
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, **options)
    return expected


def test_read_in_one_folder_run_from_a_second_and_saved_to_a_third(monkeypatch, tmp_path):
    expected = external("a/m.onnx")
    part = transform("a/m.onnx", deny=["Tanh"], strict=True)
    for folder in "bc":
        os.mkdir(folder)
    monkeypatch.chdir("b")
    part.save(tmp_path / "c/out.onnx")
    assert_same(stock(part.model).run(None, FEED), expected)
    os.rename(tmp_path / "a", tmp_path / "gone")
    onnx.checker.check_model(tmp_path / "c/out.onnx", full_check=True)
    for session in (Session(tmp_path / "c/out.onnx", strict=True), stock(tmp_path / "c/out.onnx")):
        assert_same(session.run(None, FEED), expected)


def test_files_linked_as_in_the_hugging_face_cache():
    expected = external("blobs/m.onnx")
    os.makedirs("snapshots/main")
    for name, blob in [("m.onnx", "1a"), ("weights.bin", "2b")]:
        os.rename(f"blobs/{name}", f"blobs/{blob}")
        os.symlink(f"../../blobs/{blob}", f"snapshots/main/{name}")
    assert_same(Session(transform("snapshots/main/m.onnx", strict=True)).run(None, FEED), expected)


@pytest.mark.heavy
@LINUX
@pytest.mark.slow
def test_more_tensor_files_than_descriptors():
    expected = external("a/m.onnx", 1100, all_tensors_to_one_file=False)
    np.savez("io.npz", y=expected[0], **FEED)
    done = python("""if True:
        import resource, numpy as np, onnxifi_py as o
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        io, part = np.load("io.npz"), o.transform("a/m.onnx", strict=True)
        part.save("out.onnx")
        for model in (part, "out.onnx", "a/m.onnx"):
            assert np.allclose(o.Session(model).run(None, {"x": io["x"]})[0], io["y"], atol=1e-3)""")
    assert done.status == 0, done.err


@pytest.mark.parametrize(
    "location", ["../secret.bin", "sub/../../secret.bin", "{}/secret.bin", "link.bin"]
)
@pytest.mark.parametrize("bare", [False, True])
def test_data_outside_the_models_folder_is_refused(location, bare, tmp_path, monkeypatch):
    external("a/m.onnx")
    os.rename("a/weights.bin", "secret.bin")
    os.symlink("../secret.bin", "a/link.bin")
    model = onnx.load("a/m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    Path("a/m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir("a" if bare else ".")
    with pytest.raises(OnnxifiError, match="outside the model's folder"):
        transform("m.onnx" if bare else "a/m.onnx")


def test_missing_short_or_replaced_data_is_named():
    external("m.onnx")
    part = transform("m.onnx")
    os.truncate("weights.bin", 1500)
    with pytest.raises(OnnxifiError, match="changed after its model was read"):
        part.save("out.onnx")
    with pytest.raises(OnnxifiError, match="too short"):
        transform("m.onnx")
    os.remove("weights.bin")
    with pytest.raises(OnnxifiError, match=r"'weights\.bin', which is missing"):
        transform("m.onnx")
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize("target", ["m.onnx", "weights.bin", "alias.onnx"])
def test_the_input_files_are_never_overwritten(target):
    external("m.onnx")
    os.symlink("m.onnx", "alias.onnx")
    before = Path(target).read_bytes()
    with pytest.raises(OnnxifiError, match="never overwritten"):
        transform("m.onnx").save(target)
    assert Path(target).read_bytes() == before


INTERRUPTIONS = {
    "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
    "kill before the data is in place": "os.replace = lambda *_: os.kill(os.getpid(), 9)",
    "kill between data and model": "real = os.replace; os.replace = lambda *a: (real(*a), os.kill(os.getpid(), 9))",
}


@pytest.mark.heavy
@LINUX
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_an_interrupted_save_leaves_the_earlier_files_whole(interruption):
    earlier, later = external("a/m.onnx"), external("b/m.onnx", seed=5)
    transform("a/m.onnx").save("out.onnx")
    done = python(f"""if True:
        import os, resource, onnxifi_py
        part = onnxifi_py.transform("b/m.onnx", "onnxruntime")
        {INTERRUPTIONS[interruption]}
        part.save("out.onnx")""")
    assert done.status == -signal.SIGKILL or "cannot be written: File too large" in done.err
    assert_same(stock("out.onnx").run(None, FEED), earlier)
    transform("b/m.onnx").save("out.onnx")
    assert_same(stock("out.onnx").run(None, FEED), later)
    assert len(list(Path().glob("*.data"))) == 1


def write_large(path, layers):
    """A chain of products whose weights, 256 MB each, shift the input along by one place."""
    size = 8192
    steps = " ".join(
        f"a{i} = MatMul(v{i}, w{i}) v{i + 1} = {'Tanh' if i == 3 else 'Relu'}(a{i})"
        for i in range(layers)
    )
    model = parse(f"g (float[1,{size}] v0) => (float[1,{size}] v{layers}) {{ {steps} }}")
    weight = np.roll(np.eye(size, dtype=np.float32), 1, axis=1)
    with open(f"{path}.bin", "wb") as file:
        for index in range(layers):
            tensor = model.graph.initializer.add(
                name=f"w{index}", data_type=1, dims=weight.shape, data_location=1
            )
            for key, value in [
                ("location", f"{path}.bin"),
                ("offset", file.tell()),
                ("length", weight.nbytes),
            ]:
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(file)
    onnx.save(model, path)


MEMORY = "int(next(l for l in open('/proc/self/status') if l.startswith({!r})).split()[1]) >> 10"


@pytest.mark.slow
@LINUX
def test_a_model_of_3_gb():
    write_large("m.onnx", 12)
    Path("ops.txt").write_text("MatMul Relu")
    try:
        done = python(f"""if True:
            from onnxifi_py.cli.main import main
            try:
                main(["m.onnx", "-b", "ops.txt", "-o", "out.onnx"])
            finally:
                print({MEMORY.format("VmHWM")})""")
        assert done.status == 0, done.err
        assert int(done.out.split()[-1]) < 500
        for model in ("'out.onnx'", "o.transform('m.onnx', 'openvino')"):
            done = python(f"""if True:
                import numpy as np, onnxifi_py as o
                session, x = o.Session({model}, strict=True), np.linspace(0, 1, 8192, dtype="f")[None]
                assert np.allclose(session.run(None, {{"v0": x}})[0], np.roll(np.tanh(x), 12), atol=1e-6)
                assert session.regions
                print({MEMORY.format("RssAnon")})""")
            assert done.status == 0, done.err
            assert int(done.out) < 3072 * 1.25  # the weights are held once
    finally:
        for file in Path().iterdir():
            file.unlink()


def large_inline():
    """Over the size from which weights are read apart, with every kind of initializer between."""
    model = parse("""g (float[300] x) => (float[300] y) <float k = {2}> {
        a = MatMul(x, u) b = Add(a, typed) c = MatMul(b, v) d = Mul(c, k) y = Add(d, small) }""")
    with_weights(model, u=normal(300, 5000), small=normal(300, seed=2))
    model.graph.initializer.append(onnx.helper.make_tensor("typed", 1, [5000], normal(5000)))
    with_weights(model, v=normal(5000, 300, seed=3))
    model.graph.initializer[2].doc_string = "long " * 5000
    model.model_version = -1
    return model


def test_a_large_file_reads_as_protobuf_reads_it():
    onnx.save(model := large_inline(), "m.onnx")
    assert transform("m.onnx", "reference").model == transform(model, "reference").model


@pytest.mark.parametrize("lost", [1, 3_000_000])
def test_a_large_file_that_is_cut_short_is_called_so(lost):
    Path("m.onnx").write_bytes(large_inline().SerializeToString()[:-lost])
    with pytest.raises(OnnxifiError, match="truncated"):
        transform("m.onnx")


@pytest.mark.parametrize("stores", [("blobs/1a", "blobs/2b"), ("repo/blobs", "blobs/2b")])
def test_files_linked_into_the_blobs_that_all_repositories_share(stores):
    expected = external("saved/m.onnx")
    os.makedirs("repo/snapshots/main/onnx")
    for name, store in zip(("m.onnx", "weights.bin"), stores, strict=True):
        os.renames(f"saved/{name}", f"{store}/{len(name)}")
        os.symlink(f"../../../../{store}/{len(name)}", f"repo/snapshots/main/onnx/{name}")
    part = transform("repo/snapshots/main/onnx/m.onnx", strict=True)
    assert_same(Session(part).run(None, FEED), expected)


def test_the_next_save_removes_what_a_kill_left():
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "m.onnx")
    python(
        "import os, onnxifi_py as o; os.fsync = os._exit; o.transform('m.onnx').save('out.onnx')"
    )
    assert len(os.listdir()) == 2
    transform("m.onnx").save("out.onnx")
    assert sorted(os.listdir()) == ["m.onnx", "out.onnx"]
