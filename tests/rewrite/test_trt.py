"""TransformerEngine-shaped graphs, exported by PyTorch from the same maths that is the oracle."""

import math
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import fp8_oracle as oracle
from helpers import assert_same, normal, parse, relative_error, stock, with_weights
from onnxifi_py import OnnxifiError, Session, load_backend, split, transform

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]
E4M3 = torch.float8_e4m3fn


class RoundTrip(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        return (
            (x.float() / scale.float())
            .clamp(-448, 448)
            .to(E4M3)
            .float()
            .mul(scale.float())
            .to(x.dtype)
        )

    @staticmethod
    def symbolic(graph, x, scale):
        codes = graph.op("trt::TRT_FP8QuantizeLinear", x, scale).setType(
            x.type().with_dtype(torch.uint8)
        )
        return graph.op("trt::TRT_FP8DequantizeLinear", codes, scale).setType(x.type())


class Modules(torch.nn.Module):
    def __init__(self, kind, computed):
        super().__init__()
        self.kind, self.computed = kind, computed
        self.weights = torch.nn.ParameterList(
            torch.from_numpy(normal(32, 32, seed=i) / 6) for i in range(6)
        )

    def cast(self, x):
        wide = x.float()
        scale = wide.abs().max() / 448 if self.computed else torch.tensor(1 / 64)
        return RoundTrip.apply(wide, scale).to(x.dtype)

    def gelu(self, x):
        return self.cast(functional.gelu(x, approximate="tanh"))

    def gemm(self, x, index=0):
        return functional.linear(self.cast(x), self.cast(self.weights[index]))

    def layer_norm(self, x):
        return self.cast(functional.layer_norm(x.float(), (32,)).to(x.dtype))

    def softmax(self, x):
        return x.masked_fill(torch.ones(x.shape).triu(1) > 0, -10000.0).softmax(-1)

    def linear(self, x, index=0):
        return self.gemm(x, index) + self.weights[index][0]

    def layer_norm_linear(self, x):
        return self.linear(self.layer_norm(x))

    def layer_norm_mlp(self, x):
        return self.linear(self.gelu(self.layer_norm_linear(x)), 1)

    def attention(self, x):
        q, k, v = (self.linear(x, i).reshape(16, 4, 8).transpose(0, 1) for i in (2, 3, 4))
        mixed = self.softmax(q @ k.transpose(1, 2) / math.sqrt(8)) @ v
        return self.linear(mixed.transpose(0, 1).reshape(16, 32), 5)

    def transformer_layer(self, x):
        x = x + self.attention(self.layer_norm(x))
        return x + self.layer_norm_mlp(x)

    def forward(self, x):
        return self.cast(self.softmax(x)) if self.kind == "softmax" else getattr(self, self.kind)(x)


KINDS = "cast gelu gemm layer_norm softmax linear layer_norm_linear layer_norm_mlp attention transformer_layer"
PRODUCTS = dict(zip(KINDS.split(), (0, 0, 1, 0, 0, 1, 1, 2, 4, 6), strict=True))


@pytest.mark.parametrize("kind", KINDS.split())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("computed", [False, True], ids=["static", "computed"])
def test_each_module_matches_pytorch(kind, dtype, computed):
    module, x = (
        Modules(kind, computed).to(dtype).eval(),
        torch.from_numpy(normal(16, 32, seed=9)).to(dtype),
    )
    torch.onnx.export(
        module,
        (x,),
        "m.onnx",
        opset_version=17,
        dynamo=False,
        input_names=["x"],
        custom_opsets={"trt": 1},
    )
    assert "trt" in {node.domain for node in onnx.load("m.onnx").graph.node}
    expected = module(x).detach().numpy()
    part = transform("m.onnx", strict=True)
    assert part.regions
    assert "trt" not in {opset.domain for opset in part.model.opset_import}
    onnx.checker.check_model(part.model, full_check=True)
    # Engines keep float16 results wider between ops than PyTorch does, which moves some codes.
    tolerance = 1e-5 if dtype == torch.float32 or kind == "cast" else 6e-2
    on_torch = load_backend("torch")
    on_torch.fp8_products |= on_torch.device == "cpu"  # where PyTorch emulates them
    whole = transform("m.onnx", on_torch, strict=True)
    assert (len(whole.regions), whole.fallback) == (1, [])
    with mock.patch("torch._scaled_mm", wraps=torch._scaled_mm) as scaled_mm:
        assert relative_error(Session(whole).run(None, {"x": x.numpy()})[0], expected) < tolerance
    assert scaled_mm.call_count == PRODUCTS.get(kind, 0) * on_torch.fp8_products
    for session in (Session(part), Session("m.onnx"), stock(part.model)):
        assert relative_error(session.run(None, {"x": x.numpy()})[0], expected) < tolerance


def ways_to_run(model):
    """Lowered, and kept for a backend that claims the ops; each through Session and from the file."""
    ops = sorted({f"trt::{node.op_type}" for node in model.graph.node})
    Path("ops.txt").write_text(" ".join(ops))
    lowered, kept = transform(model, strict=True), transform(model, "ops.txt", strict=True)
    inside = [f for f in kept.model.functions if f.domain == "onnxifi"]
    assert sorted({f"{n.domain}::{n.op_type}" for f in inside for n in f.node}) == ops
    again = transform(kept.model, strict=True)
    for part in (lowered, kept, again):
        onnx.checker.check_model(part.model, full_check=True)
        yield from (Session(part.model, strict=True), stock(part.model))


def trt(text, opset=17):
    return parse(text, opset, domains=["trt"])


@pytest.mark.declines
def test_codes_that_the_caller_sees_stay_uint8_and_are_exact():
    model = trt("""g (float[N] x, uint8[256] every) => (uint8[N] q, float[256] y) <float s = {1}> {
        q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(every, s) }""")
    powers = np.float32(2.0 ** np.arange(-9, 10))
    x = np.concatenate(
        [oracle.hard_cases("e4m3fn"), powers, np.nextafter(powers, 0), np.nextafter(powers, 1e9)]
    )
    for session in ways_to_run(model):
        q, y = session.run(None, {"x": x, "every": np.arange(256, dtype=np.uint8)})
        oracle.assert_identical(q.view(ml_dtypes.float8_e4m3fn), oracle.round_all("e4m3fn", x))
        oracle.assert_identical(
            y, np.float32([oracle.value("e4m3fn", code) for code in range(256)])
        )


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize(
    ("shape", "aligned"),
    [((3,), (3, 1)), ((3, 1), (3, 1)), ((1, 8), (1, 8)), ((8,), (1, 8)), ((1,), ())],
)
def test_modelopts_scales_by_channel(kind, dtype, shape, aligned):
    model = trt(f"""g ({kind}[3,8] x) => ({kind}[3,8] y) {{
        q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(q, s) }}""")
    scale = (np.arange(1, math.prod(shape) + 1) / 300).astype(dtype)
    x, wide = normal(3, 8).astype(dtype), scale.reshape(aligned).astype(np.float32)
    expected = (oracle.round_all("e4m3fn", x.astype(np.float32) / wide) * wide).astype(dtype)
    for session in ways_to_run(with_weights(model, s=scale.reshape(shape))):
        assert_same(session.run(None, {"x": x}), [expected], 1e-3)


@pytest.mark.parametrize("op", ["TRT_MXFP8DynamicQuantize", "TRT_MXFP8QuantizeLinear"])
@pytest.mark.parametrize("opset", [15, 18])
@pytest.mark.declines
def test_mxfp8(op, opset):
    model = trt(
        f"""g (float[N,64] x) => (uint8[N,2] s, float[N,64] y) {{
        q, s = trt.{op}(x) y = trt.TRT_MXFP8DequantizeLinear(q, s) }}""",
        opset,
    )
    blocks = normal(12, 32) * np.float32(10.0 ** np.arange(-6, 6))[:, None]
    blocks[0], blocks[1, 0], blocks[2, 0] = 0, 448, np.nextafter(np.float32(448), 1e9)
    needed = np.abs(blocks).max(1) / np.float32(448)
    exponents = np.array([next(e for e in range(-127, 128) if 2.0**e >= float(n)) for n in needed])
    scales = np.float32(2.0**exponents)[:, None]
    expected = oracle.round_all("e4m3fn", blocks / scales) * scales
    for session in ways_to_run(model):
        s, y = session.run(None, {"x": blocks.reshape(6, 64)})
        assert_same([s, y], [np.uint8(exponents + 127).reshape(6, 2), expected.reshape(6, 64)], 0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = trt.TRT_FP8QuantiseLinear(x, s)", "Did you mean 'trt::TRT_FP8QuantizeLinear'"),
        ("y = trt.TRT_FP8QuantizeLinear(x, s)", "scale of shape 5 for data of shape 3x8"),
        ("y = trt.TRT_FP8QuantizeLinear(x)", "must have 2 inputs"),
        ("y = trt.TRT_FP8DequantizeLinear(x, s)", "not uint8"),
        ("y, z = trt.TRT_MXFP8DynamicQuantize(x)", "multiple of 32"),
    ],
)
def test_a_bad_node_is_named(node, message):
    model = with_weights(trt(f"g (float[3,8] x) => (uint8[3,8] y) {{ [odd] {node} }}"), s=normal(5))
    with pytest.raises(OnnxifiError, match=f"'odd'.*{message}"):
        transform(model)


def test_a_backend_of_an_older_opset_can_claim_them():
    model = trt("""g (float[4] x) => (float[4] y) <float s = {0.5}> {
        q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(q, s) }""")
    Path("npu.toml").write_text(
        'ops = ["trt::TRT_FP8QuantizeLinear", "trt::TRT_FP8DequantizeLinear"]\nopset = 11'
    )
    part = transform(model, "npu.toml", strict=True)
    assert_same(
        Session(part).run(None, {"x": normal(4)}), [oracle.round_all("e4m3fn", normal(4) * 2) / 2]
    )
    assert split(part, "pieces")["pieces"][0]["opset"] == 11


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_mxfp8_as_modelopt_writes_it(axis, kind):
    """Codes are E4M3FN, and the attributes give the axis and the result's type."""
    number, dtype = {"float": (1, np.float32), "float16": (10, np.float16)}[kind]
    settings = f"axis={axis}, block_size=32, output_dtype"
    model = parse(
        f"""g ({kind}[64, 32] x) => ({kind}[64, 32] y, {kind}[64, 32] z) {{
        q, s = trt.TRT_MXFP8DynamicQuantize<{settings}=17>(x)
        y = trt.TRT_MXFP8DequantizeLinear<{settings}={number}>(q, s)
        w = trt.TRT_MXFP8DequantizeLinear<{settings}={number}>(codes, scales) z = Add(x, w) }}""",
        19,
        domains=["trt"],
    )
    x = (normal(64, 32) * 2.0 ** np.arange(-4, 4).repeat(8)[:, None]).astype(dtype)
    rows = np.moveaxis(x.astype(np.float64), axis, -1)
    blocks = rows.reshape(len(rows), -1, 32)
    exponents = np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True) / 448))
    codes = (blocks / 2**exponents).astype(ml_dtypes.float8_e4m3fn)

    def back(array):
        return np.ascontiguousarray(np.moveaxis(array.reshape(len(rows), -1), -1, axis))

    with_weights(model, codes=back(codes), scales=back((exponents + 127).astype(np.uint8)))
    rounded = back(codes.astype(np.float64) * 2**exponents).astype(dtype)
    for session in (Session(model), Session(transform(model, strict=True))):
        assert_same(session.run(None, {"x": x}), [rounded, x + rounded], 1e-3)


def test_session_options_do_not_keep_a_model_from_being_lowered():
    model = parse(
        """g (float[4] x) => (float[4] y) <float s = {0.25}> {
        q = trt.TRT_FP8QuantizeLinear(x, s) y = trt.TRT_FP8DequantizeLinear(q, s) }""",
        domains=["trt"],
    )
    x = np.float32([1, -2, 0.5, 3])
    assert_same(Session(model, onnxruntime.SessionOptions()).run(None, {"x": x}), [x])
