"""Drafting, rewriting and asking about regions, until the cut is stable."""

import random

import numpy as np
import onnx_ir as ir
import pytest

from helpers import Toy, X, chain, parse, placed, reasons, survives
from onnxifi_py import OnnxifiWarning, Refusal, Rewrite, Session, transform


class Provider(Toy):
    """Like onnxruntime's providers, it lists every op, and tells the truth only about regions."""

    def __init__(self, *lacking, names_them=True):
        super().__init__(*"Abs Add HardSigmoid HardSwish Max Mul Neg Relu Tanh".split())
        self.lacking, self.names_them, self.asked = lacking, names_them, 0

    def why_not_region(self, subgraph):
        self.asked += 1
        found = {
            n.name: "no kernel" for n in subgraph.model.graph.node if n.op_type in self.lacking
        }
        return found if self.names_them else found and "no kernel"


BY_MAX = Rewrite("by-max", ["Abs"], lambda n, t: t("Max", n.inputs[0], t("Neg", n.inputs[0])))
BY_RELU = Rewrite(
    "by-relu",
    ["Abs"],
    lambda n, t: t("Add", t("Relu", n.inputs[0]), t("Relu", t("Neg", n.inputs[0]))),
)


@pytest.mark.parametrize("names_them", [True, False])
@pytest.mark.parametrize(
    ("lacking", "regions", "used"),
    [(["Abs"], 1, ["by-max"]), (["Abs", "Max"], 1, ["by-relu"]), (["Abs", "Max", "Relu"], 2, [])],
)
def test_a_node_refused_in_its_region_is_rewritten_if_that_helps(
    lacking, regions, used, names_them
):
    backend = Provider(*lacking, names_them=names_them)
    part = survives(
        chain("Tanh", "Abs", "Tanh"), backend, regions=regions, rewrites=[BY_MAX, BY_RELU]
    )
    assert [each.rewrite for each in part.rewrites] == used
    assert reasons(part) == ({} if used else {"n1": "no kernel"})


def test_a_refusal_that_a_rewrite_caused_does_not_outlive_it():
    class Small(Toy):
        def why_not_region(self, subgraph):
            return "too large" if len(subgraph.members) > 3 else None

    part = transform(chain("Neg", "HardSwish", "Relu"), Small("Neg", "Relu", "HardSigmoid", "Mul"))
    assert placed(part) in ([["n0"], ["n2"]], [["n0", "n1/HardSigmoid", "n1"]])


def test_the_search_ends_with_a_rewrite_that_is_never_the_same_twice():
    def write(node, tape, numbers=iter(range(20))):  # noqa: B008
        sign = tape("Cast", tape.constant(-1, gives=f"minus{next(numbers)}"), to=1)
        return tape("Max", node.inputs[0], tape("Mul", node.inputs[0], sign))

    (backend := Provider("Abs", "Cast")).ops.add("Cast")
    survives(
        chain("Tanh", "Abs", "Tanh"), backend, regions=1, rewrites=[Rewrite("abs", ["Abs"], write)]
    )


@pytest.mark.filterwarnings("ignore:Backend .* cannot compile that")
@pytest.mark.parametrize("backend", ["openvino", Toy("Add", "Abs")], ids=str)
def test_a_constant_that_cannot_be_computed_harms_only_its_branch(backend):
    model = parse("""g (float[4] x, bool c) => (float[4] y) <float[2] w = {1, 2}, int64[1] i = {7}> {
        y = If(c) <then_branch = t () => (float[4] r) { k = Gather(w, i) r = Add(x, k) },
                   else_branch = e () => (float[4] s) { s = Abs(x) }> }""")
    session = Session(transform(model, backend, deny="Gather"))
    np.testing.assert_array_equal(session.run(None, {"x": X, "c": np.array(False)})[0], abs(X))
    assert [region["runs"] for region in session.stats()["regions"]] == [1]


def test_a_model_that_is_taken_whole_costs_one_question():
    transform(chain("Tanh", "Abs"), backend := Provider())
    assert backend.asked == 1


@pytest.mark.parametrize("seed", range(20))
def test_rewrites_never_cost_a_region_and_no_region_holds_a_refused_op(seed):
    draw = random.Random(seed)
    model = chain(*draw.choices(["Abs", "HardSwish", "Neg", "Relu", "Tanh"], k=12))
    lacking = draw.sample(["Abs", "HardSigmoid", "HardSwish", "Max", "Mul", "Neg", "Relu"], 3)
    backend, options = Provider(*lacking, names_them=seed % 2), {"rewrites": [BY_MAX, BY_RELU]}
    regions = len(transform(model, backend, **options).regions)
    assert regions <= max(1, len(transform(model, backend, no_rewrite="all").regions))
    survives(model, backend, regions=regions, **options)
    assert not {n.op_type for each in backend.compiled for n in each.graph.node} & {*lacking}


class Choosy(Toy):
    def __init__(self, refused):
        super().__init__("Cast", "Neg", "Abs")
        self.refused = refused

    def why_not_at_cut(self, value):
        return "a tensor that it cannot move" if self.refused in (value.dtype, value.name) else None


CASTS = """g (float[4] x) => (float[4] y) {
    [a] a = Abs(x) [b] b = Cast<to=2>(a) [c] c = Sign(b) [d] d = Cast<to=1>(c) [e] y = Neg(d) }"""


@pytest.mark.parametrize(
    ("refused", "regions"),
    [
        (None, [["a", "b"], ["d", "e"]]),
        (ir.DataType.UINT8, [["a"], ["e"]]),
        (ir.DataType.FLOAT, []),
        ("x", [["b"], ["d", "e"]]),
        ("a", [["a", "b"], ["d", "e"]]),
    ],
)
def test_a_backend_can_refuse_any_value_at_a_cut(refused, regions):
    part = survives(parse(CASTS), Choosy(refused), regions=len(regions))
    assert placed(part) == regions
    for left in (left for left in part.fallback if left.node != "c"):
        assert (left.code, left.reason) == (
            "tied",
            "would put a tensor that it cannot move at a cut",
        )


def test_what_is_left_after_a_failed_compile_has_no_refused_value_at_a_cut():
    class Failing(Choosy):
        def compile(self, subgraph):
            assert "Sign" not in subgraph.ops
            return super().compile(subgraph)

    (backend := Failing(ir.DataType.UINT8)).ops.add("Sign")
    with pytest.warns(OnnxifiWarning, match="cannot compile"):
        session = Session(transform(parse(CASTS), backend))
    assert placed(session) == [["a"], ["e"]]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], [-1, 0, 0, -1])


@pytest.mark.parametrize(
    ("answer", "code", "is_hinted"),
    [
        ("nur feste Maße", "declined", True),
        (Refusal("nur feste Maße", "open-shape"), "open-shape", True),
        (Refusal("a dynamic shape", "limit"), "limit", False),
    ],
)
def test_the_hint_at_fixed_shapes_follows_the_code_and_not_the_words(answer, code, is_hinted):
    class Static(Toy):
        def why_unsupported(self, node):
            return None if node.inputs[0].shape.is_static() else answer

    part = transform(chain("Neg", "Tanh", "Abs", shape="N"), Static("Neg", "Abs"), deny="Abs")
    assert [left["code"] for left in part.to_dict()["fallback"]] == [code, "not-listed", "denied"]
    assert bool(part.shape_hint) == is_hinted


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="Did you mean 'min_nodes'"):
        transform(chain("Neg"), min_node=2)
