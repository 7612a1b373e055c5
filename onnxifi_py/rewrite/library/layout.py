"""Ops that only move data, in each other's terms."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    END,
    OPEN,
    Rewrites,
    along,
    number,
    operands,
    optional,
    product,
    require,
    reshaped,
    setting,
    settings,
    sizes,
    sliced,
    stored,
)

REWRITES = Rewrites()
_MOST_PARTS = 16  # of a Concat that stands in for another op
_MOST_STORED = 1 << 22  # elements of a constant that a rewrite makes up


def _element(tape: Tape, x: Any, axis: int, index: int) -> str:
    return sliced(tape, x, axis, index, index + 1 or END)


def _joined(tape: Tape, parts: list[Any], axis: int) -> Any:
    require(len(parts) <= 2 * _MOST_PARTS + 1)
    return tape("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


def _padding(node: ir.Node) -> list[tuple[int, int, int]]:
    """Each axis, with what comes before and after it."""
    pads = setting(node, "pads", 1)
    require(pads and min(pads) >= 0)
    count = len(pads) // 2
    axes = range(count) if optional(node, 3) is None else setting(node, "axes", 3)
    return [*zip(axes, pads[:count], pads[count:], strict=True)]


@REWRITES.add("reflect-pad", "Pad")
def _reflect_pad(node: ir.Node, tape: Tape) -> Any:
    """Single slices, since the devices that lack this mode seldom have a negative step."""
    require((mode := attribute(node, "mode")) in ("reflect", "edge"))
    x, step = operands(node)[0], int(mode == "reflect")
    result = str(x.name)
    for axis, before, after in _padding(node):
        length = None if x.shape is None else x.shape[axis]
        require(not (step and isinstance(length, int) and max(before, after) >= length))
        require(max(before, after) <= _MOST_PARTS)
        head = [_element(tape, result, axis, step * i) for i in range(before, 0, -1)]
        tail = [_element(tape, result, axis, -1 - step * i) for i in range(1, after + 1)]
        result = _joined(tape, [*head, result, *tail], axis)
    return result


@REWRITES.add("constant-pad", "Pad")
def _constant_pad(node: ir.Node, tape: Tape) -> Any:
    result, shape = str(operands(node)[0].name), sizes(node.inputs[0])
    require(attribute(node, "mode") == "constant" and OPEN not in sizes(node.outputs[0]))
    fill = number(node, np.ravel(setting(node, "value", 2) or 0)[0])
    for axis, *widths in _padding(node):
        axis %= len(shape)
        blocks = [[*shape[:axis], width, *shape[axis + 1 :]] for width in widths]
        require(min(shape) > 0 and max(map(math.prod, blocks)) <= _MOST_STORED)
        head, tail = ([np.full(block, fill)] if block[axis] else [] for block in blocks)
        result, shape[axis] = _joined(tape, [*head, result, *tail], axis), shape[axis] + sum(widths)
    return result


@REWRITES.add("split", "Split", ["Split", "Slice"])
def _split(node: ir.Node, tape: Tape, op: str) -> Any:
    """With its sizes spelt out, as opsets before 18 need, or as slices."""
    x, axis, parts = node.inputs[0], attribute(node, "axis") or 0, len(node.outputs)
    if not (lengths := setting(node, "split", 1)):
        require((length := sizes(x)[axis]) != OPEN)
        most = math.ceil(length / parts)
        lengths = [most] * (parts - 1) + [length - most * (parts - 1)]
        require(lengths[-1] > 0)
    if op == "Split":
        require(attribute(node, "num_outputs"))
        return tape.several(op, parts, x, lengths, axis=axis)
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [sliced(tape, x, axis, start, end) for start, end in edges]


@REWRITES.add("scalar-gather", "Gather", ["Squeeze", "Reshape"])
def _scalar_gather(node: ir.Node, tape: Tape, op: str) -> Any:
    (x, indices), axis = operands(node), attribute(node, "axis")
    require(indices.shape == [] or (indices.shape == [1] and op == "Squeeze"))
    part = _element(tape, x, axis, stored(indices).item())
    if op == "Reshape":
        return reshaped(tape, part, sizes(node.outputs[0]))
    return (
        along(tape, op, part, [axis if axis >= 0 else axis % len(sizes(x))])
        if indices.shape == []
        else part
    )


@REWRITES.add("int32-indices", "Gather GatherElements ScatterElements")
def _int32_indices(node: ir.Node, tape: Tape) -> Any:
    """Stored ones also become positive. The host may do the Cast of others."""
    x, indices, *rest = operands(node)
    length = OPEN if x.shape is None else sizes(x)[attribute(node, "axis")]
    require(indices.dtype == ir.DataType.INT64 and length < 2**31)
    if indices.const_value is None:
        with tape.aside():
            narrow: Any = tape("Cast", indices, to=ir.DataType.INT32.value)
    else:
        wide = stored(indices)
        narrow = np.where(wide < 0, wide + max(length, 0), wide).astype(np.int32)
        require(abs(wide).max(initial=0) <= (length if length != OPEN else 2**31 - 1))
    return tape(node.op_type, x, narrow, *rest, **settings(node))


@REWRITES.add("flat-gather", "GatherElements")
def _flat_gather(node: ir.Node, tape: Tape) -> Any:
    """Constant indices as those of the flattened data."""
    (x, indices), axis = operands(node), attribute(node, "axis")
    require(OPEN not in (shape := sizes(x)) and product(shape) < 2**31)
    chosen = stored(indices)
    require(chosen.size and -shape[axis] <= chosen.min() <= chosen.max() < shape[axis])
    places: list[np.ndarray] = [*np.indices(chosen.shape, sparse=True)]
    places[axis] = chosen % shape[axis]
    flat = np.ravel_multi_index(places, shape).astype(np.int32)
    return reshaped(tape, tape("Gather", reshaped(tape, x, [OPEN]), flat.ravel()), chosen.shape)


@REWRITES.add("reshape", "Flatten Squeeze Unsqueeze Identity Expand")
def _as_reshape(node: ir.Node, tape: Tape) -> Any:
    before, after = sizes(node.inputs[0]), sizes(node.outputs[0])
    require(node.op_type != "Expand" or product(before) == product(after) != OPEN)
    return reshaped(tape, node.inputs[0], after)


@REWRITES.add("expand", "Expand", ["Tile", "Mul"])
def _expand(node: ir.Node, tape: Tape, op: str) -> Any:
    x, after = operands(node)[0], sizes(node.outputs[0])
    before = [1] * (len(after) - len(sizes(x))) + sizes(x)
    require(OPEN not in before + after)
    repeats = [new // old for old, new in zip(before, after, strict=True)]
    if op == "Mul":
        require(math.prod(repeats) <= _MOST_STORED)
        return tape(op, x, number(node, np.ones(repeats)))
    return tape(
        op, x if before == sizes(x) else reshaped(tape, x, before), np.array(repeats, np.int64)
    )


@REWRITES.add("expand", "Tile")
def _tile(node: ir.Node, tape: Tape) -> Any:
    result = str(operands(node)[0].name)
    for axis, count in enumerate(stored(node.inputs[1]).tolist()):
        require(0 < count <= _MOST_PARTS)
        result = _joined(tape, [result] * count, axis)
    return result


@REWRITES.add("depth-to-space", "DepthToSpace SpaceToDepth")
def _depth_to_space(node: ir.Node, tape: Tape) -> Any:
    (n, c, h, w), side = sizes(node.inputs[0]), attribute(node, "blocksize")
    is_crd = attribute(node, "mode") == "CRD"
    require(OPEN not in (c, h, w))
    if node.op_type == "SpaceToDepth":
        shape = [n, c, h // side, side, w // side, side]
        order = [0, 1, 3, 5, 2, 4] if is_crd else [0, 3, 5, 1, 2, 4]
    elif is_crd:
        shape, order = [n, c // side**2, side, side, h, w], [0, 1, 4, 2, 5, 3]
    else:
        shape, order = [n, side, side, c // side**2, h, w], [0, 3, 4, 1, 5, 2]
    y = tape("Transpose", reshaped(tape, node.inputs[0], shape), perm=order)
    return reshaped(tape, y, sizes(node.outputs[0]))
