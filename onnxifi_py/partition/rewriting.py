"""Choose the rewrites that save a region, or gain work without costing one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.costs import Costs, is_product
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.types import UNKNOWN, is_static
from onnxifi_py.model.view import View
from onnxifi_py.partition.claims import Claims
from onnxifi_py.partition.planner import Applied, Placement, Planner
from onnxifi_py.regions.equal_forms import Finder, Kind, Option, signature
from onnxifi_py.rewrite.cleanup import tidied

_WORTH_A_REGION = 0.05  # of the model's FLOPs


class Rewritten(NamedTuple):
    """An option, and the backend that would run it."""

    option: Option
    device: int


Choice = Mapping[Node, Rewritten]


class Rewriter:
    """A node that the user keeps from a backend is not rewritten for it.

    Rewrites always start from the planner's own model, so that a later answer can undo one.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        # For each backend and node, the new nodes that were refused in its stead.
        self._refused_parts: list[dict[Node, dict[object, Refusal]]] = [{} for _ in planner.claims]
        self._found: dict[bool, dict[Node, list[Rewritten]]] = {}
        self._outcomes: dict[frozenset[Kind], Placement] = {}
        self._known = 0, 0  # how many refusals its options rest on
        self._twin: Rewriter | None = None  # with refined types

    def choose(self) -> Choice:
        """The rewrites that improve the draft."""
        return self._best_within_bounds(self.planner.draft, ())[1]

    def apply(self, chosen: Choice) -> Planner:
        """A planner for the rewritten model."""
        job = self.planner.job
        if not chosen:
            return self.planner
        model = edited(job.model, {node: way.option.nodes for node, way in chosen.items()})
        origins = _origins(chosen)
        steering = job.steering.inherited({new: node.name for new, node in origins.items()})
        # Or an earlier backend would take some of the parts.
        homes = {n: job.backends[d] for n, node in origins.items() if (d := chosen[node].device)}
        steering = replace(steering, assigned={**steering.assigned, **homes})
        model = tidied(model, job.model, steering.cuts)
        planner = Planner(replace(job, model=model, steering=steering))
        planner.learn_from(self.planner, lambda name: name not in origins)
        return planner.with_enough_types()

    def learn_from(self, rewritten: Planner, chosen: Choice) -> None:
        """Take in what the backends refused in the regions of the model that `apply` gave.

        A node may have been refused only for its new neighbours. So where others than the new nodes
        were, the backends are asked about the regions of the model as it was.
        """
        origins, model = _origins(chosen), rewritten.model
        for claims, parts in zip(rewritten.claims, self._refused_parts, strict=True):
            for name in claims.region_refusals.keys() & origins.keys() & model.nodes.keys():
                kind, why = signature(model, model.nodes[name]), claims.region_refusals[name]
                parts.setdefault(origins[name], {}).setdefault(kind, why)
        if chosen and rewritten.lessons(origins) > self.planner.lessons(origins):
            while not self.planner.confirm(self.planner.regions()):
                pass
        refused = sum(len(each) for parts in self._refused_parts for each in parts.values())
        if (known := (self.planner.lessons(), refused)) != self._known:
            self._known = known
            self._found.clear()

    def outcome(self, ignored_refusals: frozenset[Kind]) -> Placement:
        """The placement that `transform` would reach if the backends did not refuse these kinds."""
        if ignored_refusals not in self._outcomes:
            plain = self.planner.place(ignored_refusals)
            if self.planner.with_enough_types(plain) is self.planner:
                found = self._best_within_bounds(plain, ignored_refusals)[0]
            else:
                found = self._refined(plain).outcome(ignored_refusals)
            self._outcomes[ignored_refusals] = found
        return self._outcomes[ignored_refusals]

    def _refined(self, placement: Placement) -> Rewriter:
        if self._twin is None:
            self._twin = Rewriter(self.planner.with_enough_types(placement))
            self._twin._refused_parts = self._refused_parts
        return self._twin

    def _options(self, *, with_needs: bool) -> dict[Node, list[Rewritten]]:
        """The options of each node, for the backends before the one that has it."""
        if with_needs not in self._found:
            planner, found = self.planner, dict[Node, list[Rewritten]]()
            draft, names = planner.draft, None
            homes = {n: d for g in draft.groups if (d := draft.devices[g[0]]) for n in g}
            homes |= dict.fromkeys(draft.refusals, len(planner.claims))
            ops = {op for each in planner.job.rewrites for op in (*each.ops, *each.removes)}
            for claims in planner.claims:
                futile = () if with_needs else _sizes_on_host(claims, ())
                lacking = [
                    node
                    for node, home in homes.items()
                    if node.op in ops
                    and node not in futile
                    and home > claims.device
                    and all(way.option.needs for way in found.get(node, ()))
                    and not claims.is_steered(node)
                    and _may_help(planner.model, node, claims.why_not(node))
                ]
                if not lacking:
                    continue
                names = names or fresh_names(planner.model)
                finder = Finder(
                    planner.job.rewrites,
                    self._judge(claims),
                    None if with_needs else claims.known_ops,
                )
                refused = self._refused_parts[claims.device]
                for node, options in finder.options(planner.view, lacking, refused, names).items():
                    free = (
                        o for o in options if not any(map(claims.is_steered, (node, *o.covers)))
                    )
                    found.setdefault(node, []).extend(Rewritten(o, claims.device) for o in free)
            self._found[with_needs] = found
        return self._found[with_needs]

    def _judge(self, like: Claims) -> Callable[[View], Callable[[Node], Refusal | None]]:
        job = self.planner.job
        return lambda view: (
            Claims(like.backend, like.device, view, job.steering, job.strict).why_not
        )

    def _best_within_bounds(
        self, plain: Placement, ignored: Collection[Kind]
    ) -> tuple[Placement, Choice]:
        """The user's bounds on regions apply last, or they would hide what a rewrite joins."""
        if not (usable := self._usable(ignored)):
            return plain, {}
        if not self.planner.job.steering.bounds:
            return self._best(plain, usable, ignored)
        chosen = self._best(self.planner.place(ignored, bounded=False), usable, ignored)[1]
        bounded = self.planner.place(ignored, _granted(chosen))
        return bounded, {node: way for node, way in chosen.items() if node not in bounded.refusals}

    def _usable(self, ignored: Collection[Kind]) -> Choice:
        futile = [_sizes_on_host(each, ignored) if ignored else () for each in self.planner.claims]
        return {
            node: way
            for node, ways in self._options(with_needs=bool(ignored)).items()
            for way in reversed(ways)
            if way.option.needs.issubset(ignored)
            and node not in futile[way.device]
            and self.planner.claims[way.device].refusals([node, *way.option.covers], ignored)
        }

    def _best(
        self, plain: Placement, usable: Choice, ignored: Collection[Kind]
    ) -> tuple[Placement, Choice]:
        """The best placement in which rewritten nodes count as taken, and the rewrites it needs.

        It starts from those that join regions, and adds the others by op where they cost none.
        """

        def place(nodes: Collection[Node]) -> Placement:
            granted = _granted({node: usable[node] for node in nodes})
            return self.planner.place(ignored, granted, bounded=False) if nodes else plain

        every = place(usable)
        chosen, best = set(usable), every
        if len(every.groups) > 1:
            granted = set(_granted(usable))
            chosen &= {node for group in every.groups for node in _enclosed(group, granted)}
            best = place(chosen) if len(chosen) < len(usable) else every
            if len(best.groups) > len(plain.groups):
                chosen, best = set(), plain
            if self._is_better(every, best, usable.keys() - chosen):
                chosen, best = set(usable), every
            for op in sorted({node.op for node in usable.keys() - chosen}):
                more = {node for node in usable.keys() - chosen if node.op == op}
                if self._is_better(other := place(chosen | more), best, more):
                    chosen, best = chosen | more, other
        return best, {n: way for n, way in usable.items() if n in chosen and n not in best.refusals}

    def _is_better(self, more: Placement, fewer: Placement, added: Collection[Node]) -> bool:
        """Only a convolution or a product is worth a further region."""
        if (extra := len(more.groups) - max(len(fewer.groups), 1)) <= 0:
            return True
        if not (added := [n for n in added if is_product(n) and n not in more.refusals]):
            return False
        flops = Costs.of(self.planner.model).flops_within
        total = sum(map(flops, self.planner.model.graph.nodes))
        return sum(map(flops, added)) > extra * _WORTH_A_REGION * total


def applied(chosen: Choice) -> list[Applied]:
    """What the report says of a choice."""
    return Applied.grouped((chosen[node].option.rewrite, node) for node in in_order(chosen))


def _may_help(model: Model, node: Node, refusal: Refusal | None) -> bool:
    """No form of a node fixes the shapes of its results."""
    if refusal and refusal.code is Code.OPEN_SHAPE:
        return all(is_static(model.types.get(name, UNKNOWN)) for name in node.writes)
    return bool(refusal)


def _sizes_on_host(claims: Claims, ignored: Collection[Kind]) -> set[Node]:
    """The arithmetic on shapes that the backend cannot read. To offload it would join no regions."""
    model = claims.model
    shapes = {n for n in model.nodes.values() if n.op == "Shape" and claims.why_not(n, ignored)}
    if not shapes:
        return set()
    found = set(shapes)
    for node in (node for node in model.nodes.values() if not node.constant):
        givers = (model.producer.get(name) for name in node.reads if name not in model.constants)
        if (
            found.issuperset(givers)
            and claims.gives_setting(node)
            and claims.why_not(node, ignored)
        ):
            found.add(node)
    return found - shapes


def _granted(chosen: Choice) -> dict[Node, int]:
    return {each: way.device for node, way in chosen.items() for each in (*way.option.covers, node)}


def _origins(chosen: Choice) -> dict[str, Node]:
    """For each new node, and each that goes with one, the node that was rewritten."""
    new = {part.name: node for node, way in chosen.items() for part in way.option.nodes}
    return {part.name: node for node, way in chosen.items() for part in way.option.covers} | new


def _enclosed(region: Sequence[Node], rewritten: set[Node]) -> set[Node]:
    """The rewritten nodes with other nodes of the region on both sides. The rest join nothing."""
    sides = (
        reach(region, roots=lambda node: node not in rewritten, forward=forward)
        for forward in (True, False)
    )
    return rewritten.intersection(*sides)
