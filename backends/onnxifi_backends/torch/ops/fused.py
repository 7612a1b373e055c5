"""Functions that stand for a group of nodes, or for one whose operands are known."""

from __future__ import annotations

import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.elementwise import clip
from onnxifi_backends.torch.ops.products import fitted
from onnxifi_backends.torch.ops.quantized import along
from onnxifi_backends.torch.ops.reductions import softmax
from onnxifi_backends.torch.ops.table import Op

# For nodes whose later operands are all constant scalars.
WITH_NUMBERS = {
    "Clip": Op(clip, settings=(1, 2), any_float=True),
    "Gather": Op(lambda x, index, *, axis: x.select(axis, index), settings=(1,), any_float=True),
    "Pow": Op(torch.pow, settings=(1,)),
}
LINEAR = Op(lambda x, w, bias: nn.linear(x, w.mT, bias), narrowed=(0, 1, 2))
CHANNELS_LAST = Op(lambda w: w.contiguous(memory_format=torch.channels_last))


def _fitted_mask(mask: Tensor, *, narrow: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Also the rows that it shuts altogether, where Softmax gives NaN and the fused kernel zeros."""
    dtype = narrow if narrow and mask.dtype == torch.float32 else mask.dtype
    return fitted(mask, dtype), torch.atleast_1d(mask).isneginf().all(-1, keepdim=True)


def _attention(
    q: Tensor,
    turned_k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    shut: Tensor | None = None,
    *,
    scale: float,
    nan_is_zero: bool,
    axis: int,
    version: int,
) -> Tensor:
    shape = *q.shape[:-1], turned_k.shape[-1]
    fits = mask is None or (
        mask.ndim <= 4
        and all(a in (1, b) for a, b in zip(mask.shape[::-1], shape[::-1], strict=False))
    )
    alike = (
        q.ndim == turned_k.ndim == v.ndim == 4 and q.shape[:2] == turned_k.shape[:2] == v.shape[:2]
    )
    loses_nan = q.is_cpu and shape[-1] < 16  # the processor's kernel gives zeros for so few keys
    if fits and alike and axis in (-1, 3) and scale > 0 and not loses_nan:
        # The fused kernels want each head's features side by side.
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, turned_k.mT, v))
        if mask is not None:  # the kernel broadcasts the other axes, and would copy expanded ones
            mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, shape[-1])
        y = nn.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return y if shut is None or nan_is_zero else y.masked_fill(shut, torch.nan)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ turned_k.to(wide) * scale
    weights = softmax(scores if mask is None else scores + mask, axis=axis, version=version)
    return (weights.nan_to_num(0) if nan_is_zero else weights).to(v.dtype) @ v


FITTED_MASK = Op(_fitted_mask)
ATTENTION = Op(_attention, narrowed=(0, 1, 2), any_float=True)


def _by_columns(b: Tensor, *, transposed: bool) -> Tensor:
    """The layout that FP8 products need of their second operand."""
    return b if b.ndim < 2 else (b if transposed else b.mT).contiguous().mT


def _fp8_product(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    *,
    a_axis: int,
    b_axis: int,
    dtype: torch.dtype,
) -> Tensor:
    a_scale, b_scale = along(a_scale.float(), a, a_axis), along(b_scale.float(), b, b_axis)
    if (
        b.ndim != 2
        or b.shape[0] % 16
        or b.shape[1] % 16
        or a_scale.ndim
        or b_scale.ndim > 1
        or not a.numel()
    ):
        y = (a.float() * a_scale) @ (b.float() * b_scale)
    else:
        rows, by_column = a.reshape(-1, a.shape[-1]).contiguous(), b_scale.ndim == 1
        one = torch.ones_like(a_scale) if by_column else b_scale
        y = torch._scaled_mm(rows, b, a_scale, one, out_dtype=torch.float32 if by_column else dtype)
        y = (y * b_scale if by_column else y).reshape(*a.shape[:-1], b.shape[1])
    return (y if bias is None else y + bias.to(y.dtype)).to(dtype)


BY_COLUMNS = Op(_by_columns)
FP8_PRODUCT = Op(_fp8_product)
