"""Keep stock onnxruntime from deleting a Relu in front of an FP8 QuantizeLinear.

It takes a zero point of 0 to mean that the type has no negative numbers. From opset 21 the type can
be named without a zero point, which means the same and is left alone.
"""

from __future__ import annotations

import onnx

from onnxifi_py import fp8
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import refill
from onnxifi_py.model.subgraph import Evaluate, fold


def without_fp8_zero_points(model: Model, evaluate: Evaluate) -> Model:
    """The model with `output_dtype` in place of each FP8 zero point of 0, if it has a Relu."""
    nodes = [node for node in model.nodes.values() if _has_fp8_zero_point(model, node)]
    if not nodes or not any(node.op == "Relu" for node in model.nodes.values()):
        return model
    points = sorted({node.proto.input[2] for node in nodes})
    values = fold(model, points, evaluate)
    zeros = {name for name, v in zip(points, values, strict=True) if not fp8.decode(v).any()}
    model = at_opset(model, max(21, model.opsets[""]))
    replacements = {}
    for node in (model.nodes[old.name] for old in nodes if old.proto.input[2] in zeros):
        new = onnx.NodeProto.FromString(node.proto.SerializeToString())
        dtype = onnx.helper.make_attribute("output_dtype", model.element_type(new.input.pop()))
        refill(new.attribute, [*(a for a in new.attribute if a.name != dtype.name), dtype])
        replacements[node] = [new]
    return edited(model, replacements)


def _has_fp8_zero_point(model: Model, node: Node) -> bool:
    if node.op != "QuantizeLinear" or len(node.proto.input) < 3:
        return False
    return (
        node.proto.input[2] in model.constants
        and model.element_type(node.proto.input[2]) in fp8.TYPES
    )
