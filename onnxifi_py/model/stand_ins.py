"""For shape inference: ops that onnx does not know, as standard ops of the same type and shape."""

from __future__ import annotations

import onnx
from onnx import NodeProto, TensorProto

from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import op_name
from onnxifi_py.model.protos import attributes

# onnxruntime has these in ONNX's own domain, at opsets that lack them.
_IN_DEFAULT_DOMAIN = frozenset(
    """Affine ImageScaler LayerNormalization MeanVarianceNormalization ParametricSoftplus Scale
    ScaledTanh SimplifiedLayerNormalization ThresholdedRelu""".split()
)
_LIKE_FIRST_INPUT = frozenset(
    f"com.microsoft::{op}"
    for op in """BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization""".split()
) | {"ai.onnx.ml::Imputer"}


def is_unknown(op: str, model: Model) -> bool:
    """Whether only an engine defines the op."""
    return "::" in op or (op in _IN_DEFAULT_DOMAIN and not onnx.defs.has(op, model.opsets[""]))


def has_unknown_ops(model: Model) -> bool:
    """Whether the model has an op that only an engine defines."""
    return any(is_unknown(op, model) for op in {node.op for node in model.nodes.values()})


def use_stand_ins(graph: onnx.GraphProto, model: Model) -> None:
    """Replace such ops in place, in a copy of the model that serves only inference."""
    for node in graph.node:
        op = op_name(node)
        if not (node.input and node.output and is_unknown(op, model)):
            continue
        if op in ("com.microsoft::FusedConv", "com.microsoft::FusedGemm"):
            node.domain, node.op_type = "", node.op_type.removeprefix("Fused")
            del node.input[3:]
        elif op in _LIKE_FIRST_INPUT or not node.domain:
            _become(node, "Identity", 1)
        elif op in ("ai.onnx.ml::Normalizer", "ai.onnx.ml::Scaler"):
            _become_cast(node, TensorProto.FLOAT)
        elif op == "com.microsoft::QuantizeLinear":
            _become_cast(node, _stored_type(model, node, 2, TensorProto.UINT8))
        elif op == "com.microsoft::DequantizeLinear":
            _become_cast(node, _stored_type(model, node, 1, TensorProto.FLOAT))
        elif node.domain == "trt" and "FP8" in op:
            quantises = "Dequantize" not in op
            if quantises or "MX" in op:
                usual = TensorProto.UINT8 if quantises else TensorProto.FLOAT
                _become_cast(node, attributes(node).get("output_dtype", usual))
            else:
                _become(node, "CastLike", 2)


def _become(node: NodeProto, op: str, inputs: int) -> None:
    node.domain, node.op_type, node.overload = "", op, ""
    del node.attribute[:], node.input[inputs:], node.output[1:]


def _become_cast(node: NodeProto, element_type: object) -> None:
    if element_type and isinstance(element_type, int):
        _become(node, "Cast", 1)
        node.attribute.append(onnx.helper.make_attribute("to", element_type))


def _stored_type(model: Model, node: NodeProto, position: int, omitted: int) -> int:
    """The element type of a constant operand, or 0 if it is computed."""
    if not any(node.input[position : position + 1]):
        return omitted
    tensor = model.initializers.get(node.input[position]) or model.small_constant(
        node.input[position]
    )
    return tensor.data_type if tensor else 0
