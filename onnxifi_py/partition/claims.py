"""Ask a backend what it takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxifi_py.backend.contract import Backend
from onnxifi_py.errors import OnnxifiError, complain, gist
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import Converter
from onnxifi_py.model.subgraph import Fold, reads_of
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.steering import Steering

Kind = tuple[str, str]  # an op, and a reason to refuse it
DENIED = "denied"
NOT_LISTED = "not among the backend's ops"


def supported_ops(backend: Backend) -> set[str]:
    try:
        ops = backend.supported_ops()
        if isinstance(ops, str):
            raise TypeError("it returned one string, not a collection of them")
        return {op.removeprefix("ai.onnx::").removeprefix("::") for op in ops}
    except Exception as error:
        problem = f"supported_ops() of backend {backend.name!r} failed: {gist(error)}"
        raise OnnxifiError(f"{problem}.") from error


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
        self._view = view if backend.overrides("why_unsupported") else None
        self._steering = steering
        self._strict = strict
        self._answers: dict[Node, str | None] = {}
        self._verdicts: dict[Node, str | None] = {}
        self._reviewed: set[frozenset[Node]] = set()
        self._broken = False
        own = model.opsets[""]
        lowest, highest = backend.opset or (own, own)
        self._opset = None if lowest <= own <= highest else min(max(own, lowest), highest)
        self._converter = Converter(model, self._opset) if self._opset else None

    def is_steered(self, node: Node) -> bool:
        """Whether the user keeps the node from this backend."""
        steering = self._steering
        return bool(is_denied(node.op, steering.deny) or steering.why_not(node.name, self.backend))

    def refusals(self, nodes: Iterable[Node], waived: Collection[Kind]) -> dict[Node, str]:
        verdicts = self._verdicts
        for node in (node for node in nodes if node not in verdicts):
            verdicts[node] = self.why_not(node)
        refused = (node for node in nodes if verdicts[node])
        return {node: reason for node in refused if (reason := self.why_not(node, waived))}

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

    def _objections(self, node: Node) -> Iterator[str | None]:
        if self._steering.deny and is_denied(node.op, self._steering.deny):
            yield DENIED
        if node.op not in self.ops:
            yield NOT_LISTED
        yield self._ask(node)
        if self._converter and self._converter.changes(node):
            ops = self._converter.ops_for(node) if self._steering.converts_opset else None
            if ops is None or not self.ops.issuperset(ops - {"Constant", node.op}):
                yield f"it has no equal at opset {self._opset}"

    def _ask(self, node: Node) -> str | None:
        if self._view is not None and node not in self._answers:
            self._answers[node] = self._safely(
                self.backend.why_unsupported, self._view()[node.name]
            )
        return self._answers.get(node)

    def _safely(self, hook: Callable[..., str | None], argument: object) -> str | None:
        try:
            reason = hook(argument)
        except Exception as error:
            problem = f"Backend {self.backend.name!r} failed when asked: {gist(error)}"
            if not self._broken:
                complain(problem, "such nodes run on the fallback", strict=self._strict)
            self._broken = True
            return f"failed when asked: {gist(error)}"
        return str(reason) if reason else None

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

        def fails(nodes: Sequence[Node]) -> str | None:
            subgraph = region.with_members(nodes).subgraph(fold)
            if self.backend.shapes == "fixed":
                subgraph = subgraph.fixed()
            return self._safely(self.backend.why_not_region, subgraph)

        reason = fails(region.members)
        if reason is None:
            self._reviewed.add(key)
            return True
        self._verdicts.clear()
        self._answers |= culprits(region.members, fails) or dict.fromkeys(key, reason)
        return False
