"""Find the rewrites that a backend could run, and choose those that save a region."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.inference import inferred
from onnxifi_py.model.protos import Names
from onnxifi_py.partition.claims import Kind
from onnxifi_py.partition.planner import Placement, Planner
from onnxifi_py.regions.engines import subgraph_of

_DEPTH = 3  # of rewrites within rewrites
_MOST_WAYS = 32


@dataclass(frozen=True)
class Option:
    """One way to replace a node."""

    rewrite: str
    nodes: list[onnx.NodeProto]
    needs: frozenset[Kind]  # what the backend still lacks to run them


@dataclass(frozen=True)
class Applied:
    """The nodes of one op that one rewrite replaced."""

    rewrite: str
    op: str
    nodes: list[str]


Choice = Mapping[Node, Option]
RefusedParts = Mapping[Node, Mapping[str, Refusal]]  # for a node, the ops refused in its stead


class Rewriter:
    """Rewrites are for the first backend. A node that the user keeps from it is left alone.

    They always start from the planner's own model, so that a later answer can undo one.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._rewrites = planner.job.rewrites
        self._ops = {op for rewrite in self._rewrites for op in rewrite.ops}
        self._refused_parts: dict[Node, dict[str, Refusal]] = {}
        self._outcomes: dict[frozenset[Kind], Placement] = {}
        self._known = 0, 0  # how many refusals its options rest on
        self._twin: Rewriter | None = None  # with refined types

    def choose(self) -> Choice:
        """The rewrites that save a region of the draft."""
        return self._best_within_bounds(self.planner.draft, ())[1] if self._options else {}

    def apply(self, chosen: Choice) -> Planner:
        """A planner for the rewritten model."""
        job = self.planner.job
        if not chosen:
            return self.planner
        model = edited(job.model, {node: option.nodes for node, option in chosen.items()})
        origins = {new.name: node.name for node, option in chosen.items() for new in option.nodes}
        planner = Planner(replace(job, model=model, steering=job.steering.inherited(origins)))
        planner.learn_from(self.planner, lambda name: name not in origins)
        return planner.with_enough_types()

    def learn_from(self, rewritten: Planner, chosen: Choice) -> None:
        """Take in what the backends refused in the regions of the model that `apply` gave.

        A node may have been refused only for its new neighbours. So where others than the new nodes
        were, the backends are asked about the regions of the model as it was.
        """
        origins = {new.name: node for node, option in chosen.items() for new in option.nodes}
        refused = rewritten.claims[0].region_refusals
        for name in refused.keys() & origins.keys():
            op = rewritten.model.nodes[name].op
            self._refused_parts.setdefault(origins[name], {}).setdefault(op, refused[name])
        if chosen and rewritten.lessons(origins) > self.planner.lessons(origins):
            while not self.planner.confirm(self.planner.regions()):
                pass
        known = self.planner.lessons(), sum(map(len, self._refused_parts.values()))
        if known != self._known:
            self._known = known
            vars(self).pop("_options", None)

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

    @cached_property
    def _options(self) -> dict[Node, list[Option]]:
        draft, first = self.planner.draft, self.planner.claims[0]
        later = (node for group in draft.groups if draft.devices[group[0]] for node in group)
        lacking = [
            node
            for node in (*draft.refusals, *later)
            if node.op in self._ops and not first.is_steered(node) and first.why_not(node)
        ]
        if not lacking:
            return {}
        model = self.planner.model
        return self._find(model, lacking, self._refused_parts, fresh_names(model), _DEPTH)

    def _find(
        self, model: Model, nodes: list[Node], refused: RefusedParts, names: Names, depth: int
    ) -> dict[Node, list[Option]]:
        """Try the rewrites on a model of these nodes alone, which is much quicker than the whole."""
        nodes = in_order(nodes)
        part = subgraph_of(model, nodes, outputs=[name for node in nodes for name in node.writes])
        small = inferred(part.skeleton, part.weights)
        seen = replace(self.planner.view, model=small).nodes
        options: dict[Node, list[Option]] = {}
        for rewrite in self._rewrites:
            pending = (
                n for n in nodes if n.op in rewrite.ops and all(o.needs for o in options.get(n, ()))
            )
            drafts = {n: draft for n in pending if (draft := rewrite.draft(seen[n.name], names))}
            if not drafts:
                continue
            trial = edited(small, {small.nodes[n.name]: draft for n, draft in drafts.items()})
            claims = Planner(replace(self.planner.job, model=trial)).claims[0]
            parts = {node: trial.named(new.name for new in draft) for node, draft in drafts.items()}
            known = {new: refused.get(node, {}) for node in parts for new in parts[node]}
            lacking = {
                new: why
                for new in known
                if not new.constant and (why := claims.why_not(new) or known[new].get(new.op))
            }
            again = [n for n in lacking if n.op in self._ops and lacking[n].code is not Code.DENIED]
            nested = (
                self._find(trial, again, known, names, depth - 1) if again and depth > 1 else {}
            )
            for node, inner in parts.items():
                options.setdefault(node, []).extend(_ways(rewrite.name, inner, lacking, nested))
        return options

    def _best_within_bounds(
        self, plain: Placement, ignored: Collection[Kind]
    ) -> tuple[Placement, Choice]:
        """The user's bounds on regions apply last, or they would hide what a rewrite joins."""
        if not self.planner.job.steering.bounds:
            return self._best(plain, ignored)
        chosen = self._best(self.planner.place(ignored, bounded=False), ignored)[1]
        bounded = self.planner.place(ignored, chosen)
        return bounded, {node: way for node, way in chosen.items() if node not in bounded.refusals}

    def _best(self, plain: Placement, ignored: Collection[Kind]) -> tuple[Placement, Choice]:
        """The best placement in which rewritten nodes count as taken, and the rewrites it needs."""
        first = self.planner.claims[0]
        usable = {
            node: option
            for node, options in self._options.items()
            for option in reversed(options)
            if option.needs.issubset(ignored) and first.why_not(node, ignored)
        }

        def place(nodes: Collection[Node]) -> Placement:
            return self.planner.place(ignored, nodes, bounded=False)

        if not usable or len(plain.groups) < 2:
            return plain, {}
        chosen, best = set(usable), place(usable)
        for op in sorted({node.op for node in usable}):
            fewer = {node for node in chosen if node.op != op}
            if fewer and len((other := place(fewer)).groups) <= len(best.groups):
                chosen, best = fewer, other
        inner = {node for group in best.groups for node in _enclosed(group, chosen)}
        if inner != chosen:
            best = place(inner)
        if len(best.groups) >= len(plain.groups):
            return plain, {}
        return best, {node: usable[node] for node in inner}


def applied(chosen: Choice) -> list[Applied]:
    """What the report says of a choice."""
    names: dict[tuple[str, str], list[str]] = {}
    for node in in_order(chosen):
        names.setdefault((chosen[node].rewrite, node.op), []).append(node.name)
    return [Applied(*key, nodes) for key, nodes in names.items()]


def _ways(
    rewrite: str, draft: list[Node], lacking: dict[Node, Refusal], nested: dict[Node, list[Option]]
) -> Iterator[Option]:
    """A draft as it stands, and with each choice of further rewrites for the ops that it lacks."""
    choices: dict[Node, list[Option]] = {}
    for node in draft:
        needs = frozenset([(node.op, lacking[node])] if node in lacking else ())
        every = [Option(rewrite, [node.proto], needs), *nested.get(node, ())]
        choices[node] = [option for option in every if not option.needs][:1] or every
    most = {node.op: len(found) for node, found in sorted(choices.items(), key=lambda i: len(i[1]))}
    for picks in itertools.islice(itertools.product(*map(range, most.values())), _MOST_WAYS):
        pick = dict(zip(most, picks, strict=True))
        parts = [found[min(pick[node.op], len(found) - 1)] for node, found in choices.items()]
        nodes = [new for part in parts for new in part.nodes]
        yield Option(rewrite, nodes, frozenset().union(*(part.needs for part in parts)))


def _enclosed(region: Sequence[Node], rewritten: set[Node]) -> set[Node]:
    """The rewritten nodes with other nodes of the region on both sides. The rest join nothing."""
    sides = (
        reach(region, roots=lambda node: node not in rewritten, forward=forward)
        for forward in (True, False)
    )
    return rewritten.intersection(*sides)
