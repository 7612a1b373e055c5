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
from onnxifi_py.progress import announce
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.runtime.checks.probation import PASSES, Check
from onnxifi_py.runtime.feeds import Feed, Feeds, Samples, samples_of
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.session import Libraries, Session
from onnxifi_py.runtime.specializations import SIGHTINGS


@dataclass(frozen=True)
class PieceTime:
    """The median time of one step of the schedule."""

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
        """Our speed over onnxruntime's."""
        return self.onnxruntime_latency.median / self.latency.median

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"speedup": self.speedup}


def bench(
    model: PartitionedModel | Source,
    inputs: Samples | None = None,
    *,
    seconds: float = 5,
    strict: bool = False,
    check: Check = "first",
    tolerance: float | None = None,
) -> Benchmark:
    """The samples take turns, and so do the two engines, in blocks."""
    part = load(model)
    source, samples = part.source, samples_of(part.source, inputs)
    positional = Feeds(source)
    started = time.perf_counter()
    session = Session(part, strict=strict, check=check, tolerance=tolerance)
    session.run(None, samples[0])
    startup, started = time.perf_counter() - started, time.perf_counter()
    plain = Session(source).program  # the uncut model on onnxruntime, less our checks of a feed
    theirs = cycling(lambda row: plain(*row), [*map(positional, samples)])
    theirs()
    plain_startup = time.perf_counter() - started
    announce("Timing")
    ours = cycling(partial(session.run, None), samples)
    warm_up(session, samples)
    times = race({"ours": ours, "theirs": theirs}, seconds)
    pieces = _time_pieces(session, [positional(feed) for feed in samples], seconds / 5)
    return Benchmark(
        times["ours"], startup, times["theirs"], plain_startup, pieces, session.stats()["regions"]
    )


def speed_over_plain(session: Session, feed: Feed, custom_ops: Libraries = ()) -> float:
    """A quick figure: the session's speed over that of its uncut model on onnxruntime."""
    plain = Session(session.source, custom_ops=custom_ops)
    warm_up(session, [feed])
    for seconds in (0.6, 3):  # a short timing is too noisy to be the last word on a loss
        times = race({each: partial(each.run, None, feed) for each in (plain, session)}, seconds)
        if (speed := times[plain].median / times[session].median) >= 1 or speed < 0.5:
            break
    return speed


def warm_up(session: Session, samples: Sequence[Feed]) -> None:
    """Run until every form is compiled and trusted, so that none of that falls into a timing."""
    for _ in range(SIGHTINGS + PASSES):
        for feed in samples:
            session.run(None, feed)
            session.settle()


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
