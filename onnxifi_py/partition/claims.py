"""Ask a backend what it takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import onnx_ir as ir

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.patterns import find, parse_pattern, without_parts
from onnxifi_py.errors import OnnxifiError, complain, gist
from onnxifi_py.model.costs import too_large_to_fold
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.opset import Converter
from onnxifi_py.model.subgraph import Fold, reads_of
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.cutter import Tie
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.steering import Steering

Kind = tuple[str, str]  # an op, and a reason to refuse it
T = TypeVar("T")
DENIED = "denied"
NOT_LISTED = "not among the backend's ops"


def supported_ops(backend: Backend) -> set[str]:
    try:
        ops = backend.supported_ops()
        if isinstance(ops, str):
            raise TypeError("it returned one string, not a collection of them")
        names = {op.removeprefix("ai.onnx::").removeprefix("::") for op in ops}
    except Exception as error:
        problem = f"supported_ops() of backend {backend.name!r} failed: {gist(error)}"
        raise OnnxifiError(f"{problem}.") from error
    return names & supported_ops(backend.overlay) if backend.overlay else names


def patterns_of(backend: Backend) -> list[str]:
    try:
        given = backend.patterns()
        texts = [given] if isinstance(given, str) else [*map(str, given)]
    except Exception as error:
        problem = f"patterns() of backend {backend.name!r} failed: {gist(error)}"
        raise OnnxifiError(f"{problem}.") from error
    if backend.overlay is None:
        return texts
    sides = (
        (texts, set(backend.supported_ops())),
        (patterns_of(backend.overlay), supported_ops(backend.overlay)),
    )
    found = {}
    for (own, _), (others, ops) in (sides, sides[::-1]):
        forms = {parse_pattern(text).form() for text in others}
        for text, pattern in zip(own, map(parse_pattern, own), strict=True):
            if pattern.form() in forms or ops.issuperset(pattern.ops):
                found[pattern.form()] = text
    return list(found.values())


def matches_in(region: Region, backend: Backend) -> list[list[Node]]:
    patterns = patterns_of(backend)
    return find(patterns, supported_ops(backend), region.source, region.members) if patterns else []


def pattern_ties(
    matches: Iterable[list[Node]], listed: Collection[str], free: Collection[Node]
) -> list[Tie]:
    """A match that is not all free loses only the nodes that depend on it."""
    reason = "part of a pattern that is not taken whole"
    return [
        Tie(match, reason)
        if all(node in free for node in match)
        else Tie([node for node in match if node.op not in listed], reason, open=True)
        for match in matches
    ]


def is_denied(op: str, deny: Collection[str]) -> bool:
    return op in deny or op.rpartition(":")[2] in deny


class Claims:
    """One backend's answers about one model. No question is asked twice."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        view: Callable[[], dict[str, ir.Node]],
        steering: Steering,
        strict: bool,
    ) -> None:
        self.backend = backend
        self.model = model
        self.ops = supported_ops(backend)
        self._patterns = patterns_of(backend)
        self._only_in = {op: text for text in self._patterns for op in parse_pattern(text).ops}
        self._view = view
        self._judges = [
            b for b in (backend.overlay, backend) if b and b.overrides("why_unsupported")
        ]
        self._steering = steering
        self._strict = strict
        self._answers: dict[Node, str | None] = {}
        self._verdicts: dict[Node, str | None] = {}
        self._reviewed: set[frozenset[Node]] = set()
        self._broken = False
        self._unfoldable = too_large_to_fold(model)
        own = model.opsets[""]
        lowest, highest = backend.opset or (own, own)
        self._opset = None if lowest <= own <= highest else min(max(own, lowest), highest)
        self._converter = Converter(model, self._opset) if self._opset else None

    @cached_property
    def matches(self) -> dict[Node, list[Node]]:
        """For each node in a match of one of the backend's patterns, that match."""

        def allowed(node: Node) -> bool:
            return not self.is_steered(node) and not any(self._objections(node, listed=True))

        nodes = [*self.model.nodes.values()] if self._patterns else []
        found = find(self._patterns, self.ops, self.model, nodes, allowed)
        return {node: match for match in found for node in match}

    def ties(self, graph: Graph, free: Collection[Node]) -> list[Tie]:
        matches = (m for node, m in self.matches.items() if node is m[0] and node.graph is graph)
        return pattern_ties(matches, self.ops, free)

    def is_steered(self, node: Node) -> bool:
        """Whether the user keeps the node from this backend."""
        steering = self._steering
        return bool(is_denied(node.op, steering.deny) or steering.why_not(node.name, self.backend))

    def refusals(self, nodes: Iterable[Node], waived: Collection[Kind]) -> dict[Node, str]:
        verdicts, ops = self._verdicts, {op for op, _ in waived}
        verdicts |= {node: self.why_not(node) for node in nodes if node not in verdicts}
        refused = {node: reason for node in nodes if (reason := verdicts[node])}
        for node in [node for node in refused if node.op in ops or node.bodies] if ops else ():
            if reason := self.why_not(node, waived):
                refused[node] = reason
            else:
                del refused[node]
        return refused

    def why_not(self, node: Node, waived: Collection[Kind] = ()) -> str | None:
        """The reason not to take the node with all that is in it, unless its kind is waived."""
        if node.op == "Constant":
            return None
        if reason := self._steering.why_not(node.name, self.backend):
            return reason
        for reason in self._objections(node):
            if reason and (node.op, reason) not in waived:
                return reason
        for body in node.bodies.values():
            for inner in body.nodes:
                if self.why_not(inner, waived):
                    return "its body holds nodes that the backend does not take"
        return None

    def _objections(self, node: Node, *, listed: bool = False) -> Iterator[str | None]:
        if self._steering.deny and is_denied(node.op, self._steering.deny):
            yield DENIED
        if not (listed or node.op in self.ops or node in self.matches):
            yield (
                f"taken only in {self._only_in[node.op]}"
                if node.op in self._only_in
                else NOT_LISTED
            )
        if not self._unfoldable.isdisjoint(node.reads):
            yield "it reads a constant that is too large to compute ahead"
        yield self._ask(node)
        if self._converter and self._converter.changes(node):
            ops = self._converter.ops_for(node) if self._steering.converts_opset else None
            if ops is None or not self.ops.issuperset(ops - {"Constant", node.op}):
                yield f"it has no equal at opset {self._opset}"

    def _ask(self, node: Node) -> str | None:
        if self._judges and node not in self._answers:
            seen = self._view()[node.name]
            reasons = (self._safely(judge.why_unsupported, seen) for judge in self._judges)
            self._answers[node] = _in_words(next(filter(None, reasons), None))
        return self._answers.get(node)

    def why_not_at_cut(self, value: ir.Value) -> str | None:
        try:
            return self.backend.why_not_at_cut(value)
        except Exception as error:
            return f"a value about which the backend {self._failure(error)},"

    def _safely(self, hook: Callable[..., T], argument: object) -> T | str:
        try:
            return hook(argument)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> str:
        failure = f"failed when asked: {gist(error)}"
        if not self._broken:
            problem = f"Backend {self.backend.name!r} {failure}"
            complain(problem, "such nodes run on the fallback", strict=self._strict)
        self._broken = True
        return failure

    def region(self, members: Sequence[Node]) -> Region:
        """A region of these nodes, with the weight-only nodes that can come along."""
        chain = self.model.weight_chain(reads_of(members))
        copies = {node for node in chain if self.why_not(node) is None}
        backend = self.backend
        return Region(
            backend.name, backend.options, self.model, members, copies, backend, self._opset
        )

    def review(self, region: Region, fold: Fold) -> bool:
        """Show the backend a whole region. If it objects, decline the nodes at fault from now on."""
        key = frozenset(region.members)
        if not self.backend.overrides("why_not_region") or key in self._reviewed:
            return True

        def ask(nodes: Sequence[Node]) -> str | Mapping[str, str] | None:
            subgraph = region.with_members(nodes).subgraph(fold)
            if self.backend.shapes == "fixed":
                subgraph = subgraph.fixed()
            answer = self._safely(self.backend.why_not_region, subgraph)
            return {k: v for k, v in answer.items() if v} if isinstance(answer, Mapping) else answer

        def fails(nodes: Sequence[Node]) -> str | None:
            whole = without_parts(nodes, (self.matches.get(node, ()) for node in nodes))
            return _in_words(ask(whole)) if whole else None

        answer = ask(region.members)
        if not answer:
            self._reviewed.add(key)
            return True
        named = answer if isinstance(answer, Mapping) else {}
        inside = (inner for node in (*key, *region.copies) for inner in node.walk())
        self._answers |= (
            {
                node: str(named[node.name])
                for node in inside
                if node.name in named and node.op != "Constant"
            }
            or culprits(region.members, fails)
            or dict.fromkeys(key, _in_words(answer))
        )
        self._verdicts.clear()
        vars(self).pop("matches", None)
        return False


def _in_words(answer: str | Mapping[str, str] | None) -> str | None:
    first = next(iter(answer.values()), None) if isinstance(answer, Mapping) else answer
    return (first if isinstance(first, str) else "the backend declines it") if first else None
