"""How far a result is from the reference's: the one measure that `verify` and `tune` share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxifi_py import fp8

Measure = Callable[[Any, Any], float]
_GAP = 30  # slices whose sizes differ by this factor, with none between, are different quantities
_LONGEST_AXIS, _SMALLEST_SLICE = 256, 4
_NOISE = 1e-6  # a part this much smaller than the whole is measured as if it had this size


def error(result: Any, reference: Any, parts: np.ndarray | None = None) -> float:
    """The relative error ‖result - reference‖ / ‖reference‖ of the whole, or of its worst part.

    `parts` labels the elements that belong together. Slices along a short axis that are far smaller
    than the rest are a part too, such as a detector's scores beside its boxes.

    8-bit values are compared in codes: the share that moved by one, or else the largest move. The
    error is infinite for another shape or type, for NaN or infinity in other places, and for any
    difference in wider integers, booleans or strings.

    >>> boxes = np.tile([600.0, 300.0, 0.5], (10, 1))
    >>> error(boxes * [1, 1, 0], boxes)
    1.0
    """
    if isinstance(reference, dict):
        same_keys = isinstance(result, dict) and result.keys() == reference.keys()
        return (
            error(np.array([result[k] for k in reference]), np.array([*reference.values()]))
            if same_keys
            else math.inf
        )
    if isinstance(reference, list):
        same_length = isinstance(result, list) and len(result) == len(reference)
        return max(map(error, result, reference), default=0.0) if same_length else math.inf
    result, reference = np.asarray(result), np.asarray(reference)
    kind = reference.dtype
    if result.shape != reference.shape or (result.dtype != kind and kind.kind != "O"):
        return math.inf
    if "float" not in kind.name:
        if kind in (np.int8, np.uint8):
            return _in_codes(result.astype(int), reference.astype(int))
        return 0.0 if np.array_equal(result, reference) else math.inf
    ours, theirs = result.astype(np.float64), reference.astype(np.float64)
    odd = ~np.isfinite(theirs)
    if not (
        np.array_equal(ours[odd], theirs[odd], equal_nan=True) and np.isfinite(ours[~odd]).all()
    ):
        return math.inf
    if kind in fp8.TYPES.values():
        return _in_codes(*(_ordinals(array[~odd]) for array in (result, reference)))
    ours[odd] = theirs[odd] = 0
    scale = np.abs(theirs).max(initial=0) or 1.0  # so that squares neither overflow nor vanish
    return _relative(((ours - theirs) / scale) ** 2, (theirs / scale) ** 2, parts)


def _ordinals(array: np.ndarray) -> np.ndarray:
    codes = array.view(np.uint8).astype(int)
    return np.where(codes < 0x80, codes, 0x80 - codes)


def _in_codes(result: np.ndarray, reference: np.ndarray) -> float:
    moves = np.abs(result - reference)
    return 0.0 if not moves.size else float(moves.max() if moves.max() > 1 else moves.mean())


def _relative(distance: np.ndarray, size: np.ndarray, parts: np.ndarray | None) -> float:
    """From the squares of the differences and of the reference."""
    if not size.any():
        return math.sqrt(distance.sum())
    floor = _NOISE**2 * size.mean()
    groups = [(distance.mean(), size.mean())]
    if parts is not None and parts.shape == size.shape:
        groups += [(distance[parts == p].mean(), size[parts == p].mean()) for p in np.unique(parts)]
    for axis, length in enumerate(size.shape):
        if 1 < length <= _LONGEST_AXIS and size.size >= _SMALLEST_SLICE * length:
            others = tuple(other for other in range(size.ndim) if other != axis)
            sizes, distances = size.mean(others), distance.mean(others)
            order = np.array([index for index in np.argsort(sizes) if sizes[index] > floor])
            for gap in np.flatnonzero(sizes[order[1:]] > _GAP**2 * sizes[order[:-1]]):
                groups.append((distances[order[: gap + 1]].mean(), sizes[order[: gap + 1]].mean()))
    return max(math.sqrt(off / max(own or size.mean(), floor)) for off, own in groups)
