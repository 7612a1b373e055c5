"""The input shapes that a region has met, and how its backend fared on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxifi_py.regions.region import Signature

_MOST_KEPT = 1024


def signature_of(inputs: Sequence[Any]) -> Signature:
    """The shape of each input."""
    return tuple([getattr(value, "shape", ()) for value in inputs])


class ShapeHistory:
    """The signatures on which one region's backend has passed and failed."""

    def __init__(self) -> None:
        self.passed: set[Signature] = set()
        self.failed: set[Signature] = set()
        # The range of each dimension, for each pattern of dimensions that are equal.
        self._ranges: dict[tuple[int, ...], list[tuple[int, int]]] = {}

    def record(self, signature: Signature, *, passed: bool) -> None:
        """Note one run's outcome."""
        known = self.passed if passed else self.failed
        if signature in known:
            return
        if len(known) >= _MOST_KEPT:
            known.clear()
        known.add(signature)
        if passed:
            sizes, pattern = _flattened(signature)
            ranges = self._ranges.get(pattern) or [(size, size) for size in sizes]
            self._ranges[pattern] = [
                (min(low, size), max(high, size))
                for size, (low, high) in zip(sizes, ranges, strict=True)
            ]

    def is_familiar(self, signature: Signature) -> bool:
        """Whether the sizes lie between those of runs that passed, with the same ones equal.

        >>> history = ShapeHistory()
        >>> for length in 5, 90:
        ...     history.record(((1, length), (1, length)), passed=True)
        >>> [history.is_familiar(((1, a), (1, b))) for a, b in [(8, 8), (8, 9), (513, 513)]]
        [True, False, False]
        """
        sizes, pattern = _flattened(signature)
        ranges = self._ranges.get(pattern)
        return ranges is not None and all(
            low <= size <= high for size, (low, high) in zip(sizes, ranges, strict=True)
        )


def _flattened(signature: Signature) -> tuple[list[int], tuple[int, ...]]:
    sizes = [size for shape in signature for size in shape]
    first: dict[int, int] = {}
    return sizes, tuple(first.setdefault(size, index) for index, size in enumerate(sizes))
