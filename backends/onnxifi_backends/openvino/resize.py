"""Resize to the nearest pixel as a Gather for each axis, with ONNX's own arithmetic.

The engine's kernel computes the positions in another order, and so breaks ties the other way.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import constant, rank

_HALF, _ONE = np.float32(0.5), np.float32(1)
_TIE = np.float32(1e-6)  # onnxruntime takes a position this near to halfway for a tie


def nearest_by_gathering(op: Any) -> Any:
    """None where the kernel is right: for whole factors, which make no such ties."""
    settings = {key: str(value).lower() for key, value in op.get_attributes().items()}
    x, given, *rest = op.input_values()
    mode, by_sizes = (
        settings["coordinate_transformation_mode"],
        settings["shape_calculation_mode"] == "sizes",
    )
    axes = constant(rest[0]) if rest else np.arange(rank(x))
    if settings["mode"] != "nearest" or axes is None or mode not in _POSITIONS:
        return None
    known, shape = constant(given), x.get_partial_shape()
    factors: list[float | None] = [None] * len(axes)
    for index, axis in enumerate(axes.tolist() if known is not None else ()):
        assert known is not None
        if not by_sizes or shape[axis].is_static:
            factors[index] = known[index] / (shape[axis].get_length() if by_sizes else 1)
    if mode != "align_corners" and all(factor in (1, 2, 4, 8, 16) for factor in factors):
        return None
    result = x
    for index, axis in enumerate(axes.tolist()):
        if factors[index] == 1:
            continue
        old = ops.convert(ops.gather(ops.shape_of(x), axis, 0), "f32")
        wanted = ops.convert(ops.gather(given, index, 0), "f32")
        scale = ops.divide(wanted, old) if by_sizes else wanted
        new = wanted if by_sizes else ops.floor(ops.multiply(old, scale))
        places = ops.range(np.float32(0), new, _ONE, "f32")
        at = _NEAREST[settings["nearest_mode"]](_POSITIONS[mode](places, scale, old, new))
        inside = ops.minimum(ops.maximum(at, np.float32(0)), ops.subtract(old, _ONE))
        result = ops.gather(result, ops.convert(inside, "i32"), axis).output(0)
    return result


def _half_pixel(at: Any, scale: Any, *_: Any) -> Any:
    return ops.subtract(ops.divide(ops.add(at, _HALF), scale), _HALF)


def _rounded(at: Any, goes_up: Any, past_half: np.float32) -> Any:
    below = ops.floor(at)
    excess = ops.subtract(ops.subtract(at, below), _HALF)
    return ops.add(below, ops.convert(goes_up(excess, past_half), "f32"))


_POSITIONS: dict[str, Any] = {
    "align_corners": lambda at, scale, old, new: ops.divide(
        ops.multiply(at, ops.subtract(old, _ONE)), ops.maximum(ops.subtract(new, _ONE), _ONE)
    ),
    "asymmetric": lambda at, scale, old, new: ops.divide(at, scale),
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda at, scale, old, new: ops.multiply(
        _half_pixel(at, scale), ops.convert(ops.greater(new, _ONE), "f32")
    ),
    "tf_half_pixel_for_nn": lambda at, scale, old, new: ops.divide(ops.add(at, _HALF), scale),
}
_NEAREST: dict[str, Any] = {
    "ceil": ops.ceiling,
    "floor": ops.floor,
    "round_prefer_ceil": lambda at: _rounded(at, ops.greater_equal, -_TIE),
    "round_prefer_floor": lambda at: _rounded(at, ops.greater, _TIE),
    "simple": ops.floor,
}
