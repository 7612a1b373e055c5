from pathlib import Path

import onnx
import pytest

from helpers import Toy, chain, normal, parse, placed, reasons, survives, with_weights
from onnxifi_py import OnnxifiError, transform

FIVE = chain("Neg", "Relu", "Neg", "Abs", "Neg")


@pytest.mark.parametrize(
    ("options", "regions"),
    [
        ({"pin": {"n[13]": "fallback"}}, "n0|n2|n4"),
        ({"pin": {"n*": "onnxruntime", "n2": "toy"}}, "n2"),
        ({"cut_at": ["v1"]}, "n0 n1|n2 n3 n4"),
        ({"cut_at": "v[02]"}, "n0|n1 n2|n3 n4"),
        ({"stop_after": "Relu"}, "n0 n1"),
        ({"stop_after": "v2", "start_at": "n1"}, "n1 n2"),
        ({"start_at": "v2"}, "n3 n4"),
        ({"stop_after": "Neg", "start_at": "Neg"}, "n0 n1 n2 n3 n4"),
        ({"deny": "Abs", "min_nodes": 2}, "n0 n1 n2"),
        ({"deny": "Relu", "min_flops": 5}, "n2 n3 n4"),
        ({"deny": "Relu", "keep_regions": 1}, "n2 n3 n4"),
        ({"max_nodes": 2}, "n0 n1|n2 n3|n4"),
    ],
)
def test_each_way_to_steer(options, regions):
    expected = [region.split() for region in regions.split("|")]
    assert (
        placed(survives(FIVE, Toy("Neg", "Relu", "Abs"), regions=len(expected), **options))
        == expected
    )


def test_a_pin_overrides_the_order_of_preference():
    part = survives(FIVE, ["openvino", "reference"], regions=3, pin={"n2": "reference"})
    assert [region.backend for region in part.regions] == ["openvino", "reference", "openvino"]


def test_capacity_counts_a_shared_weight_once_and_leaves_out_what_cannot_fit():
    model = parse("""g (float[4] x) => (float[4] y) { [a] a = Add(x, u) [b] b = Mul(a, u) [c] c = Add(b, v)
        [d] d = Add(c, w) [huge] e = MatMul(d, m) [f] y = Add(e, w) }""")
    with_weights(model, u=normal(4), v=normal(4), w=normal(4), m=normal(4, 4))
    part = survives(model, Toy("Add", "Mul", "MatMul"), regions=3, max_weight_bytes=32)
    assert (placed(part), reasons(part)) == (
        [["a", "b", "c"], ["d"], ["f"]],
        {"huge": "too large for a region"},
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pin": {"m*": "fallback"}}, "matches no node"),
        ({"pin": {"n1": "npu"}}, "Choose from: toy, fallback"),
        ({"pin": {"n1": "toy"}}, "pinned to toy, but stays behind: not among"),
        ({"cut_at": "v11"}, "matches no inner tensor. Did you mean 'v1'"),
        ({"stop_after": "Rleu"}, "Did you mean 'Relu'"),
        ({"max_nodes": -1}, "not negative"),
        ({"no_rewrite": "splt"}, "Did you mean 'split'"),
        ({"shapes": {"x": "4"}}, "whole numbers"),
    ],
)
def test_steering_that_cannot_hold_is_an_error(options, message):
    with pytest.raises(OnnxifiError, match=message):
        transform(FIVE, Toy("Neg"), **options)


def test_one_option_leaves_a_detectors_decoding_on_the_host(partition):
    model = parse("""g (float[1,3,16,16] x) => (float[1,6,80] y) <int64[3] flat = {1,6,-1}, float stride = {8}> {
        c1 = Conv<strides=[2,2]>(x, w1) r1 = Relu(c1) c2 = Conv<strides=[2,2]>(r1, w2) r2 = Relu(c2)
        near = Conv(r1, head) far = Conv(r2, head) a = Reshape(near, flat) b = Reshape(far, flat)
        all = Concat<axis=2>(a, b) where, size, score = Split<axis=1, num_outputs=3>(all)
        centre = Sigmoid(where) grown = Exp(size) box = Mul(grown, stride) chance = Sigmoid(score)
        y = Concat<axis=1>(centre, box, chance) }""")
    with_weights(model, w1=normal(4, 3, 1, 1), w2=normal(4, 4, 1, 1), head=normal(6, 4, 1, 1) / 9)
    Path("npu.toml").write_text(
        'ops = ["Conv", "Relu", "Sigmoid", "Mul", "Concat"]\nstatic_shapes = true'
    )
    assert len(transform(model, "npu.toml").regions) > 2
    part = survives(model, "npu.toml", {"x": normal(1, 3, 16, 16)}, regions=1, stop_after="Conv")
    assert part.regions[0].outputs == ["near", "far"]
    onnx.save(model, "m.onnx")
    assert (
        partition("m.onnx", "-b", "npu.toml", "--stop-after", "Conv", "--max-regions", 1).status
        == 0
    )


def test_the_command_line_steers_alike(partition):
    onnx.save(FIVE, "m.onnx")
    words = "--pin n0=fallback --cut-at v1 --max-weight-bytes 8MB --min-flops 1 --keep-regions 2 --max-nodes 2"
    assert "2 regions" in partition("m.onnx", *words.split()).out
    assert "NODE=BACKEND" in partition("m.onnx", "--pin", "n0").err
    assert "such as 500k" in partition("m.onnx", "--min-flops", "lots").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-regions 1", "2 regions, but at most 1 are allowed: cut by Abs"),
        (
            "--require-offload 90%",
            "80% of the FLOPs are offloaded, but 90% are required: left behind are Abs (denied)",
        ),
    ],
)
def test_a_failed_requirement_exits_with_1_and_says_what_broke_it(partition, words, message):
    onnx.save(FIVE, "m.onnx")
    done = partition("m.onnx", "--deny", "Abs", *words.split())
    assert (done.status, done.err) == (1, f"failed: {message}\n")
    assert not Path("m.partitioned.onnx").exists()
    assert partition("m.onnx", *words.split()).status == 0
