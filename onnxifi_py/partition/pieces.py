"""The main graph as pieces in running order: the regions, and the fallback's share between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.cutter import Cutter, Group
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.region import Region


@dataclass(frozen=True)
class Piece:
    region: Region | None
    members: Group
    subgraph: Subgraph

    @property
    def backend(self) -> str:
        return self.region.backend if self.region else FALLBACK


def pieces_of(engines: Engines, regions: Sequence[Region]) -> list[Piece]:
    """An If, Loop or Scan that holds regions is part of a fallback piece, with all that is in it."""
    model = engines.model
    by_head = {r.members[0]: r for r in regions if r.members[0].graph is model.graph}
    pieces = []
    for group in Cutter(model, model.graph.live).pieces([r.members for r in by_head.values()]):
        region = by_head.get(group[0])
        pieces.append(
            Piece(
                region, group, region.subgraph(engines.fold) if region else engines.subgraph(group)
            )
        )
    if constants := [
        name for name in dict.fromkeys(model.graph.outputs) if name in model.constants
    ]:
        pieces.append(Piece(None, [], engines.subgraph([], constants)))
    return pieces
