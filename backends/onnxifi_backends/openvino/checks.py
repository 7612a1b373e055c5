"""Extra outputs that say whether a run's results may be used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import constant, is_float, magnitude, rank

SPECIAL = "a value is not finite, or is huge"
_TAKE_EMPTY = frozenset(
    "Broadcast GatherND Reshape Result ShapeOf Slice Squeeze Transpose Unsqueeze".split()
)
_SIZE_ARITHMETIC = frozenset(
    "Add Concat Convert Equal Gather Less LogicalNot Multiply Range ReduceLogicalAnd Select".split()
)


def add_checks(model: Any, special: list[tuple[Any, float]]) -> list[tuple[float, str]]:
    """Add an output of figures, if there are any, and then the receipt.

    Returns each figure's limit, and what is wrong if it does not keep that.
    """
    figures = [ops.convert(figure, "f32") for figure, _ in special]
    limits = [(limit, SPECIAL) for _, limit in special]
    ordered = model.get_ordered_ops()
    harmless = _may_be_empty(ordered)
    margins = [m for op in ordered if op.get_instance_id() not in harmless and (m := _margins(op))]
    for op in ordered:
        guard, reason = _GUARDS.get(op.get_type_name(), (None, ""))
        if guard and (holds := guard(op)):
            figures.append(_figure(holds))
            limits.append((0, reason))
    if margins:
        shapes, least = zip(*margins, strict=True)
        fits = ops.greater(ops.concat([*map(ops.shape_of, shapes)], 0), np.concatenate(least))
        figures.append(_figure(fits))
        limits.append((0, "an input is so small that a result is empty, or a single column"))
    if figures:
        model.add_results([ops.result(ops.concat([ops.unsqueeze(each, 0) for each in figures], 0))])
    # The engine copies a constant to the caller only when all else is done.
    model.add_results([ops.result(ops.constant(np.ones(1, np.float32)))])
    return limits


def _figure(holds: Any) -> Any:
    # One more element, since a reduction over none is not to be trusted.
    flat = ops.concat([ops.reshape(holds, [-1], False), ops.constant([True])], 0)
    return ops.select(ops.reduce_logical_and(flat, [0]), np.float32(0), np.float32(1))


def _may_be_empty(ordered: list[Any]) -> set[int]:
    """The nodes for which an empty result is ordinary, as in `y[mask] = x[mask]`.

    All that depends on one only moves data or computes sizes, up to where it joins another tensor.
    """
    spoilt: set[int] = set()
    for op in reversed(ordered):
        kind = op.get_type_name()
        if kind == "ScatterNDUpdate":
            spoilt.add(op.input_value(0).get_node().get_instance_id())
        elif kind == "Concat" and is_float(op.output(0)):
            continue
        elif op.get_instance_id() in spoilt or not (
            kind in _TAKE_EMPTY or (kind in _SIZE_ARITHMETIC and not is_float(op.output(0)))
        ):
            spoilt.update(value.get_node().get_instance_id() for value in op.input_values())
    selections = (op for op in ordered if op.get_type_name().endswith(("NonZero", "Slice")))
    return {op.get_instance_id() for op in selections} - spoilt


def _margins(op: Any) -> tuple[Any, np.ndarray] | None:
    """A value, and the sizes that it must exceed. What follows an empty result cannot be trusted.

    For a window that is its input, since one more reader of the result would prevent fusions.
    """
    kind, value = op.get_type_name(), op.output(0)
    if has_window := kind.endswith(("Convolution", "Pool")):
        settings, value = op.get_attributes(), op.input_value(0)
        kernel = settings.get("kernel") or op.get_input_partial_shape(1).get_max_shape()
        reach = (np.array(list(kernel)[2 - rank(value) :]) - 1) * settings.get("dilations", 1)
        pads = (
            reach
            if "same" in settings["auto_pad"]
            else np.add(settings["pads_begin"], settings["pads_end"])
        )
        least = np.array([0, 0, *(reach - pads)], np.int64)
        # A strided convolution of one channel down to a single column reads past its input.
        stride, is_plain = settings["strides"][-1], kind == "Convolution" and rank(value) > 3
        if is_plain and stride > 1 and op.get_input_partial_shape(1)[1] == 1:
            least[-1] += stride
    elif kind == "MVN":
        value, least = op.input_value(0), np.zeros(rank(value), np.int64)
    elif kind.endswith(("Interpolate", "BackpropData", "NonZero")) or (
        kind.endswith(("Range", "Slice")) and is_float(value)
    ):
        least = np.zeros(rank(value), np.int64)
    else:
        return None
    known = [
        size.get_length() if size.is_static else int(has_window)
        for size in value.get_partial_shape()
    ]
    return None if np.all(np.greater(known, least)) else (value, least)


def _indices_in_range(op: Any) -> Any:
    """ONNX makes a token id past the vocabulary an error. OpenVINO returns zeros, or reads wild."""
    kind, data, indices = op.get_type_name(), op.input_value(0), op.input_value(1)
    axes: Any
    if kind in ("GatherND", "ScatterNDUpdate"):
        first, depth = op.get_attributes().get("batch_dims", 0), indices.get_partial_shape()[-1]
        if depth.is_dynamic:
            return None
        axes = np.arange(first, first + depth.get_length())
    elif kind == "GatherElements":
        axes = np.array(op.get_attributes()["axis"])
    elif (axes := constant(op.input_values()[-1])) is None:
        return None
    else:
        axes = axes.reshape(())
    lengths = [data.get_partial_shape()[int(axis)] for axis in axes.flat]
    if (values := constant(indices)) is not None and all(n.is_static for n in lengths):
        sizes = np.array([n.get_length() for n in lengths])
        if np.all((-sizes <= values) & (values < sizes)):
            return None
    size = ops.gather(ops.shape_of(data, indices.get_element_type()), axes % rank(data), 0)
    in_range = ops.logical_and(ops.less(indices, size), ops.less_equal(ops.negative(size), indices))
    if kind != "Gather":
        zero = ops.constant(0, indices.get_element_type())  # and with open sizes, none from the end
        counted_up = ops.add(
            indices,
            ops.multiply(size, ops.convert(ops.less(indices, zero), zero.get_element_type())),
        )
        safe = ops.multiply(counted_up, ops.convert(in_range, indices.get_element_type()))
        op.input(1).replace_source_output(safe.output(0))
    return in_range


def _integers_fit(op: Any) -> Any:
    """Integer nodes were taken on the assumption that sizes are not enormous. This checks it."""
    product = op.get_type_name() == "Multiply"
    kind = op.get_output_element_type(0).get_type_name()
    if kind != "i64" and (product or kind != "i32"):
        return None
    a, b = (magnitude(ops.convert(value, "f32").output(0)) for value in op.input_values())
    if product:
        return ops.less(ops.multiply(a, b), np.float32(2**30))
    return ops.logical_and(ops.less(a, np.float32(2**24)), ops.greater(b, np.float32(0)))


def _squeezes_ones(op: Any) -> Any:
    """It would merge an axis of another length into the next."""
    x, axes = op.input_value(0), constant(op.input_values()[-1])
    if op.get_input_size() < 2 or axes is None or not rank(x):
        return None
    open_ = [
        axis for axis in (axes.ravel() % rank(x)).tolist() if x.get_partial_shape()[axis].is_dynamic
    ]
    return ops.equal(ops.gather(ops.shape_of(x), open_, 0), np.int64(1)) if open_ else None


def _broadcasts(op: Any) -> Any:
    """It may drop an Expand, and with it the error of a size that does not fit."""
    x, target = op.input_values()[:2]
    length = target.get_partial_shape()[0]
    if x.get_partial_shape().is_static or length.is_dynamic:
        return None
    last = np.arange(-min(rank(x), length.get_length()), 0)
    have = ops.gather(ops.shape_of(x), last + rank(x), 0)
    want = ops.convert(ops.gather(target, last + length.get_length(), 0), "i64")
    either_is_one = ops.equal(ops.minimum(have, want), np.int64(1))
    return ops.logical_or(ops.equal(have, want), either_is_one) if last.size else None


_GUARDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "Broadcast": (_broadcasts, "sizes do not fit each other"),
    "Squeeze": (_squeezes_ones, "an axis to be squeezed is not of length 1"),
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "ScatterElementsUpdate", "ScatterNDUpdate"),
        (_indices_in_range, "an index is out of range"),
    ),
    **dict.fromkeys(
        ("Divide", "FloorMod", "Mod", "Multiply"),
        (_integers_fit, "an integer is too large to compute exactly, or a divisor is zero"),
    ),
}
