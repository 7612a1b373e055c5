"""Keep a rewritten op quantised, where its new nodes allow that without a new rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy

import onnx

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.protos import Names, attributes
from onnxifi_py.model.types import UNKNOWN, dims

# Rounding before one of these is the same as rounding after it.
_MOVERS = frozenset(
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze".split()
)
_MOVABLE = {getattr(onnx.TensorProto, name) for name in "INT8 UINT8 INT16 UINT16 INT32".split()}


def requantized(
    trial: Model, draft: Sequence[Node], names: Names, aside: set[str]
) -> list[onnx.NodeProto]:
    """The draft with a QuantizeLinear and DequantizeLinear on each value that only moves codes.

    Those are the values that are moved out of the unit's dequantizers, or into its quantizer.
    A weight is moved as codes. The new nodes beside one that is `aside` are added to that set.
    """
    like: dict[str, Node] = {}  # for a value, a quantizer with its scale and zero point
    inside, written = set(draft), []
    for node in reversed(draft):
        for name in node.writes:
            readers = node.graph.readers.get(name, ())
            found = {r if r.op in QUANTIZE else _of_results(r, like, name) for r in readers}
            if len(found) == 1 and (only := found.pop()) and _has_one_scale(trial, only):
                like[name] = only
    weights = {name: trial.producer.get(name) for node in draft for name in node.reads}
    for node in draft:
        if node.op in _MOVERS and node.constant:
            source = weights.get(node.proto.input[0])
            if (
                source
                and source.op in DEQUANTIZE
                and (moved := _on_codes(trial, node, source, names))
            ):
                written += moved
                weights[node.writes[0]] = Node(moved[-1], node.graph, "", source.op, (), (), {})
                continue
        elif node.op in _MOVERS:
            sources = {
                like.get(n) if trial.producer.get(n) in inside else trial.producer.get(n)
                for n in _data(node)
            }
            only = sources.pop() if len(sources) == 1 else None
            if only and only.op in QUANTIZE | DEQUANTIZE and _has_one_scale(trial, only):
                like |= dict.fromkeys(node.writes, only)
        written.append(new := copy(node.proto))
        for index, name in enumerate(node.proto.output):
            readers = node.graph.readers.get(name, ())
            if name in like and not node.constant and inside.intersection(readers):
                tape, model = Tape(names, node.name), like[name].proto
                new.output[index] = names.claim(f"{name}_unrounded")
                codes = tape(
                    "QuantizeLinear", new.output[index], *model.input[1:], domain=model.domain
                )
                tape("DequantizeLinear", codes, *model.input[1:], gives=name, domain=model.domain)
                written += tape.nodes
                if not aside.isdisjoint(each.name for each in (node, *readers)):
                    aside.update(each.name for each in tape.nodes)
    return written


def _data(node: Node) -> Sequence[str]:
    return node.proto.input if node.op == "Concat" else node.proto.input[:1]


def _of_results(reader: Node, like: dict[str, Node], name: str) -> Node | None:
    found = {like.get(result) for result in reader.writes}
    is_moved = reader.op in _MOVERS and name in _data(reader) and len(found) == 1
    return found.pop() if is_moved else None


def _has_one_scale(trial: Model, quantizer: Node) -> bool:
    """And a zero point, which gives the codes their type."""
    _, scale, *point = quantizer.proto.input
    return any(point) and dims(trial.types.get(scale, UNKNOWN)) in ((), (1,))


def _on_codes(trial: Model, mover: Node, source: Node, names: Names) -> list[onnx.NodeProto] | None:
    """The mover and then the dequantizer, if the axis of its scales stays an axis."""
    dequantizer, new = copy(source.proto), copy(mover.proto)
    if trial.element_type(dequantizer.input[0]) not in (*_MOVABLE, 0):  # or moved already
        return None
    if mover.op == "Concat" or len(mover.writes) != 1 or attributes(dequantizer).get("block_size"):
        return None
    if dims(trial.types.get(dequantizer.input[1], UNKNOWN)) not in ((), (1,)):
        if (axis := _moved_axis(trial, mover, attributes(dequantizer).get("axis", 1))) is None:
            return None
        others = [item for item in dequantizer.attribute if item.name != "axis"]
        dequantizer.ClearField("attribute")
        dequantizer.attribute.extend([*others, onnx.helper.make_attribute("axis", axis)])
    new.input[0], new.output[0] = dequantizer.input[0], names.claim(f"{mover.writes[0]}_codes")
    dequantizer.input[0], dequantizer.output[0] = new.output[0], mover.writes[0]
    dequantizer.name = names.claim(f"{mover.name}/DequantizeLinear")
    return [new, dequantizer]


def _moved_axis(trial: Model, mover: Node, axis: int) -> int | None:
    old, new = (
        [size for size in dims(trial.types.get(name, UNKNOWN)) or () if isinstance(size, int)]
        for name in (mover.proto.input[0], mover.writes[0])
    )
    if not old:
        return None
    axis %= len(old)
    if mover.op == "Transpose":
        return [*attributes(mover.proto).get("perm", range(len(old))[::-1])].index(axis)
    same = (
        i
        for i, size in enumerate(new)
        if (math.prod(new[:i]), size) == (math.prod(old[:axis]), old[axis])
    )
    return next(same, None) if mover.op == "Reshape" else None
