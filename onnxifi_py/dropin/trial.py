"""The trial: `tune` on a session's own requests, and a last duel with onnxruntime. It runs in a worker."""

from __future__ import annotations

import math
import pickle
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxifi_py.backend.discovery import candidates, handles_of
from onnxifi_py.dropin.freeze import files_of, freeze, written
from onnxifi_py.dropin.plain import PORTABLE, Stock, stamp
from onnxifi_py.dropin.plan import Plan, load_plan
from onnxifi_py.dropin.probe import probe_for
from onnxifi_py.dropin.traffic import Feed, Workload
from onnxifi_py.dropin.verdicts import NOISY, Verdict
from onnxifi_py.dropin.wishes import Wishes
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.candidates import offered, promising
from onnxifi_py.measure.timing import Stopwatch, is_faster, representatives
from onnxifi_py.measure.tune import goal_of, probed
from onnxifi_py.measure.tuner import Tuner
from onnxifi_py.memory import available_bytes
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.read import read
from onnxifi_py.model.weights import attach
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.transform import job_of
from onnxifi_py.regions.engines import Engines
from onnxifi_py.runtime.checks.probation import are_uniform
from onnxifi_py.runtime.feeds import samples_of
from onnxifi_py.runtime.session import Session

BUDGET = 90  # seconds
MOST_WEIGHTS = 1_900_000_000  # bytes, which still fit in one protobuf
_WORKING_SETS, _LEAST_ROOM = 8, 500 << 20  # the memory that it needs: times the weights, and beside
_SAMPLE_SECONDS = 1.5  # for one pass over the samples
_MOST_ROUNDS = 25
_USUAL_SHAPES = 0.75  # of the samples. A form for rarer ones is not worth its copy of the weights


def run(
    source: str | bytes,
    samples: list[Feed],
    workload: Workload,
    wishes: Wishes,
    threads: int,
    folder: Path,
    *,
    live: bool,
    probes: bool,
) -> Verdict:
    """The outcome is "won", "lost" or "none". If the service is `live`, a winner is only "promising".

    The machine is then busy, so plans are timed on one thread by the processor time that they take.
    """
    model, _, tuned_for = read(source)
    weights = sum(weight.nbytes for weight in model.weights.values())
    random = [node for node in model.nodes.values() if is_random(node.proto)]
    if weights > MOST_WEIGHTS:
        return _ended("lost", f"its weights are over {MOST_WEIGHTS / 1e9:g} GB, which is the limit")
    if any("seed" in attributes(node.proto) for node in random):
        return _ended("lost", "it draws from a seed, and another engine would start that again")
    if available_bytes() < (need := _LEAST_ROOM + _WORKING_SETS * weights):
        return _ended("none", f"a trial needs {need / 1e9:.1f} GB of free memory")
    if not (real := _real(samples)):
        return _ended("none", "only warm-up requests have been seen, with one value in each input")
    is_real = not all(are_uniform([*feed.values()]) for feed in samples)
    if wishes.tolerance is None and not wishes.score:
        wishes = wishes._replace(tolerance=tuned_for)
    options = Engines().session_options(threads)
    watch = Stopwatch(1 if live else workload.callers, live, workload.novelty)
    part, session = _tuned(source, real, wishes, 1 if live else threads, watch, is_real, probes)
    trials = [asdict(trial) for trial in part.trials]
    chosen = next(trial for trial in part.trials if trial.chosen)
    if not part.regions:
        return _ended("lost", "no candidate is both right and clearly faster", trials=trials)
    if live or threads or random or not session:  # the tuner's has shared options, or fixed seeds
        session = _warmed(part, real)
    has_instance = not all(isinstance(each, str) for each in wishes.backends)
    record = freeze(part, None if has_instance else session, folder) | {"label": chosen.plan}
    del session
    verdict = {
        "trials": trials,
        "plan": record,
        "tolerance": part.tolerance,
        "random": bool(random),
    }
    verdict["files"] = {str(path): stamp(str(path))[:PORTABLE] for path in model.files[1:]}
    if live:
        speed, outcome = trials[0]["seconds"] / chosen.seconds, "promising"
    else:
        plan = load_plan(record, folder, options, wishes.backends)
        speeds = _duel(Stock(source, options), plan, real, watch)
        speed = statistics.geometric_mean(speeds)
        outcome = {True: "won", False: "lost", None: "none"}[is_faster(speeds)]
    if outcome in ("lost", "none"):
        for name in files_of(record):
            (folder / name).unlink(missing_ok=True)
        problem = f"{chosen.plan} has {speed:.2f} times the speed, which is no clear gain"
        return _ended(outcome, problem if outcome == "lost" else NOISY, trials=trials)
    literals = (n for node in model.nodes.values() if node.op == "Constant" for n in node.writes)
    record["probe"] = written(probe_for(dict.fromkeys([*model.initializers, *literals])), folder)
    # Also of bytes, since a later session may have the same model from a file.
    record["backup"] = written(_whole(model, source), folder)
    return verdict | {"outcome": outcome, "speed": speed}


def _ended(outcome: str, reason: str, **more: object) -> Verdict:
    return {"outcome": outcome, "reason": reason, **more}


def _whole(model: Model, source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    if len(model.files) == 1:
        return Path(source).read_bytes()
    return attach(model.proto, model.weights).SerializeToString()


def _real(samples: list[Feed]) -> list[Feed]:
    """The samples less repeats and warm-ups. If all are warm-ups, one of them and a copy with noise for its floats."""
    samples = [*{pickle.dumps(feed): feed for feed in samples}.values()]
    if real := [feed for feed in samples if not are_uniform([*feed.values()])]:
        return real
    draw, feed = np.random.default_rng(0).standard_normal, samples[-1]
    noise = {n: np.array(draw(v.shape), v.dtype) for n, v in feed.items() if v.dtype.kind == "f"}
    return [feed, feed | noise] if noise else []


def _tuned(
    source: str | bytes,
    samples: list[Feed],
    wishes: Wishes,
    threads: int,
    watch: Stopwatch,
    is_real: bool,
    probes: bool,
) -> tuple[Partition, Session | None]:
    given = handles_of(wishes.backends, distrust=BUDGET if probes else 0)
    lower = is_real and (wishes.tolerance is not None or bool(wishes.score))
    job = job_of(source, offered(given or candidates(without=["torch"]), lower=lower), {})
    job = job if given else promising(job)
    goal = goal_of(job.model, wishes.tolerance, wishes.score, wishes.min_score)
    fallback: dict[str, Any] = {
        "sess_options": Engines().session_options(threads) if threads else None
    }
    checked = _affordable(samples_of(job.model, samples), Session(job.model, **fallback), watch)
    backends = list(job.backends)
    if probes:
        backends, _ = probed(job, (), checked[0], Stopwatch().now() + BUDGET, fallback)
    deadline = watch.now() + BUDGET * (2 if watch.is_crowded else 1)
    tuner = Tuner(job, backends, checked, goal, None, fallback, watch, deadline)
    tuner.least_share = _USUAL_SHAPES
    best = tuner.best()
    return tuner.finish(best), best.session


def _affordable(samples: Sequence[Any], session: Session, watch: Stopwatch) -> list[Any]:
    """As many as one short pass allows, and always a small, a middling and a large one."""
    kept = [feed for feed, _ in representatives(samples, 3)]
    session.run(None, kept[0])
    started = watch.now()
    for feed in kept:
        session.run(None, feed)
    room = math.ceil(_SAMPLE_SECONDS * len(kept) / (watch.now() - started + 1e-9))
    others = [feed for feed in samples if all(feed is not each for each in kept)]
    return [*kept, *others][: max(room, 3)]


def _warmed(part: Partition, samples: list[Feed]) -> Session:
    session = Session(part, strict=True, cache=False, check="never")
    for each in filter(None, (piece.specializations for piece in session.pieces)):
        each.wanted = each.wanted or ()
    for feed in samples:
        session.run(None, feed)
    session.settle()
    return session


def _duel(plain: Any, plan: Plan, samples: list[Feed], watch: Stopwatch) -> list[float]:
    """The plan's speed in each round, until those agree. The tuner's own figure flatters its winner."""
    results = [plain.run(None, feed) for feed in samples]
    timed = [(dict(feed), share) for feed, share in representatives(samples, results=results)]
    for feed, _ in timed * 3:
        try:
            plan.run(None, feed)
        except Exception as error:
            raise OnnxifiError(f"{plan.label} fails once it is stored: {error}") from error
        plan.settle()
    speeds: list[float] = []
    while len(speeds) < _MOST_ROUNDS and is_faster(speeds) is None:
        seconds = []
        for engine in (plain, plan):
            times = watch.block([partial(engine.run, None, feed) for feed, _ in timed], 0.15)
            seconds.append(
                sum(watch.typical(t) * s for t, (_, s) in zip(times, timed, strict=True))
            )
        speeds.append(seconds[0] / seconds[1])
    return speeds
