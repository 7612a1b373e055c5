"""Ops that make, measure and rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.table import (
    FP8,
    INTEGERS,
    OPS,
    PLAIN,
    Op,
    constant,
    has_operand,
    op,
)
from onnxifi_py import DeclinedError

Sizes = Sequence[int]
_MOVES: dict[str, Any] = {"any_float": True}
_VIEWS: dict[str, Any] = {"any_float": True, "types": PLAIN | FP8}

OPS["Identity"] = Op(lambda x: x, **_VIEWS)
OPS["Concat"] = Op(lambda *parts, axis: torch.cat(parts, axis), **_MOVES)
OPS["Tile"] = Op(lambda x, repeats: x.repeat(repeats), settings=(1,), **_MOVES)
OPS["Expand"] = Op(
    lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)), settings=(1,), **_MOVES
)
OPS["Trilu"] = Op(
    lambda x, k=0, *, upper: (x.triu if upper else x.tril)(_one(k)), settings=(1,), **_MOVES
)


def _one(setting: Any) -> Any:
    """Exporters often give a scalar as a list of one."""
    return setting[0] if isinstance(setting, list) else setting


def _why_not_dropout(node: ir.Node) -> str | None:
    training = has_operand(node, 2) and (constant(node, 2) is None or constant(node, 2).any())
    return "it may be in training mode" if training else None


OPS["Dropout"] = Op(lambda x, *_: x, ignored=("ratio", "seed"), why_not=_why_not_dropout, **_MOVES)


@op("Shape", reads_only_shape=True, types=PLAIN | FP8)
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.from_numpy(np.array(x.shape[start:end], np.int64))


@op("Size", reads_only_shape=True, types=PLAIN | FP8)
def _size(x: Tensor) -> Tensor:
    return torch.from_numpy(np.array(x.numel(), np.int64))


@op("ConstantOfShape", settings=(0,))
def _filled(shape: Sizes, *, value: Any = None, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(
        shape, 0 if value is None else value.numpy().item(), dtype=dtype, device=device
    )


@op("Range", types=INTEGERS, settings=(0, 1, 2), ignored=("stash_type",))
def _range(
    start: int, limit: int, delta: int, *, dtype: torch.dtype, device: torch.device
) -> Tensor:
    steps = range(_one(start), _one(limit), _one(delta))
    stop = steps.stop if steps else steps.start
    return torch.arange(steps.start, stop, steps.step, dtype=dtype, device=device)


@op("Reshape", settings=(1,), **_VIEWS)
def _reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if 0 in shape and not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@op("Flatten", **_VIEWS)
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Transpose", **_VIEWS)
def _transpose(x: Tensor, *, perm: Sizes | None = None) -> Tensor:
    return x.permute(perm or tuple(reversed(range(x.ndim))))


@op("Squeeze", settings=(1,), **_VIEWS)
def _squeeze(x: Tensor, axes: Sizes | int | None = None) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    if axes and any(x.shape[axis] != 1 for axis in axes):
        raise ValueError("only an axis of length 1 can be squeezed")
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


@op("Unsqueeze", settings=(1,), **_VIEWS)
def _unsqueeze(x: Tensor, axes: Sizes | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted([axis % (x.ndim + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@op("Split", settings=(1,), outputs=None, ignored=("num_outputs",), **_MOVES)
def _split(x: Tensor, split: Sizes | None = None, *, axis: int, count: int) -> tuple[Tensor, ...]:
    length = x.shape[axis]
    part = -(-length // count)
    return tuple(x.split(list(split or [part] * (count - 1) + [length - part * (count - 1)]), axis))


@op("Slice", settings=(1, 2, 3, 4), **_MOVES)
def _slice(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Tensor:
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = (axes[index] if axes else index) % x.ndim, steps[index] if steps else 1
        length = x.shape[axis]
        if step < 0 and end in (2**31 - 1, 2**63 - 1):  # onnxruntime reads this as "to the end"
            end = -length - 1
        picked = range(length)[max(start, -length) : end : step]
        if step < 0:
            x, picked = (
                x.flip(axis),
                range(length - 1 - picked.start, length - 1 - picked.stop, -step),
            )
        x = x[
            (*[slice(None)] * axis, slice(picked.start, picked.stop, min(picked.step, length + 1)))
        ]
    return x


@op("Pad", settings=(1, 2, 3))
def pad(
    x: Tensor, pads: Sizes, value: Any = None, axes: Sizes | None = None, *, mode: str = "constant"
) -> Tensor:
    sides = {a % x.ndim: pads[n :: len(pads) // 2] for n, a in enumerate(axes or range(x.ndim))}
    if mode == "constant":
        widths = [width for axis in reversed(range(x.ndim)) for width in sides.get(axis, (0, 0))]
        if (
            min(widths, default=0) < 0 < max(widths)
        ):  # a crop may reach into the other side's padding
            grown = pad(x, [max(width, 0) for width in pads], value, axes)
            return nn.pad(grown, [min(width, 0) for width in widths])
        fill = _one(value or 0)
        if fill and not x.is_floating_point():  # PyTorch would pass the number through a float
            return nn.pad(x, widths).masked_fill(
                ~nn.pad(torch.ones_like(x, dtype=torch.bool), widths), fill
            )
        return nn.pad(x, widths, value=fill)
    for axis, (before, after) in sides.items():
        if before or after:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
            length, period = x.shape[axis], max(2 * x.shape[axis] - 2, 1)
            at = torch.arange(-max(before, 0), length + max(after, 0), device=x.device)
            if mode == "reflect" and max(before, after) >= length:
                raise DeclinedError("engines differ on a reflection that is longer than the axis")
            if mode == "reflect":
                at = torch.minimum(at % period, -at % period)
            x = x.index_select(axis, at % length if mode == "wrap" else at.clamp(0, length - 1))
    return x


@op("DepthToSpace", **_MOVES)
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return nn.pixel_shuffle(x, blocksize)


@op("SpaceToDepth", **_MOVES)
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = nn.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y
