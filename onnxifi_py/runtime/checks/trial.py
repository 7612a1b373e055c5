"""Try parts of one region on its backend, fed with the fallback's values, to find those at fault."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.outputs import why_not_outputs
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import DeclinedError, OnnxifiError, WorkerError, gist
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import has_rank, loosened, type_of
from onnxifi_py.regions.bisection import culprits
from onnxifi_py.regions.blame import Atom, atoms_of, nodes_of
from onnxifi_py.regions.engines import subgraph_of
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.checks.codes import zero_point
from onnxifi_py.runtime.checks.difference import (
    Difference,
    Measure,
    difference,
    failure,
    least_tolerance,
    of_codes,
    worst,
)
from onnxifi_py.runtime.checks.rounding import MARGIN, allowance, disturbed, explains
from onnxifi_py.runtime.checks.tolerance import rounding_size
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.history import signature_of

Values = dict[str, Any]
_MOST_PRUNED = 8  # atoms of a fault that are each tried for whether it needs them
_MOST_SWAPPED = 8  # wrong outputs that are tried in each other's place
_DRAWS = 8  # of noise, at most
_CHUNKS, _OVERLAP = 8, 4  # and the atoms that two share, so that no fused group is parted
_LARGE = 100  # nodes


@dataclass(frozen=True)
class Result:
    """How some nodes did."""

    difference: Difference = field(default_factory=Difference)
    is_wrong: bool = False  # beyond the tolerance, and beyond what rounding explains
    rounding: Difference | None = None  # how far that moves the fallback, if it is the explanation
    declined: str | None = None  # why, if the backend declined every run
    has_failed: bool = False  # to compile or to run
    call: int = 0  # the one that it did worst on


@dataclass(frozen=True)
class Judge:
    """Decides whether results are right. With `allows_rounding`, also where they miss the tolerance."""

    context: Context
    backend: Handle
    tolerance: float
    allows_rounding: bool = True
    measure: Measure | None = None

    def _difference(self, name: str, result: Any, reference: Any) -> Difference:
        if name not in self.context.model.graph.outputs:
            result = _forgiven(result, reference)
        is_inexact = self.backend.is_reduced_precision
        zero = zero_point(self.context.model, name, reference, is_inexact=is_inexact)
        if zero is None or self.measure:
            found = difference(result, reference, None, self.measure)
        else:
            found = of_codes(result, reference, zero)
        return replace(found, problem=f"{name!r} {found.problem}") if found.problem else found

    def is_slight(self, found: Difference) -> bool:
        """Whether small errors could have added up to it."""
        return least_tolerance(found) < min(10 * self.tolerance, 0.2)

    def compare(
        self,
        subgraph: Subgraph,
        inputs: Sequence[Any],
        outputs: Any,
        expected: Sequence[Any],
        known: Difference | None = None,
    ) -> Result:
        """Judge one run. `known` is how far rounding has already been shown to move its results."""
        if problem := why_not_outputs(outputs, len(expected)):
            return Result(failure(problem), True)
        found = [*map(self._difference, subgraph.outputs, map(on_host, outputs), expected)]
        beyond = {i: each for i, each in enumerate(found) if not each.is_within(self.tolerance)}
        if not beyond:
            return Result(worst(found))
        for a, b in itertools.combinations([*beyond][:_MOST_SWAPPED], 2):
            crossed = (difference(on_host(outputs[i]), expected[j]) for i, j in ((a, b), (b, a)))
            if worst(crossed).is_within(self.tolerance):
                names = f"{subgraph.outputs[a]!r} and {subgraph.outputs[b]!r}"
                return Result(failure(f"{names} are returned in each other's place"), True)
        if known and all(explains(known, each) for each in beyond.values()):
            return Result(worst(found), rounding=known)
        moved = self.allows_rounding and self._rounding(subgraph, inputs, expected, beyond)
        return Result(worst(found), not moved, moved or None)

    def _rounding(
        self,
        subgraph: Subgraph,
        inputs: Sequence[Any],
        expected: Sequence[Any],
        beyond: Mapping[int, Difference],
    ) -> Difference | None:
        """How far rounding moves the fallback's results, if that explains each of these."""
        noisy = disturbed(subgraph, rounding_size(self.backend))
        run, moves = standby(self.context, noisy), {index: list[Difference]() for index in beyond}
        for draw in range(_DRAWS):
            try:
                results = run(*inputs)
            except OnnxifiError:  # as when the noise changes a shape, and a later node refuses that
                continue
            for index in beyond:
                name = subgraph.outputs[index]
                moves[index].append(self._difference(name, results[index], expected[index]))
            allowed = {index: allowance(beyond[index], moves[index]) for index in beyond}
            if draw and all(explains(allowed[index], beyond[index]) for index in beyond):
                return worst(allowed.values())
            if draw and any(
                math.inf > beyond[i].error > 1e3 * allowed[i].error > 0 for i in beyond
            ):
                break
        return None


def standby(context: Context, subgraph: Subgraph) -> FallbackPiece:
    """The subgraph on the fallback, without its optimiser. It is built on first use."""
    plain = replace(subgraph, opset=None, standby=True)
    return FallbackPiece(context.engines, plain, lazy=True)


def _forgiven(result: Any, reference: Any) -> Any:
    """The result, less differences below the last bit of 1, which is all that Softplus(-16) gets."""
    alike = all(isinstance(a, np.ndarray) and a.dtype == np.float32 for a in (result, reference))
    if not alike or result.shape != reference.shape:
        return result
    return np.where(np.isclose(result, reference, 0, 2.0**-22), reference, result)


class Trial:
    """`calls` are what the region was given. With `only_deaths`, nothing but a dead worker is wrong."""

    def __init__(
        self, judge: Judge, region: Region, calls: Sequence[Values], *, only_deaths: bool = False
    ) -> None:
        self.values = [dict(call) for call in calls]  # which grow by what the fallback computes
        self._judge, self._region, self._only_deaths = judge, region, only_deaths
        self._context, self._model = judge.context, judge.context.model
        self._members = reach(self._model.named(region.members), region.outputs)
        self._results: dict[tuple[Node, ...], Result] = {}
        self._counts_failures = False
        # Random nodes are left out, so that what reads them gets the fallback's draws.
        self.nodes = [node for node in self._members if only_deaths or not draws(node)]

    @cached_property
    def _atoms(self) -> list[Atom]:
        return atoms_of(self._model, self.nodes, self._judge.backend)

    def subgraph(self, nodes: Sequence[Node]) -> Subgraph:
        """What the backend is given for these nodes."""
        part, context = self._region.with_members(self._model, nodes), self._context
        wide = context.wide.intersection((*part.inputs, *part.outputs))
        return part.subgraph(self._model, wide=wide, threads=context.engines.threads)

    def _compute(self, names: Sequence[str]) -> None:
        """Have the fallback add these values, starting from those that are known."""
        known = self.values[0].keys()
        missing = [name for name in dict.fromkeys(names) if name not in known]
        nodes = reach([node for node in self._members if not known >= {*node.writes}], missing)
        missing += [n for node in filter(draws, nodes) for n in node.writes if n not in missing]
        if missing:
            part = subgraph_of(self._model, nodes, outputs=missing)
            part = replace(part, wide=self._context.wide.intersection((*part.inputs, *missing)))
            run = standby(self._context, part)
            for values in self.values:
                values.update(zip(missing, run(*map(values.get, part.inputs)), strict=True))

    def run(self, nodes: Sequence[Node]) -> Result:
        """Compile and run these nodes alone. Those that are always declined are not to blame."""
        if (key := tuple(nodes)) not in self._results:
            subgraph = self.subgraph(nodes)
            self._compute([*subgraph.inputs, *subgraph.outputs])
            self._results[key] = self._try(self._with_ranks(subgraph))
        return self._results[key]

    def whole(self) -> Result:
        """Run all its nodes. If that fails, so that there is no result, a part that fails is wrong too."""
        result = self.run(self.nodes)
        if result.has_failed and not self._only_deaths:
            self._counts_failures = True
            result = self._results[tuple(self.nodes)] = replace(result, is_wrong=True)
        return result

    def _with_ranks(self, subgraph: Subgraph) -> Subgraph:
        """Inference may not have reached the values inside a region."""
        gaps = (n for n in (*subgraph.inputs, *subgraph.outputs) if not has_rank(subgraph.types[n]))
        seen = {name: loosened(type_of(self.values[0][name]), keep_rank=True) for name in gaps}
        return replace(subgraph, types={**subgraph.types, **seen}) if seen else subgraph

    def _try(self, subgraph: Subgraph) -> Result:
        backend, results, declined = self._judge.backend, list[Result](), None
        fixes = backend.shapes == "fixed" and subgraph.has_open_shapes
        forms: dict[object, Compiled] = {}
        for call, values in enumerate(self.values):
            inputs = [values[name] for name in subgraph.inputs]
            shapes = signature_of(inputs) if fixes else None
            try:
                if shapes not in forms:
                    form = subgraph.fixed(shapes) if fixes else subgraph
                    forms[shapes] = self._context.compile(backend, form)
                outputs = forms[shapes](*inputs)
            except DeclinedError as reason:
                declined = gist(reason)
                continue
            except (Exception, SystemExit) as error:
                # A part can fail for its new ports alone, which says nothing of a wrong result.
                counts = isinstance(error, WorkerError) or self._counts_failures
                return Result(failure(gist(error)), counts, call=call, has_failed=True)
            if not self._only_deaths:
                expected = [values[name] for name in subgraph.outputs]
                result = self._judge.compare(subgraph, inputs, outputs, expected)
                results.append(replace(result, call=call))
        if not results:
            return Result(declined=declined)
        first = max(results, key=lambda each: (each.is_wrong, least_tolerance(each.difference)))
        return replace(first, difference=worst(each.difference for each in (first, *results)))

    def _is_wrong(self, atoms: Sequence[Atom]) -> bool | None:
        return self.run(nodes_of(atoms)).is_wrong or None

    def faults(self, *, in_chunks: bool = False) -> Iterator[list[Atom]]:
        """The smallest sets of atoms that are wrong, in running order.

        Only the ends of a stretch become outputs, so a fault that needs fusion stays in sight. Where
        rounding adds up, a fault could hide in the noise, so the region is searched `in_chunks`.
        """
        atoms, start = self._atoms, 0
        size = math.ceil(len(atoms) / _CHUNKS) if in_chunks else len(atoms)
        for end in range(size, len(atoms) + size, size or 1):
            if in_chunks and not self._is_wrong(atoms[start:end]):
                start = max(start, end - _OVERLAP)
                continue
            while found := culprits(atoms[start:end], self._is_wrong, most=1):
                stretch = atoms[start : (start := atoms.index(next(iter(found)), start) + 1)]
                yield self._smallest(stretch)
            start = end

    def _smallest(self, stretch: list[Atom]) -> list[Atom]:
        if self._is_wrong(stretch[-1:]):
            return stretch[-1:]
        before = set(reach(nodes_of(stretch), roots=stretch[-1].__contains__))
        if self._is_wrong(ancestors := [atom for atom in stretch if not before.isdisjoint(atom)]):
            stretch = ancestors
        first = next(iter(culprits(stretch[::-1], self._is_wrong, most=1)), stretch[0])
        found = stretch[stretch.index(first) :]
        if len(found) <= _MOST_PRUNED:
            for atom in found[1:-1]:
                if self._is_wrong(fewer := [other for other in found if other is not atom]):
                    found = fewer
        return found

    def may_add_up(self, found: Difference) -> bool:
        """Whether a large region is off by so little that rounding is the likely cause.

        Bisecting it whole would then compile most of it many times, and in vain.
        """
        return len(self.nodes) > _LARGE and self._judge.is_slight(found)

    def is_gradual(self, fault: Sequence[Atom]) -> bool:
        """Whether it is only where small errors have added up to the tolerance, and so no culprit."""
        whole = self.run(nodes_of(fault)).difference.error
        parts = (fault[1:], fault[:-1]) if len(fault) > 1 else ()
        return any(whole < MARGIN * self.run(nodes_of(part)).difference.error for part in parts)

    def is_nearly_all(self, faults: Sequence[Sequence[Atom]]) -> bool:
        """Whether these many faults leave next to nothing of the atoms up to them."""
        return len(faults) >= 16 and len(faults) > 0.9 * self._atoms.index(faults[-1][-1])


def draws(node: Node) -> bool:
    """Whether it draws random numbers, or a node in its bodies does."""
    return any(is_random(inner.proto) for inner in node.walk())
