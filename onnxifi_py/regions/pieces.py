"""A graph as pieces in running order: the regions, and the fallback's share between them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.model.dataflow import reach, reads_of
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.engines import subgraph_of
from onnxifi_py.regions.grouping import Group, Grouper
from onnxifi_py.regions.region import Region


@dataclass(frozen=True, eq=False)
class Piece:
    """A region, or nodes that the fallback runs in one go. One without nodes gives constants."""

    region: Region | None
    members: Group
    reads: Sequence[str]
    writes: Sequence[str]

    @property
    def backend(self) -> str:
        """The name of the engine that runs it."""
        return self.region.backend if self.region else FALLBACK

    def subgraph(self, model: Model, **settings: Any) -> Subgraph:
        """What that engine compiles."""
        if self.region:
            return self.region.subgraph(model, **settings)
        return subgraph_of(model, self.members, outputs=self.writes, **settings)


def pieces_of(
    model: Model,
    regions: Sequence[Region],
    graph: Graph | None = None,
    apart: Collection[Node] = (),
) -> list[Piece]:
    """The fewest pieces of a graph, by default the main one, with the nodes `apart` each alone.

    An If, Loop or Scan that holds regions is a node of the fallback's, with all that is in it.
    """
    graph = graph or model.graph
    here = {r.members[0]: r for r in regions if r.graph(model) is graph}
    groups = Grouper(model, graph).pieces([model.named(r.members) for r in here.values()], apart)
    return connected(model, groups, graph.outputs, here)


def connected(
    model: Model, groups: Sequence[Group], outputs: Sequence[str], regions: Mapping[str, Region]
) -> list[Piece]:
    """Groups in running order as pieces, less dead code. `regions` are by their first node."""

    def inputs(nodes: Group) -> list[str]:
        return [name for name in reads_of(nodes) if name not in model.constants]

    parts: list[Sequence[Piece | Node]] = []
    for group in groups:
        if region := regions.get(group[0].name):  # which computes all its outputs, or none
            parts.append(
                [Piece(region, group, inputs(reach(group, region.outputs)), region.outputs)]
            )
        else:
            parts.append(group)
    live = set(reach([item for part in parts for item in part], outputs))
    kept = [found for part in parts if (found := [item for item in part if item in live])]
    wanted = {*outputs, *(name for part in kept for name in reads_of(part))}
    pieces = []
    for part in kept:
        if isinstance(part[0], Piece):
            pieces.append(part[0])
        else:
            nodes = [node for node in part if isinstance(node, Node)]
            writes = [name for node in nodes for name in node.writes if name in wanted]
            pieces.append(Piece(None, nodes, inputs(nodes), writes))
    if constants := [name for name in dict.fromkeys(outputs) if name in model.constants]:
        pieces.append(Piece(None, [], [], constants))
    return pieces


def can_cut_inside(node: Node, model: Model) -> bool:
    """Whether Session can run this node itself. Scan had a batch axis before opset 9."""
    return node.op in ("If", "Loop") or (node.op == "Scan" and model.opsets[""] >= 9)
