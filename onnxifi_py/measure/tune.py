"""Place a model by measurement: the fastest plan whose results are good enough."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from onnxifi_py.backend.discovery import FALLBACK, Spec, candidates, handles_of, in_worker
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning
from onnxifi_py.measure.candidates import offered, probe, promising
from onnxifi_py.measure.goal import Goal, Score, checked_score
from onnxifi_py.measure.timing import Stopwatch
from onnxifi_py.measure.tuner import Tuner
from onnxifi_py.model.index import Model
from onnxifi_py.model.read import Source
from onnxifi_py.partition.options import Options
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.transform import job_of
from onnxifi_py.runtime.checks.difference import Measure
from onnxifi_py.runtime.checks.tolerance import checked_tolerance
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.session import Libraries

_LEAST_START = 20  # seconds that a worker may take to start, which the budget does not count


def tune(
    graph: Source,
    inputs: Samples | None = None,
    *,
    tolerance: float | None = None,
    score: str | Score | None = None,
    min_score: float | None = None,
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
        tolerance: The largest error of any output on any sample. Default: full precision, or with
            a score any error.
        score: "top1", "cosine", or a function of one sample's outputs and the reference's.
        min_score: The least that its mean over the samples may be.
        backends: The candidates beside the fallback. Default: what the installed backends offer.
        budget: Seconds after which no further plan is tried.
        measure: Your own error, as a function of the result and the reference.
        sess_options, custom_ops: As for Session.
        options: Those of `transform` that say what may go where, such as `deny`.
    """
    if not isinstance(budget, int | float) or not budget > 0:
        raise OnnxifiError(f"The budget must be a number of seconds, not {budget!r}.")
    if options.get("stages"):
        raise OnnxifiError(
            "tune chooses among backends, and makes no stages. Use transform for those."
        )
    score = checked_score(score, min_score)
    if score and inputs is None:
        raise OnnxifiError("A score needs real inputs.")
    fallback, watch = {"sess_options": sess_options, "custom_ops": custom_ops}, Stopwatch()
    given = handles_of(backends, distrust=max(budget, _LEAST_START))
    lower = (tolerance is not None or bool(score)) and inputs is not None
    tried = offered(given or candidates(), lower=lower)
    deadline = watch.now() + budget
    if tolerance is not None and inputs is None:
        _warn("Generated inputs cannot justify a lower precision. Give real ones.")
    job = job_of(graph, tried, options)
    goal, samples = goal_of(job.model, tolerance, score, min_score), samples_of(job.model, inputs)
    if inputs is None:
        goal = Goal(min(goal.tolerance, checked_tolerance(None, job.model)))
    job = job if given else promising(job)
    own = [
        b for b in job.backends if not isinstance(b, WorkerHandle) and (given or b.name == FALLBACK)
    ]
    survivors, deadline = probed(job, own, samples[0], deadline, fallback)
    tuner = Tuner(job, survivors, samples, goal, measure, fallback, watch, deadline)
    best = tuner.best()
    if len(tuner.plans) == 1 and 0 < len(survivors) == len(job.backends):
        problem = f"The budget of {budget:g} s ended before any backend was measured"
        _warn(f"{problem}, so everything runs on the fallback. Raise it.")
    offloading = (plan.quality for plan in tuner.plans if plan.part.regions)
    nearest = min(offloading, key=lambda quality: quality.loss, default=None)
    if (tolerance is not None or score) and nearest and 1 < nearest.loss < math.inf:
        gets = f"scores {nearest.score:.4g}" if score else f"needs {nearest.error * 1.1:.2g}"
        _warn(f"No backend meets {goal}, so everything runs on the fallback. The nearest {gets}.")
    return tuner.finish(best)


def goal_of(
    model: Model, tolerance: float | None, score: str | Score | None, min_score: float | None
) -> Goal:
    """With the tolerance that holds where the user gave none."""
    by_score_alone = score and tolerance is None
    return Goal(
        math.inf if by_score_alone else checked_tolerance(tolerance, model), score, min_score
    )


def probed(
    job: Job, trusted: Sequence[Handle], sample: Feed, deadline: float, fallback: Mapping[str, Any]
) -> tuple[list[Handle], float]:
    """The job's backends that survive a worker, and the deadline, put off by the workers' starts."""
    survivors, now = [], Stopwatch().now
    for backend in job.backends:
        if backend in trusted or (started := now()) > deadline:
            survivors.append(backend)
            continue
        isolated = in_worker(backend, max(deadline - started, _LEAST_START))
        deadline += now() - started
        others = [isolated if each is backend else each for each in job.backends]
        seconds = (deadline - now()) / 2
        if deployed := probe(replace(job, backends=others), isolated, sample, seconds, **fallback):
            survivors.append(deployed)
    return survivors, deadline


def _warn(text: str) -> None:
    warnings.warn(text, OnnxifiWarning, stacklevel=3)
