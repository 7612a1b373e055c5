"""Quantising to integers for a backend, which here is a profile of an integer-only device."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import normal, parse, relative_error, unoptimised, with_weights
from onnxifi_py import OnnxifiError, Session, quantize, transform

OPS = "Add Conv Div Gather MatMul Mul Reshape ReduceSum Sigmoid Softmax Sqrt Sub Transpose"


def npu(types=("uint8", "int8", "uint16", "int32"), ops=OPS):
    text = f'ops = "{ops} QuantizeLinear DequantizeLinear"\nquantized = true\ntypes = {list(types)}'
    Path("npu.toml").write_text(text)
    return "npu.toml"


def cnn(tail="y = Div(r, n)"):
    model = parse(
        f"""g (float[1,3,8,8] x) => (float[1,4,8,8] y) {{
        c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) n = ReduceL2<axes=[2,3]>(r) {tail} }}""",
        13,
    )
    return with_weights(model, w=normal(4, 3, 3, 3), b=normal(4))


def pictures(count=8):
    return [{"x": normal(1, 3, 8, 8, seed=seed)} for seed in range(count)]


def error(result, model, feed):
    return relative_error(
        unoptimised(result.model).run(None, feed)[0], unoptimised(model).run(None, feed)[0]
    )


def code_types(result):
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    codes = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    found = {value.type.tensor_type.elem_type for value in graph.value_info if value.name in codes}
    return {onnx.helper.tensor_dtype_to_np_dtype(each).name for each in found}


@pytest.mark.parametrize(
    ("dtype", "types", "codes", "most"),
    [
        ("int8", ["uint8", "int8", "int32"], "uint8", 4e-2),
        ("INT8", ["int8", "int32"], "int8", 4e-2),
        (np.int16, ["uint16", "int8", "int32"], "uint16", 1e-2),
        ("int16", ["int16", "int8", "int32"], "int16", 1e-2),
    ],
)
def test_the_regions_close_with_the_codes_that_the_device_has(dtype, types, codes, most):
    ops = f"{OPS} Relu"
    result = quantize(cnn(), pictures(), dtype=dtype, backend=npu(types, ops))
    onnx.checker.check_model(result.model, full_check=True)
    part = transform(result.model, "npu.toml", no_rewrite="all")
    assert (len(part.regions), part.fallback, code_types(result)) == (1, [], {codes})
    assert (result.placement.regions, result.placement.held_out) == (1, 2)
    assert error(result, cnn(), pictures(20)[-1]) < most
    assert error(result, cnn(), pictures()[-1]) <= result.errors["y"] * 1.01 < most
    session = Session(part)
    session.run(None, pictures()[0])
    assert session.stats()["regions"][0]["runs"] == 1


def test_what_stays_on_the_host_stays_in_float():
    result = quantize(
        cnn("d = Div(r, n) s = Sin(d) y = Cos(s)"), pictures(), dtype="int8", backend=npu()
    )
    nodes = {node.op_type: node for node in result.model.graph.node}
    assert (nodes["Cos"].input[0], nodes["Cos"].output[0]) == (nodes["Sin"].output[0], "y")
    assert [left.op for left in result.placement.left] == ["Sin", "Cos"]


MASKS = {
    "by arithmetic": "n = Sub(one, keep) m = Mul(n, hidden) t = Add(s, m)",
    "by Where": "c = Cast<to=9>(keep) m = Where(c, zero, hidden) t = Add(s, m)",
    "filled in": "c = Cast<to=9>(keep) t = Where(c, s, hidden)",
}


@pytest.mark.parametrize(
    ("mask", "hidden"),
    [(mask, hidden) for mask in MASKS for hidden in ("-1e4", "-3.4e38")] + [("by Where", "-inf")],
)
def test_a_mask_does_not_ruin_the_ranges_though_no_sample_hides_anything(mask, hidden):
    model = parse(f"""g (float[8,4] x, float[8] keep) => (float[8,4] y)
        <float one = {{1}}, float zero = {{0}}, float hidden = {{{hidden}}}> {{
        k = Transpose(x) s = MatMul(x, k) {MASKS[mask]} p = Softmax(t) y = MatMul(p, x) }}""")
    samples = [{"x": normal(8, 4, seed=seed), "keep": np.ones(8, "f")} for seed in range(16)]
    result = quantize(model, samples, dtype="int16", backend=npu())
    assert result.placement.regions == 1
    assert error(result, model, samples[0] | {"keep": np.float32([1, 1, 0, 1, 0, 0, 1, 0])}) < 5e-3


def sensitive():
    """The middle adds and takes away a large number, which 8 bits cannot bear."""
    model = parse("""g (float[16,8] x) => (float[16,8] y) <float large = {60}> {
        [first] a = Sigmoid(x) [up] b = Add(a, large) [down] c = Sub(b, large) [last] y = Sigmoid(c) }""")
    return model, [{"x": normal(16, 8, seed=seed)} for seed in range(8)]


@pytest.mark.parametrize("types", [("uint8", "uint16"), ("uint8",)])
def test_a_tolerance_widens_or_leaves_only_the_sensitive_part(types):
    model, samples = sensitive()
    assert quantize(model, samples, dtype="int8", backend=npu(types)).errors["y"] > 2e-2
    result = quantize(model, samples, dtype="int8", backend="npu.toml", tolerance=1e-2)
    fit, wide = result.placement, "uint16" in types
    assert (fit.raised, fit.in_float) == ((["up", "down"], []) if wide else ([], ["up", "down"]))
    assert (fit.regions, result.ok) == (1 if wide else 2, True)
    assert error(result, model, {"x": normal(16, 8, seed=99)}) < 1e-2


def test_a_value_without_a_scale_stays_in_float():
    model = parse("""g (float[4] x) => (float[4] y) <float[4] marks = {0, 3e38, 0, 0}> {
        a = Mul(x, x) [mark] b = Add(a, marks) [squash] y = Sigmoid(b) }""")
    samples = [{"x": normal(4, seed=seed)} for seed in range(40)]
    result = quantize(model, samples, dtype="int16", backend=npu())
    assert "no scale" in result.placement.left[0].reason
    assert error(result, model, samples[0]) < 1e-3


@pytest.mark.parametrize(
    "tail",
    [
        "y = BatchNormalization(m, ones, ones, ones, variances)",
        "f = Add(ids, ones) i = Cast<to=7>(f) r = Gather(w, i) y = MatMul(m, r)",
        "t = Mul(m, small) s = Mul(t, large) y = Softmax(s)",
        "y = Gemm(m, w, column)",
        "y = Pow(m, powers)",
        "s = Add(m, mask) l = LogSoftmax(s) y = Exp(l)",
    ],
)
def test_what_rounding_would_ruin_is_kept_from_it(tail):
    model = parse(f"""g (float[4,4] x, float[4] ids) => (float[4,4] y)
        <float[4] ones = {{1,1,1,1}}, float[4] variances = {{1e-3, 1, 30, 2}}, float[4] powers = {{1,2,1,3}},
        float small = {{1e-4}}, float large = {{1e4}}, float[4,1] column = {{9,-9,3,0}}, float[4] mask = {{0,0,-1e4,0}}>
        {{ m = MatMul(x, w) {tail} }}""")
    model = with_weights(model, w=normal(4, 4) / 2)
    samples = [
        {"x": normal(4, 4, seed=seed), "ids": np.float32([0, 2, 1, -1])} for seed in range(12)
    ]
    backend = npu(ops=f"{OPS} BatchNormalization Cast Exp Gemm LogSoftmax Pow")
    assert error(quantize(model, samples, dtype="int16", backend=backend), model, samples[0]) < 2e-2


def test_the_command(partition):
    onnx.save(cnn(), "model.onnx")
    inputs = []
    for number, feed in enumerate(pictures(4)):
        np.savez(f"{number}.npz", **feed)
        inputs += ["--inputs", f"{number}.npz"]
    done = partition("quantize", "model.onnx", "-b", npu(), "--type", "int8", *inputs)
    for words in ("1 region for", "ReduceL2 (reduction", "1 was held out", "Wrote model.int8.onnx"):
        assert words in done.out
    report = partition("quantize", "model.onnx", "-b", npu(), "--type", "int16", *inputs, "--json")
    assert (json.loads(report.out)["regions"], report.status) == (1, 0)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dtype": "int8"}, "Name it, as in -b qnn"),
        ({"dtype": "int4"}, "int8 and int16"),
        ({"backend": "npu.toml"}, "need --type int8 or int16"),
        ({"dtype": "int8", "backend": "npu.toml", "activations": False}, "covers activations"),
        ({"dtype": "int16", "backend": "npu.toml"}, "takes none of the model as int16.*uint16"),
        ({"dtype": "int8", "backend": "npu.toml", "tolerance": -1}, "No result can meet"),
    ],
)
def test_bad_requests(options, said):
    npu(["uint8", "int8", "int32"])
    with pytest.raises(OnnxifiError, match=said):
        quantize(cnn(), pictures(), **options)


def test_a_sample_with_nan_is_refused():
    with pytest.raises(OnnxifiError, match="NaN in 'x'"):
        quantize(cnn(), {"x": pictures()[0]["x"] * np.nan}, dtype="int8", backend=npu())


def test_a_quantised_model_is_not_quantised_again():
    once = quantize(cnn(), pictures(), dtype="int8", backend=npu()).model
    with pytest.raises(OnnxifiError, match="quantised already"):
        quantize(once, pictures(), dtype="int8", backend="npu.toml")
