"""A model under revision, with its large weights beside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

_SMALL = 1024  # bytes; shape inference may need the data of smaller tensors


@dataclass
class Draft:
    """`weights` hold the data of the initializers that are marked as external, as bytes."""

    model: onnx.ModelProto
    weights: dict[str, np.ndarray]
    guards: dict[str, str] = field(default_factory=dict)  # what the rewrites assume of an input

    def add(self, name: str, array: np.ndarray) -> str:
        """Add a large initializer."""
        self.model.graph.initializer.add(
            name=name,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        self.weights[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return name

    def take(self, model: onnx.ModelProto) -> None:
        """Go on with this model, whose weights are inside it."""
        self.model, self.weights = onnx.ModelProto(), {}
        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) > _SMALL:
                self.weights[tensor.name] = np.frombuffer(data, np.uint8)
                tensor.ClearField("raw_data")
                tensor.data_location = onnx.TensorProto.EXTERNAL
        self.model.CopyFrom(model)

    def inline(self) -> None:
        """Move the weights into the model."""
        for tensor in self.model.graph.initializer:
            if tensor.name in self.weights:
                tensor.ClearField("data_location")
                tensor.raw_data = self.weights.pop(tensor.name).tobytes()

    def import_contrib_ops(self) -> None:
        """Allow onnxruntime's own ops."""
        if all(opset.domain != "com.microsoft" for opset in self.model.opset_import):
            self.model.opset_import.add(domain="com.microsoft", version=1)

    def remove_dead_code(self) -> None:
        """Drop the nodes and initializers that no output depends on."""
        needed = _prune(self.model.graph)
        self.weights = {name: data for name, data in self.weights.items() if name in needed}


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The bodies in the graph at any depth, and then itself. In that order they may be refilled."""
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs(body)
    yield graph


def refill(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Give the graph these nodes, which may be among its own."""
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def _prune(graph: onnx.GraphProto) -> set[str]:
    needed, kept = {value.name for value in (*graph.output, *graph.input)}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(filter(None, node.output)):
            kept.append(node)
            needed.update(node.input, *map(_prune, _bodies(node)))
    refill(graph, kept[::-1])
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    return needed
