"""Why a model is in pieces, and what would join them. Every figure comes from cutting again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Node
from onnxifi_py.model.subgraph import outputs_of, reads_of
from onnxifi_py.partition.claims import Kind
from onnxifi_py.partition.placement import Plan
from onnxifi_py.partition.rewriting import Rewriter

_TRIES = 3  # sets of ops that a step of the plan may try in vain
_MOST_REASONS = 8  # of one op that are weighed apart, since each costs a cut of the whole model


@dataclass(frozen=True)
class Blocker:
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


def offloaded_flops(plan: Plan, costs: Costs) -> int:
    return sum(costs.flops_within(node) for _, group in plan.groups for node in group)


def crossing_bytes(plan: Plan, size: Callable[[str], int]) -> int:
    """The size of the values that one node gives to another across a region's edge, each once."""
    crossing: set[str] = set()
    for claims, group in plan.groups:
        model, readers, inside = claims.model, group[0].graph.readers, set(group)
        crossing.update(
            n for n in reads_of(group) if n in model.producer and n not in model.constants
        )
        crossing.update(n for n in outputs_of(group) if not inside.issuperset(readers.get(n, ())))
    return sum(map(size, crossing))


def _grouped(plan: Plan) -> dict[Kind, frozenset[Kind]]:
    """For each kind, those that are weighed with it: all of its op's, if there are many."""
    by_op: dict[str, set[Kind]] = {}
    for node, reasons in plan.reasons.items():
        by_op.setdefault(node.op, set()).add((node.op, reasons[0]))
    return {
        kind: kinds if len(kinds) > _MOST_REASONS else frozenset([kind])
        for kinds in map(frozenset, by_op.values())
        for kind in kinds
    }


def _union(groups: frozenset[frozenset[Kind]]) -> frozenset[Kind]:
    return next(iter(groups)) if len(groups) == 1 else frozenset().union(*groups)


def blockers(rewriter: Rewriter) -> list[Blocker]:
    """Each op and reason, by the regions saved and then the FLOPs gained if it were no bar."""
    costs, plan = rewriter.placer.costs, rewriter.outcome(frozenset())
    size = cache(costs.bytes)
    flops, crossing = offloaded_flops(plan, costs), crossing_bytes(plan, size)
    found = []
    groups = _grouped(plan)
    counts = Counter(groups[node.op, reasons[0]] for node, reasons in plan.reasons.items())
    for kinds, count in counts.items():
        op, reason = min(kinds)
        if len(kinds) > 1:
            reason = f"{len(kinds)} reasons, such as: {reason}"
        other = rewriter.outcome(kinds)
        gains = (
            len(plan.groups) - len(other.groups),
            offloaded_flops(other, costs) - flops,
            crossing - crossing_bytes(other, size),
        )
        found.append(Blocker(op, reason, count, *gains))
    return sorted(found, key=lambda b: (-b.regions_saved, -b.flops_gained, b.op, b.reason))


def fixes(rewriter: Rewriter) -> list[Fix]:
    """Steps towards one region, each adding the fewest ops that close a gap between two regions."""
    waived: dict[Kind, None] = {}
    steps: list[Fix] = []
    plan = rewriter.outcome(frozenset())
    while True:
        # A node that is only held back by its ties follows the others by itself.
        groups, gaps = _grouped(plan), Counter[frozenset[Kind]]()
        for gap in Gaps(plan).all():
            blocking = {groups[n.op, plan.reasons[n][0]] for n in gap if n.name not in plan.held}
            gaps[_union(frozenset(blocking))] += 1
        del gaps[frozenset()]
        for kinds in sorted(
            gaps, key=lambda kinds: (len({groups[k] for k in kinds}), -gaps[kinds], sorted(kinds))
        )[:_TRIES]:
            other = rewriter.outcome(kinds.union(waived))
            if len(other.groups) < len(plan.groups):
                break
        else:
            return steps
        plan = other
        waived |= dict.fromkeys(sorted(kinds))
        steps.append(Fix(list(dict.fromkeys(op for op, _ in waived)), len(plan.groups)))


class Gaps:
    """For each node left behind, the latest region that leads to it and the first that it leads to."""

    def __init__(self, plan: Plan) -> None:
        self.region = {
            node: number for number, (_, group) in enumerate(plan.groups) for node in group
        }
        left = sorted(plan.reasons, key=lambda node: node.index)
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
