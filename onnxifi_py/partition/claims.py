"""Ask a backend what it takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from onnxifi_py.backend.contract import Backend
from onnxifi_py.errors import OnnxifiError, complain, gist
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.subgraph import Fold, reads_of
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.region import Region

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
        *,
        deny: Collection[str],
        strict: bool,
    ) -> None:
        self.backend = backend
        self.model = model
        self.ops = supported_ops(backend)
        self._view = view if backend.overrides("why_unsupported") else None
        self._deny = deny
        self._strict = strict
        self._answers: dict[Node, str | None] = {}
        self._reviewed: set[frozenset[Node]] = set()
        self._broken = False

    def why_not_op(self, op: str) -> str | None:
        if self._deny and is_denied(op, self._deny):
            return DENIED
        return None if op in self.ops else NOT_LISTED

    def why_not(self, node: Node, waived: Collection[tuple[str, str]] = ()) -> str | None:
        """The reason not to take the node with all that is in it, unless (op, reason) is waived."""
        if node.op == "Constant":
            return None
        reason = self.why_not_op(node.op)
        if reason is None or (node.op, reason) in waived:
            reason = self._ask(node)
        if reason and (node.op, reason) not in waived:
            return reason
        for body in node.bodies.values():
            for inner in body.nodes:
                if self.why_not(inner, waived):
                    return "its body holds nodes that the backend does not take"
        return None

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
        return Region(backend.name, backend.options, self.model, members, copies, backend)

    def review(self, region: Region, fold: Fold) -> bool:
        """Show the backend a whole region. If it objects, decline the nodes at fault from now on."""
        key = frozenset(region.members)
        if not self.backend.overrides("why_not_region") or key in self._reviewed:
            return True

        def fails(nodes: Sequence[Node]) -> str | None:
            subgraph = region.with_members(nodes).subgraph(fold)
            return self._safely(self.backend.why_not_region, subgraph)

        reason = fails(region.members)
        if reason is None:
            self._reviewed.add(key)
            return True
        self._answers |= culprits(region.members, fails) or dict.fromkeys(key, reason)
        return False
