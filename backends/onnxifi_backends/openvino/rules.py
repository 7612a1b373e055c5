"""The nodes that OpenVINO accepts and then gets wrong, or dies on."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxifi_backends.openvino.convert import TYPES
from onnxifi_backends.openvino.integers import why_inexact
from onnxifi_py import attribute

# What its ONNX reader converts, less control flow (Session offloads the bodies instead), sequences,
# and random ops (which would draw other numbers from the same seed).
OPS = frozenset(
    """Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil
    Celu CenterCropPad Clip Col2Im Compress Concat Constant ConstantOfShape Conv ConvInteger
    ConvTranspose Cos Cosh CumSum DFT DeformConv DepthToSpace DequantizeLinear Div Dropout
    DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish
    Hardmax Identity InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul MatMulInteger Max MaxPool Mean
    MeanVarianceNormalization Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu
    Pad Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN Range Reciprocal ReduceL1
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
_T = ir.DataType
Rule = Callable[[ir.Node], str | None]
_RULES: dict[str, list[Rule]] = {}


def why_not(node: ir.Node) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value is None or not value.name:
            continue
        if not isinstance(value.type, ir.TensorType):
            return "a value that is not a tensor" if value.type else "a value of unknown type"
        if value.dtype not in TYPES:
            name = value.type.dtype.numpy().name.replace("object", "string")
            return f"{name} is not computed as such"
    reasons = (rule(node) for rule in (*_RULES.get(node.op_type, ()), why_inexact))
    return next(filter(None, reasons), None)


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op in ops:
            _RULES.setdefault(op, []).append(rule)
        return rule

    return register
