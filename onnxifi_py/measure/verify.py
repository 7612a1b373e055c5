"""Check each region, and then the whole model, against the fallback."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.discovery import Spec, handles_of
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import DeclinedError, OnnxifiError, gist
from onnxifi_py.measure.error import Measure
from onnxifi_py.measure.reference import Reference, checked_tolerance, measured, seeded
from onnxifi_py.measure.verdict import Fault, RegionCheck, Verdict
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.read import Source
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.transform import transform
from onnxifi_py.progress import announce
from onnxifi_py.regions.bisection import culprits
from onnxifi_py.regions.blame import Atom, atoms_of, nodes_of
from onnxifi_py.regions.engines import Engines, subgraph_of
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.assignment import assign
from onnxifi_py.runtime.fallback import FallbackPiece, Simulator
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.session import Session
from onnxifi_py.runtime.specializations import compile_for_any_shape

_MOST_CALLS = 8  # of one region that are checked, since a Loop may make thousands
_MOST_FAULTS = 3  # that are sought in one region
_MOST_PRUNED = 8  # nodes of a fault that are each tried for whether it needs them


def verify(
    model: PartitionedModel | Source,
    inputs: Samples | None = None,
    *,
    tolerance: float | None = None,
    measure: Measure | None = None,
    backends: Spec | Iterable[Spec] = (),
) -> Verdict:
    """Run each region on the reference's own inputs, and then the whole model.

    Args:
        model: A Partition or a partitioned file. Any other model is cut for `backends` first.
        inputs: One dict of inputs or several. Default: generated.
        tolerance: The largest error allowed. Default: what it was tuned for, or full precision.
        measure: Your own error, as a function of the result and the reference.
        backends: As for Session.
    """
    part, given = load(model), handles_of(backends)
    if not part.regions and part.tolerance is None and part is not model:
        part = transform(model, given or "openvino")  # type: ignore[arg-type]
    source, regions, engines = part.source, part.regions, Engines()
    tolerance = checked_tolerance(part.tolerance if tolerance is None else tolerance, source)
    samples = samples_of(source, inputs)
    assigned = assign(part, given, engines, strict=True)
    calls = _record(part, samples)
    checks, faults = [], []
    for number, (region, backend) in enumerate(assigned):
        announce(f"Checking region {number + 1}/{len(regions)}")
        trial = _Trial(source, engines, region, backend, calls[region], measure, tolerance)
        worst, problem = trial.run(trial.nodes) if trial.calls and trial.nodes else (None, None)
        if worst == 0 and problem:
            worst = math.inf
        elif worst is not None and worst > tolerance:
            faults += [trial.fault(number, nodes) for nodes in trial.smallest_sets()]
        checks.append(RegionCheck(number, region.backend, worst, problem))
    outputs, note = _whole(source, assigned, samples, measure)
    return Verdict(tolerance, checks, faults, outputs, note, files=source.files)


class _Recorder(Simulator):
    """Keeps what one region is given."""

    def __init__(self, most: int) -> None:
        self.most, self.seen = most, list[Feed]()

    def compile(self, subgraph: Subgraph) -> Compiled:
        run = super().compile(subgraph)

        def recorded(*inputs: Any) -> Sequence[Any]:
            if len(self.seen) < self.most:
                self.seen.append(dict(zip(subgraph.inputs, inputs, strict=True)))
            return run(*inputs)

        return recorded


def _record(part: PartitionedModel, samples: Sequence[Feed]) -> dict[Region, list[Feed]]:
    """What each region is given when all of them run on the fallback."""
    announce("Running the reference")
    recorders = {region: _Recorder(max(_MOST_CALLS, len(samples))) for region in part.regions}
    taps = [(replace(region, opset=None), Handle(each)) for region, each in recorders.items()]
    session = Session(_on(part.source, taps), strict=True)
    for feed in samples:
        session.run(None, feed)
    return {region: recorder.seen for region, recorder in recorders.items()}


def _on(model: Model, assigned: Sequence[tuple[Region, Handle]]) -> PartitionedModel:
    """The model with its regions on these very backends."""
    devices = {backend: number for number, backend in enumerate({b: None for _, b in assigned})}
    regions = [replace(r, backend=b.name, device=devices[b]) for r, b in assigned]
    return PartitionedModel(model, regions, [*devices])


def _whole(
    source: Model,
    assigned: Sequence[tuple[Region, Handle]],
    samples: Sequence[Feed],
    measure: Measure | None,
) -> tuple[dict[str, float], str | None]:
    """Each output's error, or the reason that there is none."""
    if any(is_random(n.proto) for region, _ in assigned for n in source.named(region.nodes)):
        return {}, "not compared, since a backend draws random numbers of its own"
    model = seeded(source)
    reference = Reference(model, samples, measure)
    announce("Running the whole model")
    try:
        session = Session(_on(model, assigned), strict=True, cache=False)
        errors = reference.errors_of(session)
    except (OnnxifiError, SystemExit) as error:
        problem = gist(error)
    else:
        idle = (piece for piece in session.pieces if piece.fallback_runs and not piece.runs)
        if (piece := next(idle, None)) is None:
            return errors, None
        problem = f"in the region at {piece.region.members[0]!r}, {_never_computed(piece.reason)}"
    return dict.fromkeys(source.graph.outputs, math.inf), problem


def _never_computed(reason: str | None) -> str:
    return f"the backend never computed, since it declined every run: {reason}"


def _forgiven(result: Any, reference: Any) -> Any:
    """The result, less differences below the last bit of 1, which is all that Softplus(-16) gets."""
    alike = all(isinstance(a, np.ndarray) and a.dtype == np.float32 for a in (result, reference))
    if not alike or result.shape != reference.shape:
        return result
    return np.where(np.isclose(result, reference, 0, 2.0**-22), reference, result)


@dataclass
class _Trial:
    """Runs any nodes of one region on its backend, fed with the fallback's values."""

    model: Model
    engines: Engines
    region: Region
    backend: Handle
    calls: list[Feed]
    measure: Measure | None
    tolerance: float
    _results: dict[tuple[Node, ...], tuple[float, str | None]] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Random nodes are left out, so that what reads them gets the fallback's draws."""
        live = reach(self.model.named(self.region.members), self.region.outputs)
        return [node for node in live if not any(is_random(inner.proto) for inner in node.walk())]

    def _values(self, names: Sequence[str]) -> list[Feed]:
        subgraph = subgraph_of(self.model, self.model.named(self.region.members), outputs=names)
        run = FallbackPiece(self.engines, subgraph)
        return [
            {**call, **dict(zip(names, run(*(call[n] for n in subgraph.inputs)), strict=True))}
            for call in self.calls
        ]

    @cached_property
    def _all_values(self) -> list[Feed]:
        live = reach(self.model.named(self.region.members), self.region.outputs)
        return self._values([name for node in live for name in node.writes])

    def _subgraph(self, nodes: Sequence[Node]) -> Subgraph:
        return self.region.with_members(self.model, nodes).subgraph(self.model)

    def run(self, nodes: Sequence[Node]) -> tuple[float, str | None]:
        """The largest error of the nodes' results, and the reason if there are none.

        Nodes that the backend declines in every run have no error, and are not to blame.
        """
        if (key := tuple(nodes)) not in self._results:
            subgraph = self._subgraph(nodes)
            whole = len(nodes) == len(self.region.members)  # which needs far less memory
            self._results[key] = self._compare(
                subgraph, self._values(subgraph.outputs) if whole else self._all_values
            )
        return self._results[key]

    def _compare(self, subgraph: Subgraph, values: Sequence[Feed]) -> tuple[float, str | None]:
        found: list[tuple[str, Any, Any]] = []
        declined = None
        try:
            run = compile_for_any_shape(self.backend, subgraph)
            for known in values:
                try:
                    results = run(*(known[name] for name in subgraph.inputs))
                except DeclinedError as reason:
                    declined = reason
                    continue
                found += zip(
                    subgraph.outputs,
                    results,
                    (known[name] for name in subgraph.outputs),
                    strict=True,
                )
        except (Exception, SystemExit) as error:
            return math.inf, gist(error)
        if declined and not found:
            return 0, _never_computed(gist(declined))
        final = self.model.graph.outputs
        pairs = ((a if name in final else _forgiven(a, b), b) for name, a, b in found)
        return max((measured(self.measure, *pair) for pair in pairs), default=0), None

    def _fails(self, atoms: Sequence[Atom]) -> bool | None:
        return self.run(nodes_of(atoms))[0] > self.tolerance or None

    def smallest_sets(self) -> list[list[Node]]:
        """Only the ends of a stretch become outputs, so a fault that needs fusion stays in sight."""
        atoms = atoms_of(self.model, self.nodes, self.backend)
        sets, start = [], 0
        for last in culprits(atoms, self._fails, most=_MOST_FAULTS) or [atoms[-1]]:
            stretch = atoms[start : (start := atoms.index(last) + 1)]
            before = set(reach(nodes_of(stretch), roots=last.__contains__))
            if self._fails(ancestors := [atom for atom in stretch if not before.isdisjoint(atom)]):
                stretch = ancestors
            first = next(iter(culprits(stretch[::-1], self._fails, most=1)), stretch[0])
            found = stretch[stretch.index(first) :]
            if len(found) <= _MOST_PRUNED:
                for atom in found[1:-1]:
                    if self._fails(fewer := [other for other in found if other is not atom]):
                        found = fewer
            sets.append(nodes_of(found))
        return sets

    def fault(self, number: int, nodes: Sequence[Node]) -> Fault:
        subgraph = self._subgraph(nodes)
        known = (
            max(self._all_values, key=lambda v: self._compare(subgraph, [v])[0])
            if len(self.calls) > 1
            else self._all_values[0]
        )
        sides = (
            {name: known[name] for name in names} for names in (subgraph.inputs, subgraph.outputs)
        )
        return Fault(
            number,
            [n.name for n in nodes],
            [n.op for n in nodes],
            *self.run(nodes),
            subgraph,
            *sides,
        )
