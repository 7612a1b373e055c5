"""What a user may ask of `InferenceSession` beyond onnxruntime's own arguments."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Wishes(NamedTuple):
    """`pickled` holds the others, for the worker and for the name of a verdict."""

    backends: Sequence[Any] = ()
    tolerance: float | None = None
    score: Any = None
    min_score: float | None = None
    pickled: bytes = b""


def wishes_of(backend: Any, tolerance: Any, score: Any, min_score: Any) -> Wishes:
    """Checked now, since no error could be raised from a trial."""
    if all(each is None for each in (backend, tolerance, score, min_score)):
        return Wishes()
    from onnxifi_py.measure.goal import checked_score
    from onnxifi_py.runtime.checks.difference import valid_tolerance
    from onnxifi_py.worker.worker import by_value

    several = isinstance(backend, Iterable) and not isinstance(backend, str)
    backends = [*backend] if several else [] if backend is None else [backend]
    backends = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in backends]
    if backends:
        from onnxifi_py.backend.discovery import handles_of

        handles_of([each for each in backends if not hasattr(each, "compile")])
    tolerance = None if tolerance is None else valid_tolerance(tolerance)
    given = backends, tolerance, checked_score(score, min_score), min_score
    return Wishes(*given, by_value(given))
