"""Changes to an OpenVINO model that make it mean what the ONNX model means."""

from __future__ import annotations

from functools import reduce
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


def guard_indices(model: Any) -> bool:
    """Add an output that says whether all computed indices are in range, if there are any.

    ONNX makes a token id past the vocabulary an error. OpenVINO returns zeros, or reads wild.
    """
    checks = []
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        if kind not in ("Gather", "GatherElements", "GatherND"):
            continue
        data, indices = op.input_value(0), op.input_value(1)
        if indices.get_node().get_type_name() == "Constant":
            continue
        axes: Any
        if kind == "GatherND":
            first, depth = op.get_attributes()["batch_dims"], indices.get_partial_shape()[-1]
            if depth.is_dynamic:
                continue
            axes = np.arange(first, first + depth.get_length())
        else:
            axes = op.input_value(2) if kind == "Gather" else np.array(op.get_attributes()["axis"])
        size = ops.gather(ops.shape_of(data, indices.get_element_type()), axes, 0)
        in_range = ops.logical_and(
            ops.less(indices, size), ops.less_equal(ops.negative(size), indices)
        )
        flat = ops.reshape(in_range, [-1], special_zero=False)
        # One more element, since a reduction over none is not to be trusted.
        checks.append(ops.reduce_logical_and(ops.concat([flat, ops.constant([True])], 0), [0]))
        if kind != "Gather":
            safe = ops.multiply(indices, ops.convert(in_range, indices.get_element_type()))
            op.input(1).replace_source_output(safe.output(0))
    if checks:
        model.add_results([ops.result(reduce(ops.logical_and, checks))])
    return bool(checks)
