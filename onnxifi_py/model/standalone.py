"""The last edits that make some nodes a graph that an engine reads."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import numpy_helper

from onnxifi_py.model.ops import op_name
from onnxifi_py.model.protos import all_nodes, refill
from onnxifi_py.model.weights import densify

# The IR version that brought the element types from each number on.
_IR_FOR_TYPE = {16: 4, 17: 9, 21: 10, 23: 11, 24: 12, 25: 13, 27: 14}
_NARROW = "\1float16"  # ends the inner name of a port that is widened


def widen_ports(graph: onnx.GraphProto, wide: Collection[str]) -> None:
    """Put a Cast behind each such input and before each such output. Engines then cancel them."""
    float32, float16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    inputs, outputs = ([v for v in side if v.name in wide] for side in (graph.input, graph.output))
    inner = {value.name: value.name + _NARROW for value in (*inputs, *outputs)}
    for value in (*inputs, *outputs):
        value.type.tensor_type.elem_type = float32
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]

    def cast(source: str, result: str, to: int) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [result], f"{result}\1cast", to=to)

    before = [cast(value.name, inner[value.name], float16) for value in inputs]
    after = [cast(inner[value.name], value.name, float32) for value in outputs]
    refill(graph.node, [*before, *graph.node, *after])


def constants_to_initializers(graph: onnx.GraphProto) -> None:
    """Replace the graph's own Constant nodes, of any kind."""
    constants = [node for node in graph.node if op_name(node) == "Constant"]
    for node in constants:
        graph.initializer.append(_tensor_of(node.attribute[0]))
        graph.initializer[-1].name = node.output[0]
    if constants:
        refill(graph.node, (node for node in graph.node if op_name(node) != "Constant"))


def _tensor_of(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.SparseTensorProto):
        return densify(value)
    if isinstance(value, onnx.TensorProto):
        return value
    kind = attribute.name.removeprefix("value_").removesuffix("s")
    return numpy_helper.from_array(
        np.array(value, {"float": np.float32, "int": np.int64}.get(kind, object))
    )


def make_portable(model: onnx.ModelProto, element_types: Collection[int]) -> None:
    """Give the model the lowest IR version that holds it, since vendors' readers are often old."""
    graph = model.graph
    for node in all_nodes(graph.node):
        node.ClearField("metadata_props")
    newest_type = max(element_types, default=0)
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True),
        *(version for first, version in _IR_FOR_TYPE.items() if newest_type >= first),
        4 if graph.initializer else 3,
        8
        if any(value.type.HasField("optional_type") for value in (*graph.input, *graph.output))
        else 3,
        *(10 if function.overload else 8 for function in model.functions),
    )
