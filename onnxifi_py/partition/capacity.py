"""What a device can hold: in one region, and in all."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.partition.steering import Bounds
from onnxifi_py.regions.grouping import Group

NO_ROOM = Refusal("it comes past the device's capacity for weights", Code.CAPACITY)


class Room:
    """One device's capacity, as it fills in running order."""

    def __init__(self, model: Model, capacity: float) -> None:
        self._model, self._capacity, self._left = model, capacity, capacity
        self._held: set[str] = set()

    def takes(self, atom: Group) -> bool:
        """Once one does not fit, no later one does. One that could never fit is just passed over."""
        weights = weights_of(self._model, atom)
        if sum(weights.values()) > self._capacity:
            return False
        self._left -= sum(size for name, size in weights.items() if name not in self._held)
        self._held.update(weights)
        return self._left >= 0


def within_bounds(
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
    names = [name for node in nodes for name in node.reads if name in model.constants]
    size = Costs(model.types).bytes if names else len
    for name in names:
        source = model.producer.get(name)
        stored = source.reads if source and "Dequantize" in source.op else (name,)
        sizes |= {each: size(each) for each in stored}
    return sizes
