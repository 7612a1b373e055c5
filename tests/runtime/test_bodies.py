"""Regions inside If, Loop, Scan and local functions."""

import numpy as np
import onnx
import pytest

from helpers import Toy, X, normal, parse, placed, reasons, survives, with_weights

EITHER = [{"x": X, "c": np.array(flag)} for flag in (True, False)]


def branch(name, body, result):
    return f"{name}_branch = {name} () => (float[4] {result}) {{ {body} }}"


def if_(result, then, otherwise):
    return f"[{result}] {result} = If(c) <{branch('then', *then)}, {branch('else', *otherwise)}>"


def with_condition(body):
    return parse(f"g (float[4] x, bool c) => (float[4] y) {{ {body} }}")


def test_a_value_read_only_inside_a_branch_is_an_edge():
    model = with_condition(
        f"a = Relu(x) {if_('i', ('t = Tanh(a)', 't'), ('t = Tanh(x)', 't'))} y = Relu(i)"
    )
    survives(model, Toy("Relu"), *EITHER, regions=2)


@pytest.mark.parametrize("backend", ["openvino", Toy("Add")], ids=str)
def test_a_value_and_a_weight_are_read_three_ifs_down(backend):
    inner = ("[deep] t0 = Add(a, w)", "t0")
    for depth in (1, 2):
        inner = (if_(f"t{depth}", inner, ("e = Tanh(x)", "e")), f"t{depth}")
    model = with_condition(f"a = Tanh(x) {if_('y', inner, ('e = Tanh(a)', 'e'))}")
    part = survives(with_weights(model, w=X), backend, *EITHER, regions=1, deny=["Tanh"])
    assert placed(part) == [["deep"]]


def test_a_branch_with_no_nodes():
    model = with_condition(if_("y", ("t = Relu(x)", "t"), ("", "w")))
    model.graph.node[0].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(X * 2, "w"))
    survives(model, Toy("Relu"), *EITHER, regions=1)


def test_large_weights_in_branches_keep_apart_though_they_share_a_name():
    model = with_condition(if_("y", *[("m = MatMul(x, w) t = MatMul(w, m)", "t")] * 2))
    for seed, attribute in enumerate(model.graph.node[0].attribute):
        attribute.g.initializer.append(
            onnx.numpy_helper.from_array(normal(4, 100, seed=seed) / 9, "w")
        )
    survives(model, "openvino", *EITHER, regions=2)


def test_an_if_goes_whole_only_with_all_that_is_in_it():
    model = with_condition(if_("y", ("[r] t = Relu(x)", "t"), ("[n] t = Neg(x)", "t")))
    assert placed(survives(model, Toy("If", "Relu", "Neg"), *EITHER, regions=1)) == [
        ["y", "r", "n"]
    ]
    toy = Toy("If", "Relu", "Neg")
    part = survives(model, toy, *EITHER, regions=1, deny=["Neg"])
    assert (placed(part), set(reasons(part))) == ([["r"]], {"y", "n"})
    assert toy.calls == 2


LOOP = """g (float[4] x, int64 n, bool c) => (float[4] y, float[?,4] rows) <float limit = {{40}}> {{
    y, rows = Loop({}, x) <body = b (int64 i, bool go, float[4] s) => (bool more, float[4] t, float[4] row) {{
        f = Cast<to=1>(i) a = Add(s, f) r = Relu(x) t = Add(a, r) row = Tanh(t)
        total = ReduceSum<keepdims=0>(t) more = Less(total, limit) }}> }}"""


@pytest.mark.parametrize("controls", ["n, c", '"", c', 'n, ""'])
@pytest.mark.parametrize("backend", ["openvino", Toy("Add", "Relu")], ids=str)
def test_a_loop_ends_as_on_onnxruntime_even_with_no_trips(controls, backend):
    feeds = [
        {"x": X, "n": np.array(n), "c": np.array(c)}
        for n, c in [(3, True), (0, True), (3, False), (50, True)]
    ]
    survives(parse(LOOP.format(controls)), backend, *feeds, regions=1, deny=["Tanh"])


def test_a_loops_state_may_grow():
    model = parse("""g (float[4] x) => (float[?] y) <int64 n = {3}, bool c = {1}> {
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[4] s) => (bool more, float[?] t) {
            more = Identity(go) j = Concat<axis=0>(s, x) t = Relu(j) }> }""")
    survives(model, "openvino", regions=1)


@pytest.mark.parametrize(
    "settings",
    [
        "",
        ", scan_input_axes = [1], scan_output_axes = [-1]",
        ", scan_input_directions = [1], scan_output_directions = [1]",
    ],
)
def test_scan(settings):
    model = parse(f"""g (float[4] x, float[4,4] items) => (float[4] y, float[4,4] rows) {{
        y, rows = Scan(x, items) <num_scan_inputs = 1{settings},
            body = b (float[4] s, float[4] item) => (float[4] t, float[4] row) {{
                a = Add(s, item) t = Tanh(a) row = Add(t, x) }}> }}""")
    survives(model, Toy("Add"), {"x": X, "items": normal(4, 4)}, regions=2)


FUNCTIONS = """g (float[4] x) => (float[4] y) <float top = {0.25}> {
        a = local.Outer<slope = 0.5>(x) b = local.Outer(a, top) y = local.Inner(b) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope: float = 0.125> (x, top) => (y) {
        a = local.Inner<alpha: float = @slope>(x) b = Tanh(a) y = Clip(b, "", top) }
    <domain: "local", opset_import: ["": 21]>
    Inner <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""


def test_the_cut_goes_inside_local_functions():
    part = survives(parse(FUNCTIONS, domains=["local"]), Toy("LeakyRelu", "Clip"), regions=3)
    assert [left.op for left in part.fallback] == ["Tanh", "Tanh"]


def test_a_backend_that_claims_a_function_gets_the_call():
    toy = Toy("local::Inner")
    survives(parse(FUNCTIONS, domains=["local"]), toy, regions=3)
    assert {node.op_type for model in toy.compiled for node in model.graph.node} == {"Inner"}
    survives(parse(FUNCTIONS, domains=["local"]), toy, regions=0, deny=["LeakyRelu"])
