"""A backend's false claims cost only the nodes that they are about."""

import numpy as np
import pytest

from helpers import Toy, X, assert_same, chain, counts, normal, parse, placed, stock
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, transform


class CannotCompile(Toy):
    def __init__(self, *names):
        super().__init__("Relu", "Neg")
        self.names = set(names)

    def compile(self, subgraph):
        if self.names & {node.name for node in subgraph.model.graph.node}:
            raise RuntimeError("out of tiles")
        return super().compile(subgraph)


def test_only_the_nodes_that_fail_to_compile_move():
    model = chain(*["Neg"] * 7)
    with pytest.warns(OnnxifiWarning, match=r"'n2' \(Neg\), 'n5' \(Neg\).*out of tiles") as caught:
        session = Session(transform(model, CannotCompile("n2", "n5")))
    assert len(caught) == 1
    assert placed(session) == [["n0", "n1"], ["n3", "n4"], ["n6"]]
    assert_same(session.run(None, {"x": X}), [-X])


def test_under_strict_a_failure_to_compile_names_the_node():
    with pytest.raises(OnnxifiError, match=r"'n1'.*out of tiles"):
        Session(transform(chain("Neg", "Neg", "Neg"), CannotCompile("n1"), strict=True))


FAULTS = {
    "raises": lambda outputs: 1 / 0,
    "none": lambda outputs: None,
    "bare array": lambda outputs: outputs[0],
    "too few": lambda outputs: [],
    "too many": lambda outputs: outputs * 2,
    "not an array": lambda outputs: [outputs[0].tolist()],
    "wrong type": lambda outputs: [outputs[0].astype(np.float64)],
    "wrong rank": lambda outputs: [outputs[0][None]],
    "wrong length": lambda outputs: [outputs[0][:3]],
}


class FailsLater(Toy):
    """Its Neg region works once."""

    def __init__(self, fault):
        super().__init__("Relu", "Neg")
        self.fault = fault

    def compile(self, subgraph):
        run, calls = super().compile(subgraph), []
        if subgraph.model.graph.node[0].op_type != "Neg":
            return run
        return lambda x: self.fault(run(x)) if calls else calls.append(1) or run(x)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("shape", ["4", "N"])
def test_a_failure_at_run_time_moves_that_region_and_is_reported_once(fault, shape):
    model = chain("Relu", "Tanh", "Neg", shape=shape)
    expected = stock(model).run(None, {"x": X})
    session = Session(transform(model, FailsLater(FAULTS[fault])))
    session.run(None, {"x": X})
    with pytest.warns(OnnxifiWarning, match="starts at 'n2'"):
        assert_same(session.run(None, {"x": X}), expected)
    assert_same(session.run(None, {"x": X}), expected)  # a second warning would be an error
    assert placed(session) == [["n0"]]

    strict = Session(transform(model, FailsLater(FAULTS[fault]), strict=True))
    strict.run(None, {"x": X})
    with pytest.raises(OnnxifiError, match="starts at 'n2'"):
        strict.run(None, {"x": X})


@pytest.mark.parametrize("backend", ["openvino", Toy("Add")], ids=str)
def test_inputs_that_do_not_fit_each_other_are_not_the_backends_failure(backend):
    model = parse("g (float[N] x, float[M] z) => (float[?] y) { y = Add(x, z) }")
    session = Session(transform(model, backend))
    with pytest.raises(OnnxifiError, match="cannot run on these inputs"):
        session.run(None, {"x": X, "z": normal(3)})
    assert_same(session.run(None, {"x": X, "z": X}), [X + X])
    assert len(session.regions) == 1


def test_a_wrong_inferred_shape_is_not_the_backends_failure():
    # Inference at this opset counts a window that onnxruntime leaves out.
    model = parse(
        """g (float[1,1,2,2] x) => (float[?,?,?,?] y) {
        a = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x) b = Relu(a) y = Tanh(b) }""",
        opset=19,
    )
    session = Session(transform(model, deny=["Tanh"], strict=True))
    feed = {"x": normal(1, 1, 2, 2)}
    for _ in range(2):
        assert_same(session.run(None, feed), stock(model).run(None, feed))
    assert counts(session)[0][0] >= 1
