"""Check a backend's claims."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from onnxifi_py.backend.discovery import FALLBACK, Spec
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.backend.patterns import parse_pattern
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.measure.kit import seams
from onnxifi_py.measure.kit.attempt import attempt
from onnxifi_py.measure.kit.cases import TOLERANCE, Case
from onnxifi_py.measure.kit.fuzz import campaign
from onnxifi_py.measure.kit.node_tests import node_tests
from onnxifi_py.measure.kit.outcome import (
    DECLINED,
    HUNG,
    NEVER_COMPUTED,
    RIGHT,
    Conformance,
    Outcome,
)
from onnxifi_py.measure.kit.worker import attempted, start
from onnxifi_py.model.ops import resolve_op, standard_ops
from onnxifi_py.progress import announce
from onnxifi_py.runtime.checks.tolerance import checked_tolerance

_LOWER_PRECISION = 5e-2
_USUAL_OPSET = 21  # the newest that every engine and exporter has


def check_backend(
    backend: Spec,
    *,
    ops: Iterable[str] = (),
    tolerance: float | None = None,
    timeout: float = 20,
    fuzz: int = 0,
    seed: int = 0,
) -> Conformance:
    """Run ONNX's node tests for the ops that a backend claims, and the seams around them.

    Args:
        backend: A spec, or an instance that can be pickled. It runs in another process.
        ops: Only these.
        tolerance: The largest error. Default: 1e-3, or 5e-2 for a backend of lower precision.
        timeout: Seconds after which a case counts as hung.
        fuzz: Then try so many random graphs.
        seed: That of the first of them.
    """
    for word, number in (("fuzz", fuzz), ("seed", seed)):
        if not isinstance(number, int) or number < 0:
            raise OnnxifiError(
                f"{word} must be a whole number that is not negative, not {number!r}."
            )
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise OnnxifiError(f"The timeout must be a number of seconds, not {timeout!r}.")
    tolerance = None if tolerance is None else checked_tolerance(tolerance)
    with contextlib.closing(start(backend, timeout)) as worker:
        name, claimed, patterns = worker.name, worker.supported_ops(), worker.patterns()
        for op in sorted(op for op in claimed - standard_ops() if "::" not in op):
            if hint := name != FALLBACK and suggest(op, standard_ops()):
                raise OnnxifiError(f"Backend {name!r} claims {op!r}, which is no ONNX op.{hint}")
        if chosen := {resolve_op(op, claimed) for op in ([ops] if isinstance(ops, str) else ops)}:
            patterns = [text for text in patterns if chosen.intersection(parse_pattern(text).ops)]
            if lacking := chosen.difference(claimed, *(parse_pattern(t).ops for t in patterns)):
                raise OnnxifiError(f"Backend {name!r} does not claim {min(lacking)}.")
            claimed &= chosen
        lowest, highest = worker.opset or (1, _USUAL_OPSET)
        announce("Building the node tests")
        pending: dict[str, list[Case]] = {op: [] for op in sorted(claimed - {"Constant"})}
        for case in node_tests(pending, min(max(_USUAL_OPSET, lowest), highest)):
            pending[case.op].append(case)
        pending |= {text: [*seams.pattern_case(text, n)] for n, text in enumerate(patterns)}
        if tolerance is None:
            tolerance = _LOWER_PRECISION if worker.is_reduced_precision else TOLERANCE
        outcomes = []
        for number, (op, tests) in enumerate(pending.items(), 1):
            announce(f"Checking {op} ({number}/{len(pending)})")
            more = [*seams.older(op, tests), *seams.elementwise_seams(op)]
            outcomes += _check_op(worker, tests + more, tolerance)
    untested = sorted(pending.keys() - {found.op for found in outcomes})
    favoured = claimed.union(*(parse_pattern(text).ops for text in patterns))
    seeds = range(seed, seed + fuzz)
    fuzzed = campaign.fuzz(backend, favoured, seeds, tolerance, timeout) if fuzz else []
    return Conformance(name, tolerance, outcomes, untested, fuzzed)


def _check_op(worker: WorkerHandle, tests: list[Case], tolerance: float) -> list[Outcome]:
    """A type that has killed the process is not tried again, and neither is an op that has hung."""
    outcomes: list[Outcome] = []
    deadly, varied = set(), False
    for case in tests:  # which grows by the variations of one right case
        if case.dtype in deadly:
            continue
        status, detail, turn = attempted(worker, attempt, case, tolerance)
        failing = replace(case, feeds=case.feeds[turn:], expected=case.expected[turn:])
        outcomes.append(Outcome(case.op, case.dtype, status, detail, failing))
        if status == HUNG:
            break
        if status != DECLINED and not worker.worker.is_running:
            deadly.add(case.dtype)
        if status == RIGHT and not (varied or detail) and (twins := [*seams.twin(case)]):
            plain = case.dtype == "float32" and not case.model.graph.initializer
            tests += [*twins, *(seams.other_types(case) if plain else ())]
            varied = True
    if any(found.status == RIGHT for found in outcomes):  # it may then decline special data
        return [replace(o, status=DECLINED) if o.status == NEVER_COMPUTED else o for o in outcomes]
    return outcomes
