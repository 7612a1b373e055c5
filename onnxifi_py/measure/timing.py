"""Time several things fairly on a noisy machine."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

Feed = Mapping[str, Any]
NOISE = 1.03  # a less simple plan must be faster by more than this
_BLOCK = 0.1  # seconds
_LEAST_ROUNDS = 5
_ERRORS = 2.5  # standard errors of a mean, which make it certain enough


@dataclass(frozen=True)
class Timing:
    """Seconds for one call: the median, and the quartiles around it."""

    median: float
    low: float
    high: float
    runs: int


@dataclass(frozen=True)
class Stopwatch:
    """How calls are timed.

    Args:
        callers: The threads that call at once.
        is_crowded: Count this process's CPU time, since others take turns with it.
        novelty: The share of calls whose shapes will be new to an engine, which may cost it a compile.
    """

    callers: int = 1
    is_crowded: bool = False
    novelty: float = 0.0

    def now(self) -> float:
        """In seconds."""
        return time.process_time() if self.is_crowded else time.perf_counter()

    def block(self, calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
        """The times of each call, from whole passes over all for about so long.

        It starts with untimed calls, in which caches warm and the threads that the previous engine
        left spinning go to sleep.
        """
        self._passes(calls[-1:], seconds / 2, 0)
        if self.callers == 1:
            return self._passes(calls, seconds, 0)
        with ThreadPoolExecutor(self.callers) as pool:
            each = pool.map(lambda n: self._passes(calls, seconds, n), range(self.callers))
            return [[*itertools.chain(*times)] for times in zip(*each, strict=True)]

    def _passes(
        self, calls: Sequence[Callable[[], object]], seconds: float, first: int
    ) -> list[list[float]]:
        times: list[list[float]] = [[] for _ in calls]
        order = [(first + step) % len(calls) for step in range(len(calls))]
        start = now = self.now()
        while not times[0] or now - start < seconds:
            for index in order:
                calls[index]()
                before, now = now, self.now()
                times[index].append(now - before)
        return times

    def race[K: Hashable](
        self, calls: Mapping[K, Sequence[Callable[[], object]]], seconds: float, rounds: int = 3
    ) -> dict[K, list[list[float]]]:
        """Alternate blocks of each, for about `seconds` in all and at least `rounds` times."""
        found = {key: [list[float]() for _ in each] for key, each in calls.items()}
        block = min(_BLOCK * self.callers, seconds / (2 * rounds * len(calls)))
        deadline = self.now() + seconds
        while rounds > 0 or self.now() < deadline:
            rounds -= 1
            for key, each in calls.items():
                for times, more in zip(found[key], self.block(each, block), strict=True):
                    times += more
        return found

    def typical(self, times: Sequence[float]) -> float:
        """The median, or among several callers the mean, since a starved one must count."""
        return statistics.median(times) if self.callers == 1 else statistics.fmean(times)


def race[K: Hashable](
    calls: Mapping[K, Callable[[], object]], seconds: float, rounds: int = 3
) -> dict[K, Timing]:
    """`Stopwatch.race` by the wall clock, for one call each."""
    found = Stopwatch().race({key: [call] for key, call in calls.items()}, seconds, rounds)
    return {key: _summary(times) for key, (times,) in found.items()}


def cycling[T](call: Callable[[T], object], arguments: Sequence[T]) -> Callable[[], Any]:
    """A function that makes the call with each of the arguments in turn."""
    turns = itertools.cycle(arguments)
    return lambda: call(next(turns))


def representatives(
    samples: Sequence[Feed], most: int = 4, results: Sequence[Sequence[Any]] = ()
) -> list[tuple[Feed, float]]:
    """A few samples of different sizes, each with the share of all that is nearest to it.

    The sizes of their `results` count too, since those may depend on the data.
    """
    sizes = [sum(np.size(value) for value in feed.values()) for feed in samples]
    for place, outputs in enumerate(results):
        sizes[place] += sum(getattr(value, "size", 0) for value in outputs)
    distinct = sorted(set(sizes))
    places = np.linspace(0, len(distinct) - 1, min(len(distinct), most)).round()
    chosen = [distinct[int(place)] for place in places]
    nearest = Counter(min(chosen, key=lambda other: abs(other - size)) for size in sizes)
    return [(samples[sizes.index(size)], nearest[size] / len(samples)) for size in chosen]


def is_faster(speeds: Sequence[float]) -> bool | None:
    """Whether a challenger clearly wins, by its speed over the other's in each of some rounds.

    None while the rounds are too few, or disagree too much, to say.

    >>> is_faster([1.2, 1.3, 1.1, 1.2, 1.2]), is_faster([1.0] * 5), is_faster([2, 0.5, 2, 0.5, 2])
    (True, False, None)
    """
    if len(speeds) < _LEAST_ROUNDS:
        return None
    gains = [*map(math.log, speeds)]
    gain, doubt = statistics.fmean(gains), _ERRORS * statistics.stdev(gains) / len(gains) ** 0.5
    if gain > max(doubt, math.log(NOISE)):
        return True
    return False if gain + doubt < 2 * math.log(NOISE) and gain < math.log(NOISE) else None


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times * 2, method="inclusive")
    return Timing(median, low, high, len(times))
