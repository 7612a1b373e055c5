"""The kinds of graph that break partitioners. Relu and Add are supported, Tanh is not."""

import random

import numpy as np
import onnx
import pytest

from helpers import (
    Toy,
    X,
    assert_same,
    chain,
    normal,
    parse,
    placed,
    reasons,
    stock,
    survives,
    with_weights,
)
from onnxifi_py import Session, transform

BOTH = pytest.mark.parametrize(
    "backend", [lambda: "openvino", lambda: Toy("Relu", "Add")], ids=["openvino", "toy"]
)


def graph(body, outputs="float[4] y", inputs="float[4] x", weights="", **options):
    return parse(
        f"g ({inputs}) => ({outputs}) {f'<{weights}>' if weights else ''} {{ {body} }}", **options
    )


@BOTH
@pytest.mark.parametrize(
    ("body", "outputs", "regions"),
    [
        ("a = Relu(x) u = Tanh(a) y = Add(a, u)", "float[4] y", 2),
        (
            "a = Relu(x) b = Relu(x) u = Tanh(a) v = Tanh(b) y = Add(a, v) z = Add(b, u)",
            "float[4] y, float[4] z",
            2,
        ),
        (
            "a = Relu(x) u = Tanh(x) b = Relu(a) v = Tanh(u) y = Relu(b) z = Tanh(v)",
            "float[4] y, float[4] z",
            1,
        ),
        ("a = Relu(x) y = Add(a, a)", "float[4] a, float[4] y", 1),
        (
            "a = Relu(x) u = Tanh(a) b = Add(a, u) v = Tanh(b) c = Add(a, v) w = Tanh(c) y = Add(a, w)",
            "float[4] y",
            4,
        ),
        ("y = Relu(x) u = Tanh(y) unused = Relu(u)", "float[4] y", 2),
    ],
)
def test_cycles_and_outputs_in_any_node_order(backend, body, outputs, regions):
    model = graph(body, outputs)
    for seed in range(3):
        nodes = list(model.graph.node)
        random.Random(seed).shuffle(nodes)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        survives(model, backend(), regions=regions, deny=["Tanh"])


def test_a_split_with_an_unused_part():
    model = graph("a, b = Split<num_outputs=2>(x) y = Tanh(b)", "float[2] y")
    assert survives(model, "openvino", regions=1, deny=["Tanh"]).regions[0].outputs == ["b"]


@BOTH
@pytest.mark.parametrize("node_name", ["", "same", "region_0", '<b>"/../\n名'])
def test_awkward_names_do_not_clash(backend, node_name):
    model = chain("Relu", "Tanh", "Relu", "Relu")
    for node, name in zip(model.graph.node, ["region_0", "Relu_1", "a/'b' <i>é", "y"], strict=True):
        node.name, node.output[0] = node_name, name
    for before, node in zip(model.graph.node, model.graph.node[1:], strict=False):
        node.input[0] = before.output[0]
    part = transform(model, backend(), deny=["Tanh"], strict=True)
    assert len(set(reasons(part)).union(*placed(part))) == 4
    expected = [np.tanh(np.maximum(X, 0))]
    assert_same(Session(part).run(None, {"x": X}), expected)
    assert_same(stock(part.model).run(None, {"x": X}), expected)


def test_the_empty_name_is_not_a_value():
    model = graph(
        'a, "" = Dropout(x) u = Tanh(x) b = Clip(u, "", top) y = Add(a, b)',
        weights="float top = {0.5}",
    )
    survives(model, "openvino", regions=1, deny=["Tanh"])


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Dropout(z)", "float[4] y"),
        ("y = Max(z) w = Identity(x)", "float[4] y, float[4] w"),
        ("y = Identity(x) w = Identity(x)", "float[4] w, float[4] y"),
        ("s = Shape(x) y = Expand(z, s)", "float[4] y"),
        (
            "r = ReduceSum<keepdims=0>(x) q = Sigmoid(r) h = Mul(q, q) y = Dropout(z, h)",
            "float[4] y",
        ),
        ("y = Sub(z, x)", "float[4] y"),
    ],
)
def test_openvino_may_rename_reorder_or_drop_ports(body, outputs):
    model = graph(body, outputs, "float[4] x, float[4] z")
    survives(model, "openvino", {"x": X, "z": X * 3}, {"x": -X, "z": X}, regions=1)


def test_a_weight_read_by_twenty_regions_is_stored_once():
    steps = " ".join(f"a{i} = Add(v{i}, w) v{i + 1} = Tanh(a{i})" for i in range(20))
    model = graph(f"v0 = Tanh(x) {steps}", "float[10000] v20", "float[10000] x")
    weight = onnx.numpy_helper.from_array(normal(10000))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    toy = Toy("Add")
    part = survives(model, toy, {"x": normal(10000)}, regions=20)
    assert part.model.ByteSize() < 50_000
    assert part.regions[0].inputs == ["v0"]
    assert [tensor.name for tensor in toy.compiled[0].graph.initializer] == ["w"]


@BOTH
@pytest.mark.parametrize("size", [4, 1000])
def test_a_weight_listed_as_an_input_can_be_overridden(backend, size):
    model = with_weights(
        graph("y = Add(x, w)", f"float[{size}] y", f"float[{size}] x, float[{size}] w"),
        w=normal(size),
    )
    x = normal(size, seed=1)
    part = survives(model, backend(), {"x": x}, {"x": x, "w": x}, {"x": x}, regions=1)
    assert part.regions[0].inputs == ["x", "w"]


def test_an_overridden_shape_is_not_taken_for_a_constant():
    model = graph(
        "a = Reshape(x, s) y = Relu(a)",
        "float[?,?] y",
        "float[4] x, int64[2] s",
        "int64[2] s = {2,2}",
    )
    survives(model, Toy("Relu"), {"x": X}, {"x": X, "s": np.array([4, 1])}, regions=1)


@BOTH
def test_below_ir_4_such_a_weight_is_a_constant(backend):
    model = with_weights(
        graph("y = Add(x, w)", inputs="float[4] x, float[4] w", ir=3, opset=8), w=X
    )
    part = survives(model, backend(), regions=1)
    assert part.regions[0].inputs == [port.name for port in stock(part.model).get_inputs()] == ["x"]


def test_weight_only_nodes_make_no_region_and_reach_no_backend_that_lacks_them():
    model = graph(
        "a = Relu(w) b = Tanh(a) c = Relu(b) y = Add(x, c) z = Relu(a)", "float[4] y, float[4] z"
    )
    part = survives(with_weights(model, w=X), Toy("Relu", "Add"), regions=1)
    assert (placed(part), part.fallback) == ([["Add_1"]], [])


def test_sparse_initializers_are_kept():
    model = graph("a = Add(x, w) y = Tanh(a)")
    values, indices = (
        onnx.numpy_helper.from_array(a, "w") for a in (np.float32([5, 7]), np.array([1, 3]))
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    part = survives(model, "openvino", regions=1, deny=["Tanh"])
    assert part.model.graph.sparse_initializer == model.graph.sparse_initializer


@pytest.mark.heavy
def test_a_scikit_learn_pipeline_keeps_its_zipmap():
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier

    x = normal(40, 4)
    model = to_onnx(MLPClassifier((8,), solver="lbfgs", random_state=0).fit(x, x[:, 0] > 0), x)
    part = transform(model, strict=True)
    assert part.regions
    assert "ai.onnx.ml::ZipMap" in {left.op for left in part.fallback}
    labels, chances = stock(model).run(None, {"X": x})
    for session in (Session(part), stock(part.model)):
        ours = session.run(None, {"X": x})
        assert_same(ours[0], labels)
        assert ours[1] == [pytest.approx(row, abs=1e-5) for row in chances]
        assert session.get_outputs()[1].type == "seq(map(int64,tensor(float)))"


OTHER_VALUES = {
    "sequence": (
        "s = SequenceConstruct(a, a)",
        "t = SequenceInsert(s, u) y = ConcatFromSequence<axis=0>(t)",
    ),
    "optional": ("s = Optional(a)", "t = OptionalGetElement(s) y = Add(t, u)"),
    "string": ("s = Cast<to=8>(a)", "t = Cast<to=1>(s) y = Add(t, u)"),
    "bool": ("s = Less(a, x)", "y = Where(s, u, x)"),
    "scalar": ("s = ReduceSum<keepdims=0>(a)", "y = Add(s, u)"),
    "rank 10": (
        "k = Constant<value_ints=[1,1,1,1,1,1,1,1,2,2]>() s = Reshape(a, k)",
        "t = Flatten<axis=0>(s) r = Squeeze(t) y = Add(r, u)",
    ),
}


@pytest.mark.parametrize("kind", OTHER_VALUES)
def test_any_kind_of_value_can_lie_at_a_cut(kind):
    before, after = OTHER_VALUES[kind]
    model = graph(f"a = Relu(x) {before} u = Tanh(a) {after}", "float[?] y")
    ops = {node.op_type for node in model.graph.node}
    for left_out in ops - {"Constant"}:
        for backend in (Toy(*ops), "onnxruntime", "openvino"):
            part = transform(model, backend, deny=["Tanh", left_out], strict=True)
            assert part.regions or left_out == "Relu"
            expected = stock(model).run(None, {"x": X})
            assert_same(Session(part).run(None, {"x": X}), expected)
            assert_same(stock(part.model).run(None, {"x": X}), expected)


def test_a_sequence_stays_inside_one_region_of_a_backend_that_takes_only_arrays():
    model = graph(
        "[r] a = Relu(x) [c] s = SequenceConstruct(a) u = Tanh(a) "
        "[i] t = SequenceInsert(s, u) [j] y = ConcatFromSequence<axis=0>(t)",
        "float[8] y",
    )
    ops = ("Relu", "SequenceConstruct", "SequenceInsert")
    assert placed(survives(model, Toy(*ops, "ConcatFromSequence"), regions=2)) == [
        ["r"],
        ["c", "i", "j"],
    ]
    assert "not a tensor at a cut" in reasons(survives(model, Toy(*ops), regions=1))["c"]


@BOTH
def test_the_rank_after_a_contrib_op_is_recovered(backend):
    model = graph("a = com.microsoft.Gelu(x) b = Relu(a) y = Tanh(b)", domains=["com.microsoft"])
    survives(model, backend(), regions=1, deny=["Gelu", "Tanh"])


@BOTH
def test_a_value_of_unknown_type_may_pass_between_fallback_pieces(backend):
    model = graph(
        """a = com.microsoft.MurmurHash3<positive=0>(k) u = Tanh(x) b = Relu(u) f = Cast<to=1>(a)
        y = Mul(b, f)""",
        inputs="float[4] x, int32[4] k",
        domains=["com.microsoft"],
    )
    survives(
        model,
        backend(),
        {"x": X, "k": np.int32([1, 2, 3, 4])},
        regions=1,
        deny=["Tanh", "Mul", "Cast"],
    )


@BOTH
def test_a_rank_that_changes_between_runs(backend):
    model = graph(
        "[r] a = Relu(x) b = Reshape(a, s) [stays] c = Relu(b) d = Tanh(c) y = ReduceSum<keepdims=0>(d)",
        "float y",
        "float[4] x, int64[R] s",
    )
    feeds = [{"x": X, "s": np.array(shape)} for shape in ([4], [2, 2])]
    assert "rank" in reasons(survives(model, backend(), *feeds, regions=1, deny=["Tanh"]))["stays"]


def test_changing_lengths_compile_once_and_stale_shapes_are_not_believed():
    model = chain("Relu", "Tanh", "Relu", shape="N")
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(n, 1, [1]) for n in ("v0", "v1")
    )
    toy = Toy("Relu")
    session = Session(transform(model, toy, strict=True))
    for length in (16, 10, 16, 0):
        x = normal(length)
        assert_same(session.run(None, {"x": x}), [np.tanh(np.maximum(x, 0))])
    assert (len(toy.compiled), toy.calls) == (2, 8)


def test_no_detections():
    model = graph(
        """s = Sigmoid(scores) keep = NonMaxSuppression(boxes, s, most, iou, least)
        i = Gather<axis=1>(keep, two) b = Gather<axis=1>(boxes, i) m = MatMul(b, w) y = Relu(m)""",
        "float[1,?,3] y",
        "float[1,5,4] boxes, float[1,1,5] scores",
        "int64[1] most = {5}, float[1] iou = {0.5}, float[1] least = {0.5}, int64 two = {2}",
    )
    feeds = [{"boxes": normal(1, 5, 4), "scores": normal(1, 1, 5) + shift} for shift in (-9, 9, -9)]
    survives(with_weights(model, w=normal(4, 3)), "openvino", *feeds, regions=2, declined=2)


@pytest.mark.parametrize("backend", ["openvino", Toy("Relu", "Sub", "RandomUniform")], ids=str)
def test_a_random_value_is_drawn_once_in_each_run(backend):
    model = graph(
        "r = RandomUniform<shape=[4]>() a = Relu(r) t = Tanh(a) m = Max(t, a) y = Sub(m, r)",
        "float[4] y, float[4] a",
    )
    part = transform(model, backend, deny=["Tanh"], strict=True)
    for session in (Session(part), stock(part.model)):
        (zero, first), (_, second) = session.run(None, {"x": X}), session.run(None, {"x": X})
        assert not zero.any()
        assert (first != second).any()
    assert len(part.regions) == 2


def quantised(tail):
    model = graph(
        f"""[q] q = QuantizeLinear(x, s, z) [dq] d = DequantizeLinear(q, s, z)
        w = DequantizeLinear(wq, s) [bias] b = DequantizeLinear(bq, s2) [conv] c = Conv(d, w, b)
        [requantize] r = QuantizeLinear(c, s, z) [out] o = DequantizeLinear(r, s, z) {tail}""",
        "float[1,1,4] y",
        "float[1,1,4] x",
        "float s = {0.125}, float s2 = {0.015625}, uint8 z = {128}, int8[1,1,1] wq = {16}, int32[1] bq = {64}",
    )
    return model, {"x": X[None, None]}


QDQ = ("QuantizeLinear", "DequantizeLinear")


def test_a_quantised_unit_stays_whole():
    model, feed = quantised("y = Tanh(o)")
    toy = Toy(*QDQ, "Conv")
    assert placed(survives(model, toy, feed, regions=1)) == [
        ["q", "dq", "conv", "requantize", "out"]
    ]
    assert [node.op_type for node in toy.compiled[0].graph.node].count("DequantizeLinear") == 4
    assert set(reasons(survives(model, Toy(*QDQ), feed, regions=2))) == {
        "dq",
        "conv",
        "requantize",
        "Tanh_1",
    }


def test_a_unit_stays_behind_whole_if_only_its_bias_is_refused():
    class NoInt32(Toy):
        def why_unsupported(self, node):
            return "int32" if node.name == "bias" else None

    model, feed = quantised("y = Tanh(o)")
    assert "unit" in reasons(survives(model, NoInt32(*QDQ, "Conv"), feed, regions=2))["conv"]


def test_a_dequantizer_shared_with_an_unsupported_node_does_not_hold_the_unit_back():
    model, feed = quantised(
        "t = Tanh(d) tq = QuantizeLinear(t, s, z) td = DequantizeLinear(tq, s, z) y = Max(o, td)"
    )
    toy = Toy(*QDQ, "Conv")
    part = survives(model, toy, feed, regions=2)
    assert {"dq", "conv", "requantize"} <= set(part.regions[0].nodes)
    assert "d" not in part.regions[0].outputs


def test_long_chains_and_ladders_need_no_recursion_and_no_search_of_paths():
    survives(chain(*["Relu"] * 5000), Toy("Relu"), regions=1)
    rungs = " ".join(
        f"v{i + 2} = {'Max' if i % 10 == 5 else 'Add'}(v{i}, v{i + 1})" for i in range(30)
    )
    survives(
        graph(f"v0 = Relu(x) v1 = Relu(x) {rungs}", "float[4] v31"), Toy("Relu", "Add"), regions=4
    )
