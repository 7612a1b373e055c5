"""The read-only onnx-ir form in which backends see nodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import onnx
import onnx_ir as ir

from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import to_ir
from onnxifi_py.model.ops import default_attributes
from onnxifi_py.model.subgraph import Evaluate, fold
from onnxifi_py.model.types import is_known, type_text


@dataclass(frozen=True, eq=False)
class View:
    """A model as onnx-ir objects. They are built on first use, in whichever process that is."""

    model: Model
    evaluate: Evaluate

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.model, self.evaluate)

    @cached_property
    def nodes(self) -> dict[str, ir.Node]:
        """By name. A value has a `const_value` exactly if it is the same in every run."""
        return _nodes(self.model, self.evaluate)


def lone_values(types: Mapping[str, onnx.TypeProto]) -> Iterator[ir.Value]:
    """A value of each name and type, in no graph."""
    value_of_type = cache(_value_of_type)
    for name, type_ in types.items():
        like = value_of_type(type_.SerializeToString())
        yield ir.Value(name=name, type=like.type, shape=like.shape)


def _value_of_type(serialized: bytes) -> ir.Value:
    """Callers cache it, since a model has few types, and reading each anew would take long."""
    type_, value = onnx.TypeProto.FromString(serialized), ir.Value()
    if is_known(type_) and "map(" not in type_text(type_):  # onnx-ir has no maps
        ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(type=type_), value)
    return value


def _nodes(model: Model, evaluate: Evaluate) -> dict[str, ir.Node]:
    nodes, types, value_of_type = {}, model.types, cache(_value_of_type)
    graph = to_ir(model, types, inner_types=False).graph
    for node in graph.all_nodes() if len(model.nodes) > len(graph) else graph:
        nodes[str(node.name)] = node
        node.version = model.opsets.get(node.domain)
        for value in node.outputs:
            if (type_ := types.get(str(value.name))) is not None:
                like = value_of_type(type_.SerializeToString())
                value.type, value.shape = like.type, like.shape
        for value in filter(None, node.inputs):
            name = str(value.name)
            if name in model.constants and not isinstance(
                value.const_value, ir.TensorProtoTensor | ir.StringTensor | ir.LazyTensor
            ):
                value.const_value = ir.LazyTensor(
                    partial(_tensor, model, name, evaluate),
                    value.dtype or ir.DataType.UNDEFINED,
                    value.shape or ir.Shape([]),
                    cache=name not in model.weights,
                    name=name,
                )
    return nodes


def _tensor(model: Model, name: str, evaluate: Evaluate) -> ir.TensorProtocol:
    return ir.tensor(fold(model, [name], evaluate)[0])


def attribute(node: ir.Node, name: str) -> Any:
    """An attribute's value, or else the op's default for it, or else None."""
    if name in node.attributes:
        return node.attributes[name].value
    return _default(node.op_type, node.version or 1, node.domain, name)


@cache
def _default(op_type: str, version: int, domain: str, name: str) -> Any:
    found = default_attributes(op_type, version, domain).get(name)
    return found and ir.serde.deserialize_attribute(found).value
