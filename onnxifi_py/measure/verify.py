"""Check each region, and then the whole model, against the fallback."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.discovery import Spec, handles_of
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.measure.reference import Reference, seeded
from onnxifi_py.measure.verdict import Fault, RegionCheck, Verdict
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.read import Source
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.transform import transform
from onnxifi_py.progress import announce
from onnxifi_py.regions.blame import Atom, head_of, nodes_of
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.assignment import assign, handles_for, placed
from onnxifi_py.runtime.checks.difference import Difference, Measure, failure
from onnxifi_py.runtime.checks.tolerance import checked_tolerance
from onnxifi_py.runtime.checks.trial import Judge, Trial
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.fallback import Simulator
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.notices import Notices
from onnxifi_py.runtime.policy import Policy
from onnxifi_py.runtime.session import Libraries, Session

_MOST_CALLS = 8  # of one region that are checked, since a Loop may make thousands
_MOST_FAULTS = 3  # that are sought in one region
STARTING = 120  # seconds that a worker may take to start


def verify(
    model: PartitionedModel | Source,
    inputs: Samples | None = None,
    *,
    tolerance: float | None = None,
    measure: Measure | None = None,
    backends: Spec | Iterable[Spec] = (),
    sess_options: object = None,
    custom_ops: Libraries = (),
) -> Verdict:
    """Run each region on the reference's own inputs, and then the whole model.

    Args:
        model: A Partition or a partitioned file. Any other model is cut for `backends` first.
        inputs: One dict of inputs or several. Default: generated.
        tolerance: The largest error allowed. Default: as for Session.
        measure: Your own error, as a function of the result and the reference.
        backends, sess_options, custom_ops: As for Session. A backend that a spec names is isolated.
    """
    fallback = {"sess_options": sess_options, "custom_ops": custom_ops}
    part = load(model, has_custom_ops=bool(custom_ops or sess_options))
    given = handles_for(part, backends, STARTING)
    if not part.regions and part.tolerance is None and part is not model:
        given = given or handles_of("openvino", distrust=STARTING)
        part = transform(model, given)  # type: ignore[arg-type]
    source, samples = part.source, samples_of(part.source, inputs)
    context, usual = Context(source, Engines(**fallback)), checked_tolerance(None, source)
    tolerance = None if tolerance is None else checked_tolerance(tolerance)
    policy = Policy("never", tolerance, part.tolerance, usual, Notices(strict=True))
    assigned = assign(part, given, context.engines, strict=True, distrust=STARTING)
    checks, faults = [], []
    try:
        calls = _record(part, samples, fallback)
        for number, (region, backend) in enumerate(assigned):
            announce(f"Checking region {number + 1}/{len(assigned)}")
            judge = replace(policy.judge(context, backend), measure=measure)
            check, found = _check(number, judge, region, calls[region])
            checks.append(check)
            faults += found
        differences, note = _whole(source, assigned, samples, measure, fallback)
    finally:
        for backend in {*given, *(backend for _, backend in assigned)}:
            backend.close()
    defaults = [each for each in (tolerance, part.tolerance, usual) if each is not None]
    allowed = max((check.tolerance for check in checks), default=defaults[0])
    return Verdict(allowed, checks, faults, differences, note, files=source.files)


def _check(
    number: int, judge: Judge, region: Region, calls: list[dict[str, Any]]
) -> tuple[RegionCheck, list[Fault]]:
    trial = Trial(judge, region, calls)
    if not (calls and trial.nodes):
        return RegionCheck(number, region.backend, judge.tolerance, None), []
    result = trial.whole()
    found = failure(_never_computed(result.declined)) if result.declined else result.difference
    faults = []
    if result.is_wrong or result.rounding:
        in_chunks = not result.is_wrong or trial.may_add_up(result.difference)
        sets = [*islice(trial.faults(in_chunks=in_chunks), _MOST_FAULTS)]
        faults = [_fault(number, trial, atoms) for atoms in sets]
    return RegionCheck(
        number, region.backend, judge.tolerance, found, result.rounding, bool(result.declined)
    ), faults


def _fault(number: int, trial: Trial, atoms: Sequence[Atom]) -> Fault:
    nodes = nodes_of(atoms)
    result, subgraph = trial.run(nodes), trial.subgraph(nodes)
    known = trial.values[result.call]
    sides = ({name: known[name] for name in names} for names in (subgraph.inputs, subgraph.outputs))
    names, ops = [node.name for node in nodes], [node.op for node in nodes]
    blamed = nodes.index(head_of(atoms[-1]))
    return Fault(number, names, ops, blamed, result.difference, subgraph, *sides)


class _Recorder(Simulator):
    """Keeps what one region is given."""

    def __init__(self, engines: Engines, most: int) -> None:
        self.engines = engines
        self.most, self.seen = most, list[dict[str, Any]]()

    def compile(self, subgraph: Subgraph) -> Compiled:
        run = super().compile(subgraph)

        def recorded(*inputs: Any) -> Sequence[Any]:
            if len(self.seen) < self.most:
                self.seen.append(dict(zip(subgraph.inputs, inputs, strict=True)))
            return run(*inputs)

        return recorded


def _record(
    part: PartitionedModel, samples: Sequence[Feed], fallback: Mapping[str, Any]
) -> dict[Region, list[dict[str, Any]]]:
    """What each region is given when all of them run on the fallback."""
    announce("Running the reference")
    engines, most = Engines(**fallback), max(_MOST_CALLS, len(samples))
    recorders = {region: _Recorder(engines, most) for region in part.regions}
    taps = [(replace(region, opset=None), Handle(each)) for region, each in recorders.items()]
    session = Session(placed(part, taps), strict=True, check="never", **fallback)
    for feed in samples:
        session.run(None, feed)
    return {region: recorder.seen for region, recorder in recorders.items()}


def _whole(
    source: Model,
    assigned: Sequence[tuple[Region, Handle]],
    samples: Sequence[Feed],
    measure: Measure | None,
    fallback: Mapping[str, Any],
) -> tuple[dict[str, Difference], str | None]:
    """Each output's difference, or the reason that there is none."""
    if any(is_random(n.proto) for region, _ in assigned for n in source.named(region.nodes)):
        return {}, "not compared, since a backend draws random numbers of its own"
    model = seeded(source)
    is_inexact = any(backend.is_reduced_precision for _, backend in assigned)
    reference = Reference(model, samples, measure, is_inexact=is_inexact, **fallback)
    announce("Running the whole model")
    try:
        session = Session(
            placed(load(model), assigned), strict=True, cache=False, check="never", **fallback
        )
        with session:
            errors = reference.differences_of(session)
            pieces = session.pieces
    except (OnnxifiError, SystemExit) as error:
        problem = gist(error)
    else:
        idle = (piece for piece in pieces if piece.fallback_runs and not piece.runs)
        if (piece := next(idle, None)) is None:
            return errors, None
        problem = f"in the region at {piece.region.members[0]!r}, {_never_computed(piece.reason)}"
    return dict.fromkeys(source.graph.outputs, failure("is missing")), problem


def _never_computed(reason: str | None) -> str:
    return f"the backend never computed, since it declined every run: {reason}"
