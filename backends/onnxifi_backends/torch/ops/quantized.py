"""QuantizeLinear and DequantizeLinear, for 8-bit integers and FP8."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxifi_backends.torch.ops.elementwise import cast, why_not_rounded
from onnxifi_backends.torch.ops.table import FLOATS, FP8, INTEGERS, constant, has_operand, op


def along(scale: Tensor, x: Tensor, axis: int) -> Tensor:
    """One number for the tensor or for each entry of an axis, shaped to broadcast."""
    if scale.numel() != 1 and scale.numel() != x.shape[axis]:
        raise ValueError("there is not one scale for each entry of the axis")
    return (
        scale.reshape(())
        if scale.numel() == 1
        else scale.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    )


def _why_not(node: ir.Node) -> str | None:
    point = node.inputs[2] if has_operand(node, 2) else None
    if point is not None and point.dtype in FP8:
        values = constant(node, 2)
        if values is None or values.astype(np.float32).any():
            return "an FP8 zero point that may not be zero"
    return why_not_rounded(node)


_FACTS: dict[str, Any] = {
    "only": {"block_size": (0,), "precision": (0, 1)},
    "ignored": ("output_dtype", "saturate"),
    "why_not": _why_not,
}


@op("QuantizeLinear", types=FLOATS | FP8, **_FACTS)
def _quantize(
    x: Tensor, scale: Tensor, point: Tensor | None = None, *, axis: int = 1, dtype: torch.dtype
) -> Tensor:
    scaled = x.float() / along(scale, x, axis).float()
    if dtype.is_floating_point:
        return cast(scaled, dtype=dtype)
    shifted = scaled.round() if point is None else scaled.round() + along(point, x, axis)
    return shifted.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@op("DequantizeLinear", types=INTEGERS | FP8, **_FACTS)
def _dequantize(
    x: Tensor, scale: Tensor, point: Tensor | None = None, *, axis: int = 1, dtype: torch.dtype
) -> Tensor:
    if point is not None and not x.is_floating_point():
        x = x.int() - along(point, x, axis).int()
    return (x.float() * along(scale, x, axis).float()).to(dtype)
