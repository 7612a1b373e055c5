"""Where a run must look for special data: a NaN, an infinity or a huge number.

PyTorch's arithmetic passes those on as IEEE 754 says. But engines differ in the order of a sum,
and in what pooling, ranking and rounding to integers make of a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from onnxifi_backends.torch.ops import OPS, Op, fused
from onnxifi_backends.torch.ops.table import FLOATS
from onnxifi_backends.torch.region import Call
from onnxifi_py import Subgraph

_ORDINARY = 2.0**36


def _ops(names: str) -> set[Op]:
    found = {OPS[name] for name in names.split()}
    return found | {fused.WITH_NUMBERS[n] for n in names.split() if n in fused.WITH_NUMBERS}


_MAKE = _ops(
    "Acos Acosh Asin Atanh Cosh Div Exp Log Mod Pow Reciprocal ReduceLogSum ReduceProd Sinh Sqrt"
)
_DIFFER = _ops(
    """ArgMax ArgMin Cast Clip Conv ConvTranspose Gelu GlobalMaxPool HardSwish LogSoftmax Max MaxPool
    Min Mish QuantizeLinear ReduceLogSumExp ReduceMax ReduceMin Resize Softmax ThresholdedRelu TopK
    GroupNormalization InstanceNormalization LayerNormalization RMSNormalization ReduceL2
    com.microsoft::Gelu"""
) | {fused.ATTENTION}
_OVERFLOW_EARLY = _ops("Cosh ReduceProd Sinh")
_CARRY_MASKS = _ops(
    "Add Cast Concat Expand Gather Identity Max Reshape Slice Squeeze Tile Transpose Unsqueeze Where"
)
_END_MASKS = _ops("Equal Greater GreaterOrEqual Less LessOrEqual Shape Softmax") | {
    fused.FITTED_MASK
}
# On an empty tensor these fail, or accept what onnxruntime refuses.
NEED_ELEMENTS = _ops(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization MaxPool Pad Resize SpaceToDepth"""
)


def watched(subgraph: Subgraph, calls: Sequence[Call]) -> dict[str, bool]:
    """The values to look at, each with whether it is an attention mask, which may be very negative."""
    not_masks: set[str] = set()
    for call in reversed(calls):
        carries = call.op in _CARRY_MASKS and not_masks.isdisjoint(call.outputs)
        if not (carries or call.op in _END_MASKS):
            not_masks.update(call.inputs[:3] if call.op is fused.ATTENTION else call.inputs)
    found = [name for name in subgraph.inputs if subgraph.element_type(name) in FLOATS]
    stored = {
        t.name: t for t in subgraph.skeleton.graph.initializer if t.name not in subgraph.weights
    }
    numbers = {n: onnx.numpy_helper.to_array(t) for n, t in stored.items() if t.data_type in FLOATS}
    infinite = {
        name for name, array in numbers.items() if not np.all(np.abs(array.astype(float)) < 1e30)
    }
    doubtful = infinite & not_masks
    has_no_weight = any(np.isneginf(array.astype(float)).any() for array in numbers.values())
    may_shut_rows = has_no_weight or not not_masks.issuperset(found)  # whose Softmax is then NaN
    for call in calls:
        operands = [name for name in call.inputs if name in doubtful]
        keeps_floats = call.op is OPS["Cast"] and subgraph.element_type(call.outputs[0]) in FLOATS
        if call.op in _DIFFER and not keeps_floats:
            found += (name for name in operands if name not in stored)
            operands = []
        is_softmax = call.op in (OPS["Softmax"], fused.ATTENTION)
        if call.op in _OVERFLOW_EARLY:
            found += call.outputs
        elif operands or _may_make(call, numbers) or (is_softmax and may_shut_rows):
            doubtful.update(n for n in call.outputs if subgraph.element_type(n) in FLOATS)
    return {name: name not in not_masks for name in found}


def _may_make(call: Call, numbers: dict[str, np.ndarray]) -> bool:
    if call.op not in _MAKE:
        return False
    second = numbers.get(call.inputs[-1]) if len(call.inputs) == 2 else None
    if second is not None and call.op in _ops("Pow"):
        return bool(np.any((second % 1 != 0) | (second < 0)))
    return second is None or not second.all()


def is_special(x: Tensor, *, is_mask: bool) -> Tensor:
    if not (x.numel() and x.is_floating_point()):
        return x.new_zeros((), dtype=torch.bool)
    low, high = torch.aminmax(x)
    size = high if is_mask else torch.maximum(high, -low)
    return ~(size <= min(_ORDINARY, torch.finfo(x.dtype).max / 4))
