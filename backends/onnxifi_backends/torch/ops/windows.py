"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.layout import pad
from onnxifi_backends.torch.ops.table import FLOATS, op
from onnxifi_py import DeclinedError, attribute

Sizes = Sequence[int]


def _window(
    x: Tensor, kernel: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    """The strides, dilations, and padding before and after, with the defaults filled in."""
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        totals = [
            max((size - 1) // stride * stride + (width - 1) * step + 1 - size, 0)
            for size, width, stride, step in zip(
                x.shape[2:], kernel, strides, dilations, strict=True
            )
        ]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        pads = before + [total - first for total, first in zip(totals, before, strict=True)]
    elif auto_pad == "VALID" or not pads:
        pads = [0] * 2 * rank
    return strides, dilations, list(pads[:rank]), list(pads[rank:])


def _require_room(x: Tensor, kernel: Sizes, dilations: Sizes, before: Sizes, after: Sizes) -> None:
    for size, width, step, *pads in zip(x.shape[2:], kernel, dilations, before, after, strict=True):
        if size + sum(pads) <= (width - 1) * step:
            raise DeclinedError("the window is larger than the input")


def _padded(x: Tensor, before: Sizes, after: Sizes, fill: float = 0) -> Tensor:
    return pad(x, [*before, *after], fill, range(2, x.ndim))


def _why_not_window(node: ir.Node) -> str | None:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if shape is not None and len(shape) > 5:
        return "it has over three spatial axes"
    if attribute(node, "auto_pad").startswith("SAME") and {
        *(attribute(node, "dilations") or [1])
    } != {1}:
        return "engines disagree on automatic padding with dilations"
    if attribute(node, "ceil_mode"):
        kernel = attribute(node, "kernel_shape")
        pads = list(attribute(node, "pads") or [0] * 2 * len(kernel))
        even = _is_native(kernel, pads[: len(kernel)], pads[len(kernel) :])
        if (
            not even
            or attribute(node, "auto_pad") != "NOTSET"
            or attribute(node, "count_include_pad")
        ):
            return "ceil_mode would place the last window differently"
    return None


def _is_native(kernel: Sizes, before: Sizes, after: Sizes) -> bool:
    """Whether PyTorch's pooling takes this padding itself."""
    return before == after and all(2 * p <= k for p, k in zip(before, kernel, strict=True))


_WINDOW: dict[str, Any] = {"types": FLOATS, "why_not": _why_not_window}


@op("Conv", narrowed=(0, 1, 2), ignored=("kernel_shape",), **_WINDOW)
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    strides, dilations, before, after = _window(x, w.shape[2:], strides, dilations, pads, auto_pad)
    if before != after:
        x, before = _padded(x, before, after), [0] * len(before)
    return getattr(nn, f"conv{len(before)}d")(x, w, bias, strides, before, dilations, group)


@op(
    "ConvTranspose",
    narrowed=(0, 1, 2),
    only={"auto_pad": ("NOTSET", "VALID")},
    ignored=("kernel_shape",),
    **_WINDOW,
)
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
) -> Tensor:
    strides, dilations, before, after = _window(x, w.shape[2:], strides, dilations, pads, auto_pad)
    spread = getattr(nn, f"conv_transpose{len(before)}d")
    y = spread(x, w, bias, strides, 0, output_padding or 0, group, dilations)
    crop = (
        slice(first, size - last)
        for first, last, size in zip(before, after, y.shape[2:], strict=True)
    )
    if not (cropped := y[(..., *crop)]).numel():
        raise DeclinedError("the padding leaves no result")
    return cropped


@op("MaxPool", any_float=True, ignored=("storage_order",), **_WINDOW)
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
) -> Tensor:
    strides, dilations, before, after = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    _require_room(x, kernel_shape, dilations, before, after)
    if not _is_native(kernel_shape, before, after):
        x, before = _padded(x, before, after, -torch.inf), [0] * len(before)
    pool = getattr(nn, f"max_pool{len(before)}d")
    return pool(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


@op("AveragePool", only={"dilations": [(1,) * rank for rank in (1, 2, 3)]}, **_WINDOW)
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str,
    strides: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    strides, steps, before, after = _window(x, kernel_shape, strides, (), pads, auto_pad)
    _require_room(x, kernel_shape, steps, before, after)
    pool, dtype = getattr(nn, f"avg_pool{len(before)}d"), x.dtype
    x = x.float() if dtype.itemsize == 2 and x.ndim == 5 else x  # the processor has no such kernel
    if _is_native(kernel_shape, before, after) and all(map(int.__ge__, x.shape[2:], kernel_shape)):
        return pool(x, kernel_shape, strides, before, bool(ceil_mode), bool(count_include_pad)).to(
            dtype
        )
    if ceil_mode:
        raise DeclinedError("an input smaller than the window would get one window too many")
    means, shares = (
        pool(_padded(each, before, after), kernel_shape, strides, 0, bool(ceil_mode))
        for each in (x, torch.ones_like(x[:1, :1]))
    )
    return (means if count_include_pad else means / shares).to(dtype)
