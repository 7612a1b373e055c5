"""Time a partitioned model beside plain onnxruntime."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from onnxifi_py.measure.timing import Timing, cycling, race
from onnxifi_py.model.read import Source
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.result import Partition
from onnxifi_py.progress import announce
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.feeds import Feeds, Samples, samples_of
from onnxifi_py.runtime.forms import SIGHTINGS
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.session import Session, load


@dataclass(frozen=True)
class PieceTime:
    piece: int
    label: str
    seconds: float


@dataclass(frozen=True)
class Benchmark:
    """All in seconds. A start-up is from a model in memory until its first result."""

    latency: Timing
    startup: float
    onnxruntime_latency: Timing
    onnxruntime_startup: float
    pieces: list[PieceTime]
    regions: list[dict[str, Any]]  # as in `Session.stats`

    @property
    def speedup(self) -> float:
        return self.onnxruntime_latency.median / self.latency.median

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"speedup": self.speedup}


def bench(
    model: Partition | Source,
    inputs: Samples | None = None,
    *,
    seconds: float = 5,
    strict: bool = False,
) -> Benchmark:
    """The samples take turns, and so do the two engines, in blocks."""
    cut = load(model)
    source, samples = cut.source, samples_of(cut.source, inputs)
    positional, engines = Feeds(source), Engines(source)
    started = time.perf_counter()
    session = Session(cut, strict=strict or (isinstance(model, Partition) and model.strict))
    session.run(None, samples[0])
    startup, started = time.perf_counter() - started, time.perf_counter()
    computed = [
        name for name in dict.fromkeys(source.graph.outputs) if name not in source.graph.inputs
    ]
    whole = replace(engines.subgraph(source.graph.live, computed), alone=True, as_declared=True)
    plain = FallbackPiece(engines, whole)
    rows = [dict(zip(source.graph.inputs, positional(feed), strict=True)) for feed in samples]
    theirs = cycling(
        lambda row: plain(*row), [[row[name] for name in whole.inputs] for row in rows]
    )
    theirs()
    plain_startup = time.perf_counter() - started
    announce("Timing")
    ours = cycling(partial(session.run, None), samples)
    for _ in range(SIGHTINGS * len(samples)):  # so that no compile falls into the timing
        ours()
    times = race({"ours": ours, "theirs": theirs}, seconds)
    pieces = _time_pieces(session, [positional(feed) for feed in samples], seconds / 5)
    return Benchmark(
        times["ours"], startup, times["theirs"], plain_startup, pieces, session.stats()["regions"]
    )


def _time_pieces(
    session: Session, rows: Sequence[Sequence[Any]], seconds: float
) -> list[PieceTime]:
    steps, graph = session.program.steps, session.source.graph
    times: list[list[float]] = [[] for _ in steps]

    def timed(step: Step, log: list[float]) -> Callable[..., Sequence[Any]]:
        def run(*inputs: Any) -> Sequence[Any]:
            started = time.perf_counter()
            outputs = step.run(*inputs)
            log.append(time.perf_counter() - started)
            return outputs

        return run

    watched = [replace(step, run=timed(step, log)) for step, log in zip(steps, times, strict=True)]
    program = Program(watched, graph.inputs, session.program.outputs)
    race({"pieces": cycling(lambda row: program(*row), rows)}, seconds)
    return [PieceTime(i, step.label, statistics.median(times[i])) for i, step in enumerate(steps)]
