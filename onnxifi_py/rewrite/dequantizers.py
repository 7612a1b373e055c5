"""Duplicate the DequantizeLinear nodes that quantised units share."""

from __future__ import annotations

from copy import copy

import onnx

from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE
from onnxifi_py.model.units import COPY_OF, quantized_units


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
            own = copy(shared.proto)
            own.name, own.output[0] = names.claim(shared.name), names.claim(value)
            own.metadata_props.add(key=COPY_OF, value=shared.name)
            nodes = replacements.setdefault(op, [copy(op.proto)])
            nodes[-1].input[:] = [own.output[0] if n == value else n for n in nodes[-1].input]
            nodes.insert(0, own)
    return edited(model, replacements)
