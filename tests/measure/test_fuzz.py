"""The differential fuzzer: our backends pass it, and it finds what is planted."""

import json
import os
import signal

import numpy as np
import onnx
import pytest

from helpers import Toy, unoptimised
from onnxifi_py import check_backend, load_backend
from onnxifi_py.measure.kit.fuzz.campaign import fuzz
from onnxifi_py.measure.kit.fuzz.graphs import build, draw


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("spec", "graphs"),
    [
        ("openvino", 200),
        ("torch", 100),
        pytest.param("openvino", 10_000, marks=pytest.mark.slow),
        pytest.param("torch", 3_000, marks=pytest.mark.slow),
    ],
)
def test_no_graph_is_wrong_and_most_have_work_on_the_backend(spec, graphs):
    outcomes = fuzz(spec, set(load_backend(spec).supported_ops()), range(graphs), 1e-4, 60)
    faults = [o for o in outcomes if o.status not in ("right", "declined", "never computed")]
    assert [(o.case.name, o.op, o.detail) for o in faults] == []
    assert sum(o.status == "right" for o in outcomes) >= 0.85 * graphs


def test_a_seed_gives_one_graph():
    first, again, other = (build(draw(seed, {"Add"})).model for seed in (5, 5, 6))
    assert first == again != other


class Flawed(Toy):
    def __init__(self, fault):
        super().__init__("Add", "Mul", "Relu", "Tanh")
        self.fault = fault

    def compile(self, subgraph):
        model = subgraph.model
        session, ops = unoptimised(model), [node.op_type for node in model.graph.node]

        def run(*inputs):
            answers = session.run(None, dict(zip(subgraph.inputs, inputs, strict=True)))
            if self.fault == "NaN" and "Relu" in ops:
                return [np.where(y == y, y, 0) for y in answers]
            if self.fault == "fixed form" and subgraph.port_types:
                return [y * 2 for y in answers]
            if self.fault == "crash" and ops[-2:] == ["Mul", "Add"]:
                os.kill(os.getpid(), signal.SIGSEGV)
            return answers

        return run


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("NaN", "wrong"),
        pytest.param("fixed form", "wrong", marks=pytest.mark.slow),
        pytest.param("crash", "crashed", marks=pytest.mark.slow),
    ],
)
def test_it_finds_and_reduces_what_the_node_tests_miss(fault, status):
    found = check_backend(Flawed(fault), fuzz=60)
    findings = [each for each in found.faults if each in found.fuzzed]
    assert not found.ok
    assert status in {each.status for each in findings}
    assert min(len(each.case.model.graph.node) for each in findings) <= 8


@pytest.mark.heavy
@pytest.mark.slow
def test_the_command_writes_a_model_for_each_finding(partition):
    spec = "test_fuzz:Flawed:fault=fixed form"
    done = partition(
        "backends", "--check", spec, "--ops", "Mul", "--fuzz", 12, "--seed", 40, "--json"
    )
    result = json.loads(done.out)
    assert (done.status, sum(result["fuzz"]["graphs"].values())) == (1, 12)
    assert result["fuzz"]["findings"][0]["case"].startswith("fuzz_4")
    for path in result["repro"]:
        assert unoptimised(onnx.load(path)).run(
            None, dict(np.load(path.replace(".onnx", ".inputs.npz")))
        )
