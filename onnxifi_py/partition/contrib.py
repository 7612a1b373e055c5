"""Ask onnxruntime for the types of the ops that only it defines."""

from __future__ import annotations

from typing import Any

import onnx

from onnxifi_py.backend.discovery import FALLBACK, backend_class
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import bare
from onnxifi_py.model.protos import refill
from onnxifi_py.model.stand_ins import is_unknown
from onnxifi_py.model.types import UNKNOWN, has_rank

_ELEMENTS = {
    f"tensor({name.lower()})": number for name, number in onnx.TensorProto.DataType.items()
}


def with_contrib_types(model: Model) -> Model:
    """The model with those types declared, in its main graph, where inference had none."""
    gaps = [
        name
        for node in model.graph.nodes
        if node.proto.domain in ("", "com.microsoft") and is_unknown(node.op, model)
        for name in node.writes
        if node.graph.readers.get(name) and not has_rank(model.types.get(name, UNKNOWN))
    ]
    if not gaps:
        return model
    probe = bare(model)[0]
    graph = probe.graph
    refill(graph.initializer, (t for t in graph.initializer if t.name not in model.weights))
    for name in sorted(model.constants.intersection(model.weights)):
        graph.input.add(name=name, type=model.types[name])
    refill(graph.output, (onnx.ValueInfoProto(name=name) for name in gaps))
    graph.ClearField("value_info")
    fallback: Any = backend_class(FALLBACK)
    try:
        ports = fallback.unoptimised(probe).get_outputs()
    except Exception:  # it lacks one of the ops, so the model is cut on less knowledge
        return model
    found = {
        port.name: onnx.helper.make_tensor_value_info(
            port.name,
            _ELEMENTS[port.type],
            [*port.shape] or None,  # a scalar looks the same
        )
        for port in ports
        if port.type in _ELEMENTS
    }

    def declare(proto: onnx.ModelProto) -> None:
        others = (value for value in proto.graph.value_info if value.name not in found)
        refill(proto.graph.value_info, [*others, *found.values()])

    return edited(model, {}, declare)
