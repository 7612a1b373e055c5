"""A model as consecutive segments, each compiled for every engine, so that any mix can be tried."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.reference import Reference
from onnxifi_py.measure.search import fastest, narrowest
from onnxifi_py.measure.timing import Stopwatch, representatives
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Node
from onnxifi_py.model.inference import inferred, refined
from onnxifi_py.model.subgraph import fold
from onnxifi_py.model.types import UNKNOWN, has_rank
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import partition
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import Engines, evaluate, subgraph_of
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.feeds import Feed, Feeds
from onnxifi_py.runtime.session import Session

Engine = Handle | None  # None is the fallback
_FIRST_SEGMENTS = 8
_WORTH_HALVING = 0.03  # of the model's time, that an engine would save on a segment that it spoils
_RUIN = 1e7  # a loss beyond which all are alike
_SECONDS = 0.08  # for timing one segment on one engine


@dataclass(eq=False)
class Segment:
    """Consecutive nodes, with what each engine takes on them and does to the result."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    runners: dict[Engine, Callable[[Feed], Sequence[Any]]] = field(default_factory=dict)
    seconds: dict[Engine, float] = field(default_factory=dict)
    harm: dict[Engine, float] = field(default_factory=dict)  # the model's loss if it alone moves

    def run(self, engine: Engine, values: dict[str, Any]) -> dict[str, Any]:
        """Its results on this engine, by name."""
        results = self.runners[engine]({name: values[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))


class Segments:
    """The search for a mix of engines."""

    def __init__(
        self,
        job: Job,
        reference: Reference,
        warm: Callable[[Session, Sequence[Any]], object],
        watch: Stopwatch,
        **fallback: Any,
    ) -> None:
        model, complete = job.model, Feeds(job.model)
        self._nodes = reach(model.graph.live, model.graph.outputs)
        written = (name for node in self._nodes for name in node.writes)
        if not all(has_rank(model.types.get(name, UNKNOWN)) for name in written):
            model = refined(model)
        self._job, self._model, self._costs = job, model, Costs.of(model)
        self._reference, self._warm, self._engines = reference, warm, Engines(**fallback)
        self._fallback, self._watch = fallback, watch
        self._widths = dict(zip(self._nodes, self._crossing(), strict=True))
        constants = [name for name in model.graph.outputs if name in model.constants]
        known = dict(zip(constants, fold(model, constants, evaluate), strict=True))
        self._values = [
            known | dict(zip(model.graph.inputs, complete(f), strict=True))
            for f in reference.samples
        ]
        self.all: list[Segment] = []
        self._discount: dict[Engine, float] = {}
        self._per_byte = self._per_cut = 0.0

    def _crossing(self) -> list[float]:
        """The bytes that a cut in front of each node would carry. Some values make it all but impossible."""
        model, place = self._model, {node: index for index, node in enumerate(self._nodes)}
        steps = [0.0] * (len(place) + 1)
        for node, index in place.items():
            for name in node.writes:
                last = max(
                    (place.get(reader, index) for reader in node.graph.readers.get(name, ())),
                    default=index,
                )
                plain = has_rank(model.types.get(name, UNKNOWN)) and model.element_type(name)
                size = self._costs.bytes(name) + 4096 if plain else 1e12
                steps[index + 1] += size
                steps[last + 1] -= size
        return list(itertools.accumulate(steps))[:-1]

    def _halves(self, nodes: Sequence[Node]) -> list[Sequence[Node]]:
        work = [self._costs.flops_within(node) + 1 for node in nodes]
        place = narrowest(work, [self._widths[node] for node in nodes])
        return [nodes[:place], nodes[place:]]

    def divide(self, time_left: Callable[[], bool]) -> bool:
        """Compile and time the first segments. False if the time ran out."""
        parts: list[Sequence[Node]] = [self._nodes]
        while len(parts) < min(_FIRST_SEGMENTS, len(self._nodes)):
            parts = [
                half for part in parts for half in (self._halves(part) if len(part) > 1 else [part])
            ]
        for number, part in enumerate(parts, 1):
            announce(f"Timing segment {number}/{len(parts)}")
            if not time_left():
                return False
            self.all.append(self._measured(part))
        return True

    def _measured(self, nodes: Sequence[Node]) -> Segment:
        subgraph = subgraph_of(self._model, nodes)
        job = replace(self._job, model=inferred(subgraph.skeleton, subgraph.weights), strict=True)
        segment = Segment(nodes, subgraph.inputs, subgraph.outputs)
        every = [{name: values[name] for name in segment.inputs} for values in self._values]
        # Not a Session, whose threads would go on spinning into the next engine's time.
        plain = FallbackPiece(self._engines, subgraph)
        segment.runners[None] = lambda feed: plain(*feed.values())
        for values in self._values:
            values.update({n: v for n, v in segment.run(None, values).items() if n not in values})
        feeds = [feed for feed, _ in representatives(every, 2)]
        for backend in job.backends:
            try:
                part = partition(job.only([backend]))
                session = Session(part, cache=False, check="never", **self._fallback)
                self._warm(session, every)
            except OnnxifiError:
                continue
            segment.runners |= {backend: partial(session.run, None)} if part.regions else {}
        calls = {e: [partial(run, feed) for feed in feeds] for e, run in segment.runners.items()}
        for engine, times in self._watch.race(calls, _SECONDS * len(calls), 2).items():
            segment.seconds[engine] = statistics.fmean(map(statistics.median, times))
        return segment

    def _loss(self, engines: Sequence[Engine]) -> float:
        """Until the first segment that moves, the fallback's values are known."""
        start = next((index for index, engine in enumerate(engines) if engine), len(engines))
        results = []
        try:
            for known in self._values:
                values = dict(known)
                for segment, engine in zip(self.all[start:], engines[start:], strict=True):
                    values |= segment.run(engine, values)
                results.append([values[name] for name in self._model.graph.outputs])
        except OnnxifiError:  # rounding changed a shape
            return math.inf
        return self._reference.quality(results).loss

    def _harm(self, segment: Segment, engine: Engine) -> float:
        if engine not in segment.harm:
            segment.harm[engine] = self._loss(
                [engine if each is segment else None for each in self.all]
            )
        return segment.harm[engine]

    def price_cuts(self, whole: Mapping[Engine, float]) -> None:
        """What an engine's segments take beyond its whole model is the price of the cuts between them.

        It is shared out by the bytes that cross, and then counted only where the engine changes.
        """
        total = sum(self._widths[segment.nodes[0]] for segment in self.all) or 1
        for engine, seconds in whole.items():
            parts = sum(segment.seconds.get(engine, segment.seconds[None]) for segment in self.all)
            self._discount[engine] = min(seconds / parts, 1)
        excess = [seconds * (1 / self._discount[engine] - 1) for engine, seconds in whole.items()]
        self._per_byte, self._per_cut = statistics.mean(excess) / total, 0.005 * min(whole.values())

    def _switch(self, index: int) -> float:
        return self._per_cut + self._per_byte * self._widths[self.all[index].nodes[0]]

    def search(self, allowed: float, time_left: Callable[[], bool]) -> dict[str, Engine] | None:
        """The fastest mix that is exact enough, by node name.

        While the loss is too large, the segment that does the most harm for its gain is halved, or
        once it is small, closed to the engine that spoils it.
        """
        closed: set[tuple[Segment, Engine]] = set()
        while True:
            open_ = [
                {
                    e: t * self._discount.get(e, 1)
                    for e, t in s.seconds.items()
                    if (s, e) not in closed
                }
                for s in self.all
            ]
            total, engines = fastest(open_, self._switch)
            loss = self._loss(engines)
            announce(
                f"Trying a mix of {len(self.all)} segments: {total * 1e3:.3g} ms, {loss:.2g} of the allowed loss"
            )
            if loss <= allowed:
                return {
                    inner.name: e
                    for s, e in zip(self.all, engines, strict=True)
                    for n in s.nodes
                    for inner in n.walk()
                }
            gains = {
                (segment, engine): max(
                    min(t for e, t in times.items() if e is not engine) - times[engine],
                    1e-3 * total,
                )
                for segment, engine, times in zip(self.all, engines, open_, strict=True)
                if engine
            }
            if not gains:
                return None
            segment, _ = worst = max(
                gains, key=lambda pair: min(self._harm(*pair), _RUIN) ** 2 / gains[pair]
            )
            stands_out = self._harm(*worst) > min(loss / 2, _RUIN)
            if (
                stands_out
                and len(segment.nodes) > 1
                and gains[worst] > _WORTH_HALVING * total
                and time_left()
            ):
                place, halves = (
                    self.all.index(segment),
                    [*map(self._measured, self._halves(segment.nodes))],
                )
                self.all[place : place + 1] = halves
                closed |= {
                    (half, e) for half in halves for e in segment.seconds if (segment, e) in closed
                }
            else:
                closed.add(worst)
