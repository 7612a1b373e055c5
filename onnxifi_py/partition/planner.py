"""Decide where every node runs, from what the backends have said so far."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.costs import Costs, is_idle
from onnxifi_py.model.dataflow import reads_of
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.inference import refined
from onnxifi_py.model.types import UNKNOWN, has_rank, is_static
from onnxifi_py.model.view import View
from onnxifi_py.partition.capacity import NO_ROOM, Room, within_bounds
from onnxifi_py.partition.claims import Claims
from onnxifi_py.partition.ends import without_ends
from onnxifi_py.partition.stages import Device, Staged, staged
from onnxifi_py.partition.steering import Bounds, Steering
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.regions.equal_forms import Kind
from onnxifi_py.regions.grouping import Group, Grouper, Tie
from onnxifi_py.regions.pieces import can_cut_inside
from onnxifi_py.regions.region import Region
from onnxifi_py.rewrite.rule import Rewrite
from onnxifi_py.wording import count

MAX_FUNCTIONS = 10_000  # onnx's checker refuses a model with more
_TOO_LARGE = Refusal("too large for a region", Code.TOO_LARGE)


@dataclass(frozen=True)
class Applied:
    """The nodes of one op that one rewrite replaced, or that `fuse` made."""

    rewrite: str
    op: str
    nodes: list[str]

    @classmethod
    def grouped(cls, changes: Iterable[tuple[str, Node]]) -> list[Applied]:
        """From the rewrite of each node."""
        names: dict[tuple[str, str], list[str]] = {}
        for rewrite, node in changes:
            names.setdefault((rewrite, node.op), []).append(node.name)
        return [cls(*key, nodes) for key, nodes in names.items()]


@dataclass(frozen=True)
class Job:
    """All that a partition depends on."""

    model: Model
    backends: Sequence[Handle]  # in order of preference
    steering: Steering
    rewrites: Sequence[Rewrite]
    strict: bool
    done: Sequence[Applied] = ()  # to the model, before any backend was asked
    stages: Sequence[Device] = ()  # with these, `backends` has one of each kind

    @property
    def devices(self) -> Sequence[Handle]:
        """All the backends that the user gave."""
        return [device.backend for device in self.stages] or self.backends

    def only(self, backends: Collection[Handle | None]) -> Job:
        """With these of its backends, and then one for each other name that a pin has."""
        chosen = [backend for backend in self.backends if backend in backends]
        pins = set(self.steering.pinned.values()).difference(backend.name for backend in chosen)
        needed = {each.name: each for each in reversed(self.backends) if each.name in pins}
        return replace(self, backends=[*chosen, *needed.values()] or self.backends[:1])


@dataclass
class Placement:
    """A draft: the groups that would be regions, and why each other node stays behind."""

    groups: list[Group] = field(default_factory=list)
    devices: dict[Node, int] = field(default_factory=dict)  # of each group, by its first node
    refusals: dict[Node, list[Refusal]] = field(default_factory=dict)  # one for each backend
    rooms: dict[int, Room] = field(default_factory=dict)  # of the devices that have a capacity

    def drop(self, groups: Collection[Group], reason: str) -> None:
        """Leave these groups behind after all."""
        inside = (node for group in groups for top in group for node in top.walk())
        refusal = Refusal(reason, Code.BOUNDS)
        self.refusals |= {node: [refusal] for node in inside if not node.constant}
        self.groups = [group for group in self.groups if group[0] not in self.refusals]


class Planner:
    """Cuts one job's model as often as it is asked to, and remembers the backends' answers."""

    def __init__(self, job: Job) -> None:
        self.job, self.model = job, job.model
        self.view = View(job.model, evaluate)
        self.claims = [
            Claims(backend, device, self.view, job.steering, job.strict)
            for device, backend in enumerate(job.backends)
        ]
        self._groupers: dict[Graph, Grouper] = {}

    @cached_property
    def draft(self) -> Placement:
        """The cut that follows from the answers so far."""
        announce("Cutting")
        return self.place()

    def with_enough_types(self, placement: Placement | None = None) -> Planner:
        """A planner with refined types if those might offload more, and otherwise this one."""
        if self.model.is_refined or not self._lacks_types(placement or self.draft):
            return self
        return self._refined or self

    @cached_property
    def _refined(self) -> Planner | None:
        model = refined(self.model)
        if model.types is self.model.types:
            return None
        planner = Planner(replace(self.job, model=model))
        planner.learn_from(self)
        return planner

    def _lacks_types(self, placement: Placement) -> bool:
        types = self.model.types
        known = is_static if all(is_static(types[n]) for n in self.model.graph.inputs) else has_rank
        return any(
            not known(types.get(name, UNKNOWN))
            for node, refusals in placement.refusals.items()
            if any(each.code not in (Code.DENIED, Code.NOT_LISTED) for each in refusals)
            and node.name not in self.job.steering.kept
            for name in (*node.reads, *node.writes)
        )

    def regions(self) -> list[Region]:
        """Those of the draft, or with stages, their parts."""
        if stages := self.job.stages:
            return [
                replace(self.claims[stages[stage].kind].region(group), stage=stage)
                for stage, group in self._staged.groups
            ]
        return [self.claims[self.draft.devices[g[0]]].region(g) for g in self.draft.groups]

    @cached_property
    def _staged(self) -> Staged:
        """The user's bounds on regions hold for their parts too."""
        groups, refusals = staged(self)
        kinds = {group[0]: self.job.stages[stage].kind for stage, group in groups}
        self._drop_groups(
            parts := Placement([group for _, group in groups], kinds), self.job.steering.bounds
        )
        refusals |= {node: reasons[0] for node, reasons in parts.refusals.items()}
        return Staged([each for each in groups if each[1][0] not in parts.refusals], refusals)

    @property
    def refusals(self) -> dict[Node, list[Refusal]]:
        """Why each node is in none of the `regions`."""
        lost = self._staged.refusals if self.job.stages else {}
        inside = ((n, why) for top, why in lost.items() for n in top.walk() if not n.constant)
        return self.draft.refusals | {node: [why] for node, why in inside}

    def atoms(self, nodes: Group) -> list[Group]:
        """The smallest parts of the main graph that no backend minds being parted, in running order."""
        grouper, draft = self._groupers[self.model.graph], self.draft
        homes = {node: group[0] for group in draft.groups for node in group}
        ties = [
            tie
            for claims in self.claims
            for tie in claims.ties(self.model.graph, grouper, homes, (), ())
            if tie.nodes and len({homes.get(node, node) for node in tie.nodes}) == 1
        ]
        return grouper.atoms(nodes, ties)

    def regroup(
        self, claims: Claims, span: Group, accepted: Collection[Node]
    ) -> tuple[list[Group], dict[Node, Refusal]]:
        """One backend's groups among consecutive nodes of the main graph, and the nodes held back."""
        grouper = Grouper(self.model, span, self.job.steering.cuts)
        ties = claims.ties(self.model.graph, grouper, accepted, (), ())
        groups, held = grouper.regions(accepted, ties)
        return self._bounded(grouper, groups, ties, self.job.steering.bounds, held), held

    def _bounded(
        self,
        grouper: Grouper,
        groups: Sequence[Group],
        ties: Sequence[Tie],
        bounds: Bounds,
        held: dict[Node, Refusal],
    ) -> list[Group]:
        """The groups, divided where they are too large. What fits in none is added to `held`."""
        if not bounds.keys() & {"max_nodes", "max_weight_bytes"}:
            return [*groups]
        found = []
        for group in groups:
            parts, oversize = within_bounds(self.model, grouper.atoms(group, ties), bounds)
            held |= dict.fromkeys(oversize, _TOO_LARGE)
            found += parts
        return found

    def confirm(self, regions: Sequence[Region]) -> bool:
        """Whether the backends accept their regions as wholes. If not, the next draft differs."""
        verdicts = [
            claims.accepts_ports(region for region in regions if region.device == claims.device)
            for claims in self.claims
        ]
        if all(verdicts):
            for number, region in enumerate(regions, 1):
                announce(f"Asking {region.backend} about region {number}/{len(regions)}")
                verdicts.append(self.claims[region.device or 0].accepts(region))
        if not all(verdicts):
            self._forget_draft()
        return all(verdicts)

    def lessons(self, leaving_out: Container[str] = ()) -> int:
        """How many refusals have come of asking about regions, other than of these nodes."""
        refused = (name for claims in self.claims for name in claims.region_refusals)
        ports = sum(claims.refuses_ordinary_values for claims in self.claims)
        return ports + sum(name not in leaving_out for name in refused)

    def learn_from(self, other: Planner, holds: Callable[[str], bool] = lambda _: True) -> None:
        """Take over the answers about regions of another form of the model, where they hold."""
        for ours, theirs in zip(self.claims, other.claims, strict=True):
            ours.learn_from(theirs, holds)
        self._forget_draft()

    def _forget_draft(self) -> None:
        for name in ("draft", "_staged"):
            vars(self).pop(name, None)

    def check_steering(self) -> None:
        """Raise if the draft breaks a pin, or has no cut where the user asked for one."""
        steering, names = self.job.steering, [backend.name for backend in self.job.backends]
        for node, refusals in self.refusals.items():
            if home := steering.pinned.get(node.name):
                reason = refusals[min(names.index(home), len(refusals) - 1)]
                raise OnnxifiError(
                    f"Node {node.name!r} is pinned to {home}, but stays behind: {reason}."
                )
        if not steering.cuts:
            return
        for group in self.draft.groups:
            inside = {name for node in group for name in node.reads}.difference(reads_of(group))
            for name in sorted(inside.intersection(steering.cuts)):
                raise OnnxifiError(
                    f"No cut can go at {name!r}: the nodes around it must stay together, as a "
                    "pattern or a quantised unit does. Cut after its last node."
                )

    def place(
        self,
        ignored_refusals: Collection[Kind] = (),
        granted: Mapping[Node, int] | None = None,
        *,
        bounded: bool = True,
    ) -> Placement:
        """Recompute the cut, ignoring these refusals and treating these nodes as supported.

        `granted` nodes go to the backend of that number. The user's bounds apply only if `bounded`.
        """
        placement, bounds = Placement(), self.job.steering.bounds if bounded else {}
        self._place_graph(self.model.graph, ignored_refusals, granted or {}, bounds, placement)
        self._drop_groups(placement, bounds)
        return placement

    def _drop_groups(self, placement: Placement, bounds: Bounds) -> None:
        def flops(group: Group) -> int:
            return sum(map(Costs.of(self.model).flops_within, group))

        def beyond(kept: int, size: Callable[[Group], int]) -> list[Group]:
            excess = len(placement.groups) - kept
            return sorted(placement.groups, key=size)[:excess] if excess > 0 else []

        choosy = {c.device for c in self.claims if not c.backend.takes_idle_regions}
        idle = [g for g in placement.groups if placement.devices[g[0]] in choosy and is_idle(g)]
        placement.drop(idle, "its region would only move data")
        if least := bounds.get("min_nodes"):
            few = [group for group in placement.groups if len(group) < least]
            placement.drop(few, f"its region would have fewer than {least} nodes")
        if least := bounds.get("min_flops"):
            light = [group for group in placement.groups if flops(group) < least]
            placement.drop(light, f"its region would do fewer than {least:g} FLOPs")
        if "keep_regions" in bounds:
            kept = int(min(bounds["keep_regions"], MAX_FUNCTIONS))
            reason = f"only the largest {count(kept, 'region')} may be kept"
            placement.drop(beyond(kept, flops), reason)
        room = MAX_FUNCTIONS - len(self.model.proto.functions)
        placement.drop(beyond(room, len), f"a file holds at most {MAX_FUNCTIONS:,} regions")

    def _place_graph(
        self,
        graph: Graph,
        ignored: Collection[Kind],
        granted: Mapping[Node, int],
        bounds: Bounds,
        placement: Placement,
    ) -> None:
        if graph not in self._groupers:
            self._groupers[graph] = Grouper(self.model, graph, self.job.steering.cuts)
        grouper = self._groupers[graph]
        left: dict[Node, list[Refusal]] = {node: [] for node in grouper.nodes}
        found: list[Group] = []
        for claims in self.claims:
            if not left:
                break
            refused = claims.refusals(left, ignored)
            own = {node for node, device in granted.items() if device == claims.device}
            if own:
                refused = {node: why for node, why in refused.items() if node not in own}
            accepted = left.keys() - refused
            ties = claims.ties(graph, grouper, accepted, ignored, own)
            groups, held = grouper.regions(accepted, ties, found)
            if (capacity := claims.backend.settings.capacity) is not None and not self.job.stages:
                room = placement.rooms.setdefault(claims.device, Room(self.model, capacity))
                atoms = (atom for group in groups for atom in grouper.atoms(group, ties))
                if excess := {node: NO_ROOM for a in atoms if not room.takes(a) for node in a}:
                    kept = {node for group in groups for node in group if node not in excess}
                    groups, tied = grouper.regions(kept, ties, found)
                    refused |= held | excess
                    held = tied
            if len(groups) > 1 and not claims.backend.takes_idle_regions:
                regroup = partial(grouper.regions, ties=ties, taken=found)
                pinned = self.job.steering.pinned
                groups, held = without_ends(
                    self.model, grouper.nodes, (groups, held), regroup, pinned
                )
            parts = self._bounded(grouper, groups, ties, bounds, held)
            found += parts
            placement.devices |= {part[0]: claims.device for part in parts}
            left = {node: [*left[node], why] for node, why in (refused | held).items()}
        if len(self.claims) > 1:
            place = {group[0]: index for index, group in enumerate(grouper.in_running_order(found))}
            found.sort(key=lambda group: place[group[0]])
        placement.groups += found
        placement.refusals |= left
        for node in (node for node in left if node.bodies):
            for body in node.bodies.values():
                if can_cut_inside(node, self.model):
                    self._place_graph(body, ignored, granted, bounds, placement)
                else:
                    inside = (n for top in body.nodes for n in top.walk() if not n.constant)
                    refusal = Refusal(f"inside a {node.op}", Code.BODY)
                    placement.refusals |= {inner: [refusal] for inner in inside}
