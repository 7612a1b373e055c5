"""Reductions and normalisations in terms of simpler reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.formulas import formula
from onnxifi_py.rewrite.library.writing import (
    OPEN,
    Rewrites,
    along,
    clipped,
    number,
    operands,
    optional,
    plus,
    product,
    reduced_axes,
    require,
    reshaped,
    sizes,
    transposed,
)

REWRITES = Rewrites()
# What comes before a simpler reduction, that reduction, and what follows. n counts what is reduced.
_REDUCTIONS = {
    "ReduceL1": ("Abs(x)", "ReduceSum", "x"),
    "ReduceL2": ("x * x", "ReduceSum", "Sqrt(x)"),
    "ReduceSumSquare": ("x * x", "ReduceSum", "x"),
    "ReduceLogSum": ("x", "ReduceSum", "Log(x)"),
    "ReduceMin": ("x * -1", "ReduceMax", "x * -1"),
    "ReduceSum": ("x", "ReduceMean", "x * n"),
    "ReduceMean": ("x", "ReduceSum", "x * (1 / n)"),
}
_UNLESS_ZERO = [
    "x * Sign(y) / (y + (1 - Sign(y)))",
    "x * (Min(y * (1 / least), 1) / Max(y, least))",
]
_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def _widened(node: ir.Node, tape: Tape, x: Any) -> Any:
    """Float16 as float32, since a sum of squares would overflow."""
    require((dtype := number(node, 0).dtype) != np.float64)
    return x if dtype == np.float32 else tape("Cast", x, to=ir.DataType.FLOAT.value)


def _narrowed(node: ir.Node, tape: Tape, y: Any) -> Any:
    dtype = ir.DataType.from_numpy(number(node, 0).dtype)
    return y if dtype == ir.DataType.FLOAT else tape("Cast", y, to=dtype.value)


@REWRITES.add("reduction", " ".join(_REDUCTIONS))
def _reduction(node: ir.Node, tape: Tape) -> Any:
    (before, op, after), axes = _REDUCTIONS[node.op_type], reduced_axes(node)
    count = product([sizes(node.inputs[0])[axis] for axis in axes])
    require(count != OPEN or "n" not in after)
    require(number(node, 0).dtype != np.float16 or op == "ReduceMax")
    y = along(tape, op, formula(before, node, tape), axes, keepdims=attribute(node, "keepdims"))
    return formula(after, node, tape, x=y, n=float(count))


@REWRITES.add("reduction", "ReduceLogSumExp")
def _log_sum_exp(node: ir.Node, tape: Tape) -> Any:
    """The shift is finite, so that infinities do not cancel."""
    require(number(node, 0).dtype != np.float16)  # in which the sum would overflow
    x, axes, most = node.inputs[0], reduced_axes(node), np.finfo(number(node, 0).dtype).max
    shift = clipped(
        tape, along(tape, "ReduceMax", x, axes), number(node, -most), number(node, most)
    )
    total = along(tape, "ReduceSum", formula("Exp(x - y)", node, tape, y=shift), axes)
    y = formula("Log(x) + y", node, tape, x=total, y=shift)
    return y if attribute(node, "keepdims") else along(tape, "Squeeze", y, axes)


@REWRITES.add("reduction", " ".join(_GLOBAL))
def _global_pool(node: ir.Node, tape: Tape) -> Any:
    axes = range(2, len(sizes(node.inputs[0])))
    require(axes)
    return along(tape, _GLOBAL[node.op_type], node.inputs[0], axes)


@REWRITES.add("reduction", " ".join(_GLOBAL.values()))
def _as_global_pool(node: ir.Node, tape: Tape) -> Any:
    shape, axes = sizes(node.inputs[0]), reduced_axes(node)
    require(axes == [*range(axes[0], len(shape))] and number(node, 1).dtype != np.float64)
    x: Any = node.inputs[0]
    if (axes[0], len(shape)) != (2, 4):
        x = reshaped(tape, x, [product(shape[: axes[0]]), 1, 1, product(shape[axes[0] :])])
    y = tape(next(pool for pool in _GLOBAL if _GLOBAL[pool] == node.op_type), x)
    is_done = (axes[0], len(shape)) == (2, 4) and attribute(node, "keepdims")
    return y if is_done else reshaped(tape, y, sizes(node.outputs[0]))


@REWRITES.add("reduction", "LpNormalization", _UNLESS_ZERO)
def _lp_normalization(node: ir.Node, tape: Tape, text: str) -> Any:
    """A norm of 0 gives zeros."""
    x, axis = node.inputs[0], attribute(node, "axis")
    norm = along(tape, f"ReduceL{attribute(node, 'p')}", x, [axis % len(sizes(x))])
    require((limits := np.finfo(number(node, 0).dtype)).bits > 16)
    return formula(text, node, tape, y=norm, least=float(limits.tiny))


@REWRITES.add("softmax-axis", "Softmax LogSoftmax")
def _softmax_last(node: ir.Node, tape: Tape) -> Any:
    order = [*range(len(sizes(node.inputs[0])))]
    require(
        tape.opset >= 13 and order and (axis := attribute(node, "axis") % len(order)) != order[-1]
    )
    order[axis], order[-1] = order[-1], axis
    y = tape(node.op_type, transposed(tape, node.inputs[0], order), axis=-1)
    return transposed(tape, y, order)


def normalised(
    node: ir.Node, tape: Tape, x: Any, axes: Sequence[int], *, centred: bool, epsilon: float
) -> Any:
    """In float32, as the fused ops compute it. ONNX's own definition takes twice as many ops."""
    require(attribute(node, "stash_type") in (None, 1))
    x, given = _widened(node, tape, x), attribute(node, "epsilon")
    if centred:
        x = tape("Sub", x, along(tape, "ReduceMean", x, axes))
    variance = along(tape, "ReduceMean", tape("Mul", x, x), axes)
    deviation = tape("Sqrt", tape("Add", variance, float(epsilon if given is None else given)))
    return _narrowed(node, tape, tape("Div", x, deviation))


@REWRITES.add("layer-norm", "LayerNormalization SimplifiedLayerNormalization RMSNormalization")
def _layer_norm(node: ir.Node, tape: Tape) -> Any:
    require(len({value.dtype for value in operands(node)}) == 1)
    rank, axis = len(sizes(node.inputs[0])), attribute(node, "axis")
    axes = range((-1 if axis is None else axis) % rank, rank)
    centred = node.op_type == "LayerNormalization"
    y = normalised(node, tape, node.inputs[0], axes, centred=centred, epsilon=1e-5)
    return plus(tape, tape("Mul", y, node.inputs[1]), optional(node, 2))


@REWRITES.add("layer-norm", "InstanceNormalization")
def _instance_norm(node: ir.Node, tape: Tape) -> Any:
    x, *weights = operands(node)
    axes = range(2, len(sizes(x)))
    scale, bias = (reshaped(tape, each, [OPEN] + [1] * len(axes)) for each in weights)
    y = normalised(node, tape, x, axes, centred=True, epsilon=1e-5)
    return tape("Add", tape("Mul", y, scale), bias)


@REWRITES.add("layer-norm", "GroupNormalization")
def _group_norm(node: ir.Node, tape: Tape) -> Any:
    x, *weights = operands(node)
    (batch, *rest), groups = sizes(x), attribute(node, "num_groups")
    require(tape.opset >= 21 and OPEN not in rest)  # before which its scale was by group
    rows = reshaped(tape, x, [batch, groups, product(rest) // groups])
    y = reshaped(tape, normalised(node, tape, rows, [2], centred=True, epsilon=1e-5), sizes(x))
    scale, bias = (reshaped(tape, each, [OPEN] + [1] * (len(rest) - 1)) for each in weights)
    return tape("Add", tape("Mul", y, scale), bias)
