"""Choose an engine for each segment of a model. It knows segments only by what they measure."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence


def fastest[E: Hashable](
    times: Sequence[Mapping[E, float]], switch: Callable[[int], float]
) -> tuple[float, list[E]]:
    """The engines with the least total time, where a change before segment i costs `switch(i)`.

    Each segment has a time for each engine that may run it. O(segments * engines ** 2).

    >>> times = [{"a": 1, "b": 5}, {"a": 4, "b": 3}, {"a": 1, "b": 5}]
    >>> fastest(times, lambda _: 0.25), fastest(times, lambda _: 1)
    ((5.5, ['a', 'b', 'a']), (6, ['a', 'a', 'a']))
    """
    best: dict[E, tuple[float, list[E]]] = {}
    for index, options in enumerate(times):
        reached = {}
        for engine, seconds in options.items():
            ways = [
                (t + (switch(index) if e != engine else 0), path) for e, (t, path) in best.items()
            ]
            total, path = min(ways, key=lambda way: way[0], default=(0, []))
            reached[engine] = total + seconds, [*path, engine]
        best = reached
    return min(best.values(), key=lambda way: way[0], default=(math.inf, []))


def narrowest(work: Sequence[float], widths: Sequence[float]) -> int:
    """Where to halve a sequence: the place with the least crossing, near the middle of the work.

    `widths[i]` is what crosses in front of item i.

    >>> narrowest([1, 1, 1, 1, 1, 1], [0, 1, 9, 9, 5, 1])
    4
    """
    total, before = sum(work), [0.0]
    for amount in work:
        before.append(before[-1] + amount)

    def badness(place: int) -> tuple[float, float, float]:
        off_centre = abs(before[place] / total - 0.5)
        return max(off_centre, 0.2), widths[place], off_centre

    return min(range(1, len(work)), key=badness)
