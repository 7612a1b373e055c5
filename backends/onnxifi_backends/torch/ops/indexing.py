"""Ops that pick elements by position.

An index out of range would kill a CUDA context, so each is clamped, and reported in a flag.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as nn
from torch import Tensor

from onnxifi_backends.torch.ops.table import FLOATS, op
from onnxifi_py import attribute


def _in_range(indices: Tensor, length: int) -> tuple[Tensor, Tensor]:
    if not length and indices.numel():
        raise IndexError("an empty axis has no elements to pick")
    safe = indices.long().clamp(-length, length - 1)
    return safe.remainder(length or 1), (safe != indices).any()


@op("Gather", checks_indices=True, any_float=True)
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    axis %= x.ndim
    safe, flag = _in_range(indices, x.shape[axis])
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    return x.index_select(axis, safe.reshape(-1)).reshape(shape), flag


@op("GatherElements", checks_indices=True, any_float=True)
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> tuple[Tensor, Tensor]:
    safe, flag = _in_range(indices, x.shape[axis])
    return x.gather(axis, safe), flag


@op("GatherND", checks_indices=True, any_float=True, only={"batch_dims": (0,)})
def _gather_nd(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    safe, flags = zip(*map(_in_range, indices.unbind(-1), x.shape), strict=True)
    rows = x[tuple(each.reshape(-1) for each in safe)]
    return rows.reshape((*indices.shape[:-1], *rows.shape[1:])), torch.stack(flags).any()


# Where each position of the result lies in the input, from the scale and the two lengths.
_COORDINATES: dict[str, Callable[[Tensor, Tensor, int, int], Tensor]] = {
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda at, scale, old, new: (
        at * (old - 1) / scale.new_full((), max(new - 1, 1))
    ),
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    # onnxruntime takes a position within 1e-6 of halfway for a tie.
    "round_prefer_floor": lambda at: at.floor() + (at - at.floor() - 0.5 > 1e-6),
    "round_prefer_ceil": lambda at: at.floor() + (at - at.floor() - 0.5 >= -1e-6),
}


def _why_not_resize(node: ir.Node) -> str | None:
    if (node.version or 11) < 11:
        return "its form before opset 11 is not implemented"
    blends = attribute(node, "mode") != "nearest" and node.outputs[0].dtype not in FLOATS
    return "integers are blended differently" if blends else None


@op(
    "Resize",
    settings=(2, 3),
    only={
        "mode": ("nearest", "linear"),
        "coordinate_transformation_mode": _COORDINATES,
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
    },
    ignored=("cubic_coeff_a", "exclude_outside", "extrapolation_value"),
    why_not=_why_not_resize,
    any_float=True,
)
def _resize(
    x: Tensor,
    roi: object = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    axes: Sequence[int] | None = None,
) -> Tensor:
    repeats = (mode, coordinate_transformation_mode, nearest_mode) == (
        "nearest",
        "asymmetric",
        "floor",
    )
    doubles = scales and not axes and scales[:2] == [1, 1] and set(scales) <= {1, 2, 4, 8, 16}
    if repeats and scales and doubles and x.ndim == 4 and x.is_floating_point() and x.numel():
        return nn.interpolate(x, scale_factor=scales[2:])
    lengths = [x.shape[axis] for axis in axes or range(x.ndim)]
    if (
        scales
        and [int(np.float32(s) * np.float32(n)) for s, n in zip(scales, lengths, strict=True)]
        == lengths
    ):
        return x  # as on onnxruntime
    for index, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        scale = np.float32(scales[index] if scales else (sizes or ())[index] / (old or 1))
        new = sizes[index] if sizes else int(scale * np.float32(old))
        if scale == 1:
            continue
        at = torch.arange(new, dtype=torch.float32, device=x.device)
        # The divisor is a tensor, since a GPU would multiply by a number's reciprocal.
        at = _COORDINATES[coordinate_transformation_mode](
            at, at.new_full((), float(scale)), old, new
        )
        if mode == "nearest":
            x = x.index_select(axis, _NEAREST[nearest_mode](at).long().clamp(0, old - 1))
        else:
            at = at.clamp(0, old - 1)
            low, high = (x.index_select(axis, ends.long()) for ends in (at.floor(), at.ceil()))
            share = at.frac().to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            x = low * (1 - share) + high * share
    return x
