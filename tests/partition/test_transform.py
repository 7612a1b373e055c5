import json

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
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
    survives,
    with_weights,
)
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, transform


def test_every_node_is_in_one_region_or_has_a_reason():
    part = survives(
        chain("Relu", "Neg", "Tanh", "Abs", "Relu"),
        Toy("Relu", "Neg", "Abs"),
        regions=2,
        deny=["abs"],
    )
    assert placed(part) == [["n0", "n1"], ["n4"]]
    assert reasons(part) == {"n2": "not among the backend's ops", "n3": "denied"}
    assert [(r.backend, r.inputs, r.outputs) for r in part.regions] == [
        ("toy", ["x"], ["v1"]),
        ("toy", ["v3"], ["y"]),
    ]
    assert json.loads(json.dumps(part.to_dict()))["fallback"][1]["op"] == "Abs"


def test_a_backend_sees_types_shapes_and_constants_and_gives_its_own_reason():
    class Picky(Toy):
        def why_unsupported(self, node):
            other = node.inputs[1]
            if other.const_value is None:
                return f"{other.dtype.name} {list(other.shape)} varies"
            return None if other.const_value.numpy().max() < 0 else "positive"

    model = parse("""g (float[4] x) => (float[4] y) <float w = {2}> {
        m = Neg(w)  [a] a = Add(x, m)  [b] b = Add(a, w)  [c] y = Add(b, x) }""")
    part = survives(model, Picky("Add"), regions=1)
    assert reasons(part) == {"b": "positive", "c": "FLOAT [4] varies"}


def test_a_backend_that_fails_when_asked_is_reported_once():
    class Broken(Toy):
        def why_unsupported(self, node):
            raise KeyError("oops")

    with pytest.warns(OnnxifiWarning, match="oops") as caught:
        assert not transform(chain("Relu", "Relu"), Broken("Relu")).regions
    assert len(caught) == 1
    with pytest.raises(OnnxifiError, match="oops"):
        transform(chain("Relu"), Broken("Relu"), strict=True)


def test_a_refused_region_loses_only_the_nodes_at_fault():
    class Reviewer(Toy):
        def why_not_region(self, subgraph):
            return "no n2" if any(n.name == "n2" for n in subgraph.model.graph.node) else None

    part = survives(chain(*["Relu"] * 5), Reviewer("Relu"), regions=2)
    assert reasons(part) == {"n2": "no n2"}


def test_later_backends_take_what_earlier_ones_leave():
    first, second = Toy("Relu"), Toy("Relu", "Neg")
    second.name = "second"
    part = survives(chain("Neg", "Relu", "Neg", "Tanh"), [first, second], regions=3)
    assert [(r.backend, r.nodes) for r in part.regions] == [
        ("second", ["n0"]),
        ("toy", ["n1"]),
        ("second", ["n2"]),
    ]


@pytest.mark.parametrize(
    "form", [lambda m: m.graph, ir.from_proto, lambda m: m.SerializeToString()]
)
def test_a_model_may_come_in_any_form(form):
    part = transform(form(chain("Relu", "Neg")), Toy("Relu"))
    assert placed(part) == [["n0"]]
    assert_same(Session(part).run(None, {"x": X}), [-np.maximum(X, 0)])


def test_a_bare_graph_gets_an_opset_that_its_nodes_fit():
    old = parse("g (float[4] x) => (float[1,4] y) { y = Unsqueeze<axes=[0]>(x) }", opset=11)
    assert_same(Session(transform(old.graph)).run(None, {"x": X}), [X[None]])


def test_the_callers_ir_model_is_not_changed():
    model = ir.from_proto(
        with_weights(parse("g (float[N] x) => (y) { a = Add(x, w) y = Neg(a) }"), w=normal(400))
    )
    before = ir.to_proto(model)
    assert transform(model, Toy("Add")).model.functions
    assert ir.to_proto(model) == before


@pytest.mark.heavy
def test_the_same_input_gives_the_same_bytes():
    from helpers import python

    onnx.save(
        with_weights(
            parse("""g (float[400] x) => (float[400] y) {
        a = Add(x, u) b = Mul(x, v) c = Tanh(a) d = Sum(c, b, w, u) y = Neg(d) }"""),
            u=normal(400),
            v=normal(400),
            w=normal(400),
        ),
        "m.onnx",
    )
    code = "import onnxifi_py as o; print(o.transform('m.onnx', deny='Tanh').model.SerializeToString())"
    runs = [python(code, PYTHONHASHSEED=seed).out for seed in "12"]
    assert runs[0] == runs[1]
    assert "onnxifi.backend" in runs[0]


def test_partitioning_again_starts_from_the_original_graph():
    model = parse("""g (float[4] x) => (float[4] y) { [k] k = Constant<value=float{2}>()
        [a] a = Mul(x, k) [b] b = Tanh(a) [c] y = Mul(b, k) }""")
    once = transform(model, Toy("Mul")).model
    again = survives(once, Toy("Mul", "Tanh"), regions=1)
    assert placed(again) == [["a", "b", "c"]]
    assert [node.name for node in again.model.functions[0].node] == ["k", "a", "b", "c"]


def test_offload_nodes_are_undone_by_onnxs_own_inliner():
    part = transform(chain("Relu", "Tanh", "Neg"), Toy("Relu", "Neg"))
    assert [node.domain for node in part.model.graph.node] == ["onnxifi", "", "onnxifi"]
    assert {value.name for value in part.model.graph.value_info} == {"v0", "v1"}
    inlined = onnx.inliner.inline_local_functions(part.model)
    assert [node.op_type for node in inlined.graph.node] == ["Relu", "Tanh", "Neg"]


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_stock_onnxruntime_survives_its_own_layer_norms_in_a_function(op):
    model = parse(
        f"g (float[4] x) => (float[4] y) <float[4] s = {{1,2,3,4}}> {{ y = {op}(x, s) }}", opset=13
    )
    survives(model, Toy(op), regions=1)


def test_stock_onnxruntime_loads_an_op_that_it_expands_with_default_attributes():
    model = parse("g (float[1,2,2,2] x) => (float[1,2,2,2] y) { y = MeanVarianceNormalization(x) }")
    survives(model, "openvino", {"x": normal(1, 2, 2, 2)}, regions=1)


def test_past_the_checkers_limit_the_smallest_regions_stay_behind(monkeypatch):
    monkeypatch.setattr("onnxifi_py.partition.planner.MAX_FUNCTIONS", 2)
    model = chain("Relu", "Relu", "Neg", "Relu", "Neg", "Relu", "Relu")
    assert "at most 2 regions" in reasons(survives(model, Toy("Relu"), regions=2))["n3"]


def test_flops_and_bytes_are_what_a_person_would_count():
    model = parse("g (float[8,16] x) => (float[8,32] y) { a = MatMul(x, w) y = Tanh(a) }")
    totals = transform(with_weights(model, w=normal(16, 32)), Toy("MatMul")).totals
    assert (totals.flops_offloaded, totals.flops) == (2 * 8 * 16 * 32, 2 * 8 * 16 * 32 + 8 * 32)
    assert totals.bytes_crossing == 8 * 32 * 4


def test_metadata_doc_strings_and_the_order_of_ports_survive():
    model = parse(
        "g (float[4] z, float[4] x) => (float[4] y, float[4] a) { a = Relu(x) y = Sub(a, z) }"
    )
    model.doc_string, model.graph.doc_string, model.producer_name = "about", "graph", "me"
    model.graph.node[0].doc_string = model.graph.input[0].doc_string = "note"
    model.graph.node[0].metadata_props.add(key="line", value="7")
    model.metadata_props.add(key="labels", value="cat,dog")
    model.training_info.add().algorithm.name = "step"
    saved = transform(model, Toy("Relu")).model
    assert saved.functions[0].node[0].doc_string == "note"
    assert saved.functions[0].node[0].metadata_props == model.graph.node[0].metadata_props
    for field in ("doc_string", "producer_name", "metadata_props", "training_info"):
        assert getattr(saved, field) == getattr(model, field)
    for field in ("doc_string", "input", "output"):
        assert getattr(saved.graph, field) == getattr(model.graph, field)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[p] a = Add(x, y) [q] y = Relu(a)", "cycle, 'p' -> 'q' -> 'p'"),
        ("[p] y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "reads 'ghost'"),
        ("a = Relu(x)", "output 'y'"),
        ("y = Relu(x) y = Neg(x)", "defined twice"),
    ],
)
def test_an_invalid_graph_is_named_as_such(body, message):
    with pytest.raises(OnnxifiError, match=message):
        transform(parse(f"g (float[4] x) => (float[4] y) {{ {body} }}"), Toy("Relu"))


def function_tower(height, calls):
    """Each function calls the one below it so many times."""
    text = "g (float[4] x) => (float[4] y) { y = local.f0(x) }"
    for level in range(height):
        callee = f"local.f{level + 1}" if level + 1 < height else "Relu"
        body = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls))
        text += f'<domain: "local", opset_import: ["": 21, "local": 1]> f{level} (v0) => (v{calls}) {{ {body} }}'
    return parse(text, domains=["local"])


def test_models_past_the_limits_are_refused_without_being_built():
    with pytest.raises(OnnxifiError, match="over 2,000,000 nodes"):
        transform(function_tower(12, 10), Toy("Relu"))
    with pytest.raises(OnnxifiError, match="over 30 deep"):
        transform(function_tower(40, 1), Toy("Relu"))
    survives(function_tower(25, 1), Toy("Relu"), regions=1)
