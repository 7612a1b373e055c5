"""Notice the runs that meet special data: a NaN, an infinity or a huge number.

OpenVINO's Relu, Exp, Max, Softmax and others turn NaN into a number, and its fusions move
overflows. So each value that could be special is watched, and then counts as ordinary.

An attention mask may hold -inf or the lowest float. A value is *maskable* if all that happens to it
is what happens to a mask: it is moved, added, selected or compared, and ends in a Softmax.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import (
    COMPARISONS,
    CONVERSIONS,
    MOVES,
    constant,
    is_float,
    like,
    magnitude,
    rank,
)
from onnxifi_backends.openvino.ranges import HUGE, ORDINARY, UNDEFINED, Range, range_of

_CARRY_MASKS = MOVES | {*CONVERSIONS, "Add", "Concat", "Maximum", "Minimum", "Pad", "Select"}
_END_MASKS = COMPARISONS | {"ReduceMax", "Result", "ShapeOf", "Softmax"}
# These take a constant that is infinite, such as a bound of Clip, as it is.
_TAKE_INFINITY = _CARRY_MASKS | COMPARISONS | {"Multiply", "Result", "ShapeOf"}
# These give a NaN or an infinity just where IEEE 754 does, and the second kind passes one on.
_PARTIAL = frozenset("Acos Acosh Asin Atanh Log Sqrt".split())
_FAITHFUL = MOVES | {
    "Abs",
    "Add",
    "Concat",
    "Divide",
    "Multiply",
    "Negative",
    "Result",
    "ShapeOf",
    "Subtract",
}
_FLOAT16_MAX = 65504
# A region of a few nodes takes larger inputs, if no sum of many such terms can overflow in it.
_FEW, _LARGE, _TERMS = 100, 2.0**90, 2.0**14
_SUMS = ("Convolution", "BackpropData", "CumSum", "Einsum", "MatMul", "ReduceL1", "ReduceSum")


def special_figures(model: Any, *, narrow: bool) -> list[tuple[Any, float]]:
    """Scalars, each with the limit that it keeps in a run without special data.

    In a `narrow` precision sums overflow, and so does anything huge, which makes it easy to see.
    """
    ordered = model.get_ordered_ops()
    sets = _maskable(ordered), _only_passed_on(ordered)
    if len(ordered) < _FEW and not narrow:
        lenient = _Watcher(*sets, narrow, _LARGE).visit_all(ordered)
        if not lenient.watches_inside:
            return lenient.figures
        del lenient  # whose nodes would count as readers
    return _Watcher(*sets, narrow, ORDINARY).visit_all(ordered).figures


def _maskable(ordered: list[Any]) -> set[int]:
    refused: set[int] = set()
    for op in reversed(ordered):
        kind, sources = op.get_type_name(), op.input_values()
        scales = kind in ("Multiply", "Divide") and _is_positive(constant(sources[1]))
        carries = (kind in _CARRY_MASKS or scales) and is_float(op.output(0))
        if kind in _END_MASKS or (carries and op.get_instance_id() not in refused):
            continue
        if kind == "ScaledDotProductAttention":
            del sources[3:4]
        refused.update(value.get_node().get_instance_id() for value in sources)
    return {op.get_instance_id() for op in ordered} - refused


def _only_passed_on(ordered: list[Any]) -> set[int]:
    """The nodes whose NaN would reach the outputs as it should, and so needs no watching."""
    refused: set[int] = set()
    for op in reversed(ordered):
        is_half = op.get_output_element_type(0).bitwidth == 16
        if is_half or op.get_type_name() not in _FAITHFUL or op.get_instance_id() in refused:
            refused.update(value.get_node().get_instance_id() for value in op.input_values())
    return {op.get_instance_id() for op in ordered} - refused


def _is_table(op: Any) -> bool:
    return all(
        each.get_node().get_type_name() == "Gather" for each in op.output(0).get_target_inputs()
    )


def _is_positive(values: np.ndarray | None) -> bool:
    return values is not None and values.size == 1 and bool(values > 0)


class _Watcher:
    def __init__(
        self, maskable: set[int], passed_on: set[int], narrow: bool, largest: float
    ) -> None:
        self.watches_inside = False  # a value that is not an input
        self._largest = largest  # of an input
        self.figures: list[tuple[Any, float]] = []
        self._maskable, self._passed_on, self._narrow = maskable, passed_on, narrow
        self._ranges: dict[int, Range] = {}
        self._masks: dict[object, Any] = {}  # what `_mask_in` has built, so that layers share it
        self._watched: set[object] = set()

    def _range(self, value: Any) -> Range:
        return self._ranges[value.get_node().get_instance_id()]

    def visit_all(self, ordered: list[Any]) -> _Watcher:
        for op in ordered:
            self._visit(op)
        return self

    def _visit(self, op: Any) -> None:
        kind, sources, key = op.get_type_name(), op.input_values(), op.get_instance_id()
        operands = [*map(self._range, sources)]
        for position, value in enumerate(sources):
            if operands[position].size > HUGE and is_float(value):
                operands[position] = self._admit(op, position, operands[position])
        self._watch_own_faults(op)
        found, maskable = range_of(op, operands), key in self._maskable
        # The -inf of these may come from a number that was flushed to zero, or lost its sign.
        maskable &= kind not in ("Log", "Power") and (kind != "Divide" or not math.isnan(found.low))
        if self._largest == _LARGE and kind.endswith(_SUMS):
            found = Range(found.low * _TERMS, found.high * _TERMS, found.norm)
        if kind == "Constant" and not found.size <= HUGE and _is_table(op):
            self._ranges[key] = UNDEFINED  # so that what is looked up is watched
            return
        undefined, most = math.isnan(found.low), self._largest if kind == "Parameter" else ORDINARY
        too_large = found.high > HUGE or (found.low < -HUGE and not maskable)
        # What only moves an infinite constant about is looked at where that is used.
        passes_on = kind == "Constant" or kind in _CARRY_MASKS - {"Add"} or kind == "Result"
        if undefined or (too_large and not passes_on):
            # An operand that cannot be negative may be tiny, and the engine flushes that to zero.
            harmless = kind in _PARTIAL and key in self._passed_on and operands[0].low < 0
            if is_float(op.output(0)) and not harmless:
                self._watch(op.output(0), maskable)
            low = -math.inf if maskable and is_float(op.output(0)) else -most
            found = Range(found.low if found.low > low else low, most)
        self._ranges[key] = found

    def _watch_own_faults(self, op: Any) -> None:
        """What single ops get wrong at sizes that are not huge, or with a mask of booleans."""
        kind, sources, key = op.get_type_name(), op.input_values(), op.get_instance_id()
        if (
            kind in CONVERSIONS
            and is_float(sources[0])
            and op.get_output_element_type(0).is_integral_number()
        ):
            self._limit(sources[0], 2.0**31 - 256)
        elif kind == "LRN":  # a power of its sum of squares overflows
            self._limit(sources[0], 2.0**18)
        elif kind in ("IsInf", "Result") and sources[0].get_element_type().get_type_name() == "f16":
            self._limit(sources[0], _FLOAT16_MAX)  # it would saturate, or stay wide
        if kind == "Parameter" and op.get_output_element_type(0).get_type_name() == "f16":
            self._ranges[key] = Range(-_FLOAT16_MAX, _FLOAT16_MAX)
            if key not in self._maskable:  # onnxruntime may overflow where this engine does not
                self._limit(op.output(0), _FLOAT16_MAX / 4)
        if kind == "ScaledDotProductAttention" and len(sources) > 3 and not is_float(sources[3]):
            shut = ops.select(sources[3], like(0, sources[0]), like(-np.inf, sources[0])).output(0)
            self._ranges[shut.get_node().get_instance_id()] = Range(-math.inf, 0)
            self._watch_rows(shut, -1, depth=0)

    def _admit(self, op: Any, position: int, operand: Range) -> Range:
        """An operand that may be infinite or huge. Returns what is then known of it."""
        kind, value = op.get_type_name(), op.input_value(position)
        is_mask = operand.high <= HUGE and value.get_node().get_instance_id() in self._maskable
        if is_mask and kind in ("Softmax", "ScaledDotProductAttention"):
            self._watch_rows(value, op.get_attributes().get("axis", -1))
        if is_mask or kind in _TAKE_INFINITY:
            return operand
        self._watch(value, False)
        return Range(-ORDINARY, ORDINARY)

    def _watch(self, value: Any, maskable: bool) -> None:
        if _key(value) in self._watched:
            return
        self._watched.add(_key(value))
        axes, is_input = np.arange(rank(value)), value.get_node().get_type_name() == "Parameter"
        self.watches_inside |= not is_input
        is_lenient = is_input and self._largest == _LARGE
        if maskable:  # the mean is NaN if any element is
            figures = [ops.reduce_mean(value, axes), ops.reduce_max(value, axes)]
        elif self._narrow or not axes.size:
            figures = [ops.abs(ops.reduce_mean(value, axes))]
        else:
            figures = [(ops.reduce_l1 if is_lenient else ops.reduce_l2)(value, axes)]
        self.figures += [(figure, _LARGE if is_lenient else ORDINARY) for figure in figures]

    def _limit(self, value: Any, limit: float) -> None:
        if self._range(value).size > limit and not self._narrow:
            sizes = magnitude(ops.convert(value, "f32").output(0))
            self.figures.append((ops.reduce_max(sizes, np.arange(rank(value))), limit))

    def _watch_rows(self, scores: Any, axis: int, depth: int = 8) -> None:
        """The Softmax of a row of -inf alone is NaN. The mask shows that, with no fusion lost."""
        mask = self._mask_in(scores, depth) if axis in (-1, rank(scores) - 1) else scores
        if (key := (_key(mask), axis if mask is scores else -1)) not in self._watched:
            self._watched.add(key)
            hidden = ops.convert(ops.equal(mask, like(-np.inf, mask)), "f32")
            rows = ops.reduce_min(hidden, [key[1]]) if rank(mask) else hidden
            found = ops.reduce_max(rows, np.arange(rank(rows.output(0))))
            self.figures.append((found, 0))

    def _mask_in(self, value: Any, depth: int) -> Any:
        """A value that broadcasts to this one, and is -inf where this is."""
        op, kind = value.get_node(), value.get_node().get_type_name()
        if self._range(value).low >= -HUGE:
            key: object = value.get_element_type().get_type_name()
            return self._masks.setdefault(key, like(0, value).output(0))
        if kind not in ("Add", "Select", *CONVERSIONS) or not depth:
            return value
        sources = op.input_values()[: 1 if kind in CONVERSIONS else 3]
        parts = [self._mask_in(v, depth - 1) if is_float(v) else v for v in sources]
        if (key := (kind, *map(_key, parts))) not in self._masks:
            if kind in CONVERSIONS:
                node = ops.convert(parts[0], value.get_element_type())
            else:
                node = ops.add(*parts) if kind == "Add" else ops.select(*parts)
            self._masks[key] = node.output(0)
        return self._masks[key]


def _key(value: Any) -> object:
    """Equal for one value, and for equal scalar constants."""
    number = constant(value) if not rank(value) else None
    if number is not None:
        return value.get_element_type().get_type_name(), number.tobytes()
    return value.get_node().get_instance_id(), value.get_index()
