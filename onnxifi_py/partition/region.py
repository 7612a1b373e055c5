"""Nodes that run together on one backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.discovery import PROFILE
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.subgraph import Fold, Subgraph, outputs_of, reads_of
from onnxifi_py.partition.units import is_copy


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    backend: str
    options: Mapping[str, str]
    source: Model
    members: Sequence[Node]
    copies: set[Node] = field(default_factory=set)  # weight-only nodes that the backend takes
    instance: Backend | None = None
    opset: int | None = None  # that its backend needs, if that is not the model's
    # The shapes of its inputs to compile for. None: those that keep coming.
    shapes: Sequence[tuple[tuple[int, ...], ...]] | None = None

    @property
    def nodes(self) -> list[str]:
        """The names of its nodes, with those in their bodies, less those that are weight-only."""
        inside = (inner for node in self.members for inner in node.walk())
        return [node.name for node in inside if not node.constant and not is_copy(node)]

    @property
    def inputs(self) -> list[str]:
        return [name for name in reads_of(self.members) if name not in self.source.constants]

    @property
    def outputs(self) -> list[str]:
        return outputs_of(self.members)

    @property
    def simulated(self) -> bool:
        """Whether a profile describes its backend, so that it really runs on onnxruntime."""
        return self.backend.startswith(f"{PROFILE}:")

    def with_members(self, members: Sequence[Node]) -> Region:
        return replace(self, members=in_order(members))

    def moved_to(self, model: Model) -> Region:
        """The same region of an edited model, in which its nodes have kept their names."""
        members, copies = (
            [model.nodes[n.name] for n in nodes] for nodes in (self.members, self.copies)
        )
        return replace(self, source=model, members=members, copies=set(copies))

    def subgraph(self, fold: Fold, outputs: Sequence[str] | None = None) -> Subgraph:
        subgraph = Subgraph.of(self.source, self.members, fold, outputs=outputs, copies=self.copies)
        return replace(subgraph, opset=self.opset)

    def __repr__(self) -> str:
        return f"<Region of {len(self.nodes)} nodes on {self.backend}>"
