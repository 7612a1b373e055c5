"""Try many fuzzed graphs in child processes, and reduce each finding."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

from onnxifi_py.backend.discovery import Spec
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.measure.kit.cases import Case
from onnxifi_py.measure.kit.fuzz import trial
from onnxifi_py.measure.kit.fuzz.graphs import Recipe
from onnxifi_py.measure.kit.outcome import DECLINED, HUNG, NEVER_COMPUTED, RIGHT, Finding, Outcome
from onnxifi_py.measure.kit.worker import attempted, start
from onnxifi_py.progress import announce

_MOST_WORKERS = 2  # each holds the backend, and so perhaps a device
_MOST_FINDINGS = 50  # after which more would tell nothing new
_PASSED = (RIGHT, DECLINED, NEVER_COMPUTED)


def fuzz(
    backend: Spec, ops: Collection[str], seeds: range, tolerance: float, timeout: float
) -> list[Outcome]:
    """An outcome for each seed whose graph the oracle could run."""
    pending, outcomes = iter(seeds), list[Outcome]()
    faults, stop = list[Outcome](), threading.Event()

    def work() -> None:
        with contextlib.closing(start(backend, timeout)) as worker:
            for seed in pending:
                if stop.is_set() or len(faults) >= _MOST_FINDINGS:
                    return
                announce(f"Fuzzing graph {seed - seeds.start + 1}/{len(seeds)}")
                for outcome in _one(worker, seed, ops, tolerance):
                    outcomes.append(outcome)
                    if outcome.status not in _PASSED:
                        faults.append(outcome)

    count = min(_MOST_WORKERS, os.cpu_count() or 1, 1 + len(seeds) // 50)
    with ThreadPoolExecutor(count) as pool:
        try:
            for done in [pool.submit(copy_context().run, work) for _ in range(count)]:
                done.result()
        finally:
            stop.set()  # as after Ctrl-C
    return sorted(outcomes, key=lambda outcome: (len(outcome.case.name), outcome.case.name))


def _one(
    worker: WorkerHandle, seed: int, ops: Collection[str], tolerance: float
) -> Iterator[Outcome]:
    def attempt(recipe: object) -> tuple[Case, Finding] | None:
        case = isinstance(recipe, Recipe) and attempted(worker, trial.prepare, recipe, tolerance)
        return (
            (case, attempted(worker, trial.attempt, recipe, tolerance))
            if isinstance(case, Case)
            else None
        )

    recipe = attempted(worker, trial.draw_recipe, seed, ops)
    if (tried := attempt(recipe)) is None:
        return
    case, found = tried
    index = len(recipe.steps)
    while found.status not in (*_PASSED, HUNG) and (index := index - 1) >= 0:
        shorter = replace(recipe, steps=recipe.steps[:index] + recipe.steps[index + 1 :])
        if shorter.steps and (tried := attempt(shorter)) and tried[1].status == found.status:
            recipe, (case, found), index = shorter, tried, len(shorter.steps)
    kept = slice(0) if found.status in _PASSED else slice(found.turn, None)
    case = replace(case, feeds=case.feeds[kept], expected=case.expected[kept])
    yield Outcome(case.op, case.dtype, found.status, found.detail, case)
