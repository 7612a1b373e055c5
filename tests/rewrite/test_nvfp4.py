"""Graphs in the shape of ModelOpt's NVFP4 exports, against ml_dtypes' own rounding."""

import ml_dtypes
import numpy as np
import pytest

from helpers import Toy, assert_same, counts, normal, parse, stock, with_weights
from onnxifi_py import OnnxifiError, Session, Simulator, transform

FP4, FP8, OVERALL = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, np.float32(0.01)


def quantized(x):
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    scales = np.minimum(abs(blocks).max(-1) / (OVERALL * 6), 448).astype(FP8)
    steps = scales.astype(np.float32)[..., None] * OVERALL
    codes = (
        np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0).clip(-6, 6).astype(FP4)
    )
    return codes.reshape(x.shape), scales, (codes.astype(np.float32) * steps).reshape(x.shape)


def layer(rows, domain="", block=16):
    codes, scales, weights = quantized(normal(rows, 64, seed=1))
    model = parse(
        f"""g (float[N, 64] x) => (float[N, {rows}] y) {{
        q, s = trt.TRT_FP4DynamicQuantize<axis = -1, block_size = {block}, scale_type = 17>(x, overall)
        xs = {domain}DequantizeLinear(s, overall) a = {domain}DequantizeLinear<axis = -1, block_size = 16>(q, xs)
        ws = {domain}DequantizeLinear(scales, overall)
        w = {domain}DequantizeLinear<axis = -1, block_size = 16>(codes, ws)
        t = Transpose(w) y = MatMul(a, t) }}""",
        opset=20 if domain else 23,
        ir=10 if domain else 11,
        domains=["trt"],
    )
    return with_weights(model, overall=np.array(OVERALL), codes=codes, scales=scales), weights


@pytest.mark.parametrize("domain", ["", "trt."])
@pytest.mark.parametrize("rows", [8, 128])
def test_it_is_lowered_cut_and_run(domain, rows):
    (model, weights), x = (
        layer(rows, domain),
        normal(5, 64) * np.float32([[0], [1e-4], [1], [9], [99]]),
    )
    part, expected = transform(model, strict=True), [quantized(x)[2] @ weights.T]
    for session in (Session(model), offloading := Session(part), stock(part.model)):
        assert_same(session.run(None, {"x": x}), expected, 1e-4)
    assert counts(offloading)[-1] == (1, 0)


def test_a_backend_that_claims_it_gets_it_as_it_is():
    class Blackwell(Simulator):
        def supported_ops(self):
            return {"trt::TRT_FP4DynamicQuantize", "DequantizeLinear", "Transpose", "MatMul"}

    (model, weights), x = layer(8), normal(2, 64)
    part = transform(model, Blackwell(), strict=True)
    assert [len(region.nodes) for region in part.regions] == [4]
    assert_same(Session(part).run(None, {"x": x}), [quantized(x)[2] @ weights.T], 1e-4)


def test_a_block_that_does_not_divide_the_axis_is_refused():
    with pytest.raises(OnnxifiError, match="a multiple of 48"):
        transform(layer(8, block=48)[0], Toy("MatMul"))
