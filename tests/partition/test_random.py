"""Seeded random graphs, support sets and failures, against the uncut model on onnxruntime."""

import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from helpers import Toy, assert_same, normal, stock
from onnxifi_py import OnnxifiWarning, Session, transform

UNARY, BINARY = ["Relu", "Neg", "Tanh", "Abs", "Sigmoid"], ["Add", "Sub", "Max", "Min"]
STEMS = ["v", "region_", "a/b:", '"<i>', "名", "Relu_", "v_"]


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.count = 0
        self.live = {}  # node name -> op, for the nodes that depend on an input
        self.constants = {"w0", "w1"}

    def name(self):
        self.count += 1
        return f"{self.rng.choice(STEMS)}{self.count}"

    def nodes(self, values, depth):
        rng, nodes = self.rng, []
        for _ in range(rng.randint(1, 4 if depth else 12)):
            op = rng.choice(UNARY + BINARY + ["If", "Loop"] * (depth < 2))
            reads = [rng.choice(values[-4:] if rng.random() < 0.6 else values) for _ in "ab"]
            bodies = {}
            if op == "If":
                reads = [rng.choice(["yes", "no"])]
                bodies = {
                    key: self.body(values, depth, []) for key in ("then_branch", "else_branch")
                }
            elif op == "Loop":
                reads = [rng.choice(["none", "two"]), "yes", reads[0]]
                bodies = {"body": self.body(values, depth, [self.name() for _ in range(3)])}
            elif op in UNARY:
                reads = reads[:1]
            nodes.append(helper.make_node(op, reads, [self.name()], self.name(), **bodies))
            values = [*values, nodes[-1].output[0]]
            if self.constants.issuperset(reads):
                self.constants.add(values[-1])
            else:
                self.live[nodes[-1].name] = op
        return nodes

    def body(self, values, depth, inputs):
        nodes = self.nodes(values + inputs[2:], depth + 1)
        kinds = [(TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.FLOAT, ["N"])]
        ports = [helper.make_tensor_value_info(n, *k) for n, k in zip(inputs, kinds, strict=False)]
        result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [None])
        return helper.make_graph(nodes, "body", ports, [*ports[1:2], result])

    def model(self):
        nodes = self.nodes(["w0", "w1", "x"], 0)
        results = {nodes[-1].output[0]: None, self.rng.choice(nodes).output[0]: None}
        self.rng.shuffle(nodes)
        inputs = [helper.make_tensor_value_info(n, *k) for n, k in PORTS.items()]
        outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [None]) for n in results]
        weights = [onnx.numpy_helper.from_array(normal(300, seed=i), f"w{i}") for i in (0, 1)]
        graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


FEED = {"x": normal(300, seed=2), "yes": np.array(True), "no": np.array(False)}
FEED |= {"none": np.array(0), "two": np.array(2)}
PORTS = {n: (helper.np_dtype_to_tensor_dtype(a.dtype), ["N"] * a.ndim) for n, a in FEED.items()}


class Flaky(Toy):
    def __init__(self, ops, no_compile, no_run):
        super().__init__(*ops)
        self.no_compile, self.no_run = no_compile, no_run

    def compile(self, subgraph):
        names = {node.name for node in subgraph.model.graph.node}
        if names & self.no_compile:
            raise RuntimeError("cannot compile")
        return (lambda *_: []) if names & self.no_run else super().compile(subgraph)


def check(seed):
    generator = Generator(seed)
    model, rng, live = generator.model(), generator.rng, generator.live
    expected = stock(model).run(None, FEED)
    ops = {op for op in UNARY + BINARY if rng.random() < 0.7}
    whole = rng.random() < 0.3  # it takes control flow too
    can = {name for name, op in live.items() if op in ops}
    faulty = [set() if whole else {n for n in sorted(can) if rng.random() < 0.05} for _ in "ab"]
    backend = Flaky(ops | ({"If", "Loop"} if whole else set()), *faulty)
    part = transform(model, backend, strict=True, no_rewrite="all")
    offloaded = [name for region in part.regions for name in region.nodes]
    assert sorted([*offloaded, *(left.node for left in part.fallback)]) == sorted(live)
    assert {name for name in offloaded if live[name] not in ("If", "Loop")} == can
    onnx.checker.check_model(part.model, full_check=True)
    assert_same(stock(part.model).run(None, FEED), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if any(faulty) else "error", OnnxifiWarning)
        session = Session(part.model, backends=[backend])
        kept = {name for region in session.regions for name in region.nodes}
        assert set(offloaded) - faulty[0] <= kept
        for _ in range(2):
            assert_same(session.run(None, FEED), expected)
    lost = kept - {name for region in session.regions for name in region.nodes}
    assert not lost or lost & faulty[1]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "batch", [b if b < 2 else pytest.param(b, marks=pytest.mark.slow) for b in range(100)]
)
def test_a_hundred_random_graphs(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
