"""A partitioned model."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxifi_py.collector import paused_collector
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import in_order
from onnxifi_py.model.weights import attach
from onnxifi_py.model.write import write_model
from onnxifi_py.partition.blockers import Blocker, blockers, crossing_bytes, offloaded_flops
from onnxifi_py.partition.offload import wrap
from onnxifi_py.partition.placement import Placer, Plan
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.units import is_copy
from onnxifi_py.progress import announce
from onnxifi_py.wording import count


@dataclass(frozen=True)
class LeftBehind:
    node: str
    op: str
    reason: str
    backend: str  # the engine that runs it


@dataclass(frozen=True)
class Totals:
    """Weight-only nodes are not counted. FLOPs and bytes are estimates."""

    nodes: int
    nodes_offloaded: int
    flops: int
    flops_offloaded: int
    bytes_crossing: int


class Partition:
    """What `transform` returns. Whatever costs time is worked out when it is first asked for."""

    def __init__(self, placer: Placer, regions: list[Region], plan: Plan, strict: bool) -> None:
        self.regions = regions
        self.strict = strict
        self.source = placer.model
        self.backends = [claims.backend for claims in placer.claims]
        self.placer = placer
        self.plan = plan

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with one offload node for each region, and all its weights inside."""
        return attach(self._skeleton(), self.source.weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, atomically. Its own input files are never overwritten."""
        announce("Saving")
        write_model(self._skeleton(), self.source.weights, Path(path), self.source.files)

    @paused_collector()
    def _skeleton(self) -> onnx.ModelProto:
        return wrap(self.source, self.regions, self.placer.cutter)

    @cached_property
    def fallback(self) -> list[LeftBehind]:
        """Each node that no backend takes, with the reason."""
        left = []
        for node in in_order(self.plan.reasons):
            reasons = self.plan.reasons[node]
            if len(set(reasons)) > 1:
                reasons = [f"{b.name}: {r}" for b, r in zip(self.backends, reasons, strict=True)]
            if not is_copy(node):
                reason, home = "; ".join(dict.fromkeys(reasons)), self.placer.engines.home_of(node)
                left.append(LeftBehind(node.name, node.op, reason, home))
        return left

    @cached_property
    def costs(self) -> Costs:
        return Costs.of(self.source)

    @cached_property
    def totals(self) -> Totals:
        offloaded = sum(len(region.nodes) for region in self.regions)
        return Totals(
            offloaded + len(self.fallback),
            offloaded,
            sum(map(self.costs.flops, self.source.nodes.values())),
            offloaded_flops(self.plan, self.costs),
            crossing_bytes(self.plan, self.costs),
        )

    @cached_property
    def blockers(self) -> list[Blocker]:
        announce("Ranking the blockers")
        return blockers(self.placer, self.plan, self.costs)

    def flops(self, region: Region) -> int:
        return sum(self.costs.flops(inner) for node in region.members for inner in node.walk())

    @paused_collector()
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        regions = [
            {
                "backend": region.backend,
                "options": dict(region.options),
                "simulated": region.simulated,
                "flops": self.flops(region),
                "nodes": region.nodes,
                "inputs": region.inputs,
                "outputs": region.outputs,
            }
            for region in self.regions
        ]
        return {
            "totals": asdict(self.totals),
            "regions": regions,
            "fallback": [dict(vars(left)) for left in self.fallback],
            "blockers": [asdict(blocker) for blocker in self.blockers],
        }

    def __repr__(self) -> str:
        offloaded = sum(len(region.nodes) for region in self.regions)
        total = offloaded + sum(not is_copy(node) for node in self.plan.reasons)
        backends = ", ".join(backend.name for backend in self.backends)
        regions = count(len(self.regions), "region")
        return f"<Partition for {backends}: {regions}, {offloaded} of {total} nodes offloaded>"
