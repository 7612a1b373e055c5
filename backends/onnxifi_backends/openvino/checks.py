"""Extra outputs that say whether a run's results may be used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import constant, is_float, rank
from onnxifi_backends.openvino.ranges import ORDINARY

SPECIAL = "a value is not finite, or is huge"


def add_checks(model: Any, special: list[Any]) -> list[str]:
    """Add an output of figures, if there are any, and then the receipt.

    Returns, for each figure, what is wrong if it is not at most `ORDINARY`.
    """
    figures = [ops.convert(figure, "f32") for figure in special]
    reasons = [SPECIAL] * len(figures)
    for op in model.get_ordered_ops():
        guard, reason = _GUARDS.get(op.get_type_name(), (None, ""))
        if guard and (holds := guard(op)):
            # One more element, since a reduction over none is not to be trusted.
            flat = ops.concat([ops.reshape(holds, [-1], False), ops.constant([True])], 0)
            passes = ops.reduce_logical_and(flat, [0])
            figures.append(ops.select(passes, np.float32(0), np.float32(2 * ORDINARY)))
            reasons.append(reason)
    if shapes := [
        ops.shape_of(op.output(0)) for op in model.get_ordered_ops() if _may_be_empty(op)
    ]:
        has_elements = ops.greater(ops.reduce_min(ops.concat(shapes, 0), [0]), np.int64(0))
        figures.append(ops.select(has_elements, np.float32(0), np.float32(2 * ORDINARY)))
        reasons.append("an input is so small that a result is empty")
    if figures:
        model.add_results([ops.result(ops.concat([ops.unsqueeze(each, 0) for each in figures], 0))])
    # The engine copies a constant to the caller only when all else is done.
    model.add_results([ops.result(ops.constant(np.ones(1, np.float32)))])
    return reasons


def _may_be_empty(op: Any) -> bool:
    """Whether small inputs can leave it no result. What follows is then not to be trusted."""
    kind = op.get_type_name()
    if op.get_output_partial_shape(0).is_static and 0 not in op.get_output_shape(0):
        return False
    if kind.endswith(("Convolution", "Pool")):
        settings = op.get_attributes()
        kernel = settings.get("kernel") or op.get_input_partial_shape(1).get_max_shape()
        pads = np.add(settings["pads_begin"], settings["pads_end"])
        reach = (np.array(list(kernel)[-len(pads) :]) - 1) * settings.get("dilations", 1)
        return bool(np.any(reach > pads))
    is_resize = kind == "Interpolate" or (kind == "Range" and is_float(op.output(0)))
    return is_resize or kind.endswith("BackpropData")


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
        safe = ops.multiply(indices, ops.convert(in_range, indices.get_element_type()))
        op.input(1).replace_source_output(safe.output(0))
    return in_range


def _integers_fit(op: Any) -> Any:
    """Integer nodes were taken on the assumption that sizes are not enormous. This checks it."""
    product = op.get_type_name() == "Multiply"
    kind = op.get_output_element_type(0).get_type_name()
    if kind != "i64" and (product or kind != "i32"):
        return None
    a, b = (ops.abs(ops.convert(value, "f32")) for value in op.input_values())
    if product:
        return ops.less(ops.multiply(a, b), np.float32(2**30))
    return ops.logical_and(ops.less(a, np.float32(2**24)), ops.greater(b, np.float32(0)))


def _more_than_one_column(op: Any) -> Any:
    """A strided convolution of one channel down to a single column reads past its input."""
    result, filters = op.output(0), op.get_input_partial_shape(1)
    if rank(result) < 4 or op.get_attributes()["strides"][-1] == 1 or filters[1] != 1:
        return None
    width = result.get_partial_shape()[-1]
    if width.is_static and width != 1:
        return None
    return ops.greater(ops.gather(ops.shape_of(result), rank(result) - 1, 0), np.int64(1))


def _squeezes_ones(op: Any) -> Any:
    """It would merge an axis of another length into the next."""
    x, axes = op.input_value(0), constant(op.input_values()[-1])
    if op.get_input_size() < 2 or axes is None or not rank(x):
        return None
    open_ = [
        axis for axis in (axes.ravel() % rank(x)).tolist() if x.get_partial_shape()[axis].is_dynamic
    ]
    return ops.equal(ops.gather(ops.shape_of(x), open_, 0), np.int64(1)) if open_ else None


_GUARDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "Squeeze": (_squeezes_ones, "an axis to be squeezed is not of length 1"),
    "Convolution": (_more_than_one_column, "a convolution gives a single column"),
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "ScatterElementsUpdate", "ScatterNDUpdate"),
        (_indices_in_range, "an index is out of range"),
    ),
    **dict.fromkeys(
        ("Divide", "FloorMod", "Mod", "Multiply"),
        (_integers_fit, "an integer is too large to compute exactly, or a divisor is zero"),
    ),
}
