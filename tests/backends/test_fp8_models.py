"""Models with FP8, bfloat16 and 4-bit tensors."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import fp8_oracle as oracle
from helpers import X, assert_same, parse, placed, stock, with_weights
from onnxifi_py import Session, transform

EACH_TYPE = pytest.mark.parametrize("name", oracle.FORMATS)
EACH_BACKEND = pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "reference"])


@EACH_TYPE
@EACH_BACKEND
@pytest.mark.parametrize("opset", [21, 25])
@pytest.mark.parametrize("saturate", [0, 1])
def test_rounding_follows_the_cast_table_on_every_backend(name, backend, opset, saturate):
    to = oracle.FORMATS[name][0]
    for kind, dtype, op in [
        ("float", np.float32, f"Cast<to={to}, saturate={saturate}>(x)"),
        ("double", np.float64, f"Cast<to={to}, saturate={saturate}>(x)"),
        ("float", np.float32, f"QuantizeLinear<output_dtype={to}, saturate={saturate}>(x, s)"),
    ]:
        text = f"g ({kind}[N] x) => (float8{name}[N] q, float[N] y) <float s = {{1}}> {{ q = {op} y = Cast<to=1>(q) }}"
        x = oracle.hard_cases(name, dtype)
        x = x[x != 0]  # the engines' Quantize adds a zero point, which loses the sign
        part = transform(parse(text, opset), backend, strict=True)
        assert part.regions or (backend == "openvino" and name.endswith("uz"))
        for result in Session(part).run(None, {"x": x}):
            oracle.assert_identical(
                result, oracle.round_all(name, x, saturate=saturate, opset=opset)
            )


@EACH_BACKEND
@pytest.mark.parametrize(
    "kind", [*(f"float8{name}" for name in oracle.FORMATS), "bfloat16", "int4", "uint4"]
)
def test_small_types_as_inputs_outputs_and_weights_and_at_cuts(kind, backend):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    model = parse(f"""g ({kind}[3,1001] x) => ({kind}[1001,3] t, float[1001,3] y) {{
        t = Transpose(x) a = Cast<to=1>(t) b = Cast<to=1>(w) y = Add(a, b) }}""")
    x, w = (
        np.random.default_rng(seed).integers(0, 7, (1001, 3)).astype(np.float32) for seed in (0, 1)
    )
    with_weights(model, w=w.astype(dtype))
    part = transform(model, backend, deny=["Transpose"], strict=True)
    assert part.regions[0].inputs == (
        ["a"] if backend == "openvino" and kind.endswith("uz") else ["t"]
    )
    t, y = Session(part.model, strict=True).run(None, {"x": x.astype(dtype).T})
    assert t.dtype == dtype
    assert_same([t.astype(np.float32), y], [x, x + w])


@pytest.mark.parametrize("kind", ["float8e4m3fn", "float8e5m2", "bfloat16", "int4"])
def test_partition_run_reads_and_writes_them(kind, partition):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    onnx.save(
        parse(
            f"g ({kind}[3] x) => ({kind}[3] y, float[3] f) {{ y = Identity(x) f = Cast<to=1>(x) }}"
        ),
        "m.onnx",
    )
    np.savez("in.npz", x=np.float32([1, -2, 3]).astype(dtype))
    assert (
        partition(
            "run", "m.onnx", "--inputs", "in.npz", "-o", "out.npz", "--check", "--strict"
        ).status
        == 0
    )
    out = np.load("out.npz")
    assert_same([out["y"].view(dtype).astype(np.float32), out["f"]], [np.float32([1, -2, 3])] * 2)


def test_a_backend_with_one_fp8_type_is_never_handed_another():
    Path("npu.toml").write_text('ops = ["Cast", "Add"]\ntypes = ["float32", "float8_e4m3fn"]')
    model = parse("""g (float[4] x) => (float[4] y) { [a] a = Cast<to=17>(x) [b] b = Cast<to=1>(a)
        c = Cast<to=18>(x) d = Cast<to=1>(c) e = Cast<to=19>(w) f = Cast<to=1>(e)
        [g] g = Add(b, d) [y] y = Add(g, f) }""")
    part = transform(with_weights(model, w=X), "npu.toml", strict=True)
    assert placed(part) == [["a", "b", "g", "y"]]
    assert [a.i for node in part.model.functions[0].node for a in node.attribute] == [17, 1]
    assert_same(Session(part).run(None, {"x": X}), [3 * X])


@pytest.mark.parametrize("opset", [19, 21])
@pytest.mark.parametrize("deny", [[], ["Relu"], ["Conv"]])
def test_the_relu_before_an_fp8_quantizer_is_not_lost(opset, deny):
    model = parse(
        """g (float[1,1,4] x) => (float[1,1,4] y) <float s = {0.5}> {
        xq = QuantizeLinear(x, s, z) xd = DequantizeLinear(xq, s, z) w = DequantizeLinear(wq, s, z)
        c = Conv(xd, w) r = Relu(c) q = QuantizeLinear(r, s, z) y = DequantizeLinear(q, s, z) }""",
        opset,
    )
    with_weights(
        model,
        z=np.zeros((), ml_dtypes.float8_e4m3fn),
        wq=np.full((1, 1, 1), 2, ml_dtypes.float8_e4m3fn),
    )
    feed, expected = {"x": X[None, None]}, [np.maximum(X, 0)[None, None]]
    part = transform(model, deny=deny, strict=True)
    assert part.regions
    onnx.checker.check_model(part.model, full_check=True)
    for session in (Session(model), Session(part), stock(part.model)):
        assert_same(session.run(None, feed), expected)


@pytest.mark.parametrize(
    "op",
    [
        "Conv(d, w)",
        "MatMul(d, w)",
        "Add(d, d)",
        "AveragePool<kernel_shape=[1]>(d)",
        "Concat<axis=0>(d, d)",
    ],
)
def test_fp8_units_are_not_fused_into_integer_ops(op):
    model = parse(f"""g (float[1,1,1] x) => (float[?,1,1] y) <float s = {{0.5}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(wq, s, z)
        c = {op} r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z) }}""")
    with_weights(
        model,
        z=np.zeros((), ml_dtypes.float8_e4m3fn),
        wq=np.full((1, 1, 1), 3, ml_dtypes.float8_e4m3fn),
    )
    feed = {"x": np.float32([[[-1.3]]])}
    part = transform(model, strict=True)
    assert part.totals.flops_offloaded
    for session in (Session(model), Session(part)):
        assert_same(session.run(None, feed), ReferenceEvaluator(model).run(None, feed))
