"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.layout import flatten
from onnxifi_backends.torch.ops.table import FLOATS, NUMBERS, OPS, Op, op
from onnxifi_py import DeclinedError

Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _extreme(reduce: Reduction, end: str) -> Reduction:
    """Over no elements it gives the type's other end."""

    def run(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if x.numel():
            return reduce(x, axes, keep)
        floats = {"min": -torch.inf, "max": torch.inf}
        start = floats[end] if x.is_floating_point() else getattr(torch.iinfo(x.dtype), end)
        return x.sum(axes, keep).fill_(start)

    return run


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype.itemsize == 2 else x


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


def _reducing(reduce: Reduction) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        axes: Sequence[int] | None = None,
        *,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return reduce(x[None], [0], False).to(x.dtype)
        chosen = {axis % x.ndim for axis in axes or range(x.ndim)}
        return reduce(x, sorted(chosen), bool(keepdims)).to(x.dtype)

    return run


_REDUCTIONS: dict[str, tuple[Reduction, Any]] = {
    "Sum": (torch.sum, NUMBERS),
    "Prod": (_product, NUMBERS),
    "Max": (_extreme(torch.amax, "min"), NUMBERS),
    "Min": (_extreme(torch.amin, "max"), NUMBERS),
    "Mean": (torch.mean, FLOATS),
    "L1": (lambda x, axes, keep: x.abs().sum(axes, keep), FLOATS),
    "L2": (lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep), FLOATS),
    "SumSquare": (lambda x, axes, keep: _wide(x).square().sum(axes, keep), FLOATS),
    "LogSum": (lambda x, axes, keep: _wide(x).sum(axes, keep).log(), FLOATS),
    "LogSumExp": (lambda x, axes, keep: _wide(x).logsumexp(axes, keep), FLOATS),
}
OPS |= {
    f"Reduce{n}": Op(_reducing(f), types, settings=(1,)) for n, (f, types) in _REDUCTIONS.items()
}
_FIRST = {"select_last_index": (0,)}
OPS["ArgMax"] = Op(
    lambda x, *, axis, keepdims: x.argmax(axis, bool(keepdims)), NUMBERS, only=_FIRST
)
OPS["ArgMin"] = Op(
    lambda x, *, axis, keepdims: x.argmin(axis, bool(keepdims)), NUMBERS, only=_FIRST
)
OPS["GlobalAveragePool"] = Op(lambda x: x.mean([*range(2, x.ndim)], True), FLOATS, any_float=True)
OPS["GlobalMaxPool"] = Op(lambda x: x.amax([*range(2, x.ndim)], True), FLOATS, any_float=True)


@op("CumSum", types=NUMBERS, settings=(1,), only={"exclusive": (0,)})
def _cumulative_sum(x: Tensor, axis: Any, *, reverse: int) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    return (x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)).to(x.dtype)


@op("TopK", types=NUMBERS, settings=(1,), outputs=2, only={"sorted": (1,)})
def _top_k(x: Tensor, k: Any, *, axis: int, largest: int = 1) -> tuple[Tensor, ...]:
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)  # ties go to the lower index
    return tuple(part.narrow(axis, 0, k[0] if isinstance(k, list) else k) for part in ranked)


@op("Softmax", types=FLOATS)
def softmax(x: Tensor, *, axis: int, version: int) -> Tensor:
    return x.softmax(axis) if version >= 13 else flatten(x, axis=axis).softmax(1).reshape(x.shape)


@op("LogSoftmax", types=FLOATS)
def _log_softmax(x: Tensor, *, axis: int, version: int) -> Tensor:
    return (
        x.log_softmax(axis)
        if version >= 13
        else flatten(x, axis=axis).log_softmax(1).reshape(x.shape)
    )


@op("LayerNormalization", types=FLOATS, ignored=("stash_type",))
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    if not all(shape := x.shape[axis:]):
        raise DeclinedError("there is nothing to normalise")
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return nn.layer_norm(x, shape, scale, bias, epsilon)
    scaled = nn.layer_norm(x, shape, eps=epsilon) * scale.expand_as(x)
    return scaled if bias is None else scaled + bias.expand_as(x)


@op("RMSNormalization", types=FLOATS, ignored=("stash_type",))
def _rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> Tensor:
    return nn.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale.expand_as(x)


@op(
    "BatchNormalization",
    types=FLOATS,
    only={"training_mode": (0,), "spatial": (1,)},
    ignored=("momentum",),
)
def _batch_norm(x: Tensor, *operands: Tensor, epsilon: float) -> Tensor:
    scale, bias, mean, variance = (operand.to(x.dtype) for operand in operands)
    return nn.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _centred(x: Tensor, groups: int) -> Tensor:
    """PyTorch scales before it subtracts the mean, which loses all digits if that is large."""
    rows = x.reshape(x.shape[0], groups, -1)
    return (rows - rows.mean(-1, keepdim=True)).reshape(x.shape)


@op("InstanceNormalization", types=FLOATS)
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return torch.group_norm(_centred(x, x.shape[1]), x.shape[1], scale, bias, epsilon)


def _why_not_group_norm(node: ir.Node) -> str | None:
    return "its form before opset 21 is not implemented" if (node.version or 21) < 21 else None


@op("GroupNormalization", types=FLOATS, ignored=("stash_type",), why_not=_why_not_group_norm)
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    scale, bias = (each.expand(x.shape[1]) for each in (scale, bias))
    return torch.group_norm(_centred(x, num_groups), num_groups, scale, bias, epsilon)
