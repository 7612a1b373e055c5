"""Convolutions, pools and Resize in the forms that devices have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    OPEN,
    Rewrites,
    along,
    number,
    operands,
    require,
    reshaped,
    settings,
    sizes,
    stored,
)

REWRITES = Rewrites()
_OF_ONE_ROW = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


@REWRITES.add("conv-1d", "Conv ConvTranspose AveragePool MaxPool", ["Reshape", "Squeeze"])
def _of_one_row(node: ir.Node, tape: Tape, op: str) -> Any:
    """As a picture of one row."""
    own, inputs = settings(node), operands(node)
    require(len(sizes(inputs[0])) == 3 and "output_shape" not in own)
    own |= {name: [first, *own[name]] for name, first in _OF_ONE_ROW.items() if name in own}
    own |= {"pads": [0, own["pads"][0], 0, own["pads"][1]]} if "pads" in own else {}
    if op == "Squeeze":
        rows = (along(tape, "Unsqueeze", value, [2]) for value in inputs[:2])
        return along(tape, op, tape(node.op_type, *rows, *inputs[2:], **own), [2])
    shapes = [sizes(value) for value in inputs[:2]]
    rows = (reshaped(tape, x, [n, c, 1, w]) for x, (n, c, w) in zip(inputs, shapes, strict=False))
    return reshaped(tape, tape(node.op_type, *rows, *inputs[2:], **own), sizes(node.outputs[0]))


@REWRITES.add("pool-padding", "AveragePool")
def _padded_pool(node: ir.Node, tape: Tape) -> Any:
    """Pad with zeros, pool, and make up for those that should not have counted."""
    before, after = (np.array(sizes(value)[2:]) for value in (node.inputs[0], node.outputs[0]))
    kernel, rank = np.array(attribute(node, "kernel_shape")), len(before)
    strides = np.array(attribute(node, "strides") or [1] * rank)
    pads = np.array(attribute(node, "pads") or [0] * 2 * rank).reshape(2, rank)
    require(OPEN not in (*before, *after) and tape.opset >= 11 and number(node, 1))
    require(
        attribute(node, "auto_pad") == "NOTSET" and {*(attribute(node, "dilations") or [1])} == {1}
    )
    require(pads.any() or attribute(node, "ceil_mode"))
    require(((after - 1) * strides < before + pads[0]).all())  # engines differ on other windows
    beyond = np.maximum((after - 1) * strides + kernel - before - pads[0], 0)
    x: Any = node.inputs[0]
    if pads[0].any() or beyond.any():
        x = tape("Pad", x, np.array([0, 0, *pads[0], 0, 0, *beyond]))
    y = tape("AveragePool", x, kernel_shape=kernel.tolist(), strides=strides.tolist())
    counted = pads if attribute(node, "count_include_pad") else 0 * pads
    shares = []
    for axis in range(rank):
        starts = np.arange(after[axis]) * strides[axis] - pads[0, axis]
        ends = np.minimum(starts + kernel[axis], before[axis] + counted[1, axis])
        shares.append((ends - np.maximum(starts, -counted[0, axis])) / kernel[axis])
    share = functools.reduce(np.multiply.outer, shares)
    return y if (share == 1).all() else tape("Mul", y, number(node, 1 / share))


@REWRITES.add("nearest-resize", "Resize")
def _nearest(node: ir.Node, tape: Tape) -> Any:
    """As a Gather on each axis. Positions are float32, as in onnxruntime, since ties decide."""
    before, after = sizes(node.inputs[0]), sizes(node.outputs[0])
    mode, last = attribute(node, "coordinate_transformation_mode"), operands(node)[-1]
    require(attribute(node, "mode") == "nearest" and mode in ("asymmetric", "half_pixel"))
    require(attribute(node, "keep_aspect_ratio_policy") in (None, "stretch"))
    require(OPEN not in before[1:] + after[1:] and not attribute(node, "axes"))
    given = stored(last)
    scales = given if given.dtype.kind == "f" else np.divide(after, before, dtype=np.float32)
    require(len(scales) == len(before) and scales[0] == 1 and before[0] == after[0])
    result, shift = str(operands(node)[0].name), np.float32(0.5 if mode == "half_pixel" else 0)
    for axis in np.flatnonzero(scales != 1).tolist():
        require(before[axis] != after[axis])  # where onnxruntime may ignore the scale
        places = (np.arange(after[axis], dtype=np.float32) + shift) / scales[axis] - shift
        chosen = _ROUNDINGS[attribute(node, "nearest_mode")](places).clip(0, before[axis] - 1)
        result = tape("Gather", result, chosen.astype(np.int32), axis=axis)
    return result
