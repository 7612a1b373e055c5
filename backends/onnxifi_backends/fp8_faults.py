"""Where onnxruntime and onnx.reference depart from ONNX's table for casts to FP8."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from onnxifi_py import Subgraph, fp8

_ROUNDS = ("Cast", "CastLike", "QuantizeLinear")


def _roundings(
    graph: onnx.GraphProto, subgraph: Subgraph
) -> Iterator[tuple[onnx.GraphProto, int, str, bool]]:
    """Each node that rounds to FP8, last first: its graph and place, the type, and `saturate`."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for body in (item.g for item in node.attribute if item.HasField("g")):
            yield from _roundings(body, subgraph)
        if node.op_type in _ROUNDS and (
            dtype := fp8.TYPES.get(subgraph.element_type(node.output[0]))
        ):
            saturates = all(item.i for item in node.attribute if item.name == "saturate")
            yield graph, index, dtype.name, saturates


def why_onnxruntime_rounds_wrongly(subgraph: Subgraph) -> str | None:
    """The reason, if the subgraph has a conversion to FP8 that onnxruntime gets wrong."""
    for graph, index, name, saturates in _roundings(subgraph.skeleton.graph, subgraph):
        if not saturates and not name.endswith("uz"):
            return f"it gets overflow to {name} wrong without saturation"
        if subgraph.element_type(graph.node[index].input[0]) == onnx.TensorProto.DOUBLE:
            return f"it would round float64 twice on the way to {name}"
    return None


def restore_old_infinity_rule(model: onnx.ModelProto, subgraph: Subgraph) -> None:
    """Before opset 24, infinity into an FNUZ type is NaN. Both saturate it, so make it NaN first."""
    if any(not o.domain and o.version >= fp8.SATURATES_INFINITY for o in model.opset_import):
        return
    for graph, index, name, saturates in _roundings(model.graph, subgraph):
        node = graph.node[index]
        x, zero, result = node.input[0], f"{node.output[0]}\1zero", f"{node.output[0]}\1finite"
        if saturates and name.endswith("uz") and subgraph.element_type(x) in (1, 10, 11, 16):
            node.input[0] = result
            graph.node.insert(index, onnx.helper.make_node("Add", [x, zero], [result]))
            graph.node.insert(index, onnx.helper.make_node("Sub", [x, x], [zero]))
