"""Keep the engine from the fusions that change results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import (
    COMPARISONS,
    CONVERSIONS,
    MOVES,
    barrier,
    constant,
    is_float,
    rank,
    replace,
)

_ARITHMETIC = frozenset("Add Divide Multiply Subtract".split())
_CONVOLUTIONS = frozenset(
    "Convolution ConvolutionBackpropData GroupConvolution GroupConvolutionBackpropData".split()
)
_JUMPS = COMPARISONS | {"Ceiling", "Floor", "FloorMod", "Mod", "Round", "Sign", "TopK"}
_KEEP_TIES = (
    MOVES
    | _ARITHMETIC
    | {
        *CONVERSIONS,
        *"Abs Clamp Concat MaxPool Maximum Minimum Negative Pad ReduceMax ReduceMin Relu Select".split(),
    }
)
# It takes a constant that is merely near one of these for a part of Gelu or HardSwish.
_IN_ACTIVATIONS = np.array(
    [math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1 / 6, 0.5, 1, 3, 6]
)
# The engine appends elementwise nodes to the kernels of these, with one constant for each channel.
_HOSTS = _CONVOLUTIONS | {
    *"AvgPool Einsum FakeQuantize GroupNormalization Interpolate MVN MatMul MaxPool NormalizeL2".split(),
    *(f"Reduce{kind}" for kind in "L1 L2 Max Mean Min Prod Sum".split()),
}
_TRUSTED_HOSTS = _CONVOLUTIONS | {"MatMul"}  # to find the axis of the channels


def prevent_wrong_fusions(model: Any, rounded_later: Sequence[bool]) -> None:
    """`rounded_later` says for each output whether a comparison or a rounding follows it."""
    constants: set[int] = set()  # or so they may be, once shapes are known
    hosts: dict[int, str] = {}  # for each node, the kind of kernel that it could be appended to
    for op in model.get_ordered_ops():
        kind, key = op.get_type_name(), op.get_instance_id()
        sources = [value.get_node().get_instance_id() for value in op.input_values()]
        if kind in ("Constant", "ShapeOf") or (sources and constants.issuperset(sources)):
            constants.add(key)
            continue
        if kind in _CONVOLUTIONS:
            _keep_factor_out(op, constants)
        if kind in _HOSTS:
            hosts[key] = kind
        elif kind in MOVES:
            if sources[0] in hosts:  # the move may turn out to be idle
                hosts[key] = kind
        elif kind == "BatchNormInference" and hosts.get(sources[0], "") not in {"", *_CONVOLUTIONS}:
            _block(op, 0)  # it becomes a factor and a term for each channel
        elif is_float(op.output(0)):
            host = next((hosts[source] for source in sources if source in hosts), None)
            fixed = [source in constants for source in sources]
            scales = (kind in _ARITHMETIC or kind == "PRelu") and any(fixed)
            if kind == "Subtract" and not any(fixed) and hosts.get(sources[0]) in _CONVOLUTIONS:
                _block(op, 0)  # with one channel and open sizes, parts of the convolution are lost
                continue
            if scales and kind == "Multiply":
                _align_factor(op, fixed.index(True), constants)
            if scales and _separate_constant(op, fixed.index(True), host):
                continue
            if host and (fixed.count(False) == 1 or kind == "Add"):
                hosts[key] = host
    _round_as_written(model.get_ordered_ops(), [*compress(model.get_results(), rounded_later)])


def _block(op: Any, position: int) -> None:
    op.input(position).replace_source_output(barrier(op.input_value(position)))


def _varying_axes(value: Any, of_rank: int) -> list[int]:
    shape = value.get_partial_shape()
    return [axis for axis, size in enumerate(shape, of_rank - len(shape)) if size != 1]


def _keep_factor_out(op: Any, constants: set[int]) -> None:
    """It folds a constant factor into the filters, even one that varies along a spatial axis."""
    source = op.input_value(0).get_node()
    if source.get_type_name() in ("Multiply", "Divide") and any(
        value.get_node().get_instance_id() in constants
        and _varying_axes(value, rank(op.output(0))) not in ([], [1])
        for value in source.input_values()
    ):
        _block(op, 0)


def _align_factor(op: Any, position: int, constants: set[int]) -> None:
    """As the slope of a PRelu that is spelt out, a vector would be applied to the second axis."""
    factor, full = op.input_value(position), rank(op.output(0))
    if rank(factor) == 1 < full and _varying_axes(factor, full):
        aligned = ops.unsqueeze(factor, np.arange(full - 1))
        op.input(position).replace_source_output(aligned.output(0))
        constants.add(aligned.get_instance_id())


def _separate_constant(op: Any, position: int, host: str | None) -> bool:
    """Keep arithmetic with a constant apart from the nodes before it if need be, and say so."""
    fixed, data, result = op.input_value(position), op.input_value(1 - position), op.output(0)
    if op.get_type_name() != "PRelu" and (extra := rank(result) - rank(data)):  # it would lose them
        op.input(1 - position).replace_source_output(
            ops.unsqueeze(data, np.arange(extra)).output(0)
        )
        _block(op, 1 - position)
        return True
    if axes := _varying_axes(fixed, rank(result)):
        channels = rank(result) - 1 if host == "MatMul" else 1
        same = (
            data.get_partial_shape()[channels] == result.get_partial_shape()[channels]
            if axes == [channels]
            else False
        )
        if not host or (same and host in _TRUSTED_HOSTS):
            return False
        _block(op, 1 - position)
        return True
    if host and host.startswith("Reduce") and op.get_type_name() in ("Divide", "Multiply"):
        _block(op, 1 - position)  # two reductions with a factor each would share one
        return True
    number = constant(fixed)
    distances = np.abs(np.abs(number.item() if number is not None else 0) / _IN_ACTIVATIONS - 1)
    if is_near := bool(2e-6 < distances.min() < 0.03):
        replace(result, lambda: barrier(result))
    return is_near


def _round_as_written(ordered: list[Any], results: list[Any]) -> None:
    """Before a comparison or a rounding, the last bit counts: 21 / 7 must not be 21 * (1 / 7).

    The engine would multiply by a reciprocal, and merge neighbouring sums and products.
    """
    exact = {result.input_value(0).get_node().get_instance_id() for result in results}
    for op in reversed(ordered):
        kind = op.get_type_name()
        truncates = kind in CONVERSIONS and not is_float(op.output(0))
        matters = kind in _KEEP_TIES and op.get_instance_id() in exact
        if not (kind in _JUMPS or truncates or matters) or _is_normalisation(op):
            continue
        exact.update(v.get_node().get_instance_id() for v in op.input_values() if is_float(v))
        if kind in _ARITHMETIC and matters:
            if kind == "Divide":
                op.get_rt_info()["nonconvertable_divide_0"] = True
                if constant(op.input_value(1)) is None:  # appended to a kernel, c / x becomes x / c
                    _block(op, 1)
            replace(op.output(0), lambda op=op: barrier(op.output(0)))


def _is_normalisation(op: Any) -> bool:
    """A division by the root of a sum. Engines differ there anyway, and its fusion is worth much."""
    if (
        op.get_type_name() != "Divide"
        or (root := op.input_value(1).get_node()).get_type_name() != "Sqrt"
    ):
        return False
    return bool(root.input_value(0).get_node().get_type_name() == "Add")
