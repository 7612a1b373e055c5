"""Nodes that mean something only together: DequantizeLinear, an op, and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE

_COPY = "onnxifi.copy_of"


def quantized_units(model: Model, nodes: Iterable[Node]) -> list[list[Node]]:
    """Each unit among the nodes: the op first, then its dequantizers (weights' too) and quantizers."""
    units = []
    for node in {model.producer.get(q.proto.input[0]): None for q in nodes if q.op in QUANTIZE}:
        if node is None or node.constant or node.op in DEQUANTIZE | QUANTIZE:
            continue
        sources = filter(None, map(model.producer.get, node.proto.input))
        before = [
            s for s in sources if s.op in DEQUANTIZE and (s.constant or s.graph is node.graph)
        ]
        after = [
            reader
            for name in node.writes
            for reader in node.graph.readers.get(name, ())
            if reader.op in QUANTIZE and model.constants.issuperset(reader.reads[1:])
        ]
        if after and not all(source.constant for source in before):
            units.append([node, *dict.fromkeys(before), *after])
    return units


def with_own_dequantizers(model: Model) -> Model:
    """Give each unit its own copy of a DequantizeLinear that it shares, so that it moves alone."""
    units = quantized_units(model, model.nodes.values())
    if not units:
        return model
    names = fresh_names(model)
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    kept: set[Node] = set()
    heads = {unit[0] for unit in units}
    for op, *others in units:
        for shared in (node for node in others if node.op in DEQUANTIZE and not node.constant):
            (value,) = shared.writes
            only_units = heads.issuperset(op.graph.readers[value]) and value not in op.graph.outputs
            if only_units and shared not in kept:
                kept.add(shared)
                continue
            copy = _clone(shared.proto)
            copy.name, copy.output[0] = names.claim(shared.name), names.claim(value)
            copy.metadata_props.add(key=_COPY, value=shared.name)
            nodes = replacements.setdefault(op, [_clone(op.proto)])
            nodes[-1].input[:] = [copy.output[0] if n == value else n for n in nodes[-1].input]
            nodes.insert(0, copy)
    return edited(model, replacements)


def is_copy(node: Node) -> bool:
    return node.op in DEQUANTIZE and any(entry.key == _COPY for entry in node.proto.metadata_props)


def _clone(node: onnx.NodeProto) -> onnx.NodeProto:
    return onnx.NodeProto.FromString(node.SerializeToString())
