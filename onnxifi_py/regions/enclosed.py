"""Regions inside an If, Loop or Scan. Session runs them, but no file for a device can hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxifi_py.model.dataflow import reach, reads_of
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.types import UNKNOWN, dims, is_static, nominal
from onnxifi_py.regions.region import Region


@dataclass(frozen=True)
class Enclosed:
    """A node of the main graph with regions in its bodies, by their numbers."""

    node: str
    op: str
    regions: list[int]
    remedy: str | None  # the options that would fold it away

    def __str__(self) -> str:
        freed = f"Free it with {self.remedy}" if self.remedy else "No option frees it"
        return f"inside {self.op} {self.node!r}, which split and compile leave on the host. {freed}"


def enclosed(model: Model, regions: Sequence[Region]) -> list[Enclosed]:
    """Each such node."""
    numbers = {r.members[0]: n for n, r in enumerate(regions) if r.graph(model) is not model.graph}
    found = []
    for node in (node for node in model.graph.nodes if numbers and node.bodies):
        if inside := [numbers[inner.name] for inner in node.walk() if inner.name in numbers]:
            found.append(Enclosed(node.name, node.op, sorted(inside), _remedy(model, node)))
    return found


def _remedy(model: Model, node: Node) -> str | None:
    """An If is folded if its condition depends only on small inputs, and on the shapes of others."""
    if node.op != "If":
        return None
    nodes, condition = model.graph.live, node.reads[:1]
    by_value = reach([each for each in nodes if each.op not in ("Shape", "Size")], condition)
    valued = {*condition, *reads_of(by_value)}.intersection(model.graph.inputs)
    shaped = {*reads_of(reach(nodes, condition))}.intersection(model.graph.inputs) - valued
    shapes = {name: dims(model.types.get(name, UNKNOWN)) or () for name in (*valued, *shaped)}
    if any(len(shapes[name]) > 1 for name in valued):
        return None
    options = [f"--value {name}=VALUE" for name in sorted(valued)]
    open_ = [name for name in sorted(shaped) if not is_static(model.types[name])]
    for name in open_ or ([] if valued else sorted(shaped)[:1]):
        options.append(f"--shape {name}={'x'.join(map(str, nominal(shapes[name])))}")
    return " ".join(options) or None
