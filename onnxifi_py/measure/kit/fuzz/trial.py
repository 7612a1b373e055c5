"""What a worker does with one fuzzed graph."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onnxifi_py.backend.discovery import FALLBACK, backend_class
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import InputError, gist
from onnxifi_py.measure.kit.cases import Case
from onnxifi_py.measure.kit.fuzz.graphs import Fuzzed, Recipe, build, draw
from onnxifi_py.measure.kit.fuzz.oracle import Oracle
from onnxifi_py.measure.kit.outcome import (
    CRASHED,
    DECLINED,
    NEVER_COMPUTED,
    NO_COMPILE,
    RIGHT,
    WRONG,
    Finding,
)
from onnxifi_py.model.ops import op_name
from onnxifi_py.partition.transform import transform
from onnxifi_py.runtime.cache import Cache
from onnxifi_py.runtime.session import Session

_CALLERS = 3  # threads that send requests at once


@lru_cache(maxsize=1)
def _prepared(recipe: Recipe, tolerance: float) -> tuple[Fuzzed, Oracle]:
    fuzzed = build(recipe)
    return fuzzed, Oracle(fuzzed, tolerance)


def draw_recipe(backend: Handle, seed: int, ops: Collection[str]) -> Recipe:
    """`draw`, in the form in which a worker calls functions."""
    return draw(seed, ops)


def prepare(backend: Handle, recipe: Recipe, tolerance: float) -> Case | None:
    """Build the graph and ask the oracle. A crash in here is not the backend's."""
    try:
        with np.errstate(all="ignore"):
            fuzzed, oracle = _prepared(recipe, tolerance)
    except Exception:
        return None
    graph = fuzzed.model.graph
    names = [value.name for value in graph.output]
    expected = [dict(zip(names, each or (), strict=False)) for each in oracle.expected]
    ops = " ".join(map(op_name, graph.node))
    return Case(f"fuzz_{recipe.seed}", ops, fuzzed.model, fuzzed.requests, expected)


def attempt(backend: Handle, recipe: Recipe, tolerance: float) -> Finding:
    """Send the requests in order, and then again to a second session that starts from the cache."""
    fuzzed, oracle = _prepared(recipe, tolerance)
    fallback: Any = backend_class(FALLBACK)
    options = fallback.session_options(1) if recipe.seed % 3 == 0 else None
    turns = range(len(fuzzed.requests))
    with tempfile.TemporaryDirectory() as folder:
        try:
            part = transform(fuzzed.model, backend, strict=True)
            start = partial(
                Session, part, options, cache=Cache(folder, stores_all=True), check="never"
            )
            first = start()
        except Exception as error:
            return Finding(NO_COMPILE, gist(error))
        oracle.refuses_all_bad = not part.rewrites  # an equal form may take more shapes
        oracle.allows_saturation, oracle.is_whole = backend.saturates, not part.refusals
        if not part.regions:
            return Finding(DECLINED, "")
        if found := _first(map(partial(_request, first, fuzzed, oracle), turns)):
            return found
        with ThreadPoolExecutor(_CALLERS if recipe.seed % 4 == 0 else 1) as callers:
            if found := _first(callers.map(partial(_request, start(), fuzzed, oracle), turns)):
                return found._replace(detail=f"in a second session: {found.detail}")
    regions = first.stats()["regions"]
    if any(region["runs"] for region in regions):
        return Finding(RIGHT, "")
    return Finding(NEVER_COMPUTED, regions[0]["reason"] or "")


def _first(findings: Iterable[Finding | None]) -> Finding | None:
    return next(filter(None, findings), None)


def _request(session: Session, fuzzed: Fuzzed, oracle: Oracle, turn: int) -> Finding | None:
    try:
        results = session.run(None, deepcopy(fuzzed.requests[turn]))
        session.settle()
    except Exception as error:
        if (isinstance(error, InputError) and oracle.expected[turn] is None) or oracle.is_undefined(
            turn
        ):
            return None
        return Finding(CRASHED, gist(error), turn)
    with np.errstate(all="ignore"):
        problem = oracle.problem(turn, results)
    return Finding(WRONG, problem, turn) if problem else None
