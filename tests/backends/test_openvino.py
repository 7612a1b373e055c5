"""The openvino backend tells the truth."""

import random
import re

import numpy as np
import onnx
import pytest

from helpers import (
    X,
    assert_same,
    chain,
    counts,
    normal,
    parse,
    python,
    reasons,
    relative_error,
    stock,
    survives,
    with_weights,
)
from onnxifi_py import OnnxifiError, Session, load_backend, transform

BIG = np.array([2**40, -(2**40) - 1, 16777217, 3])


@pytest.mark.parametrize(
    ("kind", "body", "x"),
    [
        ("int64", "y = Add(x, x)", BIG),
        ("int64", "y = Abs(x)", BIG),
        ("int64", "y = Identity(x)", BIG),
        ("int64", "z = Constant<value_int=0>() y = CumSum(x, z)", BIG),
        ("int64", "s = Shape(x) k = Constant<value_int=1099511627776>() y = Mul(s, k)", BIG),
        (
            "int64",
            "s = Shape(x) k = Constant<value_int=1000000>() m = Mul(s, k) y = Mul(m, k)",
            BIG,
        ),
        ("int32", "k = Constant<value=int32{1}>() y = Div(x, k)", np.int32([16777217, -7])),
        ("int32", "y = ReduceMax(x)", np.int32([16777217, -7])),
        ("int32", "f = Cast<to=1>(x) b = Cast<to=2>(x) y = Cast<to=6>(b)", np.int32([300, -7])),
        ("double", "y = Mul(x, x)", np.array([1e100, 1 + 1e-12])),
        ("uint8", "y = Add(x, x)", np.uint8([200, 3])),
        pytest.param(
            "float",
            "h = Cast<to=10>(x) y = Cast<to=1>(h)",
            np.float32([0.3, 2.7, 1e5]),
            marks=pytest.mark.declines,
        ),
        ("float", "y = ReduceMax(x)", np.float32([-np.inf, -np.inf])),
    ],
)
def test_numbers_are_exact_or_not_offloaded(kind, body, x):
    model = parse(f"g ({kind}[N] x) => ({kind}[?] y) {{ {body} }}")
    (result,) = Session(transform(model, strict=True)).run(None, {"x": x})
    np.testing.assert_array_equal(result, stock(model).run(None, {"x": x})[0], strict=True)


RAMP = np.arange(64, dtype=np.float32)


@pytest.mark.parametrize(
    ("x", "weights", "body"),
    [
        (RAMP * 7, "float k = {7}", "a = Div(x, k) y = Ceil(a)"),
        (
            RAMP * 41,
            "float k = {41}",
            "a = Div(x, k) b = Neg(a) c = Cast<to=7>(b) y = Cast<to=1>(c)",
        ),
        (RAMP, "float k = {0.1}", "y = Mod<fmod=1>(x, k)"),
        (np.float32(0.3), "float z = {0}, float k = {0.1}", "y = Range(z, x, k)"),
        (RAMP[:2] * 3e-5, "", "y = LpNormalization(x)"),
        (RAMP * 0, "int64[1] k = {20}", "v, i = TopK(x, k) y = Cast<to=1>(i)"),
        (
            RAMP / 2,
            "float s = {1}, uint8 z = {3}",
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        ),
        (RAMP.reshape(4, 4, 4), "float[4] s = {1,2,3,4}", "a = Neg(x) y = PRelu(a, s)"),
        (
            RAMP.reshape(8, 8) / 99,
            "float[1] c = {0}",
            'y = com.microsoft.FusedGemm<activation="Tanh">(x, x, c)',
        ),
        (
            RAMP.reshape(1, 1, 64),
            "",
            "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1>(x)",
        ),
        (
            RAMP.reshape(1, 1, 8, 8) ** 2,
            "float[1,4] r = {1,1,5,6}, int64[1] b = {0}",
            "y = RoiAlign<output_height=2, output_width=2>(x, r, b)",
        ),
    ],
)
def test_what_the_engine_gets_wrong_is_declined_or_repaired(x, weights, body):
    declared = f"<{weights}>" if weights else ""
    kind = f"float{list(x.shape) or ''}"
    model = parse(f"g ({kind} x) => (y) {declared} {{ {body} }}", 19, domains=["com.microsoft"])
    feed = {"x": np.asarray(x)}
    assert_same(
        Session(transform(model, strict=True)).run(None, feed), stock(model).run(None, feed)
    )


@pytest.mark.parametrize("negative", ["n = Neg(x)", "n = Mul(x, minus)"])
def test_a_prelu_that_is_spelt_out_keeps_its_axis(negative):
    model = parse(f"""g (float[4,4,4] x) => (y) <float[4] s = {{1,2,3,4}}, float minus = {{-1}}> {{
        r = Relu(x) {negative} q = Relu(n) m = Mul(q, s) y = Sub(r, m) }}""")
    survives(model, "openvino", {"x": normal(4, 4, 4)}, regions=1)


def test_a_difference_after_a_convolution_of_one_channel():
    model = parse("""g (float[N,C,H,W] x, float[N,D,A,B] r) => (y) <float s = {0.05}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) c = Conv<pads=[1,2,1,2]>(d, k) y = Sub(c, r) }""")
    feed = {"x": normal(1, 1, 2, 1), "r": normal(1, 1, 3, 3)}
    survives(with_weights(model, k=normal(1, 1, 2, 3)), "openvino", feed, regions=1)


def test_sizes_too_large_for_it_are_noticed_in_the_run():
    model = parse(
        "g (float[N] x) => (int64[1] y) <int64[1] k = {1000}> { s = Shape(x) y = Mul(s, k) }"
    )
    session = Session(transform(model))
    assert_same(session.run(None, {"x": X}), [np.array([4000])])
    long = {"x": np.zeros(3_000_000, np.float32)}
    assert_same(session.run(None, long), [np.array([3 * 10**9])])
    assert counts(session) == [(1, 1)]


def test_shape_arithmetic_and_indices_stay_offloaded():
    model = parse("""g (float[A,B,4] x, int64[1] i, int64[1] end) => (float[?,?] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] four = {4}> {
        s = Shape(x) a = Gather(s, zero) b = Gather(s, one) n = Mul(a, b) to = Concat<axis=0>(n, four)
        r = Reshape(x, to) c = Slice(r, one, end) y = Gather<axis=1>(c, i) }""")
    feeds = [
        {"x": normal(2, 3, 4), "i": np.array([-1]), "end": np.array([e])} for e in (3, 2**63 - 1)
    ]
    assert not survives(model, "openvino", *feeds, regions=1).fallback


def test_a_position_past_the_table_is_an_error_not_zeros():
    model = parse("""g (float[N] x) => (float[N] y) <int64 zero = {0}, int64 one = {1}> {
        n = Size(x) i = Range(zero, n, one) p = Gather(table, i) y = Add(x, p) }""")
    session = Session(transform(with_weights(model, table=X), strict=True))
    assert_same(session.run(None, {"x": X}), [X + X])
    with pytest.raises(OnnxifiError, match="cannot run on these inputs"):
        session.run(None, {"x": normal(5)})
    assert len(session.regions) == 1


def test_claims_come_from_the_engine_too():
    model = parse("""g (float[1,1,2,2] x) => (float[1,1,4,4] y)
        <float[4] s = {1,1,2,2}, float[8] roi = {0,0,0,0,1,1,1,1}> {
        a = Relu(x) [crop] b = Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, roi, s) y = Neg(b) }""")
    why = reasons(survives(model, "openvino", {"x": normal(1, 1, 2, 2)}, regions=2))
    assert list(why) == ["crop"]
    assert why["crop"].startswith("OpenVINO refuses it")


@pytest.mark.filterwarnings("ignore:OpenVINO's CPU cannot compute")
def test_it_computes_in_float32_unless_asked_and_records_what_it_used():
    model = with_weights(
        parse("g (float[64,64] x) => (float[64,64] y) { y = MatMul(x, w) }"), w=normal(64, 64)
    )
    feed = {"x": normal(64, 64, seed=1)}
    for spec in ("openvino", "openvino:precision=bf16"):
        part = transform(model, spec, strict=True)
        error = relative_error(Session(part).run(None, feed)[0], stock(model).run(None, feed)[0])
        assert (error > 1e-4) == (part.regions[0].options["precision"] == "bf16")
        assert error < (1e-6 if spec == "openvino" else 1e-2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("openvino:precision=fp32", "Did you mean 'f32'"),
        ("openvino:device=TPU", "no device 'TPU' here, only CPU"),
        ("openvino:devise=CPU", "Did you mean 'device'"),
        ("openvino:CPU", "key=value"),
    ],
)
def test_a_bad_option_is_named(spec, message):
    with pytest.raises(OnnxifiError, match=message):
        load_backend(spec)


@pytest.mark.heavy
def test_without_openvino_the_error_names_the_other_backends():
    onnx.save(chain("Relu"), "m.onnx")
    code = (
        "import sys; sys.modules['openvino'] = None; from onnxifi_py.cli.main import main; main({})"
    )
    missing = python(code.format(["m.onnx"]))
    assert missing.status == 2
    assert re.search("Choose another: .*onnxruntime, .*reference", missing.err)
    assert python(code.format(["run", "m.onnx", "-b", "onnxruntime", "--check"])).status == 0


@pytest.mark.parametrize("seed", range(30))
def test_conv_transpose_gives_the_same_answers_whichever_way_it_is_computed(seed):
    rng = random.Random(seed)
    rank, stride = rng.choice([1, 2, 3]), rng.choice([1, 2, 2, 3])
    kernel = [stride * rng.choice([1, 2, 3]) + (rng.random() < 0.1) for _ in range(rank)]
    pads = [rng.choice([0, 1, 1, 2]) for _ in range(2 * rank)]
    extra = [int(stride > 1 and rng.random() < 0.3) for _ in range(rank)]
    sizes = ", ".join(rng.choice([f"L{axis}", "6"]) for axis in range(rank))
    model = parse(f"""g (float[2, 3, {sizes}] x) => (float[{", ".join("?" * (rank + 2))}] y) {{
        y = ConvTranspose<strides={[stride] * rank}, pads={pads}, output_padding={extra}>(x, w, b) }}""")
    with_weights(model, w=normal(3, 20, *kernel), b=normal(20))
    survives(model, "openvino", {"x": normal(2, 3, *[6] * rank, seed=seed)}, regions=1)


@pytest.mark.parametrize(
    "op",
    [
        "Relu(t)",
        "Softmax(t)",
        "Exp(t)",
        "Max(t, h)",
        "Clip(t, h)",
        "Greater(t, h)",
        "ReduceMax(t)",
        "Softplus(t)",
    ],
)
@pytest.mark.parametrize("source", ["Identity(x)", "Log(x)", "Sqrt(x)", "Div(x, x)", "Pow(x, h)"])
def test_a_nan_stays_one_and_the_region_stays_offloaded(source, op):
    model = parse(
        f"g (float[4] x) => (float[?] y) <float h = {{0.5}}> {{ t = {source} r = {op} y = Cast<to=1>(r) }}"
    )
    first = np.float32([np.nan if "Identity" in source else -1, 0, 1, 2])
    survives(model, "openvino", {"x": first}, {"x": np.abs(X)}, regions=1, declined=1)
