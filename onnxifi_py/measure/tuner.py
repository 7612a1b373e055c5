"""The search behind `tune`: build plans, check each on all the samples, and race them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.measure.goal import Goal, Quality
from onnxifi_py.measure.reference import Reference, seeded
from onnxifi_py.measure.segments import Engine, Segments
from onnxifi_py.measure.timing import NOISE, Stopwatch, representatives
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import Partition, Trial, partition
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.region import Signature
from onnxifi_py.runtime.checks.difference import Measure
from onnxifi_py.runtime.checks.tolerance import FULL_PRECISION
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session
from onnxifi_py.runtime.specializations import MOST_FORMS

_HEADROOM = 0.8  # of the goal that a mix may use, since it is fitted to these very samples
_LEAST_SPEED = 0.9  # on any one sample. A decoder's steps may not win at the cost of its prompts
_CONTENDER = 1.15  # a plan that takes this many times the best one's time is not timed again
_MOST_MIXED = 3  # engines, beside the fallback


@dataclass(eq=False)
class Candidate:
    """A plan, and what is known of it."""

    label: str
    engines: Mapping[str, Engine]
    part: Partition
    session: Session | None = None  # None once it is out of the race
    quality: Quality = field(default_factory=Quality)
    failure: str | None = None
    first_sight: float = 0.0  # the seconds that new shapes add to a run
    speed: float = 0.0  # over the fallback's, in the same race
    least_speed: float = 0.0  # on any one sample


class Tuner:
    """`backends` are the candidates. Plans are tried until the `deadline`, on the watch's clock."""

    def __init__(
        self,
        job: Job,
        backends: Sequence[Handle],
        samples: Sequence[Feed],
        goal: Goal,
        measure: Measure | None,
        fallback: Mapping[str, Any],
        watch: Stopwatch,
        deadline: float,
    ) -> None:
        self.plans: list[Candidate] = []  # the simplest first
        self.least_share = 1 / MOST_FORMS  # of the samples, whose shapes get a form of their own
        self._original = replace(job, backends=backends or [Engines().fallback])
        self._job = replace(self._original, model=seeded(job.model))
        self.reference = Reference(self._job.model, samples, measure, goal, **fallback)
        self._fallback, self._backends, self._samples = fallback, backends, samples
        self._goal, self._watch, self._deadline = goal, watch, deadline
        self._timed = representatives(samples, results=self.reference.results)
        self._seconds = math.inf  # of a run on the fallback

    def _left(self) -> float:
        return self._deadline - self._watch.now()

    def best(self) -> Candidate:
        """Try each engine on the whole model, then a mix, and then open shapes."""
        longest = 0.0
        for engine in (None, *self._backends):
            before = self._left()
            if engine is None or before > longest:
                label = engine.label if engine else "onnxruntime"
                self._try(label, dict.fromkeys(self._job.model.nodes, engine))
            longest = max(longest, before - self._left())
        if (own := self.plans[0].quality).loss > 1:
            raise OnnxifiError(
                f"The model differs from itself by {own.error:.1e}, so no plan can meet {self._goal}."
            )
        self._race()
        reserve = 1.5 * longest + 4  # for building and timing the last plans
        fastest = max(self.plans, key=lambda plan: plan.speed)
        # On a crowded machine the search would take minutes, so a plan that is good enough ends it.
        is_enough = self._watch.is_crowded and fastest is self._choose() is not self.plans[0]
        if self._backends and self._left() > 2 * reserve and not is_enough:
            self._try_a_mix(reserve)
        best = self._choose()
        if any(region.specializations for region in best.part.regions) and self._left() > longest:
            self._try(f"{best.label}, open shapes", best.engines, fixed=False)
            self.plans.insert(self.plans.index(best), self.plans.pop())  # it is the simpler one
            self._race()
        return self._choose()

    def _try_a_mix(self, reserve: float) -> None:
        # A variant of the fallback that gains nothing on the whole gains nothing on a part.
        useful = (p for p in self.plans[1:] if p.speed > NOISE or not p.label.startswith(FALLBACK))
        fastest = sorted(useful, key=lambda plan: -plan.speed)[:_MOST_MIXED]
        singles = {_first(p): self._seconds / p.speed for p in (self.plans[0], *fastest) if p.speed}
        if len(singles) == 1:
            return
        job, watch = self._job.only(singles), replace(self._watch, callers=1)
        segments = Segments(job, self.reference, _warm, watch, **self._fallback)
        if not segments.divide(lambda: self._left() > reserve):
            return
        segments.price_cuts({e: seconds / self._watch.callers for e, seconds in singles.items()})
        engines = segments.search(_HEADROOM, lambda: self._left() > 2 * reserve)
        del segments
        if engines is None:
            return
        # Cuts distort the segments' times. So also try the mix that strays least from the best plan.
        usual, before = _first(self._choose()), len(self.plans)
        nearer = {name: engine or usual for name, engine in engines.items()}
        for label, mix in (("a mix", nearer), ("a mix with the fallback", engines)):
            is_new = all(mix != plan.engines for plan in self.plans) and len(set(mix.values())) > 1
            if is_new and self._left() > reserve / 2:
                self._try(label, mix)
        if len(self.plans) > before:
            self._race()

    def _try(self, label: str, engines: Mapping[str, Engine], *, fixed: bool = True) -> None:
        announce(f"Trying {label}")
        part = _specialized(_placed(replace(self._job, strict=False), engines), {})
        self.plans.append(plan := Candidate(label, engines, part))
        if not part.regions and len(self.plans) > 1:
            plan.failure = "it takes no node"
            return
        try:
            session = Session(part, strict=True, cache=False, check="never", **self._fallback)
            cold, results = self._one_pass(session)
            found = [self.reference.quality(results)]
            has_forms = fixed and _fix_shapes(session, len(self._samples), self.least_share)
            if has_forms or self._watch.novelty:  # the forms are built beside this pass
                plan.first_sight = _extra(self._samples, cold, self._one_pass(session)[0])
            if has_forms:
                session.settle()
                found.append(self.reference.quality_of(session, 2))
            if any(piece.fallback_runs and not piece.runs for piece in session.pieces):
                raise OnnxifiError("A region never computed, so nothing is known of its error.")
        except OnnxifiError as error:
            if not part.regions:
                raise
            plan.failure = gist(error)
            return
        forms = ((piece.region.members[0], piece.specializations) for piece in session.pieces)
        plan.part = _specialized(part, {name: each.wanted for name, each in forms if each})
        plan.session, plan.quality = session, max(found, key=lambda q: (q.loss, q.error))

    def _one_pass(self, session: Session) -> tuple[list[float], list[list[Any]]]:
        times, results = [], []
        for feed in self._samples:
            started = self._watch.now()
            results.append(session.run(None, feed))
            times.append(self._watch.now() - started)
        return times, results

    def _race(self) -> None:
        announce("Timing")
        calls = {
            plan: [partial(plan.session.run, None, feed) for feed, _ in self._timed]
            for plan in self.plans
            if plan.session
        }
        seconds = max(min(len(calls), self._left() / 4), 0.05)
        compiles = self._watch.novelty * self._watch.callers
        times = {
            plan: np.array([*map(self._watch.typical, each)]) + compiles * plan.first_sight
            for plan, each in self._watch.race(calls, seconds).items()
        }
        shares, plain = [share for _, share in self._timed], times[self.plans[0]]
        self._seconds = float(plain @ shares)
        for plan, own in times.items():
            plan.speed, plan.least_speed = self._seconds / (own @ shares), min(plain / own)
        best = self._choose()
        for plan in self.plans[1:]:  # which frees their memory
            if plan.quality.loss > 1 or plan.speed * _CONTENDER < best.speed:
                plan.session = None

    def _choose(self) -> Candidate:
        fit = [p for p in self.plans if p.session and p.quality.loss <= 1]
        fit = [plan for plan in fit if plan.least_speed >= _LEAST_SPEED]
        quickest = max(plan.speed for plan in fit)
        return next(plan for plan in fit if plan.speed * NOISE >= quickest)

    def _why(self, plan: Candidate, best: Candidate) -> str:
        if plan is best:
            return "the fastest that is right" if plan.part.regions else "nothing is clearly faster"
        if plan.failure:
            return plan.failure
        if plan.quality.loss > 1:
            return f"it misses {self._goal}"
        if plan.speed > best.speed and plan.least_speed < _LEAST_SPEED:
            return f"it has {plan.least_speed:.2f} of onnxruntime's speed on one sample"
        return "slower" if plan.speed < best.speed else "not clearly faster than a simpler plan"

    def finish(self, best: Candidate) -> Partition:
        """The best plan for the user's own model, with the record of all."""
        part = best.part
        shapes = {region.members[0]: region.specializations for region in part.regions}
        if self._job.model is not self._original.model or self._original.strict:
            part = _placed(self._original, best.engines)
        twins = (plan for plan in self.plans if plan is not best and plan.engines == best.engines)
        if any(shapes.values()) or all(plan.speed * NOISE >= best.speed for plan in twins):
            # Fixed shapes were not slower. In float32 they cost no accuracy, so any may get them.
            for region in part.regions:
                exact = not part.backends[region.device or 0].is_reduced_precision
                if exact and not shapes.get(region.members[0]):
                    shapes[region.members[0]] = None
        trials = [
            Trial(
                plan.label,
                self._seconds / float(plan.speed) if plan.speed else math.inf,
                plan.quality.error,
                len(plan.part.regions),
                plan is best,
                plan.quality.score,
                self._why(plan, best),
            )
            for plan in self.plans
        ]
        tolerance = self._goal.tolerance
        if tolerance == math.inf:  # a Session's checks still need one
            tolerance = float(f"{min(max(4 * best.quality.error, FULL_PRECISION), 1):.1g}")
        return replace(_specialized(part, shapes), tolerance=tolerance, trials=trials)


def _extra(samples: Sequence[Feed], cold: Sequence[float], warm: Sequence[float]) -> float:
    """What a first run at some shapes takes beyond a second. The very first has other costs too."""
    first_at = {repr([*map(np.shape, f.values())]): n for n, f in reversed([*enumerate(samples)])}
    extra = [cold[n] - warm[n] for n in first_at.values() if n]
    return max(statistics.median(extra), 0.0) if extra else 0.0


def _first(plan: Candidate) -> Engine:
    return next(iter(plan.engines.values()), None)


def _placed(job: Job, engines: Mapping[str, Engine]) -> Partition:
    """The pipeline's result when each node may go only to this engine."""
    steering = replace(job.steering, assigned=engines)
    return partition(replace(job.only(set(engines.values())), steering=steering))


def _specialized(part: Partition, shapes: Mapping[str, Sequence[Signature] | None]) -> Partition:
    """With these shapes for each region, by its first node, and none for any other."""
    regions = [replace(r, specializations=shapes.get(r.members[0], ())) for r in part.regions]
    return replace(part, regions=regions)


def _fix_shapes(session: Session, samples: int, share: float) -> bool:
    """After a pass over the samples, have each region compiled for the shapes that it saw again."""
    found = [piece.specializations for piece in session.pieces if piece.specializations]
    for each in found:
        least = max(min(2, samples), samples * share)
        each.wanted = tuple(shape for shape, times in each.seen.most_common() if times >= least)
    return any(each.wanted for each in found)


def _warm(session: Session, samples: Sequence[Feed]) -> None:
    for each in filter(None, (piece.specializations for piece in session.pieces)):
        each.wanted = ()
    for feed in samples:
        session.run(None, feed)
    if _fix_shapes(session, len(samples), 1 / MOST_FORMS):
        for feed in samples:
            session.run(None, feed)
        session.settle()
