"""Where on a mask, as arithmetic.

That is exact only where the operands are finite, since 0 times infinity is NaN. They must be so by
construction, or be attention scores: products of matrices on their way to a Softmax.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.ops import ROUND_NOTHING
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    FLOATS,
    Inapplicable,
    Rewrites,
    along,
    giver,
    number,
    only_reader,
    operands,
    require,
    settings,
    sizes,
    stored,
)

REWRITES = Rewrites()
_DEEPEST = 12  # nodes that are looked through


class _Size(IntEnum):
    ORDINARY = 0
    HUGE = 1  # but finite
    ANY = 2


def _size(value: ir.Value, are_scores: bool, depth: int = _DEEPEST) -> _Size:
    node = value.producer()
    if value.dtype is not None and not value.dtype.is_floating_point():
        return _Size.ORDINARY
    if value.const_value is not None and value.dtype in FLOATS:
        array = stored(value)
        most = abs(array).max(initial=0)
        return _Size(2 - np.isfinite(most) - (most < np.sqrt(np.finfo(array.dtype).max)))
    if node is None or node.domain or not depth:
        return _Size.ANY
    if node.op_type in ("Einsum", "Gemm", "MatMul"):
        return _Size.ORDINARY if are_scores else _Size.ANY
    found = sorted(_size(each, are_scores, depth - 1) for each in operands(node))
    if node.op_type == "Cast" and value.dtype == ir.DataType.FLOAT16:
        return _Size.ANY if found[-1] else _Size.ORDINARY
    if node.op_type in ROUND_NOTHING | {"Tanh"}:
        return found[-1]
    if node.op_type in ("Add", "Sub") and found[0] is _Size.ORDINARY:
        return found[-1]
    divisor = node.inputs[1] if node.op_type == "Div" else None
    if node.op_type == "Mul" or (divisor and divisor.const_value and stored(divisor).all()):
        return _Size.ANY if found[-1] else _Size.ORDINARY
    return _Size.ANY


def _leads_to_softmax(value: ir.Value) -> bool:
    node = only_reader(value)
    while node is not None and node.op_type in ("Add", "Cast", "Reshape", "Where"):
        node = only_reader(node.outputs[0])
    return node is not None and node.op_type == "Softmax"


def _depends(value: ir.Value, others: list[ir.Value], depth: int = 4) -> bool:
    node = value.producer()
    inputs = operands(node) if node is not None and depth else []
    return value in others or any(_depends(each, others, depth - 1) for each in inputs)


@REWRITES.add("mask", "Where", removes="Not")
def _negated(node: ir.Node, tape: Tape) -> Any:
    condition, x, y = node.inputs
    if (negation := giver(condition, "Not")) is None:
        raise Inapplicable
    return tape("Where", negation.inputs[0], y, x)


@REWRITES.add("mask", "Where", removes="IsNaN")
def _nan_guard(node: ir.Node, tape: Tape) -> Any:
    """PyTorch's attention gives zeros for a row that is masked whole: Where(IsNaN(p), 0, p)."""
    condition, fill, p = operands(node)
    test, softmax = giver(condition, "IsNaN"), giver(p, "Softmax")
    if test is None or softmax is None or test.inputs[0] is not p:
        raise Inapplicable
    require(stored(fill).size == 1 and not stored(fill).any() and len(sizes(fill)) <= len(sizes(p)))
    (logits,) = operands(softmax)
    if _size(logits, True) < _Size.ANY:
        return str(p.name)
    total = giver(logits, "Add")
    if total is None or attribute(softmax, "axis") not in (-1, len(sizes(p)) - 1):
        raise Inapplicable
    scores, mask = sorted(operands(total), key=lambda value: _size(value, True))
    require(_size(scores, True) is _Size.ORDINARY and sizes(mask))
    finite, keeps = _finite_mask(mask, tape)
    y = tape("Softmax", tape("Add", scores, finite), **settings(softmax))
    return y if keeps is None else tape("Mul", y, keeps)


def _finite_mask(mask: ir.Value, tape: Tape) -> tuple[Any, Any]:
    """The mask with the lowest float for -inf, and 1 for each row that it leaves something of."""
    lowest, last = number(mask, np.finfo(number(mask, 0).dtype).min), [len(sizes(mask)) - 1]
    to = ir.DataType.from_numpy(lowest.dtype).value
    if mask.const_value is not None:
        array = stored(mask)
        require(((array > lowest) | np.isneginf(array)).all() and array.max() < np.inf)
        keeps = np.isfinite(array).any(-1, keepdims=True)
        return np.maximum(array, lowest), None if keeps.all() else number(mask, keeps)
    choice = giver(mask, "Where")
    if choice is None:
        raise Inapplicable
    condition, *branches = operands(choice)
    hidden = [each.const_value is not None and np.isneginf(stored(each)).all() for each in branches]
    require(sum(hidden) == 1 and len(sizes(condition)) == len(sizes(mask)))
    require(_size(branches[hidden.index(False)], False) is _Size.ORDINARY)
    with tape.aside():
        both = (
            lowest if is_hidden else each for each, is_hidden in zip(branches, hidden, strict=True)
        )
        shown = tape("Cast", tape("Not", condition) if hidden[0] else condition, to=to)
        return tape("Where", condition, *both), along(tape, "ReduceMax", shown, last)


@REWRITES.add("mask", "Where")
def _select(node: ir.Node, tape: Tape) -> Any:
    condition, *branches = operands(node)
    result = node.outputs[0]
    are_scores = _leads_to_softmax(result) and not _depends(condition, branches)
    one = number(result, 1)
    with tape.aside():
        first = tape("Cast", condition, to=ir.DataType.from_numpy(one.dtype).value)
    weights = first, tape("Add", tape("Mul", first, -one), one)
    terms: list[str] = []
    for value, own in zip(branches, weights, strict=True):
        if _size(value, are_scores) < _Size.ANY:
            terms.append(tape("Mul", value, own))
        else:
            require(np.isinf(stored(value)).all())
            largest = tape("Mul", own, np.nan_to_num(stored(value)))
            terms.append(tape("Add", largest, largest))  # which overflows
    return tape("Add", *terms)
