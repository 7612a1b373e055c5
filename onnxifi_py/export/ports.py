"""The ports of a piece as a device has them: their layout, and what their codes stand for."""

from __future__ import annotations

from copy import copy
from typing import Any

import onnx

from onnxifi_py.backend.handle import LAYOUT
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.protos import all_nodes, attributes
from onnxifi_py.model.subgraph import fold
from onnxifi_py.model.types import UNKNOWN, dims
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.regions.partitioned import PartitionedModel

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def with_device_layouts(part: PartitionedModel) -> tuple[PartitionedModel, set[str]]:
    """Put a Transpose on each side of each port that a backend wants as NHWC. Also those ports."""
    model, names = part.source, fresh_names(part.source)
    changed: dict[Node, onnx.NodeProto] = {}
    tape, added, ports = Tape(names, "layout"), dict[Any, list[str]](), set[str]()

    def turned(name: str, inside: list[str], *, enters: bool, gives: str = "") -> str:
        ports.add(last := tape("Transpose", name, perm=_TO_LAST))
        result = tape("Transpose", last, perm=_TO_FIRST, gives=gives)
        inside.append(tape.nodes[-1 if enters else -2].name)
        return result

    def is_picture(name: str) -> bool:
        return len(dims(model.types.get(name, UNKNOWN)) or ()) == 4

    for region in part.regions:
        if region.options.get(LAYOUT) == "NHWC" and region.graph(model) is model.graph:
            inside = added[region] = []
            inner = {n: turned(n, inside, enters=True) for n in filter(is_picture, region.inputs)}
            for name in filter(is_picture, region.outputs):
                inner[name] = names.claim(f"{name}_nchw")
                turned(inner[name], inside, enters=False, gives=name)
            for node in model.named(region.members):
                changed[node] = copy(node.proto)
                for each in all_nodes([changed[node]]):
                    for side in (each.input, each.output):
                        side[:] = [inner.get(name, name) for name in side]
    if not ports:
        return part, ports
    replacements = {node: [new] for node, new in changed.items()}
    model = edited(model, replacements, lambda proto: proto.graph.node.extend(tape.nodes))
    regions = [
        r.with_members(model, model.named([*r.members, *added.get(r, ())])) for r in part.regions
    ]
    return PartitionedModel(model, regions, part.backends, part.tolerance, part.strict), ports


def quantization_of(model: Model, name: str) -> dict[str, Any]:
    """The scale and zero point of a tensor of codes, with their axis if there are several."""
    giver = model.producer.get(name)
    while giver and giver.op == "Transpose":
        giver = model.producer.get(giver.reads[0])
    readers = model.graph.readers.get(name, [])
    while readers and readers[0].op == "Transpose":
        readers = model.graph.readers.get(readers[0].writes[0], [])
    nodes = (
        [giver] if giver and giver.op in QUANTIZE else [r for r in readers if r.op in DEQUANTIZE]
    )
    operands = [each for each in nodes[0].proto.input[1:] if each] if nodes else []
    if not operands or not model.constants.issuperset(operands):
        return {}
    scale, *point = fold(model, operands, evaluate)
    zero = point[0].astype(int) if point else (0 * scale).astype(int)
    if scale.size == 1:
        return {"scale": float(scale.item()), "zero_point": zero.item()}
    axis = attributes(nodes[0].proto).get("axis", 1)
    return {"scale": scale.astype(float).tolist(), "zero_point": zero.tolist(), "axis": axis}
