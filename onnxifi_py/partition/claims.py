"""Ask a backend what it takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.patterns import find, parse_pattern
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.errors import OnnxifiError, complain, gist
from onnxifi_py.model.costs import too_large_to_fold
from onnxifi_py.model.dataflow import reads_of
from onnxifi_py.model.index import Graph, Node
from onnxifi_py.model.ops import DEQUANTIZE, is_denied
from onnxifi_py.model.opset import Converter
from onnxifi_py.model.types import UNKNOWN, dims, is_static, nominal
from onnxifi_py.model.view import View
from onnxifi_py.partition.steering import Steering
from onnxifi_py.regions.blame import blame
from onnxifi_py.regions.equal_forms import Kind
from onnxifi_py.regions.grouping import Group, Grouper, Tie, pattern_ties
from onnxifi_py.regions.region import Region

_LONGEST_SETTING = 16  # numbers, as the pads of eight axes
_DENIED = Refusal("denied", Code.DENIED)
_NOT_LISTED = Refusal("not among the backend's ops", Code.NOT_LISTED)
_UNFOLDABLE = Refusal("it reads a constant that is too large to compute ahead", Code.LIMIT)
_BODY = Refusal("its body holds nodes that the backend does not take", Code.BODY)


class Claims:
    """One backend's answers about one model. No question is asked twice."""

    def __init__(
        self, backend: Handle, device: int, view: View, steering: Steering, strict: bool
    ) -> None:
        self.backend, self.device = backend, device
        self.model = model = view.model
        self.ops = backend.supported_ops()
        self.region_refusals: dict[str, Refusal] = {}  # what it said when shown whole regions
        self._accepted: set[frozenset[tuple[str, str]]] = set()  # regions, by names and ops
        self.refuses_ordinary_values = False
        self._patterns = backend.patterns()
        self._only_in = {op: text for text in self._patterns for op in parse_pattern(text).ops}
        self.known_ops = self.ops.union(self._only_in)  # alone, or in a pattern
        self._view, self._steering, self._strict = view, steering, strict
        self._node_answers: dict[str, Refusal | None] = {}
        self._value_answers: dict[str, Refusal | None] = {}
        self._verdicts: dict[Node, Refusal | None] = {}
        self._has_failed = False
        own = model.opsets[""]
        lowest, highest = backend.opset or (own, own)
        self._opset = None if lowest <= own <= highest else min(max(own, lowest), highest)
        self._converter = Converter(model, self._opset) if self._opset else None

    @cached_property
    def _unfoldable(self) -> set[str]:
        return too_large_to_fold(self.model)

    @cached_property
    def matches(self) -> dict[Node, list[Node]]:
        """For each node in a match of one of the backend's patterns, that match."""

        def allowed(node: Node) -> bool:
            return not self.is_steered(node) and not any(self._objections(node, listed=True))

        nodes = [*self.model.nodes.values()] if self._patterns else []
        found = find(self._patterns, self.ops, self.model, nodes, allowed)
        return {node: match for match in found for node in match}

    def ties(
        self,
        graph: Graph,
        grouper: Grouper,
        free: Collection[Node],
        ignored: Collection[Kind],
        granted: Collection[Node],
    ) -> list[Tie]:
        """All that must stay together: units, patterns, and the nodes around some values."""
        matches = (m for node, m in self.matches.items() if node is m[0] and node.graph is graph)
        values = grouper.values if self.refuses_ordinary_values else grouper.unusual_values
        return [
            *grouper.unit_ties(lambda node: node not in granted and self.why_not(node, ignored)),
            *grouper.value_ties(self._ask_about_values(values)),
            *pattern_ties(matches, self.ops, free),
        ]

    def is_steered(self, node: Node) -> bool:
        """Whether the user keeps the node from this backend."""
        steering = self._steering
        return bool(is_denied(node.op, steering.deny) or steering.why_not(node.name, self.backend))

    def refusals(self, nodes: Iterable[Node], ignored: Collection[Kind]) -> dict[Node, Refusal]:
        """`why_not`, for each of the nodes that has a reason."""
        verdicts, ops = self._verdicts, {op for op, _ in ignored}
        verdicts |= {node: self.why_not(node) for node in nodes if node not in verdicts}
        refused = {node: reason for node in nodes if (reason := verdicts[node])}
        for node in [node for node in refused if node.op in ops or (ops and node.bodies)]:
            if reason := self.why_not(node, ignored):
                refused[node] = reason
            else:
                del refused[node]
        return refused

    def why_not(self, node: Node, ignored: Collection[Kind] = ()) -> Refusal | None:
        """The first reason not to take the node with all that is in it, other than those ignored."""
        if node.op == "Constant":
            return None
        if reason := self._steering.why_not(node.name, self.backend):
            return reason
        for reason in self._objections(node):
            if reason and (node.op, reason) not in ignored:
                return reason
        for body in node.bodies.values():
            if any(self.why_not(inner, ignored) for inner in body.nodes):
                return _BODY
        return None

    def _objections(self, node: Node, *, listed: bool = False) -> Iterator[Refusal | None]:
        if self._steering.deny and is_denied(node.op, self._steering.deny):
            yield _DENIED
        if not (listed or node.op in self.ops or node in self.matches):
            pattern = self._only_in.get(node.op)
            yield Refusal(f"taken only in {pattern}", Code.NOT_LISTED) if pattern else _NOT_LISTED
        if not self._unfoldable.isdisjoint(node.reads):
            yield _UNFOLDABLE
        yield self.region_refusals.get(node.name) or self._ask_about_node(node)
        if self._converter and self._converter.changes(node):
            ops = (
                self._converter.ops_for(node)
                if "opset" not in self._steering.switched_off
                else None
            )
            if ops is None or not self.ops.issuperset(ops - {"Constant", node.op}):
                yield Refusal(f"it has no equal at opset {self._opset}", Code.OPSET)

    @cached_property
    def _batches(self) -> dict[str, list[str]]:
        """The nodes that it has yet to be asked about, by op."""
        batches = defaultdict(list)
        for node in self.model.nodes.values():
            if not self._steering.why_not(node.name, self.backend):
                batches[node.op].append(node.name)
        return batches

    def _ask_about_node(self, node: Node) -> Refusal | None:
        if "why_unsupported" not in self.backend.answers:
            return None
        if node.name not in self._node_answers:
            names = self._batches.pop(node.op, [node.name])
            self._node_answers |= dict.fromkeys(names)
            self._node_answers |= self.backend.ask_about_nodes(self._view, names)
        return self._noted(self._node_answers[node.name])

    def _ask_about_values(self, names: Collection[str]) -> dict[str, Refusal]:
        answers, types = self._value_answers, self.model.types
        if new := {name: types.get(name, UNKNOWN) for name in names if name not in answers}:
            answers |= dict.fromkeys(new) | self.backend.ask_about_values(new)
        return {name: refusal for name in names if (refusal := self._noted(answers[name]))}

    def _noted(self, refusal: Refusal | None) -> Refusal | None:
        """The answer, after a complaint if it is the backend's first failure."""
        if refusal and refusal.code is Code.FAILED and not self._has_failed:
            problem = f"Backend {self.backend.name!r} {refusal}"
            complain(problem, "such nodes run on the fallback", strict=self._strict)
            self._has_failed = True
        return refusal

    def region(self, members: Group) -> Region:
        """A region of these nodes, with the weight-only nodes that can come along.

        Those that compute a setting, such as a shape or TopK's K, do not: compilers want it stored.
        """
        chain = self.model.weight_chain(reads_of(members))
        wanted = (node for node in chain if node.op == "Constant" or not self.gives_setting(node))
        copies = frozenset(node.name for node in wanted if self.why_not(node) is None)
        off = self._steering.switched_off
        avoided = frozenset(["all"] if "all" in off else [*self._steering.deny, *off])
        region = Region(
            self.backend.name,
            self.backend.options,
            self.device,
            self._opset,
            copies,
            avoided=avoided,
        )
        return region.with_members(self.model, members)

    def gives_setting(self, node: Node) -> bool:
        """Whether its results are a few numbers, as a shape is."""
        types = [self.model.types.get(name, UNKNOWN) for name in node.writes]
        return node.op not in DEQUANTIZE and all(
            is_static(type_)
            and len(shape := nominal(dims(type_) or ())) < 2
            and sum(shape) <= _LONGEST_SETTING
            for type_ in types
        )

    def accepts_ports(self, regions: Iterable[Region]) -> bool:
        """Ask about the values that really cross. If it refuses one, ask about all from now on.

        Few backends refuse a numeric tensor, and this spares the others a question for each value.
        """
        if self.refuses_ordinary_values or "why_not_at_cut" not in self.backend.answers:
            return True
        ports = {name: None for region in regions for name in (*region.inputs, *region.outputs)}
        self.refuses_ordinary_values = bool(self._ask_about_values(ports))
        return not self.refuses_ordinary_values

    def accepts(self, region: Region) -> bool:
        """Show the backend a whole region. If it objects, decline the nodes at fault from now on."""
        if "why_not_region" not in self.backend.answers:
            return True
        model, members = self.model, self.model.named(region.members)
        key = frozenset((node.name, node.op) for node in members)

        def ask(part: Region) -> dict[str, Refusal]:
            try:
                subgraph = part.subgraph(model)
            except OnnxifiError as error:
                return {"": Refusal(gist(error), Code.LIMIT)}
            return self.backend.ask_about_region(subgraph)

        def fails(nodes: Group) -> Refusal | None:
            return self._noted(next(iter(ask(region.with_members(model, nodes)).values()), None))

        if key in self._accepted or not (answer := ask(region)):
            self._accepted.add(key)
            return True
        self._noted(reason := next(iter(answer.values())))
        inside = (
            inner for node in (*members, *model.named(region.copies)) for inner in node.walk()
        )
        named = {n: answer[n.name] for n in inside if n.name in answer and n.op != "Constant"}
        at_fault = named or blame(model, members, self.backend, fails, reason)
        self._decline({node.name: why for node, why in at_fault.items()})
        return False

    def learn_from(self, other: Claims, holds: Callable[[str], bool]) -> None:
        """Take over what it said of regions of another form of the model, where that still `holds`."""
        self._accepted |= other._accepted
        self.refuses_ordinary_values |= other.refuses_ordinary_values
        self._decline({name: why for name, why in other.region_refusals.items() if holds(name)})

    def _decline(self, refusals: dict[str, Refusal]) -> None:
        if refusals:
            self.region_refusals |= refusals
            self._verdicts.clear()
            vars(self).pop("matches", None)
