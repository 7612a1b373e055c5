"""How far a result is from the reference's: the one measure that all checks share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.sizes import why_not_tensor
from onnxifi_py.wording import percent

Measure = Callable[[Any, Any], float]
_GAP = 30  # slices whose sizes differ by this factor, with none between, are different quantities
_LONGEST_AXIS, _SMALLEST_SLICE = 256, 4
_NOISE = 1e-6  # a part this much smaller than the whole is measured as if it had this size


@dataclass(frozen=True)
class Difference:
    """Floats differ by a relative error, and 8-bit values by codes. The two are never mixed."""

    error: float = 0.0  # infinite for another shape or type, NaN in other places, or other integers
    codes: int = 0  # the largest move of an 8-bit value
    share: float = 0.0  # of the elements that have another code, integer or NaN
    problem: str | None = None  # in words, where there is no figure

    def is_within(self, tolerance: float) -> bool:
        """Codes pass if none moved by more than one, and no larger share than this did."""
        return self.error <= tolerance and self.codes <= 1 and self.share <= tolerance

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        said = [f"error {self.error:.1e}"] if self.error or not self.codes else []
        if self.codes:
            said.append(f"{percent(self.share, 1)} of the codes moved, by up to {self.codes}")
        return ", and ".join(said)


def valid_tolerance(tolerance: object) -> float:
    """What a user gave, if it is one."""
    if isinstance(tolerance, str):
        raise OnnxifiError(f"The tolerance is the string {tolerance!r}. Give a number.")
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise OnnxifiError(
            f"No result can meet a tolerance of {tolerance!r}. Give a relative error, such as 1e-2."
        )
    return tolerance


def worst(differences: Iterable[Difference]) -> Difference:
    """The largest of each figure, and the first problem."""
    found = [Difference(), *differences]
    return Difference(
        max(each.error for each in found),
        max(each.codes for each in found),
        max(each.share for each in found),
        next((each.problem for each in found if each.problem), None),
    )


def failure(problem: str) -> Difference:
    """The difference of a result that cannot be compared, or that never came."""
    return Difference(math.inf, 0, 1.0, problem)


def error(result: Any, reference: Any, parts: np.ndarray | None = None) -> float:
    """The least tolerance that the `difference` is within, which may be infinite.

    >>> boxes = np.tile([600.0, 300.0, 0.5], (10, 1))
    >>> error(boxes * [1, 1, 0], boxes)
    1.0
    """
    return least_tolerance(difference(result, reference, parts))


def least_tolerance(found: Difference) -> float:
    """The least that it is within. None lets a code move by two."""
    return max(found.error, found.share) if found.codes <= 1 else math.inf


def difference(
    result: Any, reference: Any, parts: np.ndarray | None = None, measure: Measure | None = None
) -> Difference:
    """The relative error is ‖result - reference‖ / ‖reference‖, of the whole or of its worst part.

    `parts` labels the elements that belong together. Slices along a short axis that are far smaller
    than the rest are a part too, such as a detector's scores beside its boxes. A user's `measure`
    takes the place of all that, where the shapes agree.
    """
    if measure and getattr(result, "shape", None) == getattr(reference, "shape", None):
        value = float(measure(result, reference))
        return Difference(math.inf if math.isnan(value) else value)
    if isinstance(reference, dict):
        if not (isinstance(result, dict) and result.keys() == reference.keys()):
            return failure("has other keys")
        return difference(np.array([result[k] for k in reference]), np.array([*reference.values()]))
    if isinstance(reference, list):
        if not (isinstance(result, list) and len(result) == len(reference)):
            return failure(f"is not a sequence of {len(reference)}")
        return worst(map(difference, result, reference))
    result, reference = np.asarray(result), np.asarray(reference)
    if problem := why_not_tensor(result, reference.dtype, reference.shape):
        return failure(problem)
    return _in_values(result, reference, parts) if result.size else Difference()


def _in_values(result: np.ndarray, reference: np.ndarray, parts: np.ndarray | None) -> Difference:
    kind = reference.dtype
    if kind in (np.int8, np.uint8):
        return _in_codes(result.astype(np.int16), reference.astype(np.int16))
    if "float" not in kind.name:
        return _unequal(result != reference, "differ")
    ours, theirs = result.astype(np.float64), reference.astype(np.float64)
    odd = ~(np.isfinite(ours) & np.isfinite(theirs))
    if odd.any():
        if (wrong := odd & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))).any():
            return _unequal(wrong, "are NaN or infinite on one side only")
        ours[odd] = theirs[odd] = 0
    if kind.name.startswith("float8_") and "e8m0" not in kind.name:
        return _in_codes(*(_ordinals(array[~odd]) for array in (result, reference)))
    scale = np.abs(theirs).max() or 1.0  # so that squares neither overflow nor vanish
    with np.errstate(over="ignore"):
        return Difference(_relative(((ours - theirs) / scale) ** 2, (theirs / scale) ** 2, parts))


def _unequal(wrong: Any, how: str) -> Difference:
    number, size = int(np.count_nonzero(wrong)), np.size(wrong)
    if not number:
        return Difference()
    return Difference(math.inf, 0, number / size, f"has {number:,} of {size:,} elements that {how}")


def _ordinals(array: np.ndarray) -> np.ndarray:
    codes = array.view(np.uint8).astype(int)
    return np.where(codes < 0x80, codes, 0x80 - codes)


def _in_codes(result: np.ndarray, reference: np.ndarray) -> Difference:
    moves = np.abs(result - reference)
    return Difference(0.0, int(moves.max(initial=0)), np.count_nonzero(moves) / (moves.size or 1))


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


def of_codes(result: Any, reference: Any, zero_point: Any) -> Difference:
    """Codes measured as the floats that they stand for, unless they are closer as codes."""
    found = difference(result, reference)
    if (
        zero_point is None
        or np.ptp(zero_point)
        or why_not_tensor(result, reference.dtype, reference.shape)
    ):
        return found
    zero = np.float64(np.mean(zero_point))
    return min(found, difference(result - zero, reference - zero), key=least_tolerance)
