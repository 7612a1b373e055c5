"""What each stage of a pipeline holds, computes and receives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Model
from onnxifi_py.partition.capacity import weights_of
from onnxifi_py.regions.region import Region

LINK_SPEED = 10e9  # bits a second
DEVICE_SPEED = 10e12  # FLOPs a second


@dataclass(frozen=True)
class Stage:
    """FLOPs and the bytes that move are estimates, for one run."""

    stage: int
    device: str
    regions: list[int]
    weight_bytes: int
    flops: int
    bytes_in: int
    bytes_out: int

    def seconds(self, link_speed: float, device_speed: float) -> float:
        """Between two runs, while transfers in both directions overlap with its work."""
        return max(self.flops / device_speed, 8 * max(self.bytes_in, self.bytes_out) / link_speed)


def stages_of(model: Model, regions: Sequence[Region], devices: Sequence[str]) -> list[Stage]:
    """One for each device, even if it got nothing."""
    costs, numbers = Costs.of(model), [list[int]() for _ in devices]
    for number, region in enumerate(regions):
        numbers[region.stage or 0].append(number)
    found = []
    for stage, own in enumerate(numbers):
        nodes = [node for number in own for node in model.named(regions[number].members)]
        inside, graph = set(nodes), model.graph
        given = {name for number in own for name in regions[number].outputs}
        taken = {name for number in own for name in regions[number].inputs} - given
        sent = (
            name
            for name in given
            if name in graph.outputs or not inside.issuperset(graph.readers.get(name, [None]))
        )
        weights, flops = weights_of(model, nodes).values(), map(costs.flops_within, nodes)
        traffic = (sum(map(costs.bytes, names)) for names in (taken, sent))
        found.append(Stage(stage, devices[stage], own, sum(weights), sum(flops), *traffic))
    return found


def throughput(stages: Sequence[Stage], link_speed: float, device_speed: float) -> float:
    """Runs a second, once the pipeline is full."""
    slowest = max((stage.seconds(link_speed, device_speed) for stage in stages), default=0)
    return 1 / slowest if slowest else math.inf
