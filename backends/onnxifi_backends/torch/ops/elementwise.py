"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.table import FLOATS, FP8, INTEGERS, NUMBERS, OPS, PLAIN, Op, op
from onnxifi_py import attribute

_BOOL = {ir.DataType.BOOL}
_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Round Sin Sinh Sqrt Tan IsNaN"
OPS |= {name: Op(getattr(torch, name.lower()), FLOATS) for name in _SAME_NAME.split()}
OPS |= {
    name: Op(getattr(torch, name.lower()), NUMBERS, any_float=True)
    for name in "Abs Add Neg Relu".split()
}
OPS |= {
    name: Op(getattr(torch, name.lower()), FLOATS, any_float=True) for name in ("Sigmoid", "Tanh")
}
OPS |= {
    name: Op(getattr(torch, f"logical_{name.lower()}"), _BOOL) for name in "And Not Or Xor".split()
}
OPS |= {
    f"Bitwise{n}": Op(getattr(torch, f"bitwise_{n.lower()}"), INTEGERS)
    for n in "And Not Or Xor".split()
}
OPS |= {
    "Mul": Op(torch.mul, NUMBERS),
    "Sub": Op(torch.sub, NUMBERS),
    "Equal": Op(torch.eq),
    "Greater": Op(torch.gt),
    "GreaterOrEqual": Op(torch.ge),
    "Less": Op(torch.lt),
    "LessOrEqual": Op(torch.le),
    "Where": Op(torch.where),
    "Max": Op(lambda *operands: reduce(torch.maximum, operands), NUMBERS),
    "Min": Op(lambda *operands: reduce(torch.minimum, operands), NUMBERS),
    "Sum": Op(lambda *operands: reduce(torch.add, operands), FLOATS, any_float=True),
    "Mean": Op(lambda *operands: reduce(torch.add, operands) / len(operands), FLOATS),
    "Pow": Op(lambda x, y: torch.pow(x, y).to(x.dtype), FLOATS),
    "Sign": Op(lambda x: torch.where(x == x, x.sign(), x), NUMBERS),
    "Elu": Op(lambda x, *, alpha: nn.elu(x, alpha), FLOATS),
    "Celu": Op(lambda x, *, alpha: nn.celu(x, alpha), FLOATS),
    "Selu": Op(lambda x, *, alpha, gamma: gamma * nn.elu(x, alpha), FLOATS),
    "Gelu": Op(
        lambda x, *, approximate: nn.gelu(x, approximate=approximate), FLOATS, any_float=True
    ),
    "HardSigmoid": Op(lambda x, *, alpha, beta: (x * alpha + beta).clamp(0, 1), FLOATS),
    "HardSwish": Op(lambda x: nn.hardswish(x), FLOATS, any_float=True),
    "LeakyRelu": Op(lambda x, *, alpha: nn.leaky_relu(x, alpha), FLOATS, any_float=True),
    "Mish": Op(lambda x: nn.mish(x), FLOATS),
    "PRelu": Op(lambda x, slope: torch.where(x < 0, x * slope, x), NUMBERS),
    "Softplus": Op(lambda x: nn.softplus(x, threshold=40), FLOATS),
    "Softsign": Op(lambda x: nn.softsign(x), FLOATS),
    "ThresholdedRelu": Op(lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0), FLOATS),
    "Swish": Op(lambda x, *, alpha: x * torch.sigmoid(alpha * x), FLOATS),
    "com.microsoft::Gelu": Op(lambda x: nn.gelu(x), FLOATS, any_float=True),
    "com.microsoft::QuickGelu": Op(lambda x, *, alpha=1.702: x * torch.sigmoid(alpha * x), FLOATS),
}


@op("Div", types=NUMBERS)
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@op("Mod", types=NUMBERS)
def _modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Clip", types=NUMBERS)
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):  # which may have a rank of 1
        min, max = (None if bound is None else bound.reshape(()) for bound in (min, max))
    elif x.is_floating_point():  # old opsets default to float32's range
        largest = torch.finfo(x.dtype).max
        min, max = (b if b is None or abs(b) <= largest else b * torch.inf for b in (min, max))
    return x if min is None and max is None else x.clamp(min, max)


@op("IsInf", types=FLOATS)
def _is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def why_not_rounded(node: ir.Node) -> str | None:
    source, result = node.inputs[0], node.outputs[0]
    if result.dtype in FP8 and attribute(node, "saturate") == 0:
        return "overflow without saturation differs between PyTorch's releases"
    twice = source is not None and source.dtype == ir.DataType.DOUBLE
    return "float64 would be rounded twice" if twice and result.dtype in FP8 else None


def cast(x: Tensor, like: object = None, *, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point and dtype.itemsize == 1:
        largest = torch.finfo(dtype).max
        x = x.float().clamp(-largest, largest)
    return x.to(dtype)


OPS["Cast"] = OPS["CastLike"] = Op(
    cast, PLAIN | FP8, ignored=("to", "saturate", "round_mode"), why_not=why_not_rounded
)
