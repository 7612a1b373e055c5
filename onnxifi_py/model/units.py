"""Nodes that mean something only together: DequantizeLinear, an op, and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Iterable

from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE

COPY_OF = "onnxifi.copy_of"  # a key of a node's metadata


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
            if reader.op in QUANTIZE and model.constants >= set(reader.reads[1:])
        ]
        if after and not all(source.constant for source in before):
            units.append([node, *dict.fromkeys(before), *after])
    return units


def is_copy(node: Node) -> bool:
    """Whether the node is a unit's own copy of a DequantizeLinear, which no report counts."""
    return node.op in DEQUANTIZE and any(
        entry.key == COPY_OF for entry in node.proto.metadata_props
    )
