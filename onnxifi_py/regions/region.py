"""Nodes that run together on one backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxifi_py.backend.discovery import PROFILE
from onnxifi_py.model.dataflow import outputs_of, reads_of
from onnxifi_py.model.index import Graph, Model, Node, in_order
from onnxifi_py.model.ops import JUMPS, KEEP_TIES
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.units import is_copy
from onnxifi_py.regions.engines import subgraph_of

Signature = tuple[tuple[int, ...], ...]  # the shape of each input
MOST_STAGES = 1024
_NEAR = 6  # nodes


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """It holds only names, so it holds for any edit of its model that keeps those."""

    backend: str
    options: Mapping[str, str]
    device: int | None = None  # which of the partitioned model's `backends` it was cut for
    opset: int | None = None  # that its backend needs, if that is not the model's
    copies: frozenset[str] = frozenset()  # weight-only nodes that the backend takes
    specializations: Sequence[Signature] | None = None  # None: for the shapes that keep coming
    avoided: frozenset[str] = frozenset()  # the ops and rewrites that the user keeps out of it
    unit: int | None = None  # which of several backends of that name
    stage: int | None = None  # its place in a pipeline
    members: Sequence[str] = ()  # its nodes, all of one graph, in topological order
    nodes: list[str] = field(default_factory=list)  # those that users count, in bodies too
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    @property
    def simulated(self) -> bool:
        """Whether a profile describes its backend, so that it really runs on onnxruntime."""
        return self.backend.startswith(f"{PROFILE}:")  # which is how files say so

    @property
    def device_name(self) -> str:
        """Its backend's name, with a number if there are several: "torch#1"."""
        return self.backend if self.unit is None else f"{self.backend}#{self.unit}"

    def with_members(self, model: Model, members: Sequence[Node]) -> Region:
        """A region of these nodes, on the same backend."""
        members = in_order(members)
        inside = (inner for node in members for inner in node.walk())
        return replace(
            self,
            members=[node.name for node in members],
            nodes=[node.name for node in inside if not node.constant and not is_copy(node)],
            inputs=[name for name in reads_of(members) if name not in model.constants],
            outputs=outputs_of(members),
        )

    def graph(self, model: Model) -> Graph:
        """The main graph or the body that it lies in."""
        return model.nodes[self.members[0]].graph

    def subgraph(self, model: Model, **settings: Any) -> Subgraph:
        """What its backend compiles."""
        graph = self.graph(model)
        return subgraph_of(
            model,
            model.named(self.members),
            outputs=self.outputs,
            copies=set(model.named(self.copies)),
            opset=self.opset,
            rounded_later=frozenset(name for name in self.outputs if _is_rounded(graph, name)),
            **settings,
        )

    def __repr__(self) -> str:
        return f"<Region of {len(self.nodes)} nodes on {self.device_name}>"


def _is_rounded(graph: Graph, name: str) -> bool:
    """Whether the value is soon compared or rounded, so that its last bit counts."""
    names = {name}
    for _ in range(_NEAR):
        nodes = {node for each in names for node in graph.readers.get(each, ())}
        if any(node.op in JUMPS for node in nodes):
            return True
        names = {each for node in nodes if node.op in KEEP_TIES for each in node.writes}
    return False
