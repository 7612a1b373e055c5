"""Shapes as plain tuples. This module loads without onnx."""

from __future__ import annotations

from typing import Any

import numpy as np

Shape = tuple[int | str | None, ...]


def fits(shape: tuple[int, ...], declared: Shape | None) -> bool:
    """Whether an array's shape agrees with a declared one."""
    return declared is None or (
        len(shape) == len(declared)
        and all(a == b or not isinstance(b, int) for a, b in zip(shape, declared, strict=True))
    )


def shape_text(shape: Shape | None) -> str:
    """A shape for people, such as "1x3x?"."""
    if shape is None:
        return "any shape"
    times = " x " if any(isinstance(dim, str) and len(dim) > 1 for dim in shape) else "x"
    return times.join("?" if dim is None else str(dim) for dim in shape) or "scalar"


def why_not_tensor(
    value: Any, dtype: np.dtype[Any], shape: Shape | None, kinds: Any = np.ndarray
) -> str | None:
    """How the value differs from one of these `kinds` with this type and shape, if it does."""
    if not isinstance(value, kinds):
        return f"is {type(value).__name__}, not an array"
    if value.dtype != dtype and not {value.dtype.kind, dtype.kind} <= {*"OUS"}:
        return f"has type {value.dtype}, not {dtype}"
    if not fits(value.shape, shape):
        return f"has shape {shape_text(value.shape)}, not {shape_text(shape)}{layout_hint(value.shape, shape)}"
    return None


def layout_hint(found: tuple[int, ...], wanted: Shape | None) -> str:
    """The end of a sentence, if the shape is the wanted one in another order."""
    if len(found) > 2 and fits((found[0], found[-1], *found[1:-1]), wanted):
        return ", which looks like channels last (NHWC) in place of first"
    if len(found) > 2 and fits((found[0], *found[2:], found[1]), wanted):
        return ", which looks like channels first (NCHW) in place of last"
    if sorted(map(str, found)) == sorted(map(str, wanted or ())):
        return ", which looks like another layout"
    return ""
