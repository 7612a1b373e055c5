"""Simplifying, fusing, and the rewrites that need their neighbours."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import (
    Toy,
    X,
    assert_same,
    chain,
    counts,
    normal,
    parse,
    placed,
    reasons,
    stock,
    survives,
    unoptimised,
    with_weights,
)
from onnxifi_py import OnnxifiWarning, Session, standard_ops, transform


def profile(text):
    Path("npu.toml").write_text(text)
    return "npu.toml"


def ops_of(part):
    return [node.op for node in part.source.graph.live]


FLATTEN = """g (float[2,3,4] x) => (y) <int64 i = {0}, int64[1] a = {0}, int64[1] rest = {-1}> {
    r = Relu(x) s = Shape(r) n = Gather(s, i) u = Unsqueeze(n, a) t = Concat<axis=0>(u, rest)
    f = Reshape(r, t) c = Cast<to=1>(f) d = Dropout(c) e = Neg(d) [last] y = Identity(e) }"""


def test_static_inputs_need_no_shape_arithmetic_and_no_copies():
    toy = Toy("Relu", "Reshape", "Neg")
    part = survives(parse(FLATTEN), toy, {"x": normal(2, 3, 4)}, regions=1)
    assert (ops_of(part), part.fallback) == (["Relu", "Reshape", "Neg"], [])
    assert {each.rewrite for each in part.rewrites} == {"simplify"}
    assert len(transform(parse(FLATTEN), toy, no_rewrite="simplify").regions) > 1
    assert "last" in reasons(transform(parse(FLATTEN), toy, deny="Identity"))
    assert len(transform(parse(FLATTEN), toy, cut_at="c").regions) == 2


def test_a_stale_declaration_is_not_folded():
    model = parse("""g (float[6] x, int64[2] to) => (int64[2] y) <float[2,3] r> {
        r = Reshape(x, to) y = Shape(r) }""")
    result = Session(transform(model)).run(None, {"x": normal(6), "to": np.array([3, 2])})
    assert result[0].tolist() == [3, 2]


@pytest.mark.parametrize(
    "first",
    [
        "r = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)",
        "d = Reshape(x, to) r = Relu(d)",
        "s = Constant<value = float[4] {1, 1, 5, 5}>() t = Constant<value = float[4] {1, 1, 0.7, 0.7}>()"
        'd = Resize(x, "", s) r = Resize(d, "", t)',
    ],
)
def test_no_rewrite_rests_on_a_shape_that_may_be_wrong(first):
    model = parse(
        f"""g (float[1,1,2,2] x, int64[4] to) => (y) <float[1,1,2,2] d> {{
        {first} y = Flatten<axis=3>(r) }}""",
        19,
    )
    feed = {"x": normal(1, 1, 2, 2), "to": np.array([1, 1, 4, 1])}
    assert_same(
        Session(transform(model, Toy("Reshape"), deny="Relu")).run(None, feed),
        stock(model).run(None, feed),
    )


def test_a_branchs_declared_shape_is_not_folded():
    model = parse("""g (float[4] x, bool c) => (int64[1] y) { i = If(c) <
        then_branch = t () => (float[2] a) { n = Greater(x, x) m = Not(n) a = Compress(x, m) },
        else_branch = e () => (float[2] b) { p = Less(x, x) b = Compress(x, p) }> y = Shape(i) }""")
    assert "Shape" in ops_of(transform(model, Toy("Neg")))


@pytest.mark.parametrize(
    ("opset", "kind", "body"),
    [
        (13, "float", "y = MeanVarianceNormalization<axes=[1]>(x)"),
        (23, "double", "y = RMSNormalization(x, x)"),
        (8, "float", "y = Flatten<axis=0>(x)"),
    ],
)
def test_a_form_that_loses_digits_or_would_not_load_is_not_used(opset, kind, body):
    model = parse(f"g ({kind}[2,4] x) => (y) {{ {body} }}", opset, 11)
    others = standard_ops() - {model.graph.node[0].op_type}
    assert not transform(model, Toy(*others)).rewrites


def test_a_computed_setting_is_stored():
    model = parse("""g (float[N,4] x) => (y, i) <int64 two = {2}, int64[1] a = {0}> {
        k = Unsqueeze(two, a) y, i = TopK(x, k) }""")
    survives(model, toy := Toy("TopK", "Unsqueeze"), {"x": normal(3, 4)}, regions=1)
    assert [node.op_type for node in toy.compiled[0].graph.node] == ["TopK"]


NUMBERS = "float[4] w = {1, 2, 3, 4}, float two = {2}, float one = {1}, float half = {0.5}, float root = {1.4142135}"
SPELT = {
    "LayerNormalization": """m = ReduceMean<axes=[-1]>(a) d = Sub(a, m) q = Pow(d, two) v = ReduceMean<axes=[2]>(q)
        e = Add(v, half) s = Sqrt(e) n = Div(d, s) g = Mul(n, w) b = Add(g, w)""",
    "RMSNormalization": """q = Mul(a, a) v = ReduceMean<axes=[-1]>(q) e = Add(v, half) s = Sqrt(e)
        r = Div(one, s) n = Mul(a, r) b = Mul(w, n)""",
    "Gelu": "d = Div(a, root) e = Erf(d) p = Add(e, one) h = Mul(a, half) b = Mul(p, h)",
}
SPELT["com.microsoft::Gelu"] = SPELT["Gelu"]


def spelt(body):
    return parse(f"g (float[2,3,4] x) => (y) <{NUMBERS}> {{ a = Neg(x) {body} y = Neg(b) }}", 14)


@pytest.mark.parametrize("op", SPELT)
def test_a_spelt_out_op_becomes_the_one_that_the_backend_has(op):
    part = survives(spelt(SPELT[op]), Toy("Neg", "Mul", op), {"x": normal(2, 3, 4)}, regions=1)
    assert ops_of(part) == ["Neg", op, "Neg"]
    assert len(transform(spelt(SPELT[op]), Toy("Neg", "Mul", op), no_rewrite="fuse").regions) > 1


@pytest.mark.parametrize(
    ("op", "old", "new"),
    [
        ("Gelu", "Mul(a, half)", "Mul(a, two)"),
        ("Gelu", "Mul(a, half)", "Mul(x, half)"),
        ("LayerNormalization", "Pow(d, two)", "Pow(d, one)"),
        ("LayerNormalization", "axes=[-1]", "axes=[1]"),
        ("RMSNormalization", "Div(one, s)", "Div(two, s)"),
    ],
)
def test_what_only_looks_like_one_does_not(op, old, new):
    assert op in ops_of(transform(spelt(SPELT[op]), Toy("Neg", op)))
    model = spelt(SPELT[op].replace(old, new))
    assert op not in ops_of(transform(model, Toy("Neg", op)))


def test_a_gelu_gets_the_spelling_that_the_backend_fuses():
    npu = profile('ops = "Neg"\npatterns = ["Mul(Mul(x, Add(Erf(Div(x, _)), _)), _)"]')
    assert not survives(spelt(SPELT["Gelu"]), npu, {"x": normal(2, 3, 4)}, regions=1).fallback


def windows(body):
    stored = (
        "int64[6] six = {1,2,4,2,4,3}, int64[3] three = {4,16,3}, float s = {0.02}, uint8 z = {128}"
    )
    return parse(f"g (float[1,8,8,3] x) => (y) <{stored}> {{ {body} }}")


def test_values_of_a_high_rank_vanish():
    body = """a = Neg(x) b = Reshape(a, six) c = Transpose<perm=[0,1,3,2,4,5]>(b)
        d = Mul(c, c) e = Reshape(d, three) y = Neg(e)"""
    model = windows(body)
    npu = profile('ops = "Neg Mul Reshape Transpose"\nmax_rank = 4')
    assert not survives(model, npu, {"x": normal(1, 8, 8, 3)}, regions=1).fallback


def rounded(*steps):
    """Each step is followed by a QuantizeLinear and a DequantizeLinear."""
    lines = (
        f"v{i} = {step.format(f'd{i - 1}')} q{i} = QuantizeLinear(v{i}, s, z) d{i} = DequantizeLinear(q{i}, s, z)"
        for i, step in enumerate(["Identity(x)", *steps])
    )
    return " ".join(lines).replace(f"d{len(steps)} =", "y =")


INTEGER = """ops = "Conv MatMul Sigmoid Reshape Transpose QuantizeLinear DequantizeLinear"
quantized = true
max_rank = 4
op.Conv.input.X.rank = 4"""


@pytest.mark.parametrize(
    "steps",
    [
        ["Reshape({}, six)", "Transpose<perm=[0,1,3,2,4,5]>({})", "Reshape({}, three)"],
        ["Reshape({}, three)", "Conv({}, k)"],
        ["Reshape({}, three)", 'Einsum<equation="bcl,ocn->blon">({}, k)'],
    ],
)
def test_a_unit_is_rewritten_without_a_new_rounding(steps):
    body = "k = DequantizeLinear<axis=0>(codes, scales) " + rounded(
        "Sigmoid({})", *steps, "Sigmoid({})"
    )
    model = windows(body)
    codes, scales = (normal(5, 16, 1) * 30).astype(np.int8), np.linspace(2e-3, 4e-3, 5, dtype="f")
    model, feed = with_weights(model, codes=codes, scales=scales), {"x": normal(1, 8, 8, 3)}
    assert len(transform(model, profile(INTEGER), no_rewrite="all").regions) == 2
    part = transform(model, "npu.toml")
    assert (len(part.regions), part.fallback) == (1, [])
    assert_same(unoptimised(part.model).run(None, feed), unoptimised(model).run(None, feed))


ATTENTION = """g (float[2,3,3] x, bool[2,1,3] keep) => (y) <float zero = {0}, float hidden = {-inf}> {
    s = MatMul(x, x) m = Where(keep, zero, hidden) t = Add(s, m) p = Softmax(t)
    n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, x) }"""


@pytest.mark.parametrize("extra", [[], ["Where"]])
def test_attention_with_a_row_that_is_masked_whole(extra):
    feed = {"x": normal(2, 3, 3), "keep": np.array([[[1, 0, 1]], [[0, 0, 0]]], bool)}
    survives(parse(ATTENTION), Toy("MatMul", "Add", "Mul", "Softmax", *extra), feed, regions=1)


def test_a_where_that_may_hide_nan_stays():
    model = parse("""g (float[4] x, bool[4] c) => (y) <float zero = {0}> {
        l = Log(x) [where] w = Where(c, l, zero) y = Neg(w) }""")
    toy = Toy("Log", "Neg", "Mul", "Add", "Cast", "Div")
    assert "where" in reasons(survives(model, toy, {"x": X, "c": X > 0}, regions=2))


def test_split_18_for_an_older_backend():
    model = parse("g (float[5] x) => (y, z) { y, z = Split<num_outputs=2>(x) }", 18)
    (toy := Toy("Split")).opset = (11, 13)
    survives(model, toy, {"x": normal(5)}, regions=1)


class Npu(Toy):
    takes_idle_regions = False


def test_an_npu_leaves_a_cheap_beginning_if_that_saves_a_region():
    model = parse("""g (float[64,64] x, float[64] m) => (y) { [cheap] a = Relu(m) b = Sin(a)
        [first] p = MatMul(x, x) [add] s = Add(p, b) [second] y = MatMul(s, x) }""")
    feed = {"x": normal(64, 64) / 8, "m": normal(64)}
    part = survives(model, Npu("Relu", "MatMul", "Add"), feed, regions=1)
    assert placed(part) == [["first", "add", "second"]]
    assert "would cost a region" in reasons(part)["cheap"]
    survives(model, Toy("Relu", "MatMul", "Add"), feed, regions=2)


class Overclaims(Toy):
    def compile(self, subgraph):
        assert "HardSwish" not in subgraph.ops, "no kernel"
        return super().compile(subgraph)


def test_a_node_that_fails_to_compile_is_rewritten_unless_the_user_said_no():
    model, backend = (
        chain("Neg", "HardSwish", "Neg"),
        Overclaims("Neg", "HardSwish", "HardSigmoid", "Mul"),
    )
    session = Session(transform(model, backend), check="first")
    assert_same(session.run(None, {"x": X}), stock(model).run(None, {"x": X}))
    assert (counts(session), session.stats()["regions"][0]["rewritten"]) == ([(1, 0)], ["n1"])
    for options in ({"deny": "Mul"}, {"no_rewrite": "all"}):
        transform(model, backend, **options).save("cut.onnx")
        with pytest.warns(OnnxifiWarning, match="cannot compile"):
            assert len(Session("cut.onnx", backends=[backend]).regions) == 2


def test_a_reason_names_what_is_taken():
    npu = profile("op.LeakyRelu.attributes.alpha = 0.1015625")
    part = transform(parse("g (float[4] x) => (y) { [n] y = LeakyRelu<alpha=0.3>(x) }"), npu)
    assert reasons(part) == {"n": "alpha is 0.3; only 0.1015625 is taken"}


def test_a_negative_saving_is_explained(partition):
    onnx.save(chain("Neg", "Sin", "Cos", "Sin"), "model.onnx")
    report = partition("model.onnx", "-b", profile('ops = "Neg"'), "--explain").out
    assert " -1 " in report
    assert "A negative figure is a cost" in report
