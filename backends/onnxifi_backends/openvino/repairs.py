"""Changes to an OpenVINO model that make it mean what the ONNX model means."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import (
    CONVERSIONS,
    barrier,
    constant,
    is_float,
    like,
    magnitude,
    rank,
    replace,
)
from onnxifi_backends.openvino.resize import nearest_by_gathering

# The engine may lay out the results of these, and so of what follows, with the channels last.
_CHANNELS_LAST = ("Convolution", "BackpropData", "Pool", "Interpolate")


def repair(model: Any) -> None:
    """Replace each op that the engine computes wrongly, in place."""
    ordered = model.get_ordered_ops()
    moves_channels = any(op.get_type_name().endswith(_CHANNELS_LAST) for op in ordered)
    repairs = _REPAIRS | ({"Broadcast": _broadcast, "Tile": _tile} if moves_channels else {})
    for op in ordered:
        if build := repairs.get(op.get_type_name()):
            replace(op.output(0), partial(build, op))


def _keep_infinity(op: Any) -> Any:
    """The largest of nothing, or of -inf alone, is -inf. OpenVINO gives the lowest finite number."""
    if not is_float(x := op.input_value(0)):
        return None
    infinity = like(-np.inf if op.get_type_name() == "ReduceMax" else np.inf, x)
    others = ops.convert(ops.not_equal(x, infinity), "f32")
    found = ops.reduce_max(others, op.input_value(1), op.get_attributes()["keep_dims"])
    return ops.select(ops.greater(found, np.float32(0)), op, infinity)


def _softplus(op: Any) -> Any:
    """Its own is off by 2e-6 for very negative inputs, and so goes below zero. Mish does not mind."""
    if all(
        reader.get_node().get_type_name() == "Tanh" for reader in op.output(0).get_target_inputs()
    ):
        return None
    x = op.input_value(0)
    small, one = ops.exp(ops.negative(magnitude(x))), like(1, x)
    # log(1 + small), by its series where the sum would lose the digits of `small`.
    series = ops.multiply(
        small,
        ops.subtract(
            one,
            ops.multiply(small, ops.subtract(like(0.5, x), ops.multiply(small, like(1 / 3, x)))),
        ),
    )
    direct = ops.log(barrier(ops.add(small, one).output(0)))
    return ops.add(ops.relu(x), ops.select(ops.less(small, like(0.02, x)), series, direct))


def _never_true(op: Any) -> Any:
    """Fused after another op, IsNaN reads the wrong register. A run with a NaN is declined anyway."""
    return ops.less(x := op.input_value(0), like(-np.inf, x))


def _truncate(op: Any) -> Any:
    """A conversion that is fused into another kernel rounds to the nearest integer."""
    x, kind = op.input_value(0), op.get_output_element_type(0)
    is_whole = x.get_node().get_type_name() == "FakeQuantize" or constant(x) is not None
    if is_whole or not (is_float(x) and kind.is_integral_number()):
        return None
    return ops.convert(ops.select(ops.less(x, like(0, x)), ops.ceiling(x), ops.floor(x)), kind)


def _divide(op: Any) -> None:
    """It would take x / x for 1, even where x is 0."""
    if is_float(x := op.input_value(0)) and x == op.input_value(1):
        op.input(1).replace_source_output(barrier(x))


def _product_of_vectors(op: Any) -> Any:
    """Its fusions take the axis that a vector lacks for the channels."""
    a, b = op.input_values()
    if min(rank(a), rank(b)) > 1 or not is_float(a):
        return None
    settings, lacking = (
        op.get_attributes(),
        [axis for axis, v in ((-2, a), (-1, b)) if rank(v) == 1],
    )
    rows = (ops.unsqueeze(a, 0), False) if rank(a) == 1 else (a, settings["transpose_a"])
    columns = (ops.unsqueeze(b, 1), False) if rank(b) == 1 else (b, settings["transpose_b"])
    product = ops.matmul(rows[0], columns[0], rows[1], columns[1])
    return ops.squeeze(barrier(product.output(0)), lacking)


def _broadcast(op: Any) -> Any:
    """It shares the kernel of Tile."""
    x, target = op.input_values()[:2]
    is_picture = rank(x) > 2 and rank(op.output(0)) in (4, 5)
    if not (is_float(x) and is_picture) or constant(x) is not None:
        return None
    if op.get_attributes()["mode"].lower() == "explicit":
        return None
    return ops.add(x, ops.broadcast(like(-0.0, x), target))


def _tile(op: Any) -> Any:
    """Its kernel mixes up the axes of a tensor whose channels come last."""
    x, repeats = op.input_value(0), constant(op.input_value(1))
    if repeats is None or rank(x) not in (4, 5) or not repeats.all():
        return None
    for axis in np.flatnonzero(repeats != 1).tolist():
        length = ops.gather(ops.shape_of(x), axis, 0)
        places = ops.tile(
            ops.range(np.int64(0), length, np.int64(1), "i32"), repeats[axis : axis + 1]
        )
        x = ops.gather(x, places, axis).output(0)
    return x


def _abs(op: Any) -> Any:
    x = op.input_value(0)
    return (
        magnitude(x) if rank(x) == 1 and (is_float(x) or len(x.get_target_inputs()) > 1) else None
    )


_REPAIRS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(CONVERSIONS, _truncate),
    "Interpolate": nearest_by_gathering,
    "Abs": _abs,
    "Divide": _divide,
    "MatMul": _product_of_vectors,
    "IsNaN": _never_true,
    "ReduceMax": _keep_infinity,
    "ReduceMin": _keep_infinity,
    "SoftPlus": _softplus,
}
