"""Divide a region that is larger than a device can hold."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxifi_py.model.costs import Costs
from onnxifi_py.model.dataflow import reads_of
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.partition.steering import Bounds
from onnxifi_py.regions.grouping import Group


def within_capacity(
    model: Model, atoms: Iterable[Group], bounds: Bounds
) -> tuple[list[Group], list[Node]]:
    """Fill one part after another from atoms in running order. Also the nodes that fit in none."""
    most_nodes = bounds.get("max_nodes", math.inf)
    most_bytes = bounds.get("max_weight_bytes", math.inf)
    parts: list[list[Node]] = []
    oversize: list[Node] = []
    held: set[str] | None = None  # the weights of the last part, while more may join it
    room = 0.0
    for atom in atoms:
        weights = weights_of(model, atom)
        if len(atom) > most_nodes or sum(weights.values()) > most_bytes:
            oversize += atom
            held = None
            continue
        extra = sum(size for name, size in weights.items() if name not in (held or ()))
        if held is None or extra > room or len(parts[-1]) + len(atom) > most_nodes:
            parts.append([])
            held, room, extra = set(), most_bytes, sum(weights.values())
        parts[-1] += atom
        held.update(weights)
        room -= extra
    return [in_order(part) for part in parts], oversize


def weights_of(model: Model, nodes: Group) -> dict[str, int]:
    """The size of each constant that the nodes read. A dequantised one counts as it is stored."""
    sizes: dict[str, int] = {}
    size = Costs(model.types).bytes
    for name in model.constants.intersection(reads_of(nodes)):
        source = model.producer.get(name)
        stored = source.reads if source and "Dequantize" in source.op else (name,)
        sizes |= {each: size(each) for each in stored}
    return sizes
