"""Groups of nodes that a backend takes only as a whole."""

import random
from pathlib import Path

import pytest

from helpers import (
    Toy,
    X,
    assert_same,
    normal,
    parse,
    placed,
    reasons,
    stock,
    survives,
    with_weights,
)
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, load_backend, transform, verify
from planted import Fused

PICTURE = {"x": normal(1, 2, 3, 3)}


def picture(body, outputs="y"):
    ports = ", ".join(f"float[1, 2, 3, 3] {name}" for name in outputs)
    model = parse(f"g (float[1, 2, 3, 3] x) => ({ports}) {{ {body} }}")
    return with_weights(model, w=normal(2, 2, 1, 1))


@pytest.mark.parametrize(
    ("body", "outputs", "taken"),
    [
        ("[s] s = Sigmoid(x) [m] y = Mul(x, s)", "y", "sm"),
        ("[s] s = Sigmoid(x) [m] y = Mul(s, x)", "y", "sm"),
        ("[n] n = Neg(x) [s] s = Sigmoid(x) [m] y = Mul(n, s)", "y", ""),
        ("[s] s = Sigmoid(x) [m] y = Mul(x, s)", "ys", ""),
        ("[c] c = Conv(x, w) [r] r = Relu(c) [q] y = Relu(r)", "y", "cr"),
        ("[c] c = Conv(x, w) [r] r = Relu(c) [a] y = Add(c, r)", "y", "c"),
        ("[c] c = Conv(x, w) [s] s = Sigmoid(c) [m] y = Mul(c, s)", "y", "csm"),
    ],
)
def test_a_pattern_is_taken_whole_or_not_at_all(body, outputs, taken):
    part = survives(picture(body, outputs), Fused(), PICTURE, regions=bool(taken))
    assert placed(part) == [list(taken)] * bool(taken)


def test_a_part_that_is_held_back_costs_only_the_nodes_that_need_the_pattern():
    model = picture("[c] c = Conv(x, w) [r] y = Relu(c)")
    assert placed(transform(model, Fused(), deny="Relu")) == [["c"]]
    assert reasons(transform(model, Fused(), pin={"c": "fallback"}))["r"] == (
        "taken only in Relu(Conv(...))"
    )
    assert placed(transform(model, [Toy("Relu"), Fused()])) == [["c"], ["r"]]
    assert placed(transform(model, [Toy("Conv"), Fused()])) == [["c"]]


SWISHES = " ".join(
    f"[s{i}] s{i} = Sigmoid({a}) [m{i}] {b} = Mul({a}, s{i})"
    for i, (a, b) in enumerate(zip("xab", "aby", strict=True))
)


def test_a_capacity_never_divides_a_pattern():
    part = survives(picture(SWISHES), Fused(), PICTURE, regions=3, max_nodes=3)
    assert placed(part) == [["s0", "m0"], ["s1", "m1"], ["s2", "m2"]]


def test_the_search_for_a_fault_never_divides_a_pattern():
    class Faulty(Fused):
        refuses = True

        def compile(self, subgraph):
            run = super().compile(subgraph)
            if "m1" not in [node.name for node in subgraph.model.graph.node]:
                return run
            assert not self.refuses
            return lambda *inputs: [2 * y for y in run(*inputs)]

    part = transform(picture(SWISHES), backend := Faulty())
    with pytest.warns(OnnxifiWarning, match="accepted 'm1' .Mul. but"):
        assert placed(Session(part)) == [["s0", "m0"], ["s2", "m2"]]
    backend.refuses = False
    assert verify(part, PICTURE).culprits == ["s1", "m1"]


def test_a_profile_has_patterns_with_shared_inner_values():
    Path("npu.toml").write_text('ops = "Conv"\npatterns = "mul(c := conv(), sigmoid(c))"')
    body = "[c] c = Conv(x, w) [s] s = Sigmoid(c) [m] m = Mul(c, s) [t] t = Sigmoid(m) [n] y = Mul(m, t)"
    assert placed(survives(picture(body), "npu.toml", PICTURE, regions=1)) == [list("csm")]


@pytest.mark.parametrize("backend", [Fused(), "openvino"])
def test_a_profiles_pattern_holds_over_a_backend_that_can_compute_it(backend):
    Path("npu.toml").write_text('patterns = "Mul(a, Sigmoid(a))"')
    model = picture("[s] s = Sigmoid(x) [m] m = Mul(x, s) [t] y = Sigmoid(m)")
    assert placed(transform(model, load_backend(backend, "npu.toml"))) == [["s", "m"]]


def test_a_backend_may_name_the_nodes_that_it_refuses_in_a_region():
    class Naming(Toy):
        def why_not_region(self, subgraph):
            return {n.name: "no" * (n.op_type == "Abs") for n in subgraph.model.graph.node}

    model = picture("[a] a = Neg(x) [b] b = Abs(a) [c] y = Neg(b)")
    assert reasons(transform(model, Naming("Neg", "Abs"))) == {"b": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Mul(x, Sigmoid(x)", "never closed"),
        ("Relu(x)", "two ops"),
        ("Mul(x, Sigmod(x))", "Did you mean 'Sigmoid'"),
        ("x * Sigmoid(x)", "neither an op"),
        ("Relu(" * 400, "limit"),
    ],
)
def test_a_bad_pattern_is_named_with_its_cause(text, message):
    Path("npu.toml").write_text(f"patterns = ['{text}']")
    with pytest.raises(OnnxifiError, match=message):
        transform(picture("y = Relu(x)"), "npu.toml")


@pytest.mark.parametrize("seed", range(40))
def test_in_a_random_graph_exactly_the_private_swishes_are_taken(seed):
    rng, values, nodes = random.Random(seed), ["x"], {}
    for index in range(14):
        op = rng.choice(["Sigmoid", "Sigmoid", "Mul", "Mul", "Neg"])
        nodes[f"v{index}"] = op, rng.choices(values[-2:], k=1 + (op == "Mul"))
        values.append(f"v{index}")
    reads = [name for _, inputs in nodes.values() for name in inputs]
    expected = {
        name
        for product, (op, inputs) in nodes.items()
        for gate, other in ((inputs, inputs[::-1]) if op == "Mul" else ())
        if nodes.get(gate) == ("Sigmoid", [other]) and reads.count(gate) == 1
        for name in (gate, product)
    }
    body = " ".join(f"[{n}] {n} = {op}({', '.join(i)})" for n, (op, i) in nodes.items())
    outputs = ", ".join(f"float[4] {name}" for name in nodes if name not in reads)
    model = parse(f"g (float[4] x) => ({outputs}) {{ {body} }}")
    part = transform(model, Fused(), strict=True)
    assert {name for region in part.regions for name in region.nodes} == expected
    assert_same(Session(part).run(None, {"x": X}), stock(model).run(None, {"x": X}))
