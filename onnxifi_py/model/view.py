"""The read-only onnx-ir form in which backends see nodes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import to_ir


def view(model: Model, fold: Callable[[str], np.ndarray]) -> dict[str, ir.Node]:
    """Each node by name. A value has a `const_value` exactly if it is the same in every run."""
    nodes = {}
    for node in to_ir(model, model.types).graph.all_nodes():
        nodes[str(node.name)] = node
        node.version = model.opsets.get(node.domain)
        for value in filter(None, node.inputs):
            name = str(value.name)
            if name in model.constants and not isinstance(
                value.const_value, ir.TensorProtoTensor | ir.StringTensor | ir.LazyTensor
            ):
                value.const_value = ir.LazyTensor(
                    partial(_tensor, fold, name),
                    value.dtype or ir.DataType.UNDEFINED,
                    value.shape or ir.Shape([]),
                    cache=name not in model.weights,
                    name=name,
                )
    return nodes


def _tensor(fold: Callable[[str], np.ndarray], name: str) -> ir.TensorProtocol:
    return ir.tensor(fold(name))


@cache
def _defaults(op_type: str, version: int, domain: str) -> dict[str, Any]:
    if not onnx.defs.has(op_type, version, domain):
        return {}
    return {
        name: ir.serde.deserialize_attribute(formal.default_value).value
        for name, formal in onnx.defs.get_schema(op_type, version, domain).attributes.items()
        if formal.default_value.type
    }


def attribute(node: ir.Node, name: str) -> Any:
    """An attribute's value, or else the op's default for it, or else None."""
    if name in node.attributes:
        return node.attributes[name].value
    return _defaults(node.op_type, node.version or 1, node.domain).get(name)
