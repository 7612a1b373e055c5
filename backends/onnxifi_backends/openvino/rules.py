"""The nodes that OpenVINO accepts and then gets wrong, or dies on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_backends.openvino.convert import TYPES
from onnxifi_backends.openvino.integers import why_inexact
from onnxifi_py import Refusal, attribute

# What its ONNX reader converts, less control flow (Session offloads the bodies instead), sequences,
# random ops (which would draw other numbers from the same seed), and the ops that it gets wrong
# whatever their attributes: BitShift, DynamicQuantizeLinear, HammingWindow, Hardmax (ties), Unique,
# LpNormalization (of small vectors), NonMaxSuppression (at the threshold), and most integer products,
# which saturate or round ties differently.
OPS = frozenset(
    """Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil
    Celu CenterCropPad Clip Col2Im Compress Concat Constant ConstantOfShape Conv ConvInteger
    ConvTranspose Cos Cosh CumSum DFT DeformConv DepthToSpace DequantizeLinear Div Dropout
    Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HannWindow HardSigmoid HardSwish
    Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax LpPool MatMul Max MaxPool Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NonZero Not OneHot Or PRelu
    Pad Pow QuantizeLinear RMSNormalization RNN Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT
    ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus
    Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unsqueeze Upsample Where Xor""".split()
    + [
        f"com.microsoft::{op}"
        for op in "BiasGelu FastGelu FusedGemm FusedMatMul Gelu MatMulNBits QuickGelu".split()
    ]
)
# The only values of these attributes that it gets right.
_ONLY: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"left_window_size": (-1,), "right_window_size": (-1,)},
    "FusedGemm": {"activation": ("Relu",)},
    "FusedMatMul": {"transBatchA": (0,), "transBatchB": (0,)},
    "LSTM": {"input_forget": (0,)},
    "MatMulNBits": {"accuracy_level": (0, 1)},  # onnxruntime then rounds the activations
    "MaxPool": {"storage_order": (0,)},
    "Resize": {
        "antialias": (0,),
        "exclude_outside": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
    },
    "RoiAlign": {"mode": ("avg",)},
    "SpaceToDepth": {"mode": ("DCR",)},
}
_T = ir.DataType
_SMALL_TYPES = (_T.FLOAT8E4M3FN, _T.FLOAT8E5M2, _T.INT4, _T.UINT4)
Rule = Callable[[ir.Node], str | None]
_RULES: dict[str, list[Rule]] = {}


def why_not(node: ir.Node) -> str | None:
    """The first reason to decline the node."""
    if node.graph is not None and _is_dynamically_quantised(node.graph):
        return "a dynamically quantised model stays whole, since it amplifies rounding"
    for value in (*node.inputs, *node.outputs):
        if value is None or not value.name:
            continue
        if not isinstance(value.type, ir.TensorType):
            return "a value that is not a tensor" if value.type else "a value of unknown type"
        if value.dtype not in TYPES:
            name = value.type.dtype.numpy().name.replace("object", "string")
            return f"{name} is not computed as such"
        is_setting = value.shape == [0] and (
            value.const_value is not None or value.dtype == _T.INT64
        )
        if 0 in list(value.shape or ()) and not is_setting:
            return "an empty tensor can crash it"
    rules = (_attributes, _small_types, *_RULES.get(node.op_type, ()), why_inexact)
    return next(filter(None, (rule(node) for rule in rules)), None)


def _is_dynamically_quantised(graph: Any) -> bool:
    if (key := "openvino.dynamically_quantised") not in graph.meta:
        graph.meta[key] = any(n.op_type.startswith("DynamicQuantize") for n in graph.all_nodes())
    return bool(graph.meta[key])


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return register


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _constant(node: ir.Node, index: int) -> np.ndarray | None:
    value = _input(node, index)
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _is_computed(node: ir.Node, index: int) -> bool:
    value = _input(node, index)
    return value is not None and value.const_value is None


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _rank(node: ir.Node, index: int) -> int | None:
    value = _input(node, index)
    return None if value is None or value.shape is None else len(value.shape)


def _is_open(node: ir.Node, index: int, axis: int) -> bool:
    value = _input(node, index)
    return value is None or value.shape is None or not isinstance(value.shape[axis], int)


def _attributes(node: ir.Node) -> str | None:
    for name, right in _ONLY.get(node.op_type, {}).items():
        value = attribute(node, name)
        if value is not None and value not in right:
            return f"{name}={value} is computed wrongly"
    return None


def _small_types(node: ir.Node) -> str | None:
    for value in node.outputs:
        if value.dtype in _SMALL_TYPES:
            return f"rounding to {value.dtype.numpy().name} is computed wrongly"
    if node.op_type in ("Cast", "DequantizeLinear"):
        return None
    small = [v.dtype for v in node.inputs if v is not None and v.dtype in _SMALL_TYPES]
    return f"{small[0].numpy().name} is only converted" if small else None


@_rule("Attention")
def _attention(node: ir.Node) -> str | None:
    if _input(node, 4) is not None and attribute(node, "is_causal"):
        return "a causal mask with a past is aligned wrongly"
    if any(_rank(node, index) == 4 and _is_open(node, index, 1) for index in (0, 1)):
        return Refusal("a dynamic number of heads", "open-shape")
    return None


@_rule("AveragePool", "LpPool", "MaxPool")
def _pooling(node: ir.Node) -> str | None:
    dilated = any(step != 1 for step in attribute(node, "dilations") or ())
    kernel = attribute(node, "kernel_shape")
    ends = (attribute(node, "pads") or [0] * 2 * len(kernel))[len(kernel) :]
    strides = attribute(node, "strides") or [1] * len(kernel)
    overshoots = any(
        end + stride > size for end, stride, size in zip(ends, strides, kernel, strict=True)
    )
    if attribute(node, "ceil_mode") and (
        node.op_type == "LpPool" or dilated or overshoots or attribute(node, "count_include_pad")
    ):
        return "ceil_mode places the last window wrongly"
    return None


@_rule("LRN", "RoiAlign")
def _needs_second_dimension(node: ir.Node) -> str | None:
    return (
        Refusal("a dynamic second dimension", "open-shape")
        if _is_open(node, node.op_type == "RoiAlign", 1)
        else None
    )


@_rule("Range")
def _range(node: ir.Node) -> str | None:
    return "a bound that is not a scalar" if any(_rank(node, index) for index in range(3)) else None


@_rule("Split")
def _split(node: ir.Node) -> str | None:
    if attribute(node, "num_outputs") and _is_open(node, 0, attribute(node, "axis")):
        return Refusal("a dynamic length may not divide evenly", "open-shape")
    return None


@_rule("Cast", "CastLike")
def _cast(node: ir.Node) -> str | None:
    source, (result,) = _input(node, 0), node.outputs
    if source is None or source.dtype != _T.FLOAT:
        return None
    if result.dtype == _T.BOOL:
        return "NaN would become false"
    undone = any(reader.op_type in ("Cast", "CastLike") for reader in result.consumers())
    if result.dtype in (_T.FLOAT16, _T.BFLOAT16) and undone:
        return "a cast to 16 bits and back would not round"
    return None


@_rule("Dropout")
def _dropout(node: ir.Node) -> str | None:
    training = _constant(node, 2)
    return "it may be in training mode" if _is_computed(node, 2) or np.any(training) else None


@_rule("GRU", "LSTM", "RNN")
def _recurrent(node: ir.Node) -> str | None:
    if _input(node, 7) is not None:
        return "peepholes are ignored"
    if attribute(node, "clip") is not None:
        return "clip is applied to other values"
    return None if _input(node, 4) is None else "sequences of several lengths are computed wrongly"


@_rule("Resize", "Upsample")
def _resize(node: ir.Node) -> str | None:
    position = 2 if (node.version or 11) >= 11 else 1
    scales, shape = _constant(node, position), node.inputs[0].shape if node.inputs[0] else None
    if attribute(node, "mode") == "nearest":
        if position == 1 and (scales is None or np.any(scales % 1)):
            return "other neighbours are picked before opset 11"
        if scales is None:
            return None
    if _input(node, 3) is not None:
        return None
    if scales is None or shape is None:
        return "computed scales may leave an axis as it is"
    for axis, scale in zip(attribute(node, "axes") or range(len(shape)), scales, strict=False):
        size = shape[axis]
        if 1 < scale < 2 and not (isinstance(size, int) and int(size * scale) > size):
            return "engines differ on scaling an axis that keeps its length"
    return None


@_rule("Pad")
def _pad(node: ir.Node) -> str | None:
    if not _is_float(node.outputs[0]) and _input(node, 2) is not None:
        fill = _constant(node, 2)
        if fill is None or np.abs(fill.astype(np.float64)).max(initial=0) > 2**24:
            return "its value would pass through float32"
    pads = attribute(node, "pads") if "pads" in node.attributes else _constant(node, 1)
    if pads is None and attribute(node, "mode") == "constant":
        return None if node.outputs[0].dtype == _T.FLOAT else "computed pads may be negative"
    return "negative pads can crash it" if pads is not None and np.any(np.less(pads, 0)) else None


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantize(node: ir.Node) -> str | None:
    if not _is_computed(node, 0) and node.op_type == "DequantizeLinear":
        return None
    if _is_computed(node, 1) or _is_computed(node, 2):
        return "a computed scale or zero point"
    return "blocks of activations" if attribute(node, "block_size") else None


@_rule("DFT")
def _dft(node: ir.Node) -> str | None:
    return None if _input(node, 2) is None else "an axis given as an input is ignored"


@_rule("Tile")
def _tile(node: ir.Node) -> str | None:
    return "computed repeats can leave the result unwritten" if _is_computed(node, 1) else None


@_rule(*(op for op in OPS if op.startswith("Reduce")))
def _reduction(node: ir.Node) -> str | None:
    dtype = node.outputs[0].dtype
    return "integer reductions are fused wrongly" if dtype and dtype.is_integer() else None


@_rule("PRelu")
def _prelu(node: ir.Node) -> str | None:
    slope = _constant(node, 1)
    if slope is None:
        return "a computed slope may be broadcast wrongly"
    if slope.ndim > (_rank(node, 0) or 0):
        return "a slope with more axes than the data would lose them"
    by_channel = slope.ndim == 1 and slope.size > 1 and _rank(node, 0) != 2
    return "a slope for the last axis would be applied to the second" if by_channel else None


def _is_power_of_two(array: np.ndarray | None) -> bool:
    return array is not None and bool(np.all(np.abs(np.frexp(array.astype(np.float64))[0]) == 0.5))


@_rule("Mod", "Range")
def _counts_steps(node: ir.Node) -> str | None:
    if not _is_float(node.outputs[0]):
        return None
    step = _constant(node, len(node.inputs) - 1)
    return None if _is_power_of_two(step) else "the number of fractional steps can be off by one"


@_rule("TopK")
def _top_k(node: ir.Node) -> str | None:
    indices = node.outputs[1]
    return "ties give other indices" if indices.uses() or indices.is_graph_output() else None


@_rule("Conv")
def _conv(node: ir.Node) -> str | None:
    data, result = (value and value.shape for value in (node.inputs[0], node.outputs[0]))
    strided = (attribute(node, "strides") or [1])[-1] > 1
    if strided and data and result and len(data) > 3 and data[1] == 1 and result[-1] == 1:
        return "one channel down to a single column is read wrongly"
    return None


@_rule("ConvInteger")
def _conv_integer(node: ir.Node) -> str | None:
    filters = node.inputs[1].shape if node.inputs[1] else None
    is_short = filters and filters.is_static() and np.prod(filters.numpy()[1:]) <= 256
    return None if is_short else "a long sum would lose digits in float32"


@_rule("ConvTranspose")
def _conv_transpose(node: ir.Node) -> str | None:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if attribute(node, "auto_pad").startswith("SAME") and not (shape and shape.is_static()):
        return Refusal("automatic padding of a dynamic shape is left out", "open-shape")
    return None
