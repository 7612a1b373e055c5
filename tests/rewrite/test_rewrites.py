"""Rewrites, opset conversion and fixed shapes remove cuts and keep the answers."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import corpus
from helpers import (
    Toy,
    X,
    assert_same,
    chain,
    normal,
    parse,
    reasons,
    relative_error,
    stock,
    survives,
    with_weights,
)
from onnxifi_py import OnnxifiError, Rewrite, Session, transform

BASIC = "Relu Neg Add Sub Mul Div Sqrt Erf Tanh Sigmoid HardSigmoid ReduceMean Slice Concat MatMul Transpose".split()
FEED = {"x": normal(2, 3, 4)}


def sandwich(middle, opset=20, shape="2,3,4"):
    """The middle reads a and gives b."""
    model = parse(
        f"g (float[{shape}] x) => (y) {{ a = Neg(x) [middle] {middle} y = Neg(b) }}",
        opset,
        domains=["com.microsoft"],
    )
    arrays = {
        "w": normal(4, seed=1),
        "v": normal(4, seed=2),
        "k": normal(3, 3, 1),
        "square": normal(4, 4),
    }
    numbers = {"pads": [0, 1, 3, 0, 2, 0], "sizes": [1, 3], "last": -1, "second": [1]}
    return with_weights(
        model, **arrays, **{name: np.array(value) for name, value in numbers.items()}
    )


@pytest.mark.parametrize(
    ("rewrite", "middle", "opset", "extra"),
    [
        ("activation", "b = HardSwish(a)", 20, ""),
        ("activation", "b = Gelu(a)", 20, ""),
        ("activation", 'b = Gelu<approximate="tanh">(a)', 20, "Pow"),
        ("definition", "b = Softmax(a)", 13, "ReduceMax ReduceSum Exp"),
        ("activation", "b = LeakyRelu(a)", 20, "Less Where"),
        ("layer-norm", "b = LayerNormalization<axis=1, epsilon=0.1>(a, w, v)", 17, ""),
        ("layer-norm", "b = LayerNormalization(a, w)", 20, ""),
        ("layer-norm", "b = SimplifiedLayerNormalization(a, w)", 13, ""),
        ("reflect-pad", 'b = Pad<mode="reflect">(a, pads)', 20, ""),
        ("reflect-pad", 'b = Pad<mode="edge", pads=[0,1,3,1,2,0]>(a)', 9, ""),
        ("split", "c, b = Split<axis=-1>(a, sizes)", 20, ""),
        ("split", "c, b = Split<axis=1, num_outputs=2>(a)", 20, ""),
        ("split", "c, b = Split<axis=2, split=[1,3]>(a)", 11, ""),
        ("scalar-gather", "b = Gather<axis=1>(a, last)", 20, "Squeeze"),
        ("scalar-gather", "b = Gather<axis=-1>(a, last)", 11, "Reshape"),
        ("scalar-gather", "b = Gather(a, second)", 20, ""),
        ("sum", "b = Sum(a, w, a)", 20, ""),
        ("unfuse", "b = com.microsoft.Gelu(a)", 13, ""),
        ("unfuse", "b = com.microsoft.BiasGelu(a, w)", 13, ""),
        ("unfuse", "b = com.microsoft.FastGelu(a, w)", 13, ""),
        ("unfuse", "b = com.microsoft.QuickGelu<alpha=1.5>(a)", 13, ""),
        ("unfuse", "b = com.microsoft.SkipLayerNormalization(a, x, w, v, w)", 13, ""),
        (
            "unfuse",
            'c, "", "", b = com.microsoft.SkipSimplifiedLayerNormalization(a, a, w, v)',
            20,
            "",
        ),
        ("unfuse", "b = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(a, square)", 13, ""),
        (
            "unfuse",
            'b = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0]>(a, k)',
            13,
            "Conv Clip",
        ),
    ],
)
def test_a_rewrite_joins_two_regions_and_can_be_switched_off(rewrite, middle, opset, extra):
    model, toy = sandwich(middle, opset), Toy(*BASIC, *extra.split())
    part = survives(model, toy, FEED, regions=1)
    assert [(applied.rewrite, applied.nodes) for applied in part.rewrites] == [
        (rewrite, ["middle"])
    ]
    assert not part.fallback
    assert not transform(model, toy, no_rewrite="all").rewrites
    assert rewrite not in [
        applied.rewrite for applied in transform(model, toy, no_rewrite=[rewrite]).rewrites
    ]


def test_only_where_it_costs_no_region():
    model = chain("Softsign", "Relu", "HardSwish", "Relu", "Sin", "Elu", "Sin", "Relu")
    part = survives(model, Toy(*BASIC, "Exp", "Min"), regions=2)
    assert [applied.nodes for applied in part.rewrites] == [["n0"], ["n2"]]


def test_a_product_is_worth_a_region_of_its_own():
    fused = 'c = Sin(a) d = com.microsoft.FusedConv<activation="Relu">(c, k) b = Sin(d)'
    part = survives(sandwich(fused), Toy("Neg", "Conv", "Relu"), FEED, regions=3)
    assert [left.op for left in part.fallback] == ["Sin", "Sin"]
    assert survives(chain("HardSwish"), Toy(*BASIC), regions=1).totals.share == 1


def test_rewrites_serve_a_later_backend_too():
    (second := Toy("HardSigmoid", "Mul")).name = "second"
    part = survives(chain("HardSwish"), [Toy("Mul"), second], regions=1)
    assert (part.regions[0].backend, part.fallback) == ("second", [])


@pytest.mark.parametrize(
    "options", [{"deny": ["HardSwish"]}, {"deny": ["Mul"]}, {"pin": {"n1": "fallback"}}]
)
def test_what_the_user_keeps_behind_is_not_got_around(options):
    assert not survives(
        chain("Neg", "HardSwish", "Neg"), Toy(*BASIC), regions=2, **options
    ).rewrites


def test_users_and_backends_bring_their_own():
    absolute = Rewrite(
        "abs",
        ["Abs"],
        lambda node, tape: tape("Max", node.inputs[0], tape("Mul", node.inputs[0], -1.0)),
    )

    class Resourceful(Toy):
        def rewrites(self):
            return [absolute]

    model = chain("Neg", "Abs", "Neg")
    survives(model, Toy("Neg", "Max", "Mul"), regions=1, rewrites=[absolute])
    survives(model, Resourceful("Neg", "Max", "Mul"), regions=1)
    with pytest.raises(OnnxifiError, match="Rewrite 'bad' failed on node 'n1'"):
        transform(model, Toy("Neg"), rewrites=[Rewrite("bad", ["Abs"], lambda node, tape: 1 / 0)])


def test_rewrites_reach_inside_bodies():
    model = parse("""g (float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = t () => (float[4] r) { a = Neg(x) b = Gelu(a) r = Neg(b) },
        else_branch = e () => (float[4] s) { s = Abs(x) }> }""")
    survives(model, Toy(*BASIC), {"x": X, "c": np.array(True)}, regions=1)


@pytest.mark.parametrize(
    ("own", "middle", "takes", "gets"),
    [
        (20, "b = ReduceMean(a, second)", (9, 13), 13),
        (20, "b = Unsqueeze(a, second)", (9, 11), 11),
        (11, "b = ReduceMean<axes=[1]>(a)", (18, 21), 18),
        (11, "b = Softmax<axis=1>(a)", (13, 17), 13),
    ],
)
def test_a_region_is_converted_to_the_opset_that_its_backend_takes(own, middle, takes, gets):
    toy = Toy("Neg", "ReduceMean", "Unsqueeze", "Softmax", "Flatten", "Shape", "Reshape")
    toy.opset = takes
    part = survives(sandwich(middle, own), toy, FEED, regions=1)
    assert {model.opset_import[0].version for model in toy.compiled} == {gets}
    assert [applied.op for applied in part.rewrites] == [f"opset {own} to {gets}"]
    assert "opset" in reasons(transform(sandwich(middle, own), toy, no_rewrite="all"))["middle"]


@pytest.mark.parametrize(
    "middle",
    [
        "b = Mish(a)",
        "b = Softmax<axis=1>(a)",
        "b = AveragePool<kernel_shape=[2], dilations=[2]>(a)",
    ],
)
def test_a_node_with_no_equal_in_that_opset_stays_behind_alone(middle):
    toy = Toy("Neg", "Mish", "Softmax", "AveragePool")
    toy.opset = (9, 11)
    assert reasons(survives(sandwich(middle), toy, FEED, regions=2)) == {
        "middle": "it has no equal at opset 11"
    }


def profile(name, without=(), extra=(), limits="static_shapes = true"):
    ops = {node.op_type for node in onnx.load(corpus.path(name)).graph.node}
    Path("npu.toml").write_text(f"ops = {sorted(ops.difference(without).union(extra))}\n{limits}")
    return "npu.toml"


def assert_answers(name, part):
    feed = corpus.sample(name)
    expected = stock(corpus.path(name)).run(None, feed)[0]
    for session in (Session(part, strict=True), stock(part.model)):
        assert relative_error(session.run(None, feed)[0], expected) < 1e-4


@pytest.mark.heavy
def test_minilm_fits_a_static_profile_given_its_shape():
    npu = profile("minilm", without=["Shape"])
    hint = transform(corpus.path("minilm"), npu).shape_hint
    assert (hint.regions, hint.share, hint.shapes["input_ids"]) == (1, 1, (1, 64))
    part = transform(corpus.path("minilm"), npu, shapes={"input_ids": (1, 128)})
    assert (len(part.regions), part.fallback) == (1, [])
    assert_answers("minilm", part)
    with pytest.raises(OnnxifiError, match="takes 1x128"):
        Session(part).run(None, {k: v[:, :9] for k, v in corpus.sample("minilm").items()})


@pytest.mark.heavy
@pytest.mark.parametrize("limits", ["", pytest.param("opset = [11, 13]", marks=pytest.mark.slow)])
def test_vit_without_gelu_and_layer_norm_is_one_region(limits):
    primitives = ["ReduceMean", "Sub", "Mul", "Div", "Sqrt", "Add", "Erf"]
    part = transform(
        corpus.path("vit"), profile("vit", ["Gelu", "LayerNormalization"], primitives, limits)
    )
    assert len(part.regions) == 1
    assert {"Gelu", "LayerNormalization"} <= {applied.op for applied in part.rewrites}
    assert_answers("vit", part)


@pytest.mark.heavy
@pytest.mark.slow
def test_pipers_decoder_is_static_given_the_length_that_the_data_decides():
    graph, feed = onnx.load(corpus.path("piper")).graph, corpus.sample("piper")
    latent = next(node.input[0] for node in graph.node if node.name == "/dec/conv_pre/Conv")
    frames = stock(corpus.path("piper")).run(None, feed)[0].size // 256
    part = transform(corpus.path("piper"), profile("piper"), shapes={latent: (1, 192, frames)})
    assert not [left.node for left in part.fallback if left.node.startswith("/dec/")]
    assert_answers("piper", part)
    with pytest.raises(OnnxifiError, match=f"was fixed at 1x192x{frames}"):
        Session(part).run(None, corpus.sample("piper", 1))


def test_an_inner_shape_is_checked_even_if_the_size_is_the_same():
    part = transform(chain("Neg", "Relu", shape="N,M"), shapes={"v0": (2, 3)}, strict=True)
    for session in (Session(part), stock(part.model)):
        assert_same(session.run(None, {"x": normal(2, 3)}), [np.maximum(-normal(2, 3), 0)])
        with pytest.raises(Exception, match="v0 was fixed at 2x3"):
            session.run(None, {"x": normal(3, 2)})


def test_a_reflect_padded_cnn_on_a_profile_without_that_mode():
    Path("npu.toml").write_text(
        'ops = ["Conv", "Relu", "Slice", "Concat"]\n[op.Pad]\nattributes.mode = "constant"'
    )
    layers = " ".join(
        f'p{i} = Pad<mode="reflect">(r{i}, pads) c{i} = Conv(p{i}, w) r{i + 1} = Relu(c{i})'
        for i in range(3)
    )
    model = parse(
        f"g (float[1,2,8,8] r0) => (float[1,2,8,8] r3) <int64[8] pads = {{0,0,1,1,0,0,1,1}}> {{ {layers} }}"
    )
    survives(
        with_weights(model, w=normal(2, 2, 3, 3)), "npu.toml", {"r0": normal(1, 2, 8, 8)}, regions=1
    )


@pytest.mark.heavy
def test_fixed_shapes_decide_the_branches_that_depend_on_them():
    shapes = {name: array.shape for name, array in corpus.sample("silero").items()}
    part = transform(corpus.path("silero"), shapes=shapes)
    assert [left.op for left in part.fallback].count("If") < 10
    assert_answers("silero", part)


@pytest.mark.parametrize(
    ("opset", "takes", "middle"),
    [
        (10, (13, 17), "s = Constant<value=float[3]{1,1,0.6}>() b = Resize(a, s)"),
        (
            18,
            (21, 21),
            "s = Constant<value=float[1]{2}>() b = GroupNormalization<num_groups=1>(a, s, s)",
        ),
        (18, (18, 18), "s = Constant<value=float{100}>() c = Mul(a, s) b = Softplus(c)"),
    ],
)
def test_what_would_change_the_answers_is_neither_converted_nor_expanded(opset, takes, middle):
    toy = Toy("Neg", "Resize", "GroupNormalization", "Exp", "Add", "Log", "Mul")
    toy.opset = takes
    survives(sandwich(middle, opset), toy, FEED, regions=2)


@pytest.mark.parametrize(
    "settings", ["", "<pads=[1, 2], strides=[2], dilations=[2]>", '<auto_pad="SAME_UPPER">']
)
def test_a_conv_of_one_dimension_runs_as_one_of_two(settings):
    model = parse(
        f"g (float[N, 2, 9] x) => (float[N, 3, ?] y) {{ a = Neg(x) c = Conv{settings}(a, w, b) y = Neg(c) }}"
    )
    Path("npu.toml").write_text(
        'ops = "Neg Reshape"\nop.Conv = { input.X.rank = 4, constant = "W" }'
    )
    survives(
        with_weights(model, w=normal(3, 2, 3), b=normal(3)),
        "npu.toml",
        {"x": normal(2, 2, 9)},
        regions=1,
    )


@pytest.mark.parametrize(
    ("bound", "left"), [({"keep_regions": 1}, {"n3", "n4"}), ({"max_nodes": 2}, {"n3"})]
)
def test_a_bound_on_regions_hides_no_rewrite(bound, left):
    part = transform(
        chain("Neg", "Softsign", "Neg", "Sin", "Neg"),
        Toy("Neg", "Abs", "Add", "Div", "CastLike"),
        **bound,
    )
    assert {each.node for each in part.fallback} == left
