import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import corpus
from detectors import BOXES, DETECTORS
from helpers import Toy, X, assert_same, chain, normal, parse, stock
from numpy_backend import OPS, Scripted, off_by
from onnxifi_py import OnnxifiError, split, transform, verify, verify_captured
from onnxifi_py.runtime.checks.difference import error
from planted import Planted

FP8 = np.float32([1, -1, 0, 2]).astype(ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("result", "reference", "expected"),
    [
        (np.float32([3, 4.5]), np.float32([3, 4]), 0.1),
        (np.float32([3e30, 4.5e30]), np.float32([3e30, 4e30]), 0.1),
        (np.float32([np.nan, np.inf, 2]), np.float32([np.nan, np.inf, 2]), 0),
        (np.float32([np.nan, 2]), np.float32([1, 2]), math.inf),
        (np.float32([1, 2]), np.float32([np.nan, 2]), math.inf),
        (np.float32([1, 2]), np.float32([[1, 2]]), math.inf),
        (np.float64([1, 2]), np.float32([1, 2]), math.inf),
        (np.float32([0.5, 0]), np.float32([0, 0]), 0.5),
        (X[:0], X[:0], 0),
        (np.array([2**40 + 1]), np.array([2**40]), math.inf),
        (np.float32([1.125, -1, -0.0, 2]).astype(FP8.dtype), FP8, 0.25),
        (np.float32([1, -1.375, 0, 2]).astype(FP8.dtype), FP8, math.inf),
        ([{"cat": 0.55}], [{"cat": 0.5}], 0.1),
    ],
)
def test_the_error_measure(result, reference, expected):
    assert error(result, reference) == pytest.approx(expected, rel=1e-5)


def test_a_fault_in_one_of_1000_nodes_is_named_in_at_most_30_compiles():
    for place in (0, 137, 512, 999):
        backend = Scripted(change=off_by(1.01, f"n{place}"))
        verdict = verify(transform(chain(*["Neg"] * 1000), backend), {"x": X})
        assert (verdict.ok, verdict.culprits) == (False, [f"n{place}"])
        assert verdict.error == pytest.approx(0.01, rel=1e-3)
        assert len(backend.compiled) <= 30


def test_a_fault_is_not_blamed_on_the_regions_after_it():
    part = transform(chain("Neg", "Neg", "Tanh", "Abs", "Neg"), Scripted(change=off_by(2, "n1")))
    verdict = verify(part, {"x": X})
    assert [check.error for check in verdict.regions] == [1, 0]
    assert verdict.culprits == ["n1"]
    assert verify(part, {"x": X}, tolerance=1).ok
    assert verify(part, {"x": X}, measure=lambda result, reference: 0).ok


def test_a_fault_that_takes_two_fused_nodes_names_both():
    model = parse("""g (float[4] x) => (float[4] y) { [a] a = Neg(x) [first] b = Abs(a) [aside] s = Sin(x)
        [second] c = Neg(b) [d] d = Add(c, s) [e] y = Neg(d) }""")
    backend = Scripted(
        change=lambda node, result, fused: result + (node.name == "second" and "b" in fused)
    )
    assert verify(transform(model, backend), {"x": X}).culprits == ["first", "second"]


@pytest.mark.parametrize("layout", DETECTORS)
def test_lost_scores_are_noticed_beside_large_boxes(layout):
    model = parse(f"g (float[50,4] b, float[50,1] p) => {DETECTORS[layout]}")
    verdict = verify(transform(model, Scripted(change=off_by(0, "score"))), BOXES, tolerance=2e-2)
    assert (verdict.outputs, verdict.culprits) == ({"y": 1}, ["score"])


@pytest.mark.parametrize(
    "change", [lambda result: result * np.nan, lambda result: result[:3], lambda result: 1 / 0]
)
@pytest.mark.declines
def test_nan_another_shape_and_a_failure_are_mismatches(change):
    backend = Scripted(
        change=lambda node, result, fused: change(result) if node.name == "n1" else result
    )
    verdict = verify(transform(chain("Neg", "Abs", "Neg", shape="N"), backend), {"x": X})
    assert (verdict.error, verdict.culprits) == (math.inf, ["n1"])


def test_random_ops_are_no_mismatch_and_hide_none():
    model = parse(
        "g (float[4] x) => (float[4] y) { a = Neg(x) r = RandomNormalLike(a) [sum] y = Add(a, r) }"
    )
    assert verify(transform(model), {"x": X}).outputs == {"y": 0}
    assert verify(transform(model, Toy("Neg", "RandomNormalLike", "Add")), {"x": X}).ok
    backend = Scripted(change=off_by(2, "sum"), ops=OPS | {"RandomNormalLike": lambda x: normal(4)})
    assert verify(transform(model, backend), {"x": X}).culprits == ["sum"]


def test_regions_inside_bodies_are_checked_when_the_inputs_reach_them():
    model = parse("""g (float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = t () => (float[4] r) { [bad] r = Neg(x) },
        else_branch = e () => (float[4] s) { s = Abs(x) }> }""")
    part = transform(model, Scripted(change=off_by(2, "bad")))
    assert [check.error for check in verify(part, {"x": X, "c": np.array(False)}).regions] == [
        None,
        0,
    ]
    assert verify(part, [{"x": X, "c": np.array(flag)} for flag in (False, True)]).culprits == [
        "bad"
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "minilm",
        pytest.param("minilm_int8", marks=pytest.mark.slow),
        "ppocr",
        "silero",
        pytest.param("piper", marks=pytest.mark.slow),
    ],
)
def test_real_models_raise_no_false_alarm(name):
    verdict = verify(corpus.path(name), corpus.sample(name))
    assert not verdict.faults
    assert (
        verdict.ok or name == "minilm_int8"
    )  # which amplifies the last bit, from region to region


class Sloppy(Scripted):
    def __init__(self):
        super().__init__(change=off_by(1.5, "n1"))


def test_the_command_names_the_flag_and_writes_a_reproduction(partition):
    onnx.save(chain("Neg", "Abs", "Neg"), "m.onnx")
    words = ("verify", "m.onnx", "-b", "test_verify:Sloppy")
    done = partition(*words, "--repro", "repro")
    assert done.status == 1
    assert all(
        text in done.out
        for text in ("n1 (Abs), error 5.0e-01", "--pin n1=fallback", "--tolerance 0.53 would pass")
    )
    assert [node.op_type for node in onnx.load("repro/fault_0.onnx").graph.node] == ["Abs"]
    inputs, expected = (
        dict(np.load(f"repro/fault_0.{side}.npz")) for side in ("inputs", "expected")
    )
    assert_same(stock("repro/fault_0.onnx").run(None, inputs), list(expected.values()))
    assert (
        partition(*words, "--pin", "n1=fallback").status
        == partition(*words, "--tolerance", 0.53).status
        == 0
    )
    assert json.loads(partition(*words, "--json").out)["culprits"] == ["n1"]
    assert "No result can meet" in partition(*words, "--tolerance", -1).err


def test_outputs_captured_on_a_device(partition):
    split(transform(chain("Neg", "Tanh", "Abs"), Scripted()), "pieces", {"x": X})
    shutil.copytree("pieces", "device")
    assert partition("verify", "pieces", "--captured", "device").status == 0
    np.savez("device/piece_2.0.outputs.npz", y=np.abs(np.tanh(X)) * 1.1)
    done = partition("verify", "pieces", "--captured", "device")
    assert (done.status, done.out.splitlines()[2].split()) == (1, ["piece_2.0:", "y", "1.0e-01"])
    np.savez("mine.npz", v0=-X.astype(float))
    assert verify_captured("pieces", "mine.npz").outputs == {"piece_0.0: v0": 0}
    np.savez("mine.npz", v00=-X)
    with pytest.raises(OnnxifiError, match="Did you mean 'v0'"):
        verify_captured("pieces", "mine.npz")


def test_codes_are_reported_apart_from_relative_errors():
    model = parse(
        "g (float[4] x) => (uint8[4] q, float[4] y) <float s = {0.1}> { [n] q = QuantizeLinear(x, s) y = Neg(x) }"
    )
    ops = {"Neg": lambda x: -1.001 * x, "QuantizeLinear": lambda x, s: np.uint8([0, 0, 5, 23])}
    verdict = verify(transform(model, Scripted(ops=ops)), {"x": X}, tolerance=1e-2)
    assert (verdict.ok, verdict.culprits, verdict.error) == (
        False,
        ["n"],
        pytest.approx(1e-3, rel=1e-3),
    )
    assert str(verdict.faults[0].difference) == "25.0% of the codes moved, by up to 3"


def test_a_wrong_shape_is_given_as_shapes_with_a_hint():
    backend = Scripted(change=lambda node, result, fused: result.transpose(0, 2, 3, 1))
    (fault,) = verify(transform(chain("Neg", shape="1,3,8,5"), backend)).faults
    assert "'y' has shape 1x8x5x3, not 1x3x8x5, which looks like channels last" in fault.problem


def test_it_allows_for_the_declared_precision():
    def verdict(precision):
        backend = Scripted(
            change=lambda n, result, f: result.astype(np.float16), precision=precision
        )
        return verify(transform(chain("Sin", shape="99"), backend))

    assert (verdict("f16").ok, verdict("f16").tolerance, verdict("f32").culprits) == (
        True,
        1e-2,
        ["n0"],
    )


def test_bisection_shows_a_backend_only_whole_quantised_units():
    class IntegerOnly(Toy):
        def compile(self, subgraph):
            ops = [node.op_type for node in subgraph.members]
            assert ops == ["DequantizeLinear", ops[1], "QuantizeLinear"] or len(ops) % 3 == 0
            run = super().compile(subgraph)
            return lambda q: [y + np.uint8(9 * ("Tanh" in ops)) for y in run(q)]

    body = " ".join(
        f"d{i} = DequantizeLinear(q{i}, s) [op{i}] v{i} = {op}(d{i}) q{i + 1} = QuantizeLinear(v{i}, s)"
        for i, op in enumerate(["Abs", "Sin", "Tanh", "Abs"])
    )
    model = parse(f"g (uint8[4] q0) => (uint8[4] q4) <float s = {{0.01}}> {{ {body} }}")
    backend = IntegerOnly("Abs", "Sin", "Tanh", "QuantizeLinear", "DequantizeLinear")
    (fault,) = verify(transform(model, backend), {"q0": np.uint8([3, 50, 90, 150])}).faults
    assert (fault.ops, fault.problem) == (["DequantizeLinear", "Tanh", "QuantizeLinear"], None)
    assert fault.flag == "--pin op2=fallback"


def test_outputs_in_the_wrong_order_are_called_that():
    model = parse("g (float[4] x) => (float[4] a, float[4] b) { a = Neg(x) b = Abs(x) }")
    verdict = verify(transform(model, Planted("order")), {"x": X})
    assert verdict.regions[0].problem == "'a' and 'b' are returned in each other's place"


def test_samples_that_a_device_left_out_are_named():
    split(transform(chain("Neg"), Toy("Neg")), "pieces", [{"x": X}, {"x": 2 * X}])
    Path("device").mkdir()
    shutil.copy("pieces/piece_0.0.outputs.npz", "device")
    assert verify_captured("pieces", "device").unchecked == ["piece_0.1.outputs.npz"]
    with pytest.raises(OnnxifiError, match="the split itself"):
        verify_captured("pieces", "pieces")


def test_each_captured_piece_is_held_to_its_own_tolerance():
    model = parse("""g (float[4] x) => (float[4] y, uint8[4] q) <float s = {0.1}> {
        y = Neg(x) a = Abs(y) q = QuantizeLinear(a, s) }""")
    split(transform(model, Toy("Neg", "QuantizeLinear")), "pieces", {"x": X})
    np.savez("device", y=-X * np.float32(1.04), q=np.uint8([15, 2, 5, 20]))
    verdict = verify_captured("pieces", "device.npz")
    assert (verdict.ok, [check.region for check in verdict.regions]) == (False, [0])
