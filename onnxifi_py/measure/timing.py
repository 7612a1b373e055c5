"""Time several things fairly on a noisy machine."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
_BLOCK = 0.1  # seconds


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median, and the quartiles around it."""

    median: float
    low: float
    high: float
    runs: int


def race(
    calls: Mapping[K, Callable[[], object]], seconds: float, rounds: int = 3
) -> dict[K, Timing]:
    """Time the calls in alternating blocks, for about `seconds` in all and at least `rounds` each.

    Each block starts with untimed calls, in which caches warm and the threads that the previous
    engine left spinning go to sleep.
    """
    samples: dict[K, list[float]] = {key: [] for key in calls}
    block = min(_BLOCK, seconds / (2 * rounds * len(calls)))
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for key, call in calls.items():
            _repeat(call, block / 2)
            samples[key] += _repeat(call, block)
    return {key: _summary(times) for key, times in samples.items()}


def cycling(call: Callable[[T], object], arguments: Sequence[T]) -> Callable[[], object]:
    """A function that makes the call with each of the arguments in turn."""
    turns = itertools.cycle(arguments)
    return lambda: call(next(turns))


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    start = now = time.perf_counter()
    while not times or now - start < seconds:
        call()
        before, now = now, time.perf_counter()
        times.append(now - before)
    return times


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times * 2, method="inclusive")
    return Timing(median, low, high, len(times))
