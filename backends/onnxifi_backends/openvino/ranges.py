"""Interval analysis: where a NaN or an infinity could arise from ordinary inputs.

Signs and domains are tracked soundly. Sizes are estimates: a sum over many terms counts as its
largest term, since a true bound would overflow within a few layers of any network.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxifi_backends.openvino.graph import COMPARISONS, CONVERSIONS, MOVES, constant

ORDINARY = 2.0**36  # the largest size of an ordinary number
HUGE = 2.0**120  # near enough to overflow
_NORMALISED = 2.0**8


class Range(NamedTuple):
    """An interval that holds all of a value's elements."""

    low: float
    high: float
    norm: int = 0  # 1 for a statistic of a tensor, such as its variance; -1 for the inverse of one

    @property
    def size(self) -> float:
        """The largest magnitude in it."""
        return max(-self.low, self.high)


UNDEFINED = Range(math.nan, math.nan)
Rule = Callable[[Any, Sequence[Range]], Range]


def _around_zero(size: float) -> Range:
    return Range(-size, size)


def _hull(*ranges: Range) -> Range:
    return Range(min(r.low for r in ranges), max(r.high for r in ranges))


def _of(*numbers: float, norm: int = 0) -> Range:
    return UNDEFINED if any(map(math.isnan, numbers)) else Range(min(numbers), max(numbers), norm)


def _constant(op: Any, _: Sequence[Range]) -> Range:
    kind = op.get_output_element_type(0)
    name = kind.get_type_name()
    if kind.bitwidth < 8 or name.startswith("f8"):
        return _around_zero(2.0**16 if kind.is_real() else 16)
    values = op.get_data()
    if name == "bf16":
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif name == "f16":
        return _half_range(values)
    return _of(float(values.min()), float(values.max())) if values.size else Range(0, 0)


def _half_range(values: np.ndarray) -> Range:
    """From the bits, since numpy compares float16 slowly."""
    if not values.size:
        return Range(0, 0)
    signed, unsigned = values.view(np.int16), values.view(np.uint16)
    ends = np.array([signed.max(), signed.min(), unsigned.max().view(np.int16)], np.int16)
    return _of(*ends.view(np.float16).tolist())


def _multiply(op: Any, operands: Sequence[Range]) -> Range:
    a, b = operands
    if -1 in (a.norm, b.norm) and max(a.size, b.size) < HUGE:
        return _normalised(a, b)
    if op.input_value(0) == op.input_value(1):
        return Range(0, a.size * a.size)
    return _product(a, b)


def _product(a: Range, b: Range) -> Range:
    if any(x.low <= 0 <= x.high and y.size == math.inf for x, y in ((a, b), (b, a))):
        return UNDEFINED
    return _of(*(x * y for x in a[:2] for y in b[:2]), norm=a.norm + b.norm == 1)


def _normalised(a: Range, b: Range) -> Range:
    return Range(0 if min(a.low, b.low) >= 0 else -_NORMALISED, _NORMALISED)


def _inverse(x: Range) -> Range:
    return UNDEFINED if x.low <= 0 <= x.high else _of(1 / x.low, 1 / x.high, norm=-x.norm)


def _divide(op: Any, operands: Sequence[Range]) -> Range:
    a, b = operands[0], _inverse(operands[1])
    if math.isnan(b.low):
        return b
    if b.norm == -1 and a.size < HUGE:
        return _product(a, b)._replace(norm=-1) if a.low == a.high else _normalised(a, b)
    return _product(a, b)


def _power(op: Any, operands: Sequence[Range]) -> Range:
    base, exponent = operands
    whole = exponent.low == exponent.high and exponent.low % 1 == 0
    if (base.low < 0 and not whole) or (exponent.low < 0 and base.low <= 0 <= base.high):
        return UNDEFINED
    bases = [*base[:2], *([0.0] if base.low < 0 < base.high else [])]
    with np.errstate(all="ignore"):
        corners = np.power.outer(bases, exponent[:2]).ravel().tolist()
    return _of(*corners, norm=base.norm * (-1 if exponent.high < 0 else 1))


def _rising(function: Any, lowest: float = -math.inf, highest: float = math.inf) -> Rule:
    def rule(op: Any, operands: Sequence[Range]) -> Range:
        x = operands[0]
        if x.low < lowest or x.high > highest:
            return UNDEFINED
        with np.errstate(all="ignore"):  # in float32, where small results vanish
            return _of(*function(np.array(x[:2], np.float32)).tolist(), norm=x.norm)

    return rule


def _clamp(op: Any, operands: Sequence[Range]) -> Range:
    bounds, x = op.get_attributes(), operands[0]
    low, high = (min(max(end, bounds["min"]), bounds["max"]) for end in x[:2])
    return Range(low, high, x.norm)


def _linear(op: Any, operands: Sequence[Range]) -> Range:
    """Small weights do not count as shrinking, since many terms are summed."""
    floats = (
        r
        for r, v in zip(operands, op.input_values(), strict=True)
        if v.get_element_type().is_real()
    )
    return _around_zero(math.prod(max(each.size, 1) for each in floats))


def _average_pool(op: Any, operands: Sequence[Range]) -> Range:
    return _hull(operands[0], Range(0, 0))


def _batch_norm(op: Any, operands: Sequence[Range]) -> Range:
    x, scale, bias, mean, variance = operands
    if variance.low + op.get_attributes()["epsilon"] <= 0:
        return UNDEFINED
    return _around_zero((x.size + mean.size) * max(scale.size, 1) + bias.size)


def _squares_first(size: Callable[[Sequence[Range]], float]) -> Rule:
    """For an op that overflows inside, and may hide that."""
    return lambda op, x: _around_zero(size(x)) if x[0].size < HUGE**0.5 else UNDEFINED


def _pad(op: Any, operands: Sequence[Range]) -> Range:
    return _hull(operands[0], *operands[3:], *([Range(0, 0)] if len(operands) < 4 else []))


def _scatter(op: Any, operands: Sequence[Range]) -> Range:
    if op.get_attributes().get("reduction", "none") in ("none", "min", "max"):
        return _hull(operands[0], operands[2])
    return UNDEFINED


def _convert(op: Any, operands: Sequence[Range]) -> Range:
    kind, x = op.get_output_element_type(0), operands[0]
    if kind.is_real() or not op.get_input_element_type(0).is_real():
        return Range(0, 1) if kind.get_type_name() == "boolean" else x
    return Range(min(x.low, 0) if x.low < 1 else 1, max(x.high, 1 if x.high > -1 else -1))


def _fixed(low: float, high: float) -> Rule:
    return lambda op, operands: Range(low, high)


def _parameter(op: Any, _: Sequence[Range]) -> Range:
    kind = op.get_output_element_type(0)
    if kind.is_real():
        return _around_zero(2.0**16) if kind.bitwidth <= 8 else UNDEFINED
    return (
        _around_zero(2.0 ** min(kind.bitwidth, 31))
        if kind.is_signed()
        else Range(0, 2.0**kind.bitwidth)
    )


_RULES: dict[str, Rule] = {
    **dict.fromkeys((*MOVES, "MaxPool", "Result", "TopK"), lambda op, x: x[0]),
    **dict.fromkeys(CONVERSIONS, _convert),
    **dict.fromkeys(
        ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum"), lambda op, x: x[0]._replace(norm=1)
    ),
    **dict.fromkeys((*COMPARISONS, "Sigmoid", "HardSigmoid", "HSigmoid", "Softmax"), _fixed(0, 1)),
    **dict.fromkeys(("Atan", "Cos", "Erf", "Sign", "Sin", "SoftSign", "Tanh"), _fixed(-2, 2)),
    **dict.fromkeys(
        ("Convolution", "ConvolutionBackpropData", "DeformableConvolution", "Einsum"), _linear
    ),
    **dict.fromkeys(
        ("GroupConvolution", "GroupConvolutionBackpropData", "MatMul", "PRelu"), _linear
    ),
    **dict.fromkeys(("MVN", "NormalizeL2"), _squares_first(lambda x: _NORMALISED)),
    **dict.fromkeys(("ScatterElementsUpdate", "ScatterNDUpdate"), _scatter),
    **dict.fromkeys(("ReduceProd", "Tan"), lambda op, x: UNDEFINED),
    **dict.fromkeys(
        ("Mod", "FloorMod"),
        lambda op, x: UNDEFINED if x[1].low <= 0 <= x[1].high else _around_zero(x[1].size),
    ),
    **dict.fromkeys(("Acos", "Asin"), lambda op, x: Range(-4, 4) if x[0].size <= 1 else UNDEFINED),
    "Abs": lambda op, x: Range(max(x[0].low, -x[0].high, 0), x[0].size, x[0].norm),
    "Acosh": _rising(np.arccosh, 1),
    "Add": lambda op, x: _of(x[0].low + x[1].low, x[0].high + x[1].high, norm=_stays_norm(op, x)),
    "Atanh": _rising(np.arctanh, -1, 1),
    "AvgPool": _average_pool,
    "BatchNormInference": _batch_norm,
    "Ceiling": _rising(np.ceil),
    "Clamp": _clamp,
    "Concat": lambda op, x: _hull(*x),
    "Constant": _constant,
    "Cosh": lambda op, x: Range(1, math.exp(x[0].size)) if x[0].size < 80 else UNDEFINED,
    "Divide": _divide,
    "Exp": _rising(np.exp),
    "Floor": _rising(np.floor),
    "GroupNormalization": _squares_first(lambda x: _NORMALISED * x[1].size + x[2].size),
    "Log": _rising(np.log, 2.0**-120),
    "LRN": _squares_first(lambda x: x[0].size),
    "Maximum": lambda op, x: Range(
        max(x[0].low, x[1].low), max(x[0].high, x[1].high), _stays_norm(op, x)
    ),
    "Minimum": lambda op, x: Range(
        min(x[0].low, x[1].low), min(x[0].high, x[1].high), _stays_norm(op, x)
    ),
    "Multiply": _multiply,
    "Negative": lambda op, x: Range(-x[0].high, -x[0].low),
    "Pad": _pad,
    "Parameter": _parameter,
    "Power": _power,
    "ReduceL1": lambda op, x: Range(0, x[0].size, 1),
    "ReduceL2": lambda op, x: Range(0, x[0].size, 1) if x[0].size < HUGE**0.5 else UNDEFINED,
    "Relu": _rising(lambda x: np.maximum(x, 0)),
    "Round": _rising(np.round),
    "ScaledDotProductAttention": lambda op, x: (
        _around_zero(x[2].size) if x[0].size * x[1].size < HUGE else UNDEFINED
    ),
    "Select": lambda op, x: _hull(*x[1:]),
    "ShapeOf": _fixed(1, 2.0**31),
    "Sinh": _rising(np.sinh),
    "SoftPlus": lambda op, x: Range(0, max(x[0].high, 0) + 1),
    "Sqrt": _rising(np.sqrt, 0),
    "Subtract": lambda op, x: _of(x[0].low - x[1].high, x[0].high - x[1].low),
}


def _stays_norm(op: Any, operands: Sequence[Range]) -> int:
    """A statistic with its epsilon is still one."""
    a, b = operands
    return int(a.norm + b.norm == 1 and any(constant(v) is not None for v in op.input_values()))


def range_of(op: Any, operands: Sequence[Range]) -> Range:
    """Of the op's results, from those of its operands. `UNDEFINED` if they may hold a NaN."""
    if rule := _RULES.get(op.get_type_name()):
        return rule(op, operands)
    values = zip(operands, op.input_values(), strict=True)
    sizes = [each.size for each, value in values if value.get_element_type().is_real()]
    return _around_zero(max(*sizes, 1) if sizes else 2.0**31)
