"""Bisection over a sequence that fails. It knows nothing of ONNX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence


def culprits[T, R](
    items: Sequence[T], fails: Callable[[Sequence[T]], R | None], most: float = math.inf
) -> dict[T, R]:
    """Items to take out, each with its reason, so that every stretch between them passes.

    The whole is known to fail. Each culprit ends the shortest failing stretch after the one before
    it, so a fault that takes two items is found too. Stretches grow eightfold and are then halved:
    O(log n) trials for each culprit, of a total size of O(n log n).

    >>> culprits(range(100), lambda some: "odd one out" if 42 in some else None)
    {42: 'odd one out'}
    """
    found: dict[T, R] = {}
    start = 0
    while start < len(items) and len(found) < most:
        good, bad, reason = start, start, None
        while reason is None and bad < len(items):
            good, bad = bad, min(len(items), start + max(1, 8 * (bad - start)))
            reason = fails(items[start:bad])
        if reason is None:
            break
        while bad - good > 1:
            middle = (good + bad) // 2
            if shorter := fails(items[start:middle]):
                bad, reason = middle, shorter
            else:
                good = middle
        found[items[bad - 1]] = reason
        start = bad
    return found
