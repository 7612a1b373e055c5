import json
import os
import re
from pathlib import Path

import onnx
import pytest

import corpus
from helpers import Toy, chain, parse
from onnxifi_py import transform

COMMON = "Conv MatMul Gemm Add Mul Relu Reshape Transpose Concat MaxPool".split()
SHAPES = "Shape Gather Unsqueeze Squeeze Slice Cast Sub Div Sqrt ReduceMean Pow Erf Sigmoid".split()
PROFILES = {
    "small": (COMMON, ""),
    "no activations": (
        [*COMMON[:5], *COMMON[6:9], *SHAPES, "Exp", "ReduceSum", "Where", "Expand"],
        "",
    ),
    "with limits": (
        [*COMMON[:3], *COMMON[4:], *SHAPES, "Softmax", "Pad"],
        'max_rank = 4\ntypes = ["float32", "int64"]',
    ),
}
QUICK = ("minilm", "resnet50", "ppocr", "silero")


@pytest.mark.heavy
@pytest.mark.parametrize("kind", PROFILES)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in corpus.MODELS]
)
def test_each_prediction_is_what_happens_when_the_op_is_added(name, kind):
    def cut(*added):
        ops, limits = PROFILES[kind]
        Path("npu.toml").write_text(f"ops = {[*ops, *added]}\n{limits}")
        return transform(corpus.path(name), "npu.toml")

    part = cut()
    unlisted = [blocker for blocker in part.blockers if blocker.reason.startswith("not among")]
    assert unlisted
    for blocker in unlisted:
        assert blocker.regions_saved == len(part.regions) - len(cut(blocker.op).regions), blocker.op
    ranks = [(blocker.regions_saved, blocker.flops_gained) for blocker in part.blockers]
    assert ranks == sorted(ranks, reverse=True)


def test_ops_that_help_only_together_are_found_as_a_set():
    model = chain("Neg", "Abs", "Sqrt", "Exp", "Neg", "Tanh", "Neg", "Abs", "Sqrt", "Exp", "Neg")
    part = transform(model, Toy("Neg"))
    assert [(b.op, b.regions_saved) for b in part.blockers] == [
        ("Tanh", 1),
        ("Abs", 0),
        ("Exp", 0),
        ("Sqrt", -2),
    ]
    assert (part.blockers[0].flops_gained, part.blockers[0].bytes_removed) == (4, 32)
    assert [(fix.ops, fix.regions) for fix in part.fixes] == [
        (["Tanh"], 3),
        (["Tanh", "Abs", "Exp", "Sqrt"], 1),
    ]


def test_adding_an_op_may_cost_a_region():
    (blocker, _) = transform(chain("Neg", "Abs", "Tanh"), Toy("Neg")).blockers[::-1]
    assert (blocker.op, blocker.regions_saved) == ("Tanh", -1)


@pytest.mark.heavy
def test_a_spelt_out_layer_norm(partition):
    out = partition(
        corpus.path("minilm"),
        "-b",
        "reference",
        "--deny",
        "Pow,ReduceMean,Sqrt",
        "--explain",
        "--dry-run",
    ).out
    assert re.search(r"Add these 3 ops, and \d+ regions become 1: ", out)


def test_why_shows_the_path_that_keeps_two_regions_apart(partition):
    model = parse(
        "g (float[4] x) => (float[4] y) { [a] a = Neg(x) [u] u = Abs(a) [v] v = Tanh(u) [b] y = Add(a, v) }"
    )
    onnx.save(model, "m.onnx")
    for node in "ub":
        (answer,) = json.loads(
            partition("m.onnx", "--deny", "Abs,Tanh", "--why", node, "--json").out
        )["why"]
        assert [(step["node"], step["region"]) for step in answer["path"]] == [
            ("a", 0),
            ("u", None),
            ("v", None),
            ("b", 1),
        ]
    out = partition("m.onnx", "--deny", "Abs,Tanh", "--why", "[uv]").out
    assert "v (Tanh) runs on the fallback (onnxruntime): denied" in out
    assert "keeps regions 0 and 1 apart" in out
    assert partition("m.onnx", "--why", "z*").status == 2
    assert os.listdir() == ["m.onnx"]


@pytest.mark.heavy
def test_the_report_points_out_idle_regions_and_fixed_shapes(partition):
    Path("npu.toml").write_text(f"ops = {COMMON + SHAPES}\nstatic_shapes = true")
    out = partition(corpus.path("minilm"), "-b", "npu.toml", "--dry-run").out
    assert "Fixed shapes would offload 99.9% of the FLOPs in 7 regions" in out
    assert "no real work" in out


def test_a_partition_prints_as_a_summary_without_being_explained():
    part = transform(chain("Neg", "Abs", "Neg"), Toy("Neg"))
    assert repr(part) == "Partition for toy: 2 regions, 2 of 3 nodes offloaded; left behind: 1 Abs"
    assert not {"blockers", "fixes", "totals"} & vars(part).keys()


def test_many_reasons_for_one_op_are_weighed_together():
    class Wordy(Toy):
        def why_unsupported(self, node):
            return f"{node.name} is too wide" if node.op_type == "Tanh" else None

    part = transform(chain(*["Neg", "Tanh"] * 20, "Neg"), Wordy("Neg", "Tanh"))
    ((blocker,), (fix,)) = part.blockers, part.fixes
    assert (blocker.nodes, blocker.regions_saved, fix.regions) == (20, 20, 1)
    assert blocker.reason == "20 reasons, such as: n1 is too wide"
