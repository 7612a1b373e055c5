"""What crosses a seam is plain data: it never changes, and it pickles small."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import Toy, X, assert_same, chain, counts, normal, parse, stock, with_weights
from onnxifi_py import OnnxifiError, Session, transform, tune

SIDE = 1600  # which makes a file large enough to be read in parts


class Keeping(Toy):
    def compile(self, subgraph):
        self.subgraph = subgraph
        return super().compile(subgraph)


def large(external, body="a = MatMul(x, w) y = Relu(a)"):
    model = parse(f"g (float[1,{SIDE}] x) => (float[1,{SIDE}] y) {{ {body} }}")
    onnx.save(
        with_weights(model, w=normal(SIDE, SIDE) / 40), "m.onnx", save_as_external_data=external
    )
    return {"x": normal(1, SIDE)}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("op", ["Relu", "MatMul"])
def test_a_region_pickles_without_its_model_and_with_its_weights_by_offset(op, external):
    x = large(external)["x"]
    part = transform("m.onnx", backend := Keeping(op), strict=True)
    Session(part)
    for each in (backend.subgraph, part.regions[0]):
        assert len(pickle.dumps(each)) < 2000
    twin = pickle.loads(pickle.dumps(backend.subgraph))
    expected = x @ (normal(SIDE, SIDE) / 40) if op == "MatMul" else np.maximum(x, 0)
    assert_same(stock(twin.model).run(None, {twin.inputs[0]: x}), [expected], 1e-4)


def test_a_weight_whose_file_has_changed_pickles_by_value():
    large(external=False)
    Session(transform("m.onnx", backend := Keeping("MatMul")))
    before = pickle.dumps(backend.subgraph)
    Path("m.onnx").write_bytes(b"another model")
    assert_same(
        pickle.loads(pickle.dumps(backend.subgraph)).weights["w"].numpy(), normal(SIDE, SIDE) / 40
    )
    with pytest.raises(OnnxifiError, match="changed after its model was read"):
        pickle.loads(before).weights["w"].numpy()


def test_a_folded_weight_pickles_as_the_nodes_that_give_it():
    large(external=True, body="t = Transpose(w) y = MatMul(x, t)")
    Session(transform("m.onnx", backend := Keeping("MatMul"), strict=True))
    data = pickle.dumps(backend.subgraph)
    assert len(data) < 4000
    assert_same(pickle.loads(data).weights["t"].numpy(), normal(SIDE, SIDE).T / 40)


@pytest.mark.parametrize(
    "spec", ["openvino", "onnxruntime:provider=CPU", "npu.txt", "openvino:profile=npu.txt"]
)
def test_a_partition_pickles_with_its_explanation(spec):
    Path("npu.txt").write_text("Neg Relu Mul HardSigmoid")
    model = chain("Neg", "HardSwish", "Relu", "Tanh", *["Neg"] * 1100)
    part = transform(model, spec, deny="Tanh", strict=True)
    data = pickle.dumps(part)
    Path("npu.txt").unlink()
    twin = pickle.loads(data)
    assert (twin.to_dict(), twin.model) == (part.to_dict(), part.model)
    assert twin.blockers[0].op == "Tanh"
    session = Session(twin)
    assert_same(session.run(None, {"x": X}), stock(model).run(None, {"x": X}))
    assert counts(session) == [(1, 0)] * 2


def test_nothing_that_crosses_a_seam_can_be_assigned_to():
    part = transform(chain("Neg"), backend := Keeping("Neg"))
    Session(part)
    for each, name in [
        (part, "regions"),
        (part.source, "types"),
        (part.regions[0], "nodes"),
        (backend.subgraph, "inputs"),
    ]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(each, name, None)


def test_a_tuned_partition_keeps_its_trials_through_a_pickle():
    part = tune(chain("Neg", "Relu"), backends="reference")
    twin = pickle.loads(pickle.dumps(part))
    assert (twin.trials, twin.tolerance) == (part.trials, 1e-4)
