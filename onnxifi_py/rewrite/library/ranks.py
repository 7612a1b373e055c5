"""Ops at another rank, between two Reshapes.

Devices stop at four or five axes, and some have no scalars. The Reshapes at such ranks are set
aside: where two rewritten nodes meet they cancel, and elsewhere the host has the value anyway.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    OPEN,
    Rewrites,
    along,
    operands,
    optional,
    product,
    reduced_axes,
    require,
    reshaped,
    setting,
    settings,
    sizes,
    stored,
)

REWRITES = Rewrites()
_USUAL = 4  # the rank that nearly every device takes
_ELEMENTWISE = """Abs Add And Cast Ceil Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Max Min Mul Neg Not Or Pow Reciprocal Relu Round
Sigmoid Sign Sin Softplus Sqrt Sub Tanh Where"""
_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
Shape = Sequence[int]


def _is_odd(*shapes: Shape) -> bool:
    return any(not 0 < len(shape) <= _USUAL for shape in shapes)


def _as(tape: Tape, x: Any, old: Shape, new: Shape) -> Any:
    if list(old) == list(new):
        return x
    with tape.aside() if _is_odd(old, new) else contextlib.nullcontext():
        return reshaped(tape, x, new)


def _input(tape: Tape, value: ir.Value, shape: Shape) -> Any:
    return _as(tape, value, sizes(value), shape)


def _output(tape: Tape, y: Any, shape: Shape, value: ir.Value) -> Any:
    return _as(tape, y, shape, sizes(value))


def _runs(shape: Shape, roles: Sequence[object], most: int = 1) -> list[list[int]]:
    """Axes that can be one: neighbours in the same role. Merging stops at `most` runs."""
    runs = [[axis] for axis, size in enumerate(shape) if size != 1] or [[0]][: len(shape)]
    index = 1
    while index < len(runs) > most:
        a, b = runs[index - 1][-1], runs[index][0]
        if roles[a] == roles[b] and OPEN not in (shape[a], shape[b]):
            runs[index - 1] += runs.pop(index)
        else:
            index += 1
    return runs


def _broadcast_runs(result: Shape, operands: Sequence[Shape], most: int = 1) -> list[list[int]]:
    """An open size may be 1 or not, so its axis stays alone."""
    columns = [*zip(*operands, strict=True)]
    shape = [
        OPEN if OPEN in column else size for size, column in zip(result, columns, strict=False)
    ]
    return _runs(shape, [[size == 1 for size in column] for column in columns], most)


def _merged(shape: Shape, runs: list[list[int]]) -> list[int]:
    return [product([shape[axis] for axis in run]) for run in runs] or [1]


def _aligned(shape: Shape, rank: int) -> list[int]:
    return [1] * (rank - len(shape)) + list(shape)


@REWRITES.add("lower-rank", "Reshape Flatten Squeeze Unsqueeze")
def _reshape(node: ir.Node, tape: Tape) -> Any:
    """The Reshape in the middle shows whether the device could do it at a usual rank."""
    x, result = operands(node)[0], node.outputs[0]
    require(_is_odd(sizes(x), sizes(result)))
    count = product(sizes(x))
    return _output(tape, reshaped(tape, _input(tape, x, [count]), [1, count]), [1, count], result)


@REWRITES.add("lower-rank", _ELEMENTWISE, [_USUAL, 1])
def _elementwise(node: ir.Node, tape: Tape, most: int) -> Any:
    result = sizes(node.outputs[0])
    require(all(len(sizes(value)) <= len(result) for value in node.inputs))
    shapes = [_aligned(sizes(value), len(result)) for value in node.inputs]
    runs = _broadcast_runs(result, shapes, most)
    require(not result or len(runs) < len(result) > most)
    require(result or most == _USUAL)
    inputs = [
        value if result and sizes(value) in ([], [1]) else _input(tape, value, _merged(shape, runs))
        for value, shape in zip(operands(node), shapes, strict=True)
    ]
    y = tape(node.op_type, *inputs, **settings(node))
    return _output(tape, y, _merged(result, runs), node.outputs[0])


def _expanded(tape: Tape, value: ir.Value, target: Shape, lowered: Shape) -> Any:
    """The value broadcast to `target`, one axis at a time, in the `lowered` shape."""
    x, now, shape = value, sizes(value), _aligned(sizes(value), len(target))
    require(OPEN not in (*shape, *target))
    if product(shape) == 1 and product(lowered) != 1:
        return _input(tape, value, [1])
    for axis in (axis for axis, size in enumerate(shape) if size != target[axis]):
        outer, inner = product(target[:axis]), product(shape[axis + 1 :])
        grown = [outer, target[axis], inner]
        x, now = tape("Expand", _as(tape, x, now, [outer, 1, inner]), grown), grown  # type: ignore[assignment]
    return _as(tape, x, now, lowered)


@REWRITES.add("lower-rank", f"{_ELEMENTWISE} Expand")
def _broadcast_first(node: ir.Node, tape: Tape) -> Any:
    """For operands that broadcast on too many axes in turn."""
    result = sizes(node.outputs[0])
    require(len(result) > _USUAL and len(node.inputs) > 1)
    matrix = [product(result[:-1]), result[-1]]
    if node.op_type == "Expand":
        require(product(sizes(node.inputs[0])) > 1)
        return _output(
            tape, _expanded(tape, operands(node)[0], result, matrix), matrix, node.outputs[0]
        )
    inputs = (_expanded(tape, value, result, matrix) for value in operands(node))
    return _output(tape, tape(node.op_type, *inputs, **settings(node)), matrix, node.outputs[0])


@REWRITES.add("lower-rank", "Transpose", ["at once", "in steps"])
def _transpose(node: ir.Node, tape: Tape, how: str) -> Any:
    """Axes that stay neighbours are one. A step swaps two blocks of axes, at rank 4 at most."""
    x, full = operands(node)[0], sizes(node.inputs[0])
    order = [a for a in attribute(node, "perm") or range(len(full))[::-1] if full[a] != 1]
    kept = sorted(order)
    shifts = [order.index(a) - kept.index(a) if a in order else None for a in range(len(full))]
    runs = _runs(full, shifts)
    shape, perm = _merged(full, runs), [i for a in order for i, r in enumerate(runs) if r[0] == a]
    if how == "at once":
        require(len(shape) < len(full))
        y = tape("Transpose", _input(tape, x, shape), perm=perm or [0])
        return _output(tape, y, [shape[axis] for axis in perm or [0]], node.outputs[0])
    require(len(shape) > _USUAL and OPEN not in shape[1:] and (shape[0] != OPEN or perm[0] == 0))
    y, now, axes = x, full, [*range(len(shape))]  # type: ignore[assignment]
    for place, wanted in enumerate(perm):
        if (found := axes.index(wanted)) != place:
            blocks = axes[:place], axes[place:found], [wanted], axes[found + 1 :]
            a, b, c, d = (product([shape[axis] for axis in block]) for block in blocks)
            y, now = (
                tape("Transpose", _as(tape, y, now, [a, b, c, d]), perm=[0, 2, 1, 3]),
                [a, c, b, d],
            )
            axes.insert(place, axes.pop(found))
    return _output(tape, y, now, node.outputs[0])


def _around(shape: Shape, axis: int, width: int = 1) -> list[int]:
    """What is before these axes, they, and what is after, as three."""
    edges = 0, axis, axis + width, len(shape)
    return [product(shape[start:end]) for start, end in itertools.pairwise(edges)]


@REWRITES.add("lower-rank", "Concat Split Softmax LogSoftmax ArgMax ArgMin TopK")
def _on_one_axis(node: ir.Node, tape: Tape) -> Any:
    inputs, rank = operands(node), len(sizes(node.inputs[0]))
    require(rank > _USUAL and (tape.opset >= 13 or not node.op_type.endswith("Softmax")))
    axis, count = attribute(node, "axis") % rank, len(inputs) if node.op_type == "Concat" else 1
    outer, _, inner = _around(sizes(inputs[0]), axis)
    tail = [inner] if inner != 1 else []  # so that the last axis stays the last
    data = [_input(tape, value, [outer, sizes(value)[axis], *tail]) for value in inputs[:count]]
    own = settings(node) | {"axis": 1}
    results = tape.several(node.op_type, len(node.outputs), *data, *inputs[count:], **own)
    return [_output(tape, y, [], value) for y, value in zip(results, node.outputs, strict=True)]


@REWRITES.add("lower-rank", "Gather")
def _gather(node: ir.Node, tape: Tape) -> Any:
    (x, indices), result = operands(node), node.outputs[0]
    require(_is_odd(sizes(x), sizes(result)))
    shape, count = (
        _around(sizes(x), attribute(node, "axis") % len(sizes(x))),
        product(sizes(indices)),
    )
    y = tape("Gather", _input(tape, x, shape), _input(tape, indices, [count]), axis=1)
    return _output(tape, y, [shape[0], count, shape[2]], result)


@REWRITES.add("lower-rank", "Slice")
def _slice(node: ir.Node, tape: Tape) -> Any:
    """One axis at a time."""
    y, result = operands(node)[0], sizes(node.outputs[0])
    now, shape = sizes(y), sizes(y)
    require(len(shape) > _USUAL and tape.opset >= 10)
    starts, ends = stored(node.inputs[1]).tolist(), stored(node.inputs[2]).tolist()
    axes = setting(node, "axes", 3) or range(len(starts))
    steps = [1] * len(starts) if optional(node, 4) is None else stored(node.inputs[4]).tolist()
    for axis, *bounds in zip(np.mod(axes, len(shape)), starts, ends, steps, strict=True):
        start, end, step = ([each] for each in bounds)
        y = tape("Slice", _as(tape, y, now, _around(shape, axis)), start, end, [1], step)  # type: ignore[assignment]
        shape[axis] = result[axis]
        now = _around(shape, axis)
    return _output(tape, y, now, node.outputs[0])


@REWRITES.add("lower-rank", _REDUCTIONS)
def _reduction(node: ir.Node, tape: Tape) -> Any:
    x, axes, result = operands(node)[0], reduced_axes(node), node.outputs[0]
    require(_is_odd(sizes(x), sizes(result)))
    runs = _runs(sizes(x), [axis in axes for axis in range(len(sizes(x)))])
    reduced = [index for index, run in enumerate(runs) if run[0] in axes]
    require(reduced)
    y = along(tape, node.op_type, _input(tape, x, _merged(sizes(x), runs)), reduced)
    return _output(tape, y, [0] * len(runs), result)


@REWRITES.add("lower-rank", "MatMul")
def _matmul(node: ir.Node, tape: Tape) -> Any:
    result = sizes(node.outputs[0])
    require(len(result) > 3 and all(len(sizes(value)) >= 2 for value in node.inputs))
    shapes = [_aligned(sizes(value), len(result)) for value in node.inputs]
    runs = _broadcast_runs(result[:-2], shapes)
    require(len(runs) < len(result) - 2)
    a, b = (
        _input(tape, value, _merged(shape, runs) + shape[-2:])
        for value, shape in zip(operands(node), shapes, strict=True)
    )
    return _output(tape, tape("MatMul", a, b), _merged(result, runs) + result[-2:], node.outputs[0])
