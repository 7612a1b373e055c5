"""Place a model by measurement: the fastest plan whose error is within a tolerance."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from onnxifi_py.backend.discovery import Spec, handles_of, in_worker
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning
from onnxifi_py.measure.candidates import offered, probe
from onnxifi_py.measure.reference import Reference, largest, seeded
from onnxifi_py.measure.segments import Engine, Segments
from onnxifi_py.measure.timing import cycling, race
from onnxifi_py.model.read import Source
from onnxifi_py.partition.options import Options
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import Partition, Trial, partition
from onnxifi_py.partition.transform import job_of
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.region import Signature
from onnxifi_py.runtime.checks.difference import Measure
from onnxifi_py.runtime.checks.tolerance import checked_tolerance
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.session import Libraries, Session

_NOISE = 1.03  # a less simple plan must be faster by more than this
_LEAST_START = 20  # seconds that a worker may take to start, which the budget does not count
_HEADROOM = 0.8  # of the tolerance that a mix may use, since it is fitted to these very samples


def tune(
    graph: Source,
    inputs: Samples | None = None,
    *,
    tolerance: float | None = None,
    backends: Spec | Iterable[Spec] = (),
    budget: float = 60,
    measure: Measure | None = None,
    sess_options: object = None,
    custom_ops: Libraries = (),
    **options: Unpack[Options],
) -> Partition:
    """Choose the engine, precision and fixed or open shapes for each part of the model.

    Args:
        graph: As for `transform`.
        inputs: One dict of real inputs or several. Generated ones never justify a lower precision.
        tolerance: The largest error of any output on any sample. Default: full precision.
        backends: The candidates beside the fallback. Default: what the installed backends offer.
        budget: Seconds after which no further plan is tried.
        measure: Your own error, as a function of the result and the reference.
        sess_options, custom_ops: As for Session.
        options: Those of `transform` that say what may go where, such as `deny`.
    """
    if not isinstance(budget, int | float) or not budget > 0:
        raise OnnxifiError(f"The budget must be a number of seconds, not {budget!r}.")
    fallback = {"sess_options": sess_options, "custom_ops": custom_ops}
    starting = max(budget, _LEAST_START)
    given = handles_of(backends, distrust=starting)
    tried = offered(given, lower=tolerance is not None and inputs is not None)
    deadline = time.perf_counter() + budget
    if tolerance is not None and inputs is None:
        warnings.warn(
            "Generated inputs cannot justify a lower precision. Give real ones.",
            OnnxifiWarning,
            stacklevel=2,
        )
    job = job_of(graph, tried, options)
    model = job.model
    allowed = min(
        checked_tolerance(tolerance, model),
        checked_tolerance(None, model) if inputs is None else math.inf,
    )
    samples, survivors = samples_of(model, inputs), []
    for backend in tried:
        started = time.perf_counter()
        is_instance = given and not isinstance(backend, WorkerHandle)  # the user's own
        if is_instance or started > deadline:
            survivors.append(backend)
            continue
        isolated = in_worker(backend, starting)
        deadline += time.perf_counter() - started
        others = [isolated if each is backend else each for each in tried]
        seconds = (deadline - time.perf_counter()) / 2
        if deployed := probe(
            replace(job, backends=others), isolated, samples[0], seconds, **fallback
        ):
            survivors.append(deployed)
    is_complete = len(survivors) == len(tried)
    job = replace(job, backends=survivors or [Engines().fallback])
    tuner = _Tuner(job, samples, measure, allowed, deadline, fallback, len(survivors))
    best = tuner.best()
    if len(tuner.plans) == 1 and is_complete:
        problem = f"The budget of {budget:g} s ended before any backend was measured"
        warnings.warn(
            f"{problem}, so everything runs on the fallback. Raise it.",
            OnnxifiWarning,
            stacklevel=2,
        )
    if tolerance is not None and not any(
        plan.part.regions and plan.error <= allowed for plan in tuner.plans
    ):
        nearest = min((plan.error for plan in tuner.plans if plan.part.regions), default=math.inf)
        if nearest < math.inf:
            problem = (
                f"No backend meets a tolerance of {allowed:g}, so everything runs on the fallback"
            )
            warnings.warn(
                f"{problem}. The nearest needs {nearest * 1.1:.2g}.", OnnxifiWarning, stacklevel=2
            )
    return tuner.finish(best)


@dataclass(eq=False)
class _Candidate:
    label: str
    engines: Mapping[str, Engine]
    part: Partition
    session: Session | None  # None if it failed
    error: float
    seconds: float = math.inf


class _Tuner:
    def __init__(
        self,
        job: Job,
        samples: Sequence[Feed],
        measure: Measure | None,
        allowed: float,
        deadline: float,
        fallback: Mapping[str, Any],
        candidates: int,
    ) -> None:
        self._fallback, self._candidates = fallback, job.backends[:candidates]
        self.plans: list[_Candidate] = []  # the simplest first
        self._original, self._job = job, replace(job, model=seeded(job.model))
        self._samples = samples
        self._reference = Reference(self._job.model, samples, measure, **fallback)
        self._allowed = allowed
        self._deadline = deadline

    def _left(self) -> float:
        return self._deadline - time.perf_counter()

    def best(self) -> _Candidate:
        longest = 0.0
        for engine in (None, *self._candidates):
            started = time.perf_counter()
            if engine is None or self._left() > longest:
                self._try(
                    engine.label if engine else "onnxruntime",
                    dict.fromkeys(self._job.model.nodes, engine),
                )
            longest = max(longest, time.perf_counter() - started)
        if self.plans[0].error > self._allowed:
            raise OnnxifiError(
                f"The model differs from itself by {self.plans[0].error:.1e}. Raise the tolerance."
            )
        self._race(self.plans, 1.0)
        best = self._choose()
        reserve = 1.5 * longest + 4  # for building and timing the last plans
        if self._candidates and self._left() > 2 * reserve:
            self._try_a_mix(reserve)
            best = self._choose()
        if (
            best.session
            and any(region.specializations for region in best.part.regions)
            and self._left() > longest
        ):
            dynamic = self._try(f"{best.label}, open shapes", best.engines, fixed=False)
            self.plans.insert(self.plans.index(best), self.plans.pop())  # it is the simpler one
            self._race(
                [
                    plan
                    for plan in self.plans
                    if plan in (dynamic, best) or plan.error <= self._allowed
                ],
                1.0,
            )
        return self._choose()

    def _try_a_mix(self, reserve: float) -> None:
        segments = Segments(self._job, self._reference, _warm, **self._fallback)
        if not segments.divide(lambda: self._left() > reserve):
            return
        singles = (plan for plan in self.plans if plan.session)
        segments.price_cuts({next(iter(plan.engines.values())): plan.seconds for plan in singles})
        engines = segments.search(_HEADROOM * self._allowed, lambda: self._left() > 2 * reserve)
        if engines is None:
            return
        # Cuts distort the segments' times. So also try the mix that strays least from the best plan.
        (usual,) = set(self._choose().engines.values())
        nearer = {name: engine or usual for name, engine in engines.items()}
        for label, mix in (("a mix", nearer), ("a mix with the fallback", engines)):
            is_new = all(mix != plan.engines for plan in self.plans) and len(set(mix.values())) > 1
            if is_new and self._left() > reserve / 2:
                self._try(label, mix)
        self._race([plan for plan in self.plans if plan.error <= self._allowed], 1.0)

    def _try(self, label: str, engines: Mapping[str, Engine], *, fixed: bool = True) -> _Candidate:
        announce(f"Trying {label}")
        part = _specialized(_placed(replace(self._job, strict=False), engines), {})
        try:
            session = Session(part, strict=True, cache=False, check="never", **self._fallback)
            error = largest(self._reference.differences_of(session))
            if fixed and _fix_shapes(session, len(self._samples)):
                for turn in (1, 2):  # the forms are built beside the first, and make the second
                    error = max(error, largest(self._reference.differences_of(session, turn)))
                    session.settle()
            if any(piece.fallback_runs and not piece.runs for piece in session.pieces):
                raise OnnxifiError("A region never computed, so nothing is known of its error.")
            pieces = session.pieces
            shapes = {
                p.region.members[0]: p.specializations.wanted for p in pieces if p.specializations
            }
            plan = _Candidate(label, engines, _specialized(part, shapes), session, error)
        except OnnxifiError:
            if not part.regions:
                raise
            plan = _Candidate(label, engines, part, None, math.inf)
        self.plans.append(plan)
        return plan

    def _race(self, plans: Sequence[_Candidate], seconds_each: float) -> None:
        announce("Timing")
        calls = {
            p: cycling(partial(p.session.run, None), self._samples) for p in plans if p.session
        }
        seconds = max(min(seconds_each * len(calls), self._left() / 4), 0.05)
        for plan, timing in race(calls, seconds).items():
            plan.seconds = timing.median

    def _choose(self) -> _Candidate:
        within = [plan for plan in self.plans if plan.error <= self._allowed]
        quickest = min(plan.seconds for plan in within)
        return next(plan for plan in within if plan.seconds <= _NOISE * quickest)

    def finish(self, best: _Candidate) -> Partition:
        """The best plan for the user's own model, with the record of all."""
        part = best.part
        shapes = {region.members[0]: region.specializations for region in part.regions}
        if self._job.model is not self._original.model or self._original.strict:
            part = _placed(self._original, best.engines)
        twins = (plan for plan in self.plans if plan is not best and plan.engines == best.engines)
        if any(shapes.values()) or all(p.seconds <= _NOISE * best.seconds for p in twins):
            # Fixed shapes were not slower. In float32 they cost no accuracy, so any may get them.
            for region in part.regions:
                exact = not part.backends[region.device or 0].is_reduced_precision
                if exact and not shapes.get(region.members[0]):
                    shapes[region.members[0]] = None
        trials = [
            Trial(p.label, p.seconds, p.error, len(p.part.regions), p is best) for p in self.plans
        ]
        return replace(_specialized(part, shapes), tolerance=self._allowed, trials=trials)


def _placed(job: Job, engines: Mapping[str, Engine]) -> Partition:
    """The pipeline's result when each node may go only to this engine."""
    steering = replace(job.steering, assigned=engines)
    return partition(replace(job.only(set(engines.values())), steering=steering))


def _specialized(part: Partition, shapes: Mapping[str, Sequence[Signature] | None]) -> Partition:
    """With these shapes for each region, by its first node, and none for any other."""
    regions = [replace(r, specializations=shapes.get(r.members[0], ())) for r in part.regions]
    return replace(part, regions=regions)


def _fix_shapes(session: Session, samples: int) -> bool:
    """After a pass over the samples, have each region compiled for the shapes that it saw again."""
    found = [piece.specializations for piece in session.pieces if piece.specializations]
    for each in found:
        repeated = (shape for shape, times in each.seen.most_common() if times > 1 or samples == 1)
        each.wanted = tuple(repeated)
    return any(each.wanted for each in found)


def _warm(session: Session, samples: Sequence[Feed]) -> None:
    for each in filter(None, (piece.specializations for piece in session.pieces)):
        each.wanted = ()
    for feed in samples:
        session.run(None, feed)
    if _fix_shapes(session, len(samples)):
        for feed in samples:
            session.run(None, feed)
        session.settle()
