"""Make sizes that do not fit each other an error.

With open shapes, many kernels take their operands' sizes on trust, and read or write past the end.
A Reshape in front of them costs no copy, and fails before they run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import openvino as ov
import openvino.opset13 as ops

from onnxifi_backends.openvino.graph import barrier, constant, is_float, rank, replace
from onnxifi_py import Subgraph

# The reader turns these into arithmetic that broadcasts. The operand that says how long the first
# must be, and along which axis, if not along the node's `axis`.
_LENGTHS = {
    "BiasGelu": (1, -1),
    "DequantizeLinear": (1, None),
    "FastGelu": (1, -1),
    "GroupNormalization": (1, 1),
    "InstanceNormalization": (1, 1),
    "LayerNormalization": (1, None),
    "PRelu": (1, -1),
    "QuantizeLinear": (1, None),
    "RMSNormalization": (1, None),
}
_EXACT_LENGTHS = ("BiasGelu", "FastGelu", "InstanceNormalization")  # where 1 stands for no other


def pin_broadcast_sizes(graph: onnx.GraphProto, subgraph: Subgraph) -> None:
    """Before the reader. A size of 1 would pass for any other."""
    for index, node in reversed(list(enumerate(graph.node))):
        position, axis = _LENGTHS.get(node.op_type, (0, 0))
        if not position or not any(node.input[position:]):
            continue
        shape, given = subgraph.shape(node.input[0]), subgraph.shape(node.input[position])
        if not shape or not given or len(given) > len(shape):
            continue
        if axis is None and node.op_type.endswith("Linear"):
            axis = next((item.i for item in node.attribute if item.name == "axis"), 1)
        first = len(shape) - len(given) if axis in (None, -1) else axis
        target = np.zeros(len(shape), np.int64)
        for place, size in enumerate(given, first):
            if (
                isinstance(size, int)
                and (size > 1 or node.op_type in _EXACT_LENGTHS)
                and not isinstance(shape[place], int)
            ):
                target[place] = size
        by_group = node.op_type == "GroupNormalization" and _opset(subgraph) < 21
        if target.any() and not by_group and (axis in (None, -1) or len(given) == 1):
            name = f"{node.output[0]}\1sizes"
            graph.initializer.append(onnx.numpy_helper.from_array(target, name))
            pinned = f"{node.input[0]}\1pinned{index}"
            graph.node.insert(
                index, onnx.helper.make_node("Reshape", [node.input[0], name], [pinned])
            )
            graph.node[index + 1].input[0] = pinned


def _opset(subgraph: Subgraph) -> int:
    return next(each.version for each in subgraph.skeleton.opset_import if not each.domain)


def pin_sizes(model: Any) -> None:
    """Make each size that a kernel would trust fail when it does not fit, in place."""
    for op in model.get_ordered_ops():
        if pin := _PINS.get(op.get_type_name()):
            pin(op)
    model.validate_nodes_and_infer_types()


def _size(op: Any, position: int, axis: int) -> Any:
    return op.get_input_partial_shape(position)[axis]


def _pin(op: Any, position: int, axis: int, size: Any) -> None:
    """Require a size of an operand, where the model leaves it open."""
    value = op.input_value(position)
    if size.is_static and _size(op, position, axis).is_dynamic:
        target = np.zeros(rank(value), np.int64)
        target[axis] = size.get_length()
        if is_float(value) and value.get_node().get_type_name().startswith("Reduce"):
            value = barrier(value)  # or the Reshape would be merged into it, and lost
        op.input(position).replace_source_output(ops.reshape(value, target, True).output(0))


def _grouped(axis: int, op: Any) -> None:
    groups, each = _size(op, 1, 0), _size(op, 1, axis)
    if groups.is_static and each.is_static:
        _pin(op, 0, 1, ov.Dimension(groups.get_length() * each.get_length()))


def _product(op: Any) -> None:
    settings = op.get_attributes()
    a, b = (
        -1 if rank(value) == 1 or last else -2
        for value, last in zip(
            op.input_values(), (not settings["transpose_a"], settings["transpose_b"]), strict=True
        )
    )
    _pin(op, 0, a, _size(op, 1, b))
    _pin(op, 1, b, _size(op, 0, a))


def _einsum(op: Any) -> None:
    terms = op.get_attributes()["equation"].partition("->")[0].replace(" ", "").split(",")
    places: dict[str, list[tuple[int, int]]] = {}
    for position, term in enumerate(terms):
        front, _, back = term.partition("...")
        for axis, label in (*enumerate(front), *enumerate(back, -len(back))):
            places.setdefault(label, []).append((position, axis))
    for same in places.values():
        sizes = [_size(op, *place) for place in same]
        for size, (position, axis) in itertools.product(sizes, same):
            if size != 1:  # which broadcasts
                _pin(op, position, axis, size)


def _require(op: Any, position: int, holds: Any) -> None:
    """Fail unless all of `holds` is true, by asking for a shape of another length."""
    value = op.input_value(position)
    missing = ops.convert(ops.logical_not(ops.reduce_logical_and(holds, [0], True)), "i64")
    target = ops.add(ops.shape_of(value), missing)
    op.input(position).replace_source_output(ops.reshape(value, target, False).output(0))


def _is_open(op: Any) -> bool:
    return any(value.get_partial_shape().is_dynamic for value in op.input_values())


def _elements(op: Any) -> None:
    """Beside the axis, the indices must be no larger than the data, and updates must match them."""
    if not _is_open(op):
        return
    data, indices, *rest = op.input_values()
    given: Any = op.get_attributes().get("axis") if not rest else constant(rest[1])
    along = np.arange(rank(data)) == np.sum(given) % rank(data)
    fits = ops.less_equal if rest else ops.equal  # its GatherElements takes no smaller indices
    holds = ops.logical_or(fits(ops.shape_of(indices), ops.shape_of(data)), along)
    if rest:
        holds = ops.logical_and(holds, ops.equal(ops.shape_of(indices), ops.shape_of(rest[0])))
    known = [size.get_length() if size.is_static else 0 for size in op.get_output_partial_shape(0)]
    _require(op, 1, holds)
    if not rest:  # the result has the shape of the indices, of which all was just forgotten
        replace(op.output(0), lambda: ops.reshape(op, np.array(known, np.int64), True))


def _scatter_nd(op: Any) -> None:
    data, indices, updates = op.input_values()
    if _is_open(op) and rank(updates):
        depth = rank(indices) - 1 + rank(data) - rank(updates)
        _pin(op, 1, -1, ov.Dimension(depth))
        parts = (indices, np.arange(rank(indices) - 1)), (data, np.arange(depth, rank(data)))
        wanted = ops.concat(
            [ops.gather(ops.shape_of(v), axes, 0) for v, axes in parts if axes.size], 0
        )
        _require(op, 2, ops.equal(wanted, ops.shape_of(updates)))


def _recurrent(op: Any) -> None:
    weights = 4 if op.get_type_name() == "LSTMSequence" else 3
    _pin(op, 0, 2, _size(op, weights, 2))
    for state in range(1, weights - 1):
        _pin(op, 0, 0, _size(op, state, 0))


_PINS: dict[str, Callable[[Any], None]] = {
    "BatchNormInference": lambda op: _pin(op, 0, 1, _size(op, 1, 0)),
    "Convolution": lambda op: _pin(op, 0, 1, _size(op, 1, 1)),
    "ConvolutionBackpropData": lambda op: _pin(op, 0, 1, _size(op, 1, 0)),
    "Einsum": _einsum,
    "GatherElements": _elements,
    "GroupConvolution": partial(_grouped, 2),
    "GroupConvolutionBackpropData": partial(_grouped, 1),
    "GRUSequence": _recurrent,
    "LSTMSequence": _recurrent,
    "MatMul": _product,
    "RNNSequence": _recurrent,
    "ScatterElementsUpdate": _elements,
    "ScatterNDUpdate": _scatter_nd,
}
