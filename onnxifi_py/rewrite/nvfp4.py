"""The dequantizers of ModelOpt's NVFP4 exports, in a form that onnxruntime has kernels for."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.weights import Weight, deferred

FP4_OPSET = 23
_OWN_DEQUANTIZE = "trt::DequantizeLinear"  # the standard op, for a file of an opset that lacks FP4


def with_standard_dequantizers(model: Model, claimed: Collection[str]) -> Model:
    """Move them into ONNX's domain, unless a backend claims them as they are."""
    if _OWN_DEQUANTIZE in claimed or all(n.op != _OWN_DEQUANTIZE for n in model.nodes.values()):
        return model
    model = at_opset(model, max(FP4_OPSET, model.opsets[""]))
    replacements = {n: [copy(n.proto)] for n in model.nodes.values() if n.op == _OWN_DEQUANTIZE}
    for (new,) in replacements.values():
        new.domain = ""
    return edited(model, replacements)


def with_int8_codes(model: Model, rounded: Collection[str]) -> Model:
    """Hold FP4 values as int8, doubled, where only dequantizers read them. That is exact.

    They are weights, or the results of the Casts that are named as `rounded`.
    """
    readers: dict[str, list[Node]] = {}
    for node in model.nodes.values():
        for name in (
            n for n in node.proto.input if model.element_type(n) == TensorProto.FLOAT4E2M1
        ):
            readers.setdefault(name, []).append(node)
    names, weights, tensors = fresh_names(model), dict(model.weights), []
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    for name, nodes in readers.items():
        giver, doubled = model.producer.get(name), names.claim(f"{name}_doubled")
        if any(
            n.op != "DequantizeLinear" or n.proto.input[2:] or name in n.graph.outputs
            for n in nodes
        ):
            continue
        if giver and giver.name in rounded:
            tape = Tape(names, giver.name)
            tape("Cast", tape("Mul", giver.reads[0], 2.0), to=TensorProto.INT8, gives=doubled)
            tape.nodes[-1].name, replacements[giver] = giver.name, tape.nodes
        elif name in model.weights and name in model.constants:
            type_ = onnx.helper.make_tensor_type_proto(TensorProto.INT8, weights[name].shape)
            tensor, weights[doubled] = deferred(type_, partial(_doubled_weight, weights[name]))
            tensor.name = doubled
            tensors.append(tensor)
        elif name in model.constants and model.small_constant(name):
            tensors.append(onnx.numpy_helper.from_array(_doubled(model.stored(name)), doubled))
        else:
            continue
        for node in nodes:
            tape, wide = Tape(names, node.name), copy(node.proto)
            wide.input[0], wide.output[0] = doubled, names.claim(f"{node.writes[0]}_doubled")
            tape("Mul", wide.output[0], tape("CastLike", 0.5, wide.output[0]), gives=node.writes[0])
            replacements[node] = [wide, *tape.nodes]
    if not replacements:
        return model

    def finish(proto: onnx.ModelProto) -> None:
        proto.graph.initializer.extend(tensors)
        stale = [v for v in proto.graph.value_info if v.name in readers]
        for value in stale:
            proto.graph.value_info.remove(value)

    return edited(replace(model, weights=weights), replacements, finish)


def _doubled(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32) * 2).astype(np.int8)


def _doubled_weight(weight: Weight) -> np.ndarray:
    return _doubled(weight.numpy())
