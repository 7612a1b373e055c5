"""Why a model is in pieces, and what would join them. Every figure comes from cutting again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from onnxifi_py.backend.refusal import Code
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.dataflow import outputs_of, reads_of
from onnxifi_py.model.index import Model, Node
from onnxifi_py.partition.planner import Placement
from onnxifi_py.partition.rewriting import Rewriter
from onnxifi_py.regions.equal_forms import Kind

_TRIES = 3  # sets of ops that a step of the plan may try in vain
_FOLLOWERS = (Code.TIED, Code.TOO_LARGE)  # no op would take these nodes by itself
_MOST_REASONS = 8  # of one op that are weighed apart, since each costs a cut of the whole model


@dataclass(frozen=True)
class Blocker:
    """An op and a reason to refuse it, with what taking those nodes would change."""

    op: str
    reason: str
    nodes: int
    regions_saved: int
    flops_gained: int
    bytes_removed: int


@dataclass(frozen=True)
class Fix:
    """With these ops, those of the steps before it included, so many regions are left."""

    ops: list[str]
    regions: int


def offloaded_flops(placement: Placement, costs: Costs) -> int:
    """The work in all its groups."""
    return sum(costs.flops_within(node) for group in placement.groups for node in group)


def crossing_bytes(model: Model, placement: Placement, size: Callable[[str], int]) -> int:
    """The size of the values that one node gives to another across a region's edge, each once."""
    crossing: set[str] = set()
    for group in placement.groups:
        readers, inside = group[0].graph.readers, set(group)
        crossing.update(
            n for n in reads_of(group) if n in model.producer and n not in model.constants
        )
        crossing.update(n for n in outputs_of(group) if not inside.issuperset(readers.get(n, ())))
    return sum(map(size, crossing))


def _grouped(placement: Placement) -> dict[Kind, frozenset[Kind]]:
    """For each kind, those that are weighed with it: all of its op's, if there are many."""
    by_op: dict[str, set[Kind]] = {}
    for node, reasons in placement.refusals.items():
        by_op.setdefault(node.op, set()).add((node.op, reasons[0]))
    return {
        kind: kinds if len(kinds) > _MOST_REASONS else frozenset([kind])
        for kinds in map(frozenset, by_op.values())
        for kind in kinds
    }


def _union(groups: frozenset[frozenset[Kind]]) -> frozenset[Kind]:
    return next(iter(groups)) if len(groups) == 1 else frozenset().union(*groups)


def blockers(rewriter: Rewriter) -> list[Blocker]:
    """Each op and reason, by the regions saved and then the FLOPs gained if the backend took it."""
    model, placement = rewriter.planner.model, rewriter.outcome(frozenset())
    costs = Costs.of(model)
    size = cache(costs.bytes)
    flops, crossing = offloaded_flops(placement, costs), crossing_bytes(model, placement, size)
    found = []
    groups = _grouped(placement)
    counts = Counter(groups[node.op, reasons[0]] for node, reasons in placement.refusals.items())
    for kinds, count in counts.items():
        op, refusal = min(kinds)
        reason = f"{len(kinds)} reasons, such as: {refusal}" if len(kinds) > 1 else str(refusal)
        other = rewriter.outcome(kinds)
        gains = (
            len(placement.groups) - len(other.groups),
            offloaded_flops(other, costs) - flops,
            crossing - crossing_bytes(model, other, size),
        )
        found.append(Blocker(op, reason, count, *gains))
    return sorted(found, key=lambda b: (-b.regions_saved, -b.flops_gained, b.op, b.reason))


def fixes(rewriter: Rewriter) -> list[Fix]:
    """Steps towards one region, each adding the fewest ops that close a gap between two regions."""
    ignored: dict[Kind, None] = {}
    steps: list[Fix] = []
    placement = rewriter.outcome(frozenset())
    while True:
        groups, gaps = _grouped(placement), Counter[frozenset[Kind]]()
        for gap in Gaps(placement).all():
            kinds_in_gap = ((node.op, placement.refusals[node][0]) for node in gap)
            blocking = {groups[kind] for kind in kinds_in_gap if kind[1].code not in _FOLLOWERS}
            gaps[_union(frozenset(blocking))] += 1
        del gaps[frozenset()]
        for kinds in sorted(
            gaps, key=lambda kinds: (len({groups[k] for k in kinds}), -gaps[kinds], sorted(kinds))
        )[:_TRIES]:
            other = rewriter.outcome(kinds.union(ignored))
            if len(other.groups) < len(placement.groups):
                break
        else:
            return steps
        placement = other
        ignored |= dict.fromkeys(sorted(kinds))
        steps.append(Fix(list(dict.fromkeys(op for op, _ in ignored)), len(placement.groups)))


class Gaps:
    """For each node left behind, the latest region that leads to it and the first that it leads to."""

    def __init__(self, placement: Placement) -> None:
        self.region = {
            node: number for number, group in enumerate(placement.groups) for node in group
        }
        left = sorted(placement.refusals, key=lambda node: node.index)
        giver = {name: node for node in (*self.region, *left) for name in node.writes}
        self._back: dict[Node, tuple[int, Node]] = {}
        self._on: dict[Node, tuple[int, Node]] = {}
        for node in left:
            sources = (giver[n] for n in node.reads if n in giver and giver[n].graph is node.graph)
            if found := [*self._numbered(sources, self._back)]:
                self._back[node] = max(found, key=lambda item: item[0])
        for node in reversed(left):
            readers = (reader for n in node.writes for reader in node.graph.readers.get(n, ()))
            if found := [*self._numbered(readers, self._on)]:
                self._on[node] = min(found, key=lambda item: item[0])

    def _numbered(
        self, nodes: Iterator[Node], known: dict[Node, tuple[int, Node]]
    ) -> Iterator[tuple[int, Node]]:
        for node in nodes:
            if node in self.region or node in known:
                yield self.region[node] if node in self.region else known[node][0], node

    def between(self, node: Node) -> tuple[int, int] | None:
        """The numbers of the regions before and after the node, if it has both."""
        both = node in self._back and node in self._on
        return (self._back[node][0], self._on[node][0]) if both else None

    def all(self) -> list[list[Node]]:
        """For each two regions in a row, the nodes that keep them apart."""
        gaps: dict[tuple[int, int], list[Node]] = {}
        for node in self._back:
            if (ends := self.between(node)) and ends[1] == ends[0] + 1:
                gaps.setdefault(ends, []).append(node)
        return list(gaps.values())

    def path(self, node: Node) -> list[Node]:
        """From one region through nodes left behind to another: through this node, or beside its region."""
        if node in self.region:
            number = self.region[node]
            beside = (gap[0] for gap in self.all() if number in (self.between(gap[0]) or ()))
            node = next(beside, node)
        if self.between(node) is None:
            return []
        before, after = [node], [node]
        for trail, known in ((before, self._back), (after, self._on)):
            while trail[-1] in known:
                trail.append(known[trail[-1]][1])
        return [*reversed(before), *after[1:]]
