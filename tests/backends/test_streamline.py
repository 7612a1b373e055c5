"""onnxruntime's variants for speed: exact rewrites, and narrower weights."""

import numpy as np
import onnx
import pytest

import corpus
from helpers import assert_same, counts, normal, parse, relative_error, stock, with_weights
from onnxifi_py import OnnxifiError, Session, transform

# A decoder's attention as PyTorch exports it: two heads of keys and values serve four of queries.
ATTENTION = """g (float[B, 4, S, 8] q, float[C, 2, T, 8] k) => (float[B, 4, S, 8] y)
<int64 zero = {0}, int64 two = {2}, int64 three = {3}, int64[1] first = {0}, int64[1] third = {2},
 int64[1] groups = {2}, int64[1] heads = {4}, float scale = {0.35}> {
    sizes = Shape(k)
    b = Gather(sizes, zero) t = Gather(sizes, two) d = Gather(sizes, three)
    b1 = Unsqueeze(b, first) t1 = Unsqueeze(t, first) d1 = Unsqueeze(d, first)
    five = Concat<axis = 0>(b1, groups, groups, t1, d1) four = Concat<axis = 0>(b1, heads, t1, d1)
    u = Unsqueeze(k, third) e = Expand(u, five) repeated = Reshape(e, four)
    turned = Transpose<perm = [0, 1, 3, 2]>(repeated) scaled = Mul(turned, scale)
    scores = MatMul(q, scaled) p = Softmax(scores) y = MatMul(p, repeated)
}"""


def on(model, options):
    return Session(transform(model, f"onnxruntime:{options}"), strict=True)


def ops_of(session, phase=None):
    run = session.pieces[0].executables()[None].unguarded
    model = onnx.load_from_string((run if phase is None else run.runners[phase]).recipe.model)
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("seed", range(5))
def test_grouped_queries_need_no_copies_of_their_keys(seed):
    session, (batch, new, old) = (
        on(parse(ATTENTION), "streamline=true"),
        np.random.default_rng(seed).integers(1, 6, 3),
    )
    feed = {"q": normal(batch, 4, new, 8, seed=seed), "k": normal(batch, 2, old, 8, seed=seed + 9)}
    assert_same(session.run(None, feed), stock(parse(ATTENTION)).run(None, feed))
    assert ("Expand" in ops_of(session), counts(session)) == (False, [(1, 0)])


def test_queries_whose_heads_are_broadcast_are_left_alone():
    model = parse(ATTENTION.replace("float[B, 4, S, 8] q", "float[B, 1, S, 8] q"))
    feed = {"q": normal(1, 1, 4, 8), "k": normal(1, 2, 3, 8, seed=1)}
    assert_same(on(model, "streamline=true").run(None, feed), stock(model).run(None, feed))


def test_the_elements_of_a_sequence_are_not_taken_for_equal():
    model = parse("""g (float[N] x, int64[2] cut) => (int64 y) <int64 zero = {0}, int64 one = {1}> {
        parts = SplitToSequence(x, cut) a = SequenceAt(parts, zero) b = SequenceAt(parts, one)
        s = Shape(a) t = Shape(b) m = Gather(s, zero) n = Gather(t, zero) y = Sub(m, n) }""")
    assert on(model, "streamline=true").run(None, {"x": normal(6), "cut": np.array([1, 5])}) == [-4]


def test_two_sizes_of_one_name_are_not_taken_for_equal():
    model = parse("""g (float[N] a, float[N] b) => (int64 y) <int64 zero = {0}> {
        s = Shape(a) t = Shape(b) m = Gather(s, zero) n = Gather(t, zero) y = Sub(m, n) }""")
    assert on(model, "streamline=true").run(None, {"a": normal(5), "b": normal(2)}) == [3]


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        ("y = MatMul(x, w)", (300, 260)),
        ("y = Gemm<transB = 1>(x, w, b)", (260, 300)),
        ("t = Transpose(w) y = MatMul(x, t)", (260, 300)),
    ],
)
def test_large_matrices_are_rounded_to_8_bits(product, shape):
    model = parse(f"g (float[N, 300] x) => (float[N, 260] y) {{ {product} }}")
    w = normal(*shape)
    w[:40] = 0
    session, feed = (
        on(with_weights(model, w=w, b=normal(260) * 9), "weights=int8"),
        {"x": normal(3, 300, seed=1)},
    )
    assert 1e-4 < relative_error(session.run(None, feed)[0], stock(model).run(None, feed)[0]) < 2e-2
    assert "MatMulNBits" in ops_of(session)
    feed["x"][0, 0] = np.nan
    assert np.isnan(session.run(None, feed)[0][0]).all()


def test_a_decoder_may_have_narrow_weights_for_its_steps_alone():
    model = parse("g (float[B, S, 256] x) => (float[B, S, 256] y) { y = MatMul(x, w) }")
    transform(with_weights(model, w=normal(256, 256)), "onnxruntime:weights=int8-steps").save(
        "m.onnx"
    )
    session, feeds = Session("m.onnx", strict=True), [{"x": normal(2, n, 256)} for n in (5, 1)]
    prompt, step = (
        relative_error(session.run(None, f)[0], stock(model).run(None, f)[0]) for f in feeds
    )
    assert prompt < 1e-6 < 1e-4 < step < 2e-2


def test_fixed_shapes_fold_a_branch_that_could_not_be_loaded_at_them():
    model = parse("""g (float[N, M] x) => (float[N, M] y) <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}> {
        s = Shape(x) n = Gather(s, zero) c = Equal(n, one)
        y = If(c) <then_branch = t () => (float[N, M] a) { r = Squeeze(x, first) m = Neg(r) a = Unsqueeze(m, first) },
                   else_branch = e () => (float[N, M] b) { b = Abs(x) }> }""")
    session = on(model, "streamline=true")
    for rows in [2] * 10 + [1]:
        assert_same(session.run(None, feed := {"x": normal(rows, 3)}), stock(model).run(None, feed))
        session.settle()
    fixed = session.pieces[0].executables()[((2, 3),)].unguarded.recipe.model
    assert [node.op_type for node in onnx.load_from_string(fixed).graph.node] == ["Abs", "Identity"]


def test_an_unknown_choice_is_named():
    with pytest.raises(OnnxifiError, match="Choose from: f32, int8, int8-steps"):
        transform(parse(ATTENTION), "onnxruntime:weights=int3")


@pytest.mark.heavy
def test_fused_attention_takes_any_mask():
    session, path = on(corpus.path("minilm"), "streamline=true"), corpus.path("minilm")
    feed = {name: np.repeat(array[:, :20], 3, 0) for name, array in corpus.sample("minilm").items()}
    feed["attention_mask"][0, :5] = feed["attention_mask"][1, 15:] = feed["attention_mask"][
        2, ::3
    ] = 0
    assert relative_error(session.run(None, feed)[0], stock(path).run(None, feed)[0]) < 1e-5
    assert ("Attention" in ops_of(session), counts(session)) == (True, [(1, 0)])
    feed["attention_mask"][0, 9] = 2
    assert relative_error(session.run(None, feed)[0], stock(path).run(None, feed)[0]) < 1e-4
