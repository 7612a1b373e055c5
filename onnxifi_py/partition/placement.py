"""Decide where every node runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

from onnxifi_py.backend.contract import Backend
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.inference import refine
from onnxifi_py.model.subgraph import reads_of
from onnxifi_py.model.types import UNKNOWN, has_rank, is_static
from onnxifi_py.model.view import view
from onnxifi_py.partition.capacity import within_capacity
from onnxifi_py.partition.claims import DENIED, NOT_LISTED, Claims, Kind
from onnxifi_py.partition.cutter import Cutter, Group, Tie
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.steering import Bounds, Steering
from onnxifi_py.progress import announce
from onnxifi_py.wording import count

MAX_FUNCTIONS = 10_000  # onnx's checker refuses a model with more


@dataclass
class Plan:
    bounds: Bounds
    groups: list[tuple[Claims, Group]] = field(default_factory=list)
    reasons: dict[Node, list[str]] = field(default_factory=dict)  # one for each backend
    held: set[str] = field(default_factory=set)  # the nodes that only a tie keeps from the first

    def drop(self, groups: Collection[Group], reason: str) -> None:
        self.reasons |= {
            n: [reason] for g in groups for top in g for n in top.walk() if not n.constant
        }
        self.groups = [item for item in self.groups if item[1][0] not in self.reasons]


def can_cut_inside(node: Node, model: Model) -> bool:
    """Whether Session can run this node itself. Scan had a batch axis before opset 9."""
    return node.op in ("If", "Loop") or (node.op == "Scan" and model.opsets[""] >= 9)


class Placer:
    """Cuts one model for some backends, as often as it is asked to."""

    def __init__(
        self, model: Model, backends: Sequence[Backend], steering: Steering, strict: bool
    ) -> None:
        self.model = model
        self.backends = backends
        self.steering = steering
        self.strict = strict
        self.engines = Engines(model)
        self._start()

    def similar(self, model: Model, steering: Steering | None = None) -> Placer:
        return Placer(model, self.backends, steering or self.steering, self.strict)

    def only(self, backends: Collection[Backend | None]) -> list[Backend]:
        """These of its backends, in their order, and then one for each other name that a pin has."""
        chosen = [backend for backend in self.backends if backend in backends]
        pins = set(self.steering.pinned.values()).difference(backend.name for backend in chosen)
        needed = {each.name: each for each in reversed(self.backends) if each.name in pins}
        return [*chosen, *needed.values()] or [self.backends[0]]

    def _start(self) -> None:
        model = self.model
        self.view = cache(partial(view, model, lambda name: self.engines.fold([name])[0]))
        self.claims = [
            Claims(b, model, self.view, self.steering, self.strict) for b in self.backends
        ]
        self.cutter = cache(lambda graph: Cutter(model, graph.live, self.steering.cuts))

    @cached_property
    def costs(self) -> Costs:
        return Costs.of(self.model)

    def draft(self) -> Plan:
        """The cut that follows from the backends' answers about single nodes."""
        announce("Cutting")
        plan = self.plan()
        if self.types_fell_short(plan) and refine(self.model):
            self._start()
            plan = self.plan()
        return plan

    def settle(self, plan: Plan) -> tuple[list[Region], Plan]:
        """Regions that their backends have seen whole and accept."""
        while True:
            regions = [claims.region(group) for claims, group in plan.groups]
            verdicts: list[bool] = []
            for (claims, _), region in zip(plan.groups, regions, strict=True):
                announce(f"Asking {region.backend} about region {len(verdicts) + 1}/{len(regions)}")
                verdicts.append(claims.review(region, self.engines.fold))
            if all(verdicts):
                self._check_steering(plan)
                return regions, plan
            plan = self.plan()

    def _check_steering(self, plan: Plan) -> None:
        names = [backend.name for backend in self.backends]
        for node, reasons in plan.reasons.items():
            if home := self.steering.pinned.get(node.name):
                reason = reasons[min(names.index(home), len(reasons) - 1)]
                raise OnnxifiError(
                    f"Node {node.name!r} is pinned to {home}, but stays behind: {reason}."
                )
        for _, group in plan.groups if self.steering.cuts else ():
            inside = {name for node in group for name in node.reads}.difference(reads_of(group))
            for name in sorted(inside.intersection(self.steering.cuts)):
                raise OnnxifiError(
                    f"No cut can go at {name!r}: the nodes around it must stay together, as a "
                    "pattern or a quantised unit does. Cut after its last node."
                )

    def types_fell_short(self, plan: Plan) -> bool:
        """Whether a node stayed behind that better shape inference might offload."""
        types = self.model.types
        known = is_static if all(is_static(types[n]) for n in self.model.graph.inputs) else has_rank
        return any(
            not known(types.get(name, UNKNOWN))
            for node, reasons in plan.reasons.items()
            if not {DENIED, NOT_LISTED}.issuperset(reasons) and node.name not in self.steering.kept
            for name in (*node.reads, *node.writes)
        )

    def plan(
        self, waived: Collection[Kind] = (), granted: Collection[Node] = (), *, bounded: bool = True
    ) -> Plan:
        """The cut, were these kinds no bar, and did the first backend take these nodes too."""
        plan = Plan(bounds := self.steering.bounds if bounded else Bounds())
        self._plan_graph(self.model.graph, waived, granted, plan)

        def flops(group: Group) -> int:
            return sum(map(self.costs.flops_within, group))

        def smallest(number: int, size: Callable[[Group], int]) -> list[Group]:
            return (
                sorted((group for _, group in plan.groups), key=size)[:number] if number > 0 else []
            )

        if bounds.min_nodes:
            few = [g for _, g in plan.groups if len(g) < bounds.min_nodes]
            plan.drop(few, f"its region would have fewer than {bounds.min_nodes} nodes")
        if bounds.min_flops:
            light = [g for _, g in plan.groups if flops(g) < bounds.min_flops]
            plan.drop(light, f"its region would do fewer than {bounds.min_flops:g} FLOPs")
        if bounds.keep_regions is not None:
            excess = smallest(len(plan.groups) - bounds.keep_regions, flops)
            plan.drop(
                excess, f"only the largest {count(bounds.keep_regions, 'region')} may be kept"
            )
        excess = smallest(len(plan.groups) + len(self.model.proto.functions) - MAX_FUNCTIONS, len)
        plan.drop(excess, f"a file holds at most {MAX_FUNCTIONS:,} regions")
        return plan

    def _plan_graph(
        self, graph: Graph, waived: Collection[Kind], granted: Collection[Node], plan: Plan
    ) -> None:
        cutter = self.cutter(graph)
        left: dict[Node, list[str]] = {node: [] for node in cutter.nodes}
        found: list[tuple[Claims, Group]] = []
        for claims in self.claims:
            refused = claims.refusals(left, waived)
            for node in granted if claims is self.claims[0] else ():
                refused.pop(node, None)
            ties = cutter.ties(claims.why_not_at_cut, partial(claims.why_not, waived=waived))
            accepted = left.keys() - refused
            ties += claims.ties(graph, accepted)
            groups, held = cutter.regions(accepted, ties, [g for _, g in found])
            for group in groups:
                parts, oversize = self._fitted(cutter, group, ties, plan.bounds)
                found += [(claims, part) for part in parts]
                held |= dict.fromkeys(oversize, "too large for a region")
            plan.held.update(node.name for node in held if claims is self.claims[0])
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
                    self._plan_graph(body, waived, granted, plan)
                else:
                    inside = (n for top in body.nodes for n in top.walk() if not n.constant)
                    plan.reasons |= {inner: [f"inside a {node.op}"] for inner in inside}

    def _fitted(
        self, cutter: Cutter, group: Group, ties: Sequence[Tie], bounds: Bounds
    ) -> tuple[list[Group], list[Node]]:
        if bounds.max_nodes is None and bounds.max_weight_bytes is None:
            return [group], []
        return within_capacity(self.model, cutter.atoms(group, ties), bounds)
