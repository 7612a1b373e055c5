"""Change a model, giving a new model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto

from onnxifi_py.model.index import Model, Node, indexed
from onnxifi_py.model.inference import inferred
from onnxifi_py.model.protos import Names, all_graphs, refill
from onnxifi_py.model.weights import detach


def fresh_names(model: Model) -> Names:
    """A source of names that no node or value of the model has."""
    return Names({*model.nodes, *model.types, *model.producer, *model.initializers})


class Tape:
    """Writes the nodes that replace one node. An operand that is no value becomes a Constant."""

    def __init__(self, names: Names, stem: str, opset: int = 0) -> None:
        self.nodes: list[NodeProto] = []
        self.opset = opset
        self.set_aside: set[str] = set()  # by name
        self._names = names
        self._stem = stem

    def __call__(self, op: str, *inputs: Any, gives: str = "", **attributes: Any) -> str:
        """Add a node with one result, and return the result's name."""
        self.several(op, 1, *inputs, **attributes)
        self.nodes[-1].output[0] = gives or self.nodes[-1].output[0]
        return str(self.nodes[-1].output[0])

    def several(self, op: str, count: int, /, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with so many results, and return their names."""
        reads = [self._name_of(item) for item in inputs]
        name = self._names.claim(f"{self._stem}/{op}")
        results = [self._names.claim(f"{name}_result") for _ in range(count)]
        self.nodes.append(onnx.helper.make_node(op, reads, results, name, **attributes))
        return results

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The nodes added within may stay on the host: the rewrite is of use without them."""
        start = len(self.nodes)
        yield
        self.set_aside.update(node.name for node in self.nodes[start:])

    def _name_of(self, operand: Any) -> str:
        if isinstance(operand, ir.Value):
            return str(operand.name)
        return (
            operand or "" if operand is None or isinstance(operand, str) else self.constant(operand)
        )

    def constant(self, value: Any, gives: str = "") -> str:
        """Add a Constant, and return its result's name. A Python float becomes float32."""
        array = np.asarray(value, np.float32 if type(value) is float else None)
        return self("Constant", gives=gives, value=onnx.numpy_helper.from_array(array))


def replace_nodes(graph: onnx.GraphProto, replacements: Mapping[Node, Sequence[NodeProto]]) -> None:
    """Replace nodes at any depth, in place."""
    by_name = {node.name: nodes for node, nodes in replacements.items()}
    for each in reversed(all_graphs(graph)):
        refill(each.node, (new for old in each.node for new in by_name.get(old.name, (old,))))


def edited(
    model: Model,
    replacements: Mapping[Node, Sequence[NodeProto]],
    change: Callable[[onnx.ModelProto], object] | None = None,
    *,
    keeps_types: bool = False,
) -> Model:
    """The model with each of these nodes, at any depth, replaced. New names must be fresh.

    `change` may then alter the rest of it. Weights that lose their last reader are dropped.
    An edit that `keeps_types` adds no value, which saves inferring them again.
    """
    if not replacements and change is None:
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    if replacements:
        replace_nodes(proto.graph, replacements)
    if change:
        change(proto)
    unread = {name for node in replacements for name in node.reads} & model.initializers.keys()
    for graph in all_graphs(proto.graph) if unread else ():
        unread.difference_update(name for node in graph.node for name in node.input)
        unread.difference_update(value.name for value in (*graph.input, *graph.output))
    if unread:
        refill(
            proto.graph.initializer, (t for t in proto.graph.initializer if t.name not in unread)
        )
    weights = {name: weight for name, weight in model.weights.items() if name not in unread}
    if keeps_types:
        known = {key: getattr(model, key) for key in ("types", "only_declared", "is_refined")}
        return replace(indexed(proto, weights, model.files), **known)
    return inferred(proto, weights | detach(proto, Path(), placeholders=weights), model.files)
