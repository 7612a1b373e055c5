"""Graphs that an engine gets wrong, or dies on, when it is left to itself."""

import numpy as np
import onnx
import pytest

from helpers import assert_same, counts, normal, parse, python, unoptimised, with_weights
from onnxifi_py import InputError, Session, transform

NAN, INF, LOWEST = np.nan, np.inf, np.finfo(np.float32).min
QDQ = "q = QuantizeLinear({0}, s, z) {1} = DequantizeLinear(q, s, z)".format
RAMP = np.arange(14, dtype=np.float32)

# The input, the constants, the nodes and, where the oracle should not be the only word, the result.
ORDINARY = {
    "IsNaN after Relu": (
        [1, 2, 3, 4],
        "float c = {0}",
        "a = Relu(x) n = IsNaN(a) y = Where(n, c, a)",
        [1, 2, 3, 4],
    ),
    "a factor along the length before a depthwise Conv": (
        normal(3, 6, 3),
        f"float[3] c = {{2, -1, 5}}, float[6,1,3] w = {{{','.join(map(str, range(18)))}}}",
        "a = Mul(x, c) y = Conv<group=6, pads=[1,1]>(a, w)",
    ),
    "a bias along the rows after MatMul": (
        normal(3, 2, 2),
        "float[2,2] w = {1,2,3,4}, float[2,1] c = {5, -7}",
        "a = MatMul(x, w) y = Add(a, c)",
    ),
    "a bias before a quantizer": (
        np.full((1, 2, 1, 2), 2),
        "float[2,1,1] c = {-1, 4}, float s = {1}, uint8 z = {0}",
        f"a = Add(x, c) {QDQ('a', 'y')}",
        [1, 1, 6, 6],
    ),
    "a zero point under padding": (
        np.full((1, 1, 2, 2), 4),
        "float s = {1}, uint8 z = {128}",
        f"{QDQ('x', 'd')} y = AveragePool<kernel_shape=[2,2], pads=[1,0,0,0], count_include_pad=1>(d)",
        [2, 4],
    ),
    "a negative scale before a quantizer": (
        [[0, 0, 1, 1]],
        "float[4] c = {-1, 2, 3, -4}, float s = {0.1}, int8 z = {-128}",
        f"a = LayerNormalization(x, c) {QDQ('a', 'y')}",
        [1, 0, 3, 0],
    ),
    "ties of a quantizer": (
        [-1.625, 2.375],
        "float s = {0.05}, int8 z = {-7}",
        QDQ("x", "y"),
        [-1.6, 2.4],
    ),
    "an int8 product": (
        [[127, 127]],
        "float s = {1}, int8 z = {0}, int8[2,1] codes = {127, 127}",
        f"{QDQ('x', 'd')} w = DequantizeLinear(codes, s, z) y = MatMul(d, w)",
        [32258],
    ),
    "ties of the nearest pixel": (
        RAMP.reshape(1, 1, 1, 14),
        "int64[4] n = {1,1,1,19}",
        'y = Resize(x, "", "", n)',
    ),
    "a linear Resize that keeps a length": (
        np.repeat([0, 10, 20], 2).reshape(1, 1, 3, 2),
        "float[4] c = {1, 1, 1.1, 2}",
        'a = Abs(x) y = Resize<mode="linear">(a, "", c)',
    ),
    "a quotient that is compared": (
        [21],
        "float c = {7}, float t = {3}",
        "p = Div(x, c) g = Greater(p, t) y = Cast<to=1>(g)",
        [0],
    ),
    "a quotient that the fallback rounds": (
        RAMP * 41,
        "float c = {41}, float m = {0.3}",
        "p = Div(x, c) y = Mod<fmod=1>(p, m)",
    ),
    "LpPool past the end": (
        [[[3, 4, 1]]],
        "",
        "a = Abs(x) y = LpPool<ceil_mode=1, kernel_shape=[2], strides=[2]>(a)",
        [5, 1],
    ),
    "the tail of Softplus": ([-15, -20], "", "a = Softplus(x) y = Log(a)", [-15, -20]),
    "the largest int32 as padding": (
        [1, 2],
        "int64[2] p = {1, 0}, int32 c = {2147483647}, int32 m = {97}",
        "a = Abs(x) i = Cast<to=6>(a) b = Pad(i, p, c) r = Mod(b, m) y = Cast<to=1>(r)",
        [2147483647 % 97, 1, 2],
    ),
    "a slope with more axes": ([[-1, 2]], "float[1,1,2] c = {3, 4}", "a = Neg(x) y = PRelu(a, c)"),
    "a refused node before a Clip": (
        [-3, 1, 2],
        "int64[2] p = {1, 1}, float c = {0}",
        'a = Pad<mode="wrap">(x, p) y = Clip(a, c)',
        [2, 0, 1, 2, 0],
    ),
    "GroupNormalization beside its input": (
        normal(5, 16),
        f"float[16] c = {{{','.join('12' * 8)}}}",
        "a = GroupNormalization<num_groups=2>(x, c, c) y = Sub(a, x)",
    ),
    "attention that two nodes read": (
        normal(2, 4, 4),
        "float c = {0.5}",
        """a = MatMul(x, x) b = Mul(a, c) p = Softmax(b) r = MatMul(p, x)
        g = Greater(r, c) d = Div(r, c) y = Where(g, d, x)""",
    ),
    "a batch norm after a mean": (
        [[[1, 3], [5, 7]], [[0, 2], [-4, 0]]],
        "int64[1] last = {2}, float[2] s = {2, -1}, float[2] b = {0, 10}, float[2] one = {1, 1}",
        "m = ReduceMean(x, last) y = BatchNormalization<epsilon=0.0>(m, s, b, one, one)",
        [2, 5, 0, 13],
    ),
    "a mask that selects nothing": (
        [[1, -2, 3], [4, 5, -6]],
        "float nine = {9}",
        """m = Greater(x, nine) n = NonZero(m) i = Transpose(n) g = GatherND(x, i) z = Neg(x)
        y = ScatterND(z, i, g)""",
        [-1, 2, -3, -4, -5, 6],
    ),
    "one channel down to one column": (
        normal(1, 1, 4, 3),
        "float[1,1,1,3] w = {1, 2, 3}",
        "a = Neg(x) y = Conv<strides=[1,2]>(a, w)",
    ),
    "Abs of a Concat that another node reads": (
        [-1, 2],
        "",
        "c = Concat<axis=0>(x, x) a = Abs(c) y = Sub(a, c)",
        [2, 0, 2, 0],
    ),
    "two reductions with a factor each": (
        normal(5, 3, 8),
        "float c = {1e-9}, float k = {7}, int64[1] i = {1}",
        "a = ReduceL1(x) b = Mul(a, c) r = ReduceSum<keepdims=0>(x, i) d = Div(r, k) e = Mul(r, k) y = Sum(b, d, e)",
    ),
    "indices from the end": (
        [1, 2, 3],
        "int64[2] i = {-1, -3}",
        "a = Neg(x) y = GatherElements(a, i)",
        [-3, -1],
    ),
    "Expand after a convolution": (
        normal(1, 16, 5, 8),
        f"float[16,1,3,2] w = {{{','.join('12' * 48)}}}, int64[5] n = {{2,3,1,1,1}}",
        "a = ConvTranspose<strides=[2,2]>(x, w) y = Expand(a, n)",
    ),
    "a constant near that of Gelu": (
        RAMP / 4 - 2,
        "float r = {1.4}, float o = {1}, float h = {0.5}",
        "d = Div(x, r) e = Erf(d) a = Add(e, o) m = Mul(x, a) y = Mul(m, h)",
    ),
}


def graph(x, constants, body, is_open):
    sizes = ",".join(f"n{axis}" if is_open else str(size) for axis, size in enumerate(x.shape))
    declared = f"<{constants}>" if constants else ""
    return parse(f"g (float[{sizes}] x) => (y) {declared} {{ {body} }}")


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.declines] * ("column" in c)) for c in ORDINARY],
)
def test_ordinary_data_gives_the_right_value_before_and_after_the_recompile(case, backend, is_open):
    x, constants, body, *right = ORDINARY[case]
    feed = {"x": np.array(x, np.float32)}
    model = graph(feed["x"], constants, body, is_open)
    expected, session = (
        unoptimised(model).run(None, feed),
        Session(transform(model, backend, strict=True)),
    )
    for values in right:
        np.testing.assert_allclose(expected[0].ravel(), values, atol=1e-4)
    assert session.regions
    for _ in range(10):
        assert_same(session.run(None, feed), expected)


SPECIAL = {
    "infinity less itself": ("a = Sub(x, x) y = Relu(a)", INF),
    "the root of a negative sum": ("a = Add(x, one) b = Sqrt(a) y = Relu(b)", -5),
    "an overflow that cancels": ("a = Mul(x, x) b = Sub(a, a) y = Relu(b)", 1e30),
    "an overflow of Exp": ("a = Exp(x) b = Div(a, a) y = Max(b, one)", 100),
    "a power of a power": ("a = Pow(x, five) b = Pow(a, five) c = Sub(b, b) y = Relu(c)", 1e3),
    "the logarithm of no weight": ("y = ReduceLogSumExp(x)", -INF),
    "a NaN that is scattered": (
        'a = Abs(x) y = ScatterElements<reduction="max">(ones, places, a)',
        NAN,
    ),
    "a NaN that is quantised": ("q = QuantizeLinear(x, one) y = DequantizeLinear(q, one)", NAN),
    "an overflow of float16": ("h = Cast<to=10>(x) i = IsInf(h) y = Cast<to=1>(i)", 1e5),
    "a number too small to be normal": ("a = Exp(x) y = Log(a)", -90),
    "the sign of zero": ("a = Neg(x) y = Reciprocal(a)", 0),
    "a row that a mask shuts": ("a = Add(ones, x) y = Softmax(a)", -INF),
}


@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize("case", SPECIAL)
def test_special_data_gives_the_right_value_and_costs_no_region(case, backend):
    body, special = SPECIAL[case]
    constants = (
        "float one = {1}, float five = {5}, float[2] ones = {1, 1}, int64[2] places = {1, 0}"
    )
    model = graph(np.zeros(2), constants, body, is_open=False)
    session = Session(transform(model, backend, strict=True))
    for value in (1.5, special, 0.5):
        feed = {"x": np.full(2, value, np.float32)}
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))
    assert [runs >= 2 for runs, _ in counts(session)] == [True]


@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize("low", [-INF, LOWEST])
@pytest.mark.parametrize("deny", [[], ["Softmax"], ["Add"]], ids=str)
@pytest.mark.parametrize(
    "masking",
    [
        "t = Add(s, mask)",
        "t = Add(s, causal)",
        "o = Less(mask, minus) f = Cast<to=1>(o) m = Mul(f, lowest) t = Add(s, m)",
        "t = Where(allowed, s, low)",
        "u = Add(s, causal) t = Add(u, mask)",
    ],
)
def test_an_attention_mask_is_ordinary_data(masking, deny, low, backend):
    model = parse(f"""g (float[B,2,L,8] x, float[B,1,1,L] mask) => (float[B,2,L,8] y) {{
        k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) {masking} p = Softmax(t) y = MatMul(p, x) }}""")
    allowed, low = np.tri(5, dtype=bool), np.array(low, np.float32)
    with_weights(
        model,
        minus=np.array(-1, np.float32),
        lowest=np.array(LOWEST),
        allowed=allowed,
        low=low,
        causal=np.where(allowed, np.float32(0), low),
    )
    feed = {"x": normal(1, 2, 5, 8), "mask": np.float32([[[[0, 0, 0, low, low]]]])}
    session = Session(transform(model, backend, deny=deny, strict=True))
    for _ in range(10):
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))
    assert set(counts(session)) == {(10, 0)}


def test_an_empty_cache_goes_to_the_fallback_for_that_step():
    model = parse("g (float[2,N] x, int64[1] i) => (float[1,N] y) { y = Gather(x, i) }")
    session = Session(transform(model, strict=True))
    for length in (0,) * 9 + (3,):
        x = normal(2, length)
        assert_same(session.run(None, {"x": x, "i": np.array([1])}), [x[1:]])
    assert counts(session) == [(1, 9)]


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_an_empty_batch_that_would_end_onnxruntime_is_an_error(op, gates):
    model = parse(
        f"g (float[3,N,2] x) => (float[3,1,N,1] y) {{ y = {op}<hidden_size=1>(x, w, r) }}"
    )
    with_weights(model, w=normal(1, gates, 2), r=normal(1, gates, 1))
    for session in (Session(model), Session(transform(model, strict=True))):
        with pytest.raises(InputError, match="no empty batch"):
            session.run(None, {"x": normal(3, 0, 2)})
        feed = {"x": normal(3, 2, 2)}
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))


def test_a_recurrent_region_is_right_on_its_second_start(monkeypatch):
    monkeypatch.setattr("onnxifi_py.runtime.cache.WORTH_STORING", 0)
    model = parse("g (float[3,3,2] x) => (float[3,1,3,8] y) { y = LSTM<hidden_size=8>(x, w, r) }")
    with_weights(model, w=normal(1, 32, 2), r=normal(1, 32, 8))
    for _ in range(2):
        session, feed = (
            Session(transform(model, strict=True), cache="cache"),
            {"x": normal(3, 3, 2)},
        )
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize(
    ("backend", "denied"),
    [
        ("openvino", "LpNormalization"),
        ("onnxruntime", "LpNormalization"),
        ("onnxruntime", "Mul"),
        ("torch", "LpNormalization"),
    ],
)
def test_float16_stays_wide_across_a_cut(backend, denied):
    model = parse(
        "g (float16[2] x) => (float16[2] y, float16[2] a) { a = Mul(x, x) y = LpNormalization(a) }"
    )
    session = Session(transform(model, backend, deny=[denied], strict=True))
    session.run(None, {"x": np.float16([1, 2])})
    y, a = session.run(None, {"x": np.float16([300, 2])})
    np.testing.assert_allclose(y, [1, 4.44e-5], rtol=2e-3)
    np.testing.assert_array_equal(a, np.float16([INF, 4]), strict=True)
    assert counts(session) == ([(1, 1)] if backend == "torch" else [(2, 0)])


@pytest.mark.heavy
@pytest.mark.parametrize(
    "body",
    [
        "big = ConstantOfShape(n) y = Add(x, big)",
        "big = Expand(one, n) y = Add(x, big)",
        "big = Tile(one, n) y = Add(x, big)",
        """y = If(c) <then_branch = t () => (float[?,?] u) { big = ConstantOfShape(n) u = Add(x, big) },
            else_branch = e () => (float[?,?] v) { v = Neg(x) }>""",
        " ".join(
            f"b{i} = Expand(one, m) v{i + 1} = Add({f'v{i}' if i else 'x'}, b{i})" for i in range(8)
        )
        + " y = Neg(v8)",
        "s = Shape(x) k = Mul(s, n) big = ConstantOfShape(k) y = Add(x, big)",
    ],
    ids=["ConstantOfShape", "Expand", "Tile", "in a branch", "in eight parts", "from a shape"],
)
def test_a_constant_of_6_gb_is_not_computed_for_a_dry_run(body):
    model = parse(f"""g (float[1,1] x, bool c) => (float[?,?] y)
        <int64[2] n = {{40000, 40000}}, int64[2] m = {{14000, 14000}}, float[1,1] one = {{1}}> {{ {body} }}""")
    onnx.save(model, "m.onnx")
    done = python("""if True:
        import atexit
        atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
        from onnxifi_py.cli.main import main
        main(["m.onnx", "--dry-run"])""")
    assert done.status == 0, done.err
    assert int(done.out.split()[-1]) < 500_000


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (
            13,
            "q = com.microsoft.QuantizeLinear(x, s, z) a = com.microsoft.DequantizeLinear(q, s, z)",
        ),
        (13, "a = LayerNormalization(x, row)"),
        (17, "a = com.microsoft.Inverse(x)"),
        (
            17,
            "q = QuantizeLinear(x, s, z) r = com.microsoft.QLinearSigmoid(q, s, z, s, z) a = DequantizeLinear(r, s, z)",
        ),
    ],
)
def test_what_follows_an_op_of_onnxruntimes_own_is_offloaded(opset, body):
    model = parse(
        f"""g (float[2,2] x) => (y) <float s = {{0.1}}, uint8 z = {{128}}, float[2] row = {{1, 2}}> {{
        {body} [after] b = Tanh(a) y = Neg(b) }}""",
        opset,
        domains=["com.microsoft"],
    )
    part, feed = transform(model, strict=True, no_rewrite="all"), {"x": normal(2, 2)}
    for session in (Session(part), Session(part.model, strict=True)):
        assert "after" in session.regions[-1].nodes
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("last", ["y = Cast<to=1>(h)", "i = Identity(h) y = Cast<to=1>(i)"])
def test_an_output_that_is_just_an_input_leaves_earlier_arrays_alone(last):
    model = parse(f"g (float[N,M] x) => (float[N,M] y) {{ h = Cast<to=10>(x) {last} }}")
    session, answers = Session(transform(model, pin={"Cast_1": "fallback"}, strict=True)), []
    inputs = [normal(rows, 4, seed=seed) for seed, rows in enumerate((9, 2, 2, 9, 5) * 6)]
    for x in inputs:
        answers += session.run(None, {"x": x})
    assert_same(answers, [x.astype(np.float16).astype(np.float32) for x in inputs])


@pytest.mark.parametrize(
    "settings", ["axis=0", "axis=1", "axis=0, block_size=8", "axis=1, block_size=8"]
)
@pytest.mark.parametrize(
    "use",
    [
        "y = MatMul(x, d)",
        "y = Gemm<transB=1>(x, d)",
        "t = Transpose(d) y = MatMul(x, t)",
        "y = MatMul(d, x)",
        "y = Gather(d, i)",
        "y = Gather<axis=1>(d, i)",
        f"{QDQ('x', 'a')} y = MatMul(a, d)",
    ],
)
def test_a_weights_scales_may_run_along_any_axis(use, settings):
    model = parse(f"""g (float[32,32] x, int64[2] i) => (y) <float s = {{0.1}}, uint8 z = {{128}}> {{
        d = DequantizeLinear<{settings}>(codes, scales) {use} }}""")
    shape = (32,) if "block" not in settings else (4, 32) if "axis=0" in settings else (32, 4)
    with_weights(
        model, codes=(normal(32, 32) * 30).astype(np.int8), scales=np.abs(normal(*shape)) / 30
    )
    session, feed = (
        Session(transform(model, strict=True)),
        {"x": normal(32, 32), "i": np.array([1, 7])},
    )
    assert_same(session.run(None, feed), unoptimised(model).run(None, feed), 1e-4)
    assert counts(session) == [(1, 0)] or settings == "axis=1, block_size=8"  # which it refuses


def test_a_slice_that_turns_out_empty_is_reduced_rightly():
    model = parse("""g (float[N,3] x) => (y) <int64[1] a = {2}, int64[1] b = {5}, int64[1] k = {0}> {
        s = Slice(x, a, b, k) y = ReduceLogSumExp(s, k) }""")
    session = Session(transform(model, strict=True))
    for rows in (4, 1):
        feed = {"x": np.ones((rows, 3), np.float32)}
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))
    assert counts(session) == [(1, 1)]
