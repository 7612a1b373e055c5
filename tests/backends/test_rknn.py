"""Rockchip's compiler and simulator. RKNN_PYTHON names an environment with rknn-toolkit2."""

import os
from pathlib import Path

import numpy as np
import pytest

import bench_npu
import corpus
from helpers import counts, normal, parse, reasons, relative_error, stock
from onnxifi_py import Session, split, transform

PYTHON = os.environ.get("RKNN_PYTHON")
SPEC = f"rknn:python={PYTHON},target=rk3588"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="RKNN_PYTHON is not set")]


@pytest.mark.parametrize(
    "name", ["resnet50", "vit", "minilm", "ppocr"]
)  # the first two are at opset 20
def test_a_real_model_becomes_rknn_files(name):
    feed = corpus.sample(name)
    part = transform(
        corpus.path(name), SPEC, shapes={key: array.shape for key, array in feed.items()}
    )
    session = Session(part, strict=True)
    error = bench_npu.error_of(session.run(None, feed), corpus.path(name), feed)
    print(f"{name}: {len(part.regions)} regions, {part.totals.share:.2%}, error {error:.1e}")
    assert error < 1e-2
    assert part.totals.share > 0.95
    assert set(counts(session)) == {(1, 0)}
    split(part, "pieces", compile=True)
    assert [file.read_bytes()[:4] for file in Path("pieces").glob("*.rknn")] == [b"RKNN"] * len(
        part.regions
    )


def test_placement_layouts_and_scalars():
    text = """g (float[1, 3, 3, 8] x, float s) => (float[1, 3, 3, 8] y, float mean) {
        r = Relu(x) a = Gelu(r) m = Mul(a, s) [sin] k = Sin(m) y = Tanh(k) mean = ReduceMean<keepdims = 0>(y) }"""
    model, feed = parse(text, 20), {"x": normal(1, 3, 3, 8), "s": np.array(0.5, np.float32)}
    session = Session(part := transform(model, SPEC), strict=True)
    assert reasons(part) == {"sin": "RKNN leaves it to the CPU"}
    for ours, theirs in zip(session.run(None, feed), stock(model).run(None, feed), strict=True):
        assert relative_error(ours, theirs) < 1e-2
    assert counts(session) == [(1, 0)] * 2
