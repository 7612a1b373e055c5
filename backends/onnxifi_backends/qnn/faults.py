"""What Qualcomm's provider accepts, and then gets wrong or dies on."""

from __future__ import annotations

import onnx_ir as ir

from onnxifi_py import Refusal, attribute


def why_wrong(node: ir.Node) -> Refusal | None:
    """For a node whose shapes are all fixed."""
    reason = _reason(node)
    return Refusal(reason, "limit") if reason else None


def _reason(node: ir.Node) -> str | None:
    operands = [value for value in node.inputs if value and value.name]
    results = [value for value in node.outputs if value.name]
    data = operands[:1] if node.op_type == "Resize" else operands
    if any(0 in (value.shape or ()) for value in (*data, *results)):
        return "QNN dies on an empty tensor"
    first = operands[0] if operands else results[0]
    match node.op_type:
        case "Resize" if attribute(node, "mode") == "nearest":
            sizes = zip(_sizes(first), _sizes(results[0]), strict=True)
            if any(after < before for before, after in sizes):
                return "QNN picks the wrong pixels when it shrinks by the nearest one"
        case "Mod" if first.dtype == ir.DataType.UINT8:
            return "QNN gets uint8 remainders wrong"
        case "Add" | "Sub" | "Mul" if first.dtype == ir.DataType.INT64:
            return "QNN computes int64 in 32 bits"
    return None


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return value.shape.numpy() if value.shape else ()
