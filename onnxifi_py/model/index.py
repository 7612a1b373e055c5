"""A flat model, indexed: who gives and who reads each value, and what depends on no input.

The protobuf stays the truth, so whatever a file holds is still there when it is saved.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.ops import PURE_DOMAINS, is_random, op_name
from onnxifi_py.model.protos import bodies, is_literal, refill
from onnxifi_py.model.weights import Weight, densify


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A node of a Model, which it shares with that model's refinements."""

    proto: onnx.NodeProto
    graph: Graph
    name: str
    op: str
    reads: tuple[str, ...]  # its inputs and what its bodies read from outside, each once
    writes: tuple[str, ...]
    bodies: dict[str, Graph]
    index: int = 0  # its place in an order in which the whole model can run
    constant: bool = False  # weight-only: its results are the same in every run

    @property
    def is_literal(self) -> bool:
        """Whether it is a Constant that holds a plain tensor."""
        return self.op == "Constant" and is_literal(self.proto)

    def walk(self) -> Iterator[Node]:
        """This node, and those in its bodies at any depth."""
        yield self
        for body in self.bodies.values():
            for node in body.nodes:
                yield from node.walk()


@dataclass(eq=False, repr=False)
class Graph:
    """The main graph or a body, with its nodes in topological order."""

    proto: onnx.GraphProto
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node] = field(default_factory=list)
    readers: defaultdict[str, list[Node]] = field(default_factory=lambda: defaultdict(list))
    captures: tuple[str, ...] = ()  # what it reads from enclosing graphs

    @property
    def live(self) -> list[Node]:
        """The nodes that constant folding would leave."""
        return [node for node in self.nodes if not node.constant]

    def only_reader(self, name: str) -> Node | None:
        """The node that reads the value, if nothing else needs it."""
        readers = self.readers.get(name, ())
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    @cached_property
    def dag(self) -> nx.DiGraph[Node]:
        """The data dependencies between its live nodes."""
        return dag_of(self.live)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model that never changes. An edit, or better types, give a new one.

    `proto` has names that are unique at all depths, and placeholders for `weights`.
    """

    proto: onnx.ModelProto
    weights: Mapping[str, Weight]
    graph: Graph
    nodes: Mapping[str, Node]  # at all depths, in topological order
    producer: Mapping[str, Node]
    initializers: Mapping[str, onnx.TensorProto]
    constants: frozenset[str]  # the values that are the same in every run
    opsets: Mapping[str, int]
    files: Sequence[Path] = ()  # what it was read from, the model's own file first
    types: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    only_declared: frozenset[str] = frozenset()  # the values whose shapes inference did not find
    is_refined: bool = False  # whether symbolic shape inference has had its turn
    identity: str = field(default_factory=lambda: os.urandom(8).hex())  # of its nodes and weights

    def __reduce__(self) -> tuple[Any, ...]:
        """The index is built again, since its nodes point into the protobuf."""
        state = {
            key: getattr(self, key) for key in ("types", "only_declared", "is_refined", "identity")
        }
        return indexed, (self.proto, self.weights, self.files), state

    def named(self, names: Iterable[str]) -> list[Node]:
        """The nodes that have these names."""
        return [*map(self.nodes.__getitem__, names)]

    @property
    def required_inputs(self) -> list[str]:
        """The inputs that have no default."""
        return [name for name in self.graph.inputs if name not in self.initializers]

    def element_type(self, name: str) -> int:
        """A tensor's ONNX element type, or 0 if that is not known."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def small_constant(self, name: str) -> onnx.TensorProto | None:
        """The tensor of an initializer or Constant that holds its own data."""
        if name in self.weights or name not in self.constants:
            return None
        node = self.producer.get(name)
        return (
            node.proto.attribute[0].t if node and node.is_literal else self.initializers.get(name)
        )

    def stored(self, name: str) -> np.ndarray:
        """The value of an initializer, large or small, or of a Constant."""
        if name in self.weights:
            return self.weights[name].numpy()
        return onnx.numpy_helper.to_array(self.small_constant(name) or self.initializers[name])

    def weight_chain(self, names: Iterable[str], through: Set[Node] | None = None) -> list[Node]:
        """The weight-only nodes that give these values, in order, going back only `through`."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producer.get(pending.pop())
            if node and node.constant and node not in found:  # noqa: SIM102
                if through is None or node in through:
                    found.add(node)
                    pending += node.reads
        return in_order(found)


def indexed(
    proto: onnx.ModelProto, weights: Mapping[str, Weight], files: Iterable[Path] = ()
) -> Model:
    """A Model without types. It takes the protobuf over, and sorts its nodes if need be."""
    initializers: dict[str, onnx.TensorProto] = {}
    graph = _index(proto.graph, initializers)
    nodes = {inner.name: inner for node in graph.nodes for inner in node.walk()}
    producer = {name: node for node in nodes.values() for name in node.writes}
    constants = initializers.keys() - graph.inputs
    for index, node in enumerate(nodes.values()):
        node.index = index
        if constants.issuperset(node.reads) and all(map(_is_pure, node.walk())):
            node.constant = True
            constants.update(node.writes)
    opsets = {"": 1} | {opset.domain: opset.version for opset in proto.opset_import}
    return Model(
        proto, weights, graph, nodes, producer, initializers, frozenset(constants), opsets, [*files]
    )


def _index(proto: onnx.GraphProto, initializers: dict[str, onnx.TensorProto]) -> Graph:
    graph = Graph(proto, [v.name for v in proto.input], [v.name for v in proto.output])
    tensors = {t.name: t for t in (*proto.initializer, *map(densify, proto.sparse_initializer))}
    initializers |= tensors
    defined = {*graph.inputs, *tensors}
    ordered = True
    for source in proto.node:
        inner = {name: _index(body, initializers) for name, body in bodies(source)}
        reads = dict.fromkeys(source.input)
        for body in inner.values():
            reads.update(dict.fromkeys(body.captures))
        reads.pop("", None)
        writes = tuple(filter(None, source.output))
        node = Node(source, graph, source.name, op_name(source), tuple(reads), writes, inner)
        for name in reads:
            graph.readers[name].append(node)
        ordered = ordered and graph.readers.keys().isdisjoint(writes)
        defined.update(writes)
        graph.nodes.append(node)
    if not ordered:
        refill(proto.node, (node.proto for node in _sorted(graph)))
        return _index(proto, initializers)
    wanted = dict.fromkeys((*graph.readers, *graph.outputs))
    graph.captures = tuple(name for name in wanted if name not in defined)
    return graph


def dag_of(nodes: Sequence[Node]) -> nx.DiGraph[Node]:
    """The nodes, with an edge from each to those that read its results."""
    dag: nx.DiGraph[Node] = nx.DiGraph()
    dag.add_nodes_from(nodes)
    giver = {name: node for node in nodes for name in node.writes}
    dag.add_edges_from((giver[n], node) for node in nodes for n in node.reads if n in giver)
    return dag


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """The nodes in topological order."""
    return sorted(nodes, key=lambda node: node.index)


def _is_pure(node: Node) -> bool:
    return node.proto.domain in PURE_DOMAINS and not is_random(node.proto)


def _sorted(graph: Graph) -> list[Node]:
    place = {node: index for index, node in enumerate(graph.nodes)}
    dag = dag_of(graph.nodes)
    try:
        return list(nx.lexicographical_topological_sort(dag, key=place.__getitem__))
    except nx.NetworkXUnfeasible:
        names = [edge[0].name for edge in nx.find_cycle(dag)]
        loop = " -> ".join(map(repr, [*names[:6], names[0]]))
        raise OnnxifiError(f"The model is not valid: it has a cycle, {loop}.") from None
