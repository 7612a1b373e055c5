"""Divide a DAG of tasks into consecutive stages. It knows nothing of ONNX."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MOST_SEARCHED = 64  # tasks, up to which every running order is considered
_MOST_PREFIXES = 2000  # of those orders
_BUCKETS = 400  # stretches of one order, each of which offers its narrowest place for a boundary
EVERYWHERE = -1


class Task(NamedTuple):
    """Tasks are given in a topological order, and refer to each other by their places in it."""

    work: float
    weights: Mapping[str, int]  # a stage holds each once, however many of its tasks read it
    results: Sequence[tuple[int, Sequence[int]]]  # the size of each, and the tasks that read it
    stages: int = EVERYWHERE  # a bit for each stage that may run it


def balance(tasks: Sequence[Task], capacities: Sequence[float]) -> list[int] | None:
    """The stage of each task, or None if there is no way. No task comes before one that it reads.

    It minimises the most work in one stage, then the empty stages, and then the bytes that cross.
    That is exact for a small graph. A large one is divided in the given order, where the first of
    the three is exact. O(tasks * log(work) + stages * 500²).

    >>> chain = [Task(work, {}, [(1, [n + 1])] if n < 3 else []) for n, work in enumerate([3, 1, 1, 1])]
    >>> balance(chain, [math.inf] * 2)
    [0, 1, 1, 1]
    """
    if (inside := _all_prefixes(tasks)) is not None:
        return _best_prefixes(tasks, inside, _widths_of(tasks, inside), capacities)
    if (ends := _least_slowest(tasks, capacities)) is None:
        return None
    widths = _widths_in_order(tasks)
    edges = np.linspace(0, len(widths), min(_BUCKETS, len(widths)) + 1).astype(int)
    narrow = (a + int(widths[a:b].argmin()) for a, b in itertools.pairwise(edges))
    places = sorted({0, len(tasks), *ends, *narrow})
    blocks = [_merged(tasks[a:b]) for a, b in itertools.pairwise(places)]
    inside = np.tri(len(places), len(blocks), -1, dtype=bool)
    found = _best_prefixes(blocks, inside, widths[places], capacities)
    return found and [int(stage) for stage in np.repeat(found, np.diff(places))]


def fill(tasks: Sequence[Task], capacities: Sequence[float], most: float = math.inf) -> list[int]:
    """Where each stage ends, if it takes tasks in order while they fit and are at `most` so much work."""
    ends, place = [], 0
    for stage, room in enumerate(capacities):
        work, held = 0.0, set[str]()
        while place < len(tasks):
            task = tasks[place]
            if task.weights and room < math.inf:
                room -= sum(size for name, size in task.weights.items() if name not in held)
                held.update(task.weights)
            if (work := work + task.work) > most or room < 0 or not task.stages >> stage & 1:
                break
            place += 1
        ends.append(place)
    return ends


def out_of_order(tasks: Sequence[Task], costs: Sequence[float], stages: int) -> set[int]:
    """The cheapest set of tasks without which each, in the given order, has a stage that may run it."""
    total, history = np.zeros(stages), []
    bound = [place for place, task in enumerate(tasks) if task.stages != EVERYWHERE]
    for place in bound:
        barred = np.array([not tasks[place].stages >> stage & 1 for stage in range(stages)])
        history.append(total := np.minimum.accumulate(total) + costs[place] * barred)
    found, stage = set(), stages - 1
    for place, total in zip(reversed(bound), reversed(history), strict=True):
        if not tasks[place].stages >> (stage := int(total[: stage + 1].argmin())) & 1:
            found.add(place)
    return found


def _least_slowest(tasks: Sequence[Task], capacities: Sequence[float]) -> list[int] | None:
    """Bisection on the work of the slowest stage. To fill each stage is best for any one bound."""
    best = fill(tasks, capacities)
    if best[-1] < len(tasks):
        return None
    done = np.concatenate([[0], np.cumsum([task.work for task in tasks])])
    low = max(done[-1] / len(capacities), np.diff(done).max())
    high, bound = np.diff(done[[0, *best]]).max(), low + np.diff(done).max()  # a likely answer
    while high > low * (1 + 1e-4):
        if (ends := fill(tasks, capacities, min(bound, high / (1 + 1e-5))))[-1] == len(tasks):
            best, high = ends, np.diff(done[[0, *ends]]).max()
        else:
            low = min(bound, high)
        bound = (low + high) / 2
    return best


def _merged(tasks: Sequence[Task]) -> Task:
    weights: dict[str, int] = {}
    stages = EVERYWHERE
    for task in tasks:
        weights |= task.weights
        stages &= task.stages
    return Task(sum(task.work for task in tasks), weights, (), stages)


def _widths_in_order(tasks: Sequence[Task]) -> np.ndarray:
    """The bytes that cross in front of each task, and after the last."""
    steps = [0] * (len(tasks) + 1)
    for place, task in enumerate(tasks):
        for size, readers in task.results:
            steps[place + 1] += size
            steps[max(readers) + 1] -= size
    return np.cumsum(steps, dtype=float)


def _all_prefixes(tasks: Sequence[Task]) -> np.ndarray | None:
    """For each set of tasks that some running order begins with, which those are. None if too many."""
    if len(tasks) > _MOST_SEARCHED:
        return None
    needs, found = [0] * len(tasks), [0]
    for place, task in enumerate(tasks):
        for reader in (reader for _, readers in task.results for reader in readers):
            needs[reader] |= 1 << place
        found += [prefix | 1 << place for prefix in found if prefix & needs[place] == needs[place]]
        if len(found) > _MOST_PREFIXES:
            return None
    return np.array([[prefix >> n & 1 for n in range(len(tasks))] for prefix in found], bool)


def _widths_of(tasks: Sequence[Task], inside: np.ndarray) -> np.ndarray:
    widths = np.zeros(len(inside))
    for place, task in enumerate(tasks):
        for size, readers in task.results:
            widths += float(size) * (inside[:, place] & ~inside[:, readers].all(1))
    return widths


def _best_prefixes(
    tasks: Sequence[Task], inside: np.ndarray, widths: np.ndarray, capacities: Sequence[float]
) -> list[int] | None:
    """Dynamic programming over prefixes, from the empty one to the whole. A stage lies between two."""

    def between(amounts: Sequence[float] | np.ndarray) -> np.ndarray:
        total = inside @ np.asarray(amounts, float)
        return np.asarray(total[None] - total[:, None])

    is_step = inside.astype(np.float32) @ (~inside).T.astype(np.float32) == 0
    work = np.where(is_step, between([task.work for task in tasks]), np.inf)
    held = np.zeros(())
    if min(capacities) < math.inf:
        alone, shared = _by_readers(tasks)
        held = between(alone)
        for readers, size in shared.items():
            held += float(size) * (between(np.isin(np.arange(len(tasks)), readers)) > 0)

    def possible(stage: int) -> np.ndarray:
        barred = [not task.stages >> stage & 1 for task in tasks]
        fits = (held <= capacities[stage]) & (between(barred) == 0 if any(barred) else True)
        return work if fits.all() else np.where(fits, work, np.inf)

    start = np.where(np.arange(len(inside)), np.inf, 0)
    slowest = start
    for stage in range(len(capacities)):
        slowest = np.maximum(slowest[:, None], possible(stage)).min(0)
    if slowest[-1] == np.inf:
        return None
    cost, choices, last = start, [], len(capacities)
    for stage in range(last):
        # An empty stage costs more than all the traffic, and an early one more than a late one.
        price = widths[None] + (work == 0) * (1 + last * widths.max()) * (last**2 + last - stage)
        ways = np.where(possible(stage) <= slowest[-1] * (1 + 1e-9), cost[:, None] + price, np.inf)
        choices.append(ways.argmin(0))
        cost = ways.min(0)
    stages, prefix = np.zeros(len(tasks), int), len(inside) - 1
    for choice in choices[:0:-1]:
        stages += ~inside[prefix := choice[prefix]]
    return [*map(int, stages)]


def _by_readers(tasks: Sequence[Task]) -> tuple[list[float], dict[tuple[int, ...], int]]:
    """The weights that each task alone reads, and those of each set of tasks that share some."""
    readers: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for place, task in enumerate(tasks):
        for item in task.weights.items():
            readers[item].append(place)
    alone, shared = [0.0] * len(tasks), defaultdict[tuple[int, ...], int](int)
    for (_, size), places in readers.items():
        if len(places) == 1:
            alone[places[0]] += size
        else:
            shared[tuple(places)] += size
    return alone, shared
