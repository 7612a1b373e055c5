"""Decide where every node runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from onnxifi_py.backend.contract import Backend
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.inference import refine
from onnxifi_py.model.types import UNKNOWN, has_rank, is_static
from onnxifi_py.model.view import view
from onnxifi_py.partition.claims import DENIED, NOT_LISTED, Claims
from onnxifi_py.partition.cutter import Cutter, Group
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.region import Region
from onnxifi_py.progress import announce

MAX_FUNCTIONS = 10_000  # onnx's checker refuses a model with more
Waived = Collection[tuple[str, str]]


@dataclass
class Plan:
    groups: list[tuple[Claims, Group]] = field(default_factory=list)
    reasons: dict[Node, list[str]] = field(default_factory=dict)  # one for each backend


def can_cut_inside(node: Node, model: Model) -> bool:
    """Whether Session can run this node itself. Scan had a batch axis before opset 9."""
    return node.op in ("If", "Loop") or (node.op == "Scan" and model.opsets[""] >= 9)


class Placer:
    """Cuts one model for some backends, as often as it is asked to."""

    def __init__(
        self, model: Model, backends: Sequence[Backend], deny: Collection[str], strict: bool
    ) -> None:
        self.model = model
        self.engines = Engines(model)
        self._settings = backends, deny, strict
        self._start()

    def _start(self) -> None:
        model, (backends, deny, strict) = self.model, self._settings
        nodes = cache(partial(view, model, lambda name: self.engines.fold([name])[0]))
        self.claims = [Claims(b, model, nodes, deny=deny, strict=strict) for b in backends]
        self.cutter = cache(lambda graph: Cutter(model, graph.live))

    def place(self) -> tuple[list[Region], Plan]:
        """Regions that their backends have seen whole and accept."""
        announce("Cutting")
        plan = self.plan()
        if self._types_fell_short(plan) and refine(self.model):
            self._start()
            plan = self.plan()
        while True:
            regions = [claims.region(group) for claims, group in plan.groups]
            verdicts: list[bool] = []
            for (claims, _), region in zip(plan.groups, regions, strict=True):
                announce(f"Asking {region.backend} about region {len(verdicts) + 1}/{len(regions)}")
                verdicts.append(claims.review(region, self.engines.fold))
            if all(verdicts):
                return regions, plan
            plan = self.plan()

    def _types_fell_short(self, plan: Plan) -> bool:
        """Whether a node stayed behind that better shape inference might offload."""
        types = self.model.types
        known = is_static if all(is_static(types[n]) for n in self.model.graph.inputs) else has_rank
        return any(
            not known(types.get(name, UNKNOWN))
            for node, reasons in plan.reasons.items()
            if not {DENIED, NOT_LISTED}.issuperset(reasons)
            for name in (*node.reads, *node.writes)
        )

    def plan(self, waived: Waived = ()) -> Plan:
        """The cut that follows from the answers so far, were these (op, reason) pairs no bar."""
        plan = Plan()
        self._plan_graph(self.model.graph, waived, plan)
        excess = len(plan.groups) + len(self.model.proto.functions) - MAX_FUNCTIONS
        if excess > 0:
            smallest = sorted(plan.groups, key=lambda item: len(item[1]))[:excess]
            reason = f"a file holds at most {MAX_FUNCTIONS:,} regions"
            for _, group in smallest:
                plan.reasons |= {node: [reason] for node in group}
            plan.groups = [item for item in plan.groups if item[1][0] not in plan.reasons]
        return plan

    def _plan_graph(self, graph: Graph, waived: Waived, plan: Plan) -> None:
        cutter = self.cutter(graph)
        left: dict[Node, list[str]] = {node: [] for node in cutter.nodes}
        found: list[tuple[Claims, Group]] = []
        for claims in self.claims:
            why_not = partial(claims.why_not, waived=waived)
            refused = {node: reason for node in left if (reason := why_not(node))}
            ties = cutter.ties(claims.backend, why_not)
            groups, held = cutter.regions(left.keys() - refused, ties, [g for _, g in found])
            found += [(claims, group) for group in groups]
            left = {n: [*left[n], reason] for n, reason in (refused | held).items()}
        if len(self.claims) > 1:
            order = cutter.in_running_order(group for _, group in found)
            place = {group[0]: index for index, group in enumerate(order)}
            found.sort(key=lambda item: place[item[1][0]])
        plan.groups += found
        plan.reasons |= left
        for node in (node for node in left if node.bodies):
            for body in node.bodies.values():
                if can_cut_inside(node, self.model):
                    self._plan_graph(body, waived, plan)
                else:
                    inside = (n for top in body.nodes for n in top.walk() if not n.constant)
                    plan.reasons |= {inner: [f"inside a {node.op}"] for inner in inside}
