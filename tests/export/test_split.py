import contextlib
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import corpus
from helpers import (
    ROOT,
    Toy,
    X,
    assert_same,
    chain,
    normal,
    parse,
    relative_error,
    stock,
    with_weights,
)
from onnxifi_py import OnnxifiError, split, transform
from onnxifi_py.export.folder import replacing_split


def run_folder(feed):
    """The loop in the manual, on the folder model.pieces."""
    manual = (ROOT / "docs/split.md").read_text()
    scope = {"feed": feed}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], scope)
    return scope["outputs"]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["minilm", "silero", "light_squeezenet"])
def test_the_loop_in_the_manual_runs_a_real_models_folder(name):
    part = transform(corpus.path(name), deny=corpus.MODELS[name].common_ops)
    manifest = split(part, "model.pieces")
    for piece in manifest["pieces"]:
        onnx.checker.check_model(f"model.pieces/{piece['file']}", full_check=True)
    expected = stock(corpus.path(name)).run(None, corpus.sample(name))
    assert max(map(relative_error, run_folder(corpus.sample(name)), expected)) < 1e-5


def test_pieces_are_as_old_as_they_can_be_and_carry_real_tensors(partition):
    onnx.save(chain("Neg", "Mish", "Relu", shape="N"), "model.onnx")
    Path("npu.toml").write_text('ops = ["Neg", "Relu"]\nopset = [9, 11]')
    for length in (2, 7):
        np.savez(f"{length}.npz", x=normal(length))
    partition("model.onnx", "-b", "npu.toml", "-o", "cut.onnx")
    assert (
        partition(
            "split", "cut.onnx", "-o", "model.pieces", "--inputs", "2.npz", "--inputs", "7.npz"
        ).status
        == 0
    )
    pieces = json.loads(Path("model.pieces/manifest.json").read_text())["pieces"]
    models = [onnx.load(f"model.pieces/{piece['file']}") for piece in pieces]
    assert [piece["backend"] for piece in pieces] == ["profile:npu", "onnxruntime", "profile:npu"]
    assert [(m.opset_import[0].version, m.ir_version) for m in models] == [
        (11, 6),
        (21, 10),
        (11, 6),
    ]
    assert pieces[1]["inputs"] == [
        {"name": "v0", "type": "tensor(float)", "shape": ["N"], "seen": {"min": [2], "max": [7]}}
    ]
    assert (pieces[2]["first_node"], pieces[2]["last_node"]) == ("n2", "n2")
    assert_same(np.load(f"model.pieces/{pieces[1]['samples'][1]['inputs']}")["v0"], -normal(7))
    assert_same(run_folder({"x": X}), stock("model.onnx").run(None, {"x": X}))


def test_outputs_that_are_inputs_or_weights_and_weights_that_are_inputs():
    model = parse(
        "g (float[4] x, float[4] w) => (float[4] y, float[4] x, float[4] k) { a = Add(x, w) y = Tanh(a) }"
    )
    split(transform(with_weights(model, w=X * 2, k=X * 3), Toy("Add")), "model.pieces")
    for feed in ({"x": X}, {"x": X, "w": X}):
        assert_same(run_folder(feed), stock(model).run(None, feed))


def test_only_an_earlier_split_is_replaced():
    split(transform(chain("Neg", "Abs", "Neg"), Toy("Neg")), "out", {"x": X})
    split(transform(chain("Neg"), Toy("Neg")), "out")
    assert sorted(os.listdir("out")) == ["manifest.json", "piece_0.onnx"]
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(OnnxifiError, match=r"holds notes\.txt"):
        split(chain("Neg"), "out")
    with pytest.raises(OnnxifiError, match="no input 'z'"):
        split(chain("Neg"), "new", {"z": X})
    assert (os.listdir(), len(os.listdir("out"))) == (["out"], 3)


def contents(folder="model.pieces"):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_an_interruption_at_any_step_loses_no_split(how, monkeypatch):
    old, new = (transform(chain(*["Neg", "Abs"] * n), Toy("Neg")) for n in (2, 1))
    split(new, "wanted")
    real = os.replace
    for moment in itertools.count():
        split(old, "model.pieces")
        before, steps = contents(), itertools.count()

        def interrupted(*paths, moment=moment, steps=steps):
            if next(steps) == moment:
                raise KeyboardInterrupt
            return real(*paths)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            if how == "kill":  # nothing is cleaned up
                patch.setattr("onnxifi_py.export.folder._undo", lambda _: None)
            split(new, "model.pieces")
            break
        if how == "kill":  # the next attempt brings the old split back, even if it then fails
            with pytest.raises(ZeroDivisionError), replacing_split(Path("model.pieces"), []):
                _ = 1 / 0
        assert contents() == before
    assert moment > 8
    split(new, "model.pieces")
    assert contents() == contents("wanted")


@pytest.mark.heavy
def test_it_does_not_change_the_partition():
    part = transform(corpus.path("minilm"), Toy("MatMul"), no_rewrite="all")
    part.save("before.onnx")
    split(part, "model.pieces")
    part.save("after.onnx")
    assert Path("before.onnx").read_bytes() == Path("after.onnx").read_bytes()


@pytest.mark.parametrize(
    "files", [b"", {".bin": "text"}, {".onnx": b""}, {"bin": b""}, {"./x": b""}]
)
def test_a_backends_files_cannot_take_the_place_of_others(files):
    backend = type("Vendor", (Toy,), {"precompile": lambda *_: files})("Neg")
    with pytest.raises(OnnxifiError, match="suffix"):
        split(transform(chain("Neg"), backend), "pieces", compile=True)
    assert not Path("pieces").exists()
