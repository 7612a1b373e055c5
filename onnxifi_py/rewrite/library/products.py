"""Matrix products in each other's terms, and BatchNormalization folded away."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    OPEN,
    Inapplicable,
    Rewrites,
    giver,
    number,
    only_reader,
    operands,
    optional,
    product,
    require,
    reshaped,
    settings,
    sizes,
    stored,
    transposed,
    weight,
)

REWRITES = Rewrites()


@REWRITES.add("matmul", "Gemm")
def _gemm(node: ir.Node, tape: Tape) -> Any:
    def scaled(value: Any, factor: float) -> Any:
        return value if factor == 1 else tape("Mul", value, number(node, factor))

    a, b = (
        transposed(tape, value, [1, 0]) if attribute(node, f"trans{side}") else value
        for value, side in zip(node.inputs, "AB", strict=False)
    )
    y, bias = scaled(tape("MatMul", a, b), attribute(node, "alpha")), optional(node, 2)
    beta = attribute(node, "beta")
    return tape("Add", y, scaled(bias, beta)) if bias is not None and beta else y


@REWRITES.add("matmul", "MatMul", ["MatMul", "Gemm", "Conv"])
def _by_matrix(node: ir.Node, tape: Tape, op: str) -> Any:
    """A stack of matrices times one matrix, with the stack's rows as one axis."""
    a, b = operands(node)
    rows, shape = sizes(a)[:-1], sizes(b)
    require(len(shape) == 2 and OPEN not in shape and sizes(a)[-1:] == shape[:1])
    require(len(rows) != 1 or op != "MatMul")
    if op == "Conv":
        require(number(node, 0).dtype != np.float64)
        kernel = np.ascontiguousarray(number(node, weight(b)).T)[..., None, None]
        y = tape(op, reshaped(tape, a, [product(rows), shape[0], 1, 1]), kernel)
    else:
        require(op == "MatMul" or (tape.opset >= 11 and number(node, 1)))
        y = tape(op, a if len(rows) == 1 else reshaped(tape, a, [product(rows), shape[0]]), b)
    return y if len(rows) == 1 and op != "Conv" else reshaped(tape, y, [*rows, shape[1]])


@REWRITES.add("matmul", "MatMul")
def _as_stacks(node: ir.Node, tape: Tape) -> Any:
    """Both operands at one rank, of at least 3."""
    shapes = [sizes(value) for value in node.inputs]
    rank = max(3, *map(len, shapes))
    require(min(map(len, shapes)) >= 2 and min(map(len, shapes)) < rank)
    stacks = (
        value if len(shape) == rank else reshaped(tape, value, [1] * (rank - len(shape)) + shape)
        for value, shape in zip(node.inputs, shapes, strict=True)
    )
    y = tape("MatMul", *stacks)
    return y if max(map(len, shapes)) == rank else reshaped(tape, y, sizes(node.outputs[0]))


def _scale_and_shift(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    require(not attribute(node, "training_mode") and attribute(node, "spatial") != 0)
    gain, bias, mean, variance = (stored(value).astype(np.float64) for value in node.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon"))
        require(np.isfinite(number(node, [scale, bias - mean * scale])).all())
    return scale, bias - mean * scale


@REWRITES.add("batch-norm", "BatchNormalization")
def _into_conv(node: ir.Node, tape: Tape) -> Any:
    conv = giver(node.inputs[0], "Conv")
    if conv is None or only_reader(conv.outputs[0]) is not node:
        raise Inapplicable
    scale, shift = _scale_and_shift(node)
    kernel = (weight(conv.inputs[1]).T * scale).T
    bias = shift + (0 if optional(conv, 2) is None else stored(conv.inputs[2]) * scale)
    return tape("Conv", conv.inputs[0], number(node, kernel), number(node, bias), **settings(conv))


@REWRITES.add("batch-norm", "BatchNormalization")
def _as_arithmetic(node: ir.Node, tape: Tape) -> Any:
    shape = [-1] + [1] * (len(sizes(node.inputs[0])) - 2)
    scale, shift = (number(node, each).reshape(shape) for each in _scale_and_shift(node))
    return tape("Add", tape("Mul", node.inputs[0], scale), shift)
