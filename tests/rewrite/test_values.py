"""`values=` fixes an input, and folds the branches that it decides."""

import numpy as np
import onnx
import pytest

from helpers import Toy, X, assert_same, counts, parse, stock
from onnxifi_py import OnnxifiError, Session, split, transform

BY_RATE = parse("""g (float[4] x, int64 rate) => (float[4] y) {
    fast = Constant<value = int64 {16}>() c = Equal(rate, fast)
    [branch] y = If(c) <then_branch = t () => (float[4] a) { r = Relu(x) a = Neg(r) },
                        else_branch = e () => (float[4] b) { b = Abs(x) }> }""")
BY_SHAPE = parse("""g (float[N] x) => (float[N] y) {
    n = Size(x) four = Constant<value = int64 {4}>() c = Equal(n, four)
    y = If(c) <then_branch = t () => (float[N] a) { a = Relu(x) },
               else_branch = e () => (float[N] b) { b = Abs(x) }> }""")


def shipped(manifest):
    return sum(piece["nodes"] for piece in manifest["pieces"] if piece["offloaded"])


@pytest.mark.parametrize(("rate", "nodes"), [(16, 2), (8, 1)])
def test_the_chosen_branch_ships_and_the_input_is_optional(rate, nodes):
    part = transform(BY_RATE, Toy("Relu", "Neg", "Abs"), values={"rate": rate})
    onnx.checker.check_model(part.model, full_check=True)
    feed, session = {"x": X, "rate": np.array(rate)}, Session(part)
    for runner in (session, stock(part.model)):
        for given in (feed, {"x": X}):
            assert_same(runner.run(None, given), stock(BY_RATE).run(None, feed))
    assert counts(session) == [(2, 0)]
    assert shipped(split(part, "pieces", feed)) == nodes


def test_another_value_is_an_error_on_any_runtime():
    part = transform(BY_RATE, Toy("Relu", "Neg"), values={"rate": 16})
    for runner in (Session(part), stock(part.model)):
        with pytest.raises(Exception, match="rate was fixed at 16"):
            runner.run(None, {"x": X, "rate": np.array(8)})


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"Rate": 16}, "no input 'Rate'.*rate"),
        ({"rate": 1.5}, "cannot be fixed at 1.5"),
        ({"rate": "high"}, "cannot be fixed"),
        ({"rate": [1, 2]}, "has shape"),
    ],
)
def test_a_bad_value_is_named(values, said):
    with pytest.raises(OnnxifiError, match=said):
        transform(BY_RATE, Toy("Relu"), values=values)


@pytest.mark.parametrize(
    ("model", "remedy", "option"),
    [(BY_RATE, "--value rate=VALUE", "--value rate=16"), (BY_SHAPE, "--shape x=", "--shape x=4")],
)
def test_the_report_names_what_frees_a_body(model, remedy, option, partition):
    onnx.save(model, "model.onnx")
    with open("npu.txt", "w") as file:
        file.write("Relu Neg Abs")
    for command in ("cut", "split"):
        assert f"Free it with {remedy}" in partition(command, "model.onnx", "-b", "npu.txt").out
    done = partition("split", "model.onnx", "-b", "npu.txt", *option.split())
    assert "profile:npu" in done.out
    assert "Free it" not in done.out
