"""What it would buy if a backend took more, found by cutting again."""

from __future__ import annotations

from dataclasses import dataclass

from onnxifi_py.model.costs import Costs
from onnxifi_py.model.subgraph import outputs_of, reads_of
from onnxifi_py.partition.placement import Placer, Plan


@dataclass(frozen=True)
class Blocker:
    op: str
    reason: str
    nodes: int
    regions_saved: int
    flops_gained: int
    bytes_removed: int


def offloaded_flops(plan: Plan, costs: Costs) -> int:
    return sum(costs.flops(n) for _, group in plan.groups for top in group for n in top.walk())


def crossing_bytes(plan: Plan, costs: Costs) -> int:
    """The size of the values that one node gives to another across a region's edge, each once."""
    crossing: set[str] = set()
    for claims, group in plan.groups:
        model, readers = claims.model, group[0].graph.readers
        inside = set(group)
        crossing.update(
            n for n in reads_of(group) if n in model.producer and n not in model.constants
        )
        crossing.update(n for n in outputs_of(group) if not inside.issuperset(readers.get(n, ())))
    return sum(map(costs.bytes, crossing))


def blockers(placer: Placer, plan: Plan, costs: Costs) -> list[Blocker]:
    """Each op and reason, by the regions saved and then the FLOPs gained if it were no bar."""
    counts: dict[tuple[str, str], int] = {}
    for node, reasons in plan.reasons.items():
        counts[node.op, reasons[0]] = counts.get((node.op, reasons[0]), 0) + 1
    flops, crossing = offloaded_flops(plan, costs), crossing_bytes(plan, costs)
    found = []
    for (op, reason), count in counts.items():
        other = placer.plan({(op, reason)})
        gains = (
            len(plan.groups) - len(other.groups),
            offloaded_flops(other, costs) - flops,
            crossing - crossing_bytes(other, costs),
        )
        found.append(Blocker(op, reason, count, *gains))
    return sorted(found, key=lambda b: (-b.regions_saved, -b.flops_gained, b.op, b.reason))
