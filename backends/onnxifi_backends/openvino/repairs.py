"""Changes to an OpenVINO model that make it mean what the ONNX model means."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino.opset13 as ops


def keep_infinities(model: Any) -> None:
    """The largest of nothing, or of -inf alone, is -inf. OpenVINO gives the lowest finite number."""
    for op in model.get_ordered_ops():
        start = {"ReduceMax": -np.inf, "ReduceMin": np.inf}.get(op.get_type_name())
        if start is not None and op.get_output_element_type(0).is_real():
            readers = op.output(0).get_target_inputs()
            infinity = ops.convert(ops.constant(np.float32(start)), op.get_output_element_type(0))
            others = ops.convert(ops.not_equal(op.input_value(0), infinity), "f32")
            found = ops.reduce_max(others, op.input_value(1), op.get_attributes()["keep_dims"])
            repaired = ops.select(ops.greater(found, np.float32(0)), op, infinity).output(0)
            for reader in readers:
                reader.replace_source_output(repaired)


def sharpen_softplus(model: Any) -> None:
    """Its own is off by 2e-6 for very negative inputs, and so goes below zero. Mish does not mind."""
    for op in (op for op in model.get_ordered_ops() if op.get_type_name() == "SoftPlus"):
        x, readers = op.input_value(0), op.output(0).get_target_inputs()
        one = ops.convert(ops.constant(np.float32(1)), op.get_output_element_type(0))
        inner = ops.add(ops.exp(ops.negative(ops.abs(x))), one)
        # The idle maximum keeps the engine from fusing this back into its own.
        repaired = ops.add(ops.relu(x), ops.log(ops.maximum(inner, one)))
        for reader in (reader for reader in readers if reader.get_node().get_type_name() != "Tanh"):
            reader.replace_source_output(repaired.output(0))


def add_receipt(model: Any) -> None:
    """Add an output of 1. The engine copies a constant to the caller only when all else is done."""
    model.add_results([ops.result(ops.constant(np.ones(1, np.float32)))])


def add_guard(model: Any) -> bool:
    """Add an output that is false if a run's results must not be used. Says if there is one."""
    checks = []
    for op in model.get_ordered_ops():
        if (guard := _GUARDS.get(op.get_type_name())) and (holds := guard(op)):
            checks.append(ops.reshape(holds, [-1], special_zero=False))
    if checks:
        # One more element, since a reduction over none is not to be trusted.
        together = ops.concat([*checks, ops.constant([True])], 0)
        model.add_results([ops.result(ops.reduce_logical_and(together, [0]))])
    return bool(checks)


def _indices_in_range(op: Any) -> Any:
    """ONNX makes a token id past the vocabulary an error. OpenVINO returns zeros, or reads wild."""
    kind, data, indices = op.get_type_name(), op.input_value(0), op.input_value(1)
    axes: Any
    if kind == "GatherND":
        first, depth = op.get_attributes()["batch_dims"], indices.get_partial_shape()[-1]
        if depth.is_dynamic:
            return None
        axes = np.arange(first, first + depth.get_length())
    else:
        axes = np.array(
            op.input_value(2).get_node().get_data().item()
            if kind == "Gather"
            else op.get_attributes()["axis"]
        )
    lengths = [data.get_partial_shape()[int(axis)] for axis in axes.flat]
    if indices.get_node().get_type_name() == "Constant" and all(n.is_static for n in lengths):
        sizes, values = np.array([n.get_length() for n in lengths]), indices.get_node().get_data()
        if np.all((-sizes <= values) & (values < sizes)):
            return None
    size = ops.gather(ops.shape_of(data, indices.get_element_type()), axes, 0)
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
    size = ops.abs(ops.convert(op.input_value(0), "f32"))
    if product:
        size = ops.multiply(size, ops.abs(ops.convert(op.input_value(1), "f32")))
    return ops.less(size, np.float32(2**30 if product else 2**24))


_GUARDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _indices_in_range),
    **dict.fromkeys(("Divide", "FloorMod", "Mod", "Multiply"), _integers_fit),
}
