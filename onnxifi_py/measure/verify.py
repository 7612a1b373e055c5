"""Check each region, and then the whole model, against the fallback."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.discovery import Spec, load_backends
from onnxifi_py.backend.patterns import without_parts
from onnxifi_py.errors import DeclinedError, OnnxifiError, gist
from onnxifi_py.measure.error import Measure
from onnxifi_py.measure.reference import Reference, checked_tolerance, measured, seeded
from onnxifi_py.measure.verdict import Fault, RegionCheck, Verdict
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.read import Source
from onnxifi_py.model.subgraph import Subgraph, needed_for
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.claims import matches_in
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.transform import transform
from onnxifi_py.progress import announce
from onnxifi_py.runtime.fallback import FallbackPiece, Simulator
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.guard import compile_guarded
from onnxifi_py.runtime.session import Cut, Session, assign, load

_MOST_CALLS = 8  # of one region that are checked, since a Loop may make thousands
_MOST_FAULTS = 3  # that are sought in one region
_MOST_PRUNED = 8  # nodes of a fault that are each tried for whether it needs them


def verify(
    model: Partition | Source,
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
    source, regions = load(model)
    given = load_backends(backends)
    tuned_for = model.tolerance if isinstance(model, Partition) else source.tolerance
    tolerance = tuned_for if tolerance is None else tolerance
    if not regions and tuned_for is None and not isinstance(model, Partition):
        source, regions = load(transform(model, given or "openvino"))
    tolerance, samples = checked_tolerance(tolerance, source), samples_of(source, inputs)
    engines = Engines(source)
    assigned = assign(regions, given, engines, strict=True)
    calls = _record(engines, regions, samples)
    checks, faults = [], []
    for number, (region, backend) in enumerate(assigned):
        announce(f"Checking region {number + 1}/{len(regions)}")
        trial = _Trial(
            engines, region, backend, calls.get(region.members[0], []), measure, tolerance
        )
        worst, problem = trial.run(trial.nodes) if trial.calls and trial.nodes else (None, None)
        if worst == 0 and problem:
            worst = math.inf
        elif worst is not None and worst > tolerance:
            faults += [trial.fault(number, nodes) for nodes in trial.smallest_sets()]
        checks.append(RegionCheck(number, region.backend, worst, problem))
    outputs, note = _whole(source, assigned, samples, measure)
    return Verdict(tolerance, checks, faults, outputs, note)


def _record(
    engines: Engines, regions: Sequence[Region], samples: Sequence[Feed]
) -> dict[Node, list[Feed]]:
    """What each region is given when all of them run on the fallback, by its first node."""
    calls: dict[Node, list[Feed]] = {}

    class Recorder(Simulator):
        def __init__(self, region: Region) -> None:
            super().__init__(engines)
            self.seen = calls.setdefault(region.members[0], [])

        def compile(self, subgraph: Subgraph) -> Compiled:
            run = super().compile(subgraph)

            def recorded(*inputs: Any) -> Sequence[Any]:
                if len(self.seen) < max(_MOST_CALLS, len(samples)):
                    self.seen.append(dict(zip(subgraph.inputs, inputs, strict=True)))
                return run(*inputs)

            return recorded

    announce("Running the reference")
    taps = [
        replace(region, backend="recorder", instance=Recorder(region), opset=None)
        for region in regions
    ]
    session = Session(Cut(engines.model, taps), strict=True)
    for feed in samples:
        session.run(None, feed)
    return calls


def _whole(
    source: Model,
    assigned: Sequence[tuple[Region, Backend]],
    samples: Sequence[Feed],
    measure: Measure | None,
) -> tuple[dict[str, float], str | None]:
    """Each output's error, or the reason that there is none."""
    if any(
        is_random(n.proto) for region, _ in assigned for top in region.members for n in top.walk()
    ):
        return {}, "not compared, since a backend draws random numbers of its own"
    model = seeded(source)
    reference = Reference(model, samples, measure)
    announce("Running the whole model")
    regions = [replace(region.moved_to(model), instance=backend) for region, backend in assigned]
    try:
        session = Session(Cut(model, regions), strict=True, cache=False)
        errors = reference.errors_of(session)
    except (OnnxifiError, SystemExit) as error:
        problem = gist(error).partition(" Without strict")[0]
    else:
        idle = (piece for piece in session.pieces if piece.fallback_runs and not piece.runs)
        if (piece := next(idle, None)) is None:
            return errors, None
        problem = (
            f"in the region at {piece.region.members[0].name!r}, {_never_computed(piece.reason)}"
        )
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

    engines: Engines
    region: Region
    backend: Backend
    calls: list[Feed]
    measure: Measure | None
    tolerance: float
    _results: dict[tuple[Node, ...], tuple[float, str | None]] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        """Random nodes are left out, so that what reads them gets the fallback's draws."""
        live = needed_for(self.region.members, self.region.outputs)
        return [node for node in live if not any(is_random(inner.proto) for inner in node.walk())]

    def _values(self, names: Sequence[str]) -> list[Feed]:
        subgraph = self.engines.subgraph(self.region.members, names)
        run = FallbackPiece(self.engines, subgraph)
        return [
            {**call, **dict(zip(names, run(*(call[n] for n in subgraph.inputs)), strict=True))}
            for call in self.calls
        ]

    @cached_property
    def _all_values(self) -> list[Feed]:
        live = needed_for(self.region.members, self.region.outputs)
        return self._values([name for node in live for name in node.writes])

    def _subgraph(self, nodes: Sequence[Node]) -> Subgraph:
        return self.region.with_members(nodes).subgraph(self.engines.fold)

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
            run = compile_guarded(self.backend, subgraph)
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
        final = self.engines.model.graph.outputs
        pairs = ((a if name in final else _forgiven(a, b), b) for name, a, b in found)
        return max((measured(self.measure, *pair) for pair in pairs), default=0), None

    def _fails(self, nodes: Sequence[Node]) -> str | None:
        whole = without_parts(nodes, self._matches)
        return "wrong" if whole and self.run(whole)[0] > self.tolerance else None

    @cached_property
    def _matches(self) -> list[list[Node]]:
        return matches_in(self.region, self.backend)

    def smallest_sets(self) -> list[list[Node]]:
        """Only the ends of a stretch become outputs, so a fault that needs fusion stays in sight."""
        sets, start = [], 0
        for last in culprits(self.nodes, self._fails, most=_MOST_FAULTS) or [self.nodes[-1]]:
            stretch = self.nodes[start : (start := self.nodes.index(last) + 1)]
            if self._fails(ancestors := needed_for(stretch, last.writes)):
                stretch = ancestors
            backwards = stretch[::-1]
            first = next(
                iter(culprits(backwards, lambda some: self._fails(some[::-1]), most=1)), stretch[0]
            )
            found = stretch[stretch.index(first) :]
            for node in found[1:-1] if len(found) <= _MOST_PRUNED else ():
                if self._fails(fewer := [other for other in found if other is not node]):
                    found = fewer
            sets.append(found)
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
