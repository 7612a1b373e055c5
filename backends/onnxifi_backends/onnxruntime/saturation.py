"""Keep int8 products exact on an x86 processor without VNNI.

There onnxruntime adds pairs of uint8 x int8 products in 16 bits, and saturates. Products of two
uint8 operands are exact.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxifi_py import Subgraph

# The positions of each signed operand that can saturate, and of its zero point.
_OPERANDS = {
    "DequantizeLinear": [(0, 2)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(0, 2), (1, 3)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "QAttention": [(1, 7)],
    "QGemm": [(3, 5)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
}
_NEED_UNSIGNED_DATA = ("QGemm", "QLinearConv", "QLinearMatMul")  # to take unsigned weights


def can_saturate(subgraph: Subgraph) -> bool:
    """Whether it has signed codes, and ops that are or may become integer products."""
    products = {*_OPERANDS, "QuantizeLinear"} - {"DequantizeLinear"}
    has_products = any(op.rpartition("::")[2] in products for op in subgraph.ops)
    return has_products and TensorProto.INT8 in subgraph.element_types


def make_unsigned(graph: onnx.GraphProto, subgraph: Subgraph) -> None:
    """Add 128 to signed operands and to their zero points, which changes no result."""
    quantised = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    for index, node in reversed(list(enumerate(graph.node))):
        for body in (item.g for item in node.attribute if item.HasField("g")):
            make_unsigned(body, subgraph)
        if node.op_type not in _OPERANDS:
            continue
        first = node.input[0]
        if node.op_type == "DequantizeLinear" and (
            first in quantised or first in subgraph.constants or subgraph.standby
        ):
            continue  # the optimiser converts these itself, or fuses nothing
        if (
            node.op_type in _NEED_UNSIGNED_DATA
            and subgraph.element_type(first) != TensorProto.UINT8
        ):
            continue
        for codes, point in _OPERANDS[node.op_type]:
            if subgraph.element_type(node.input[codes]) == TensorProto.INT8:
                for new in reversed(_shifted(node, codes, point)):
                    graph.node.insert(index, new)


def _shifted(node: onnx.NodeProto, codes: int, point: int) -> list[onnx.NodeProto]:
    """Point the node at unsigned operands, and return the nodes that give those."""
    added: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.output[0]}\1unsigned{codes}_{len(added)}"
        added.append(helper.make_node(op, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    offset = add("Constant", value=onnx.numpy_helper.from_array(np.array(128, np.int32)))
    node.input.extend([""] * (point + 1 - len(node.input)))
    for position in (codes, point):
        name = node.input[position]
        if name:
            wide = add("Add", add("Cast", name, to=TensorProto.INT32), offset)
        elif node.op_type == "DequantizeLinear":  # whose zero point has the shape of its scale
            wide = add("Expand", offset, add("Shape", node.input[1]))
        else:
            wide = offset
        node.input[position] = add("Cast", wide, to=TensorProto.UINT8)
    return added
