"""Small tools for reading and changing an OpenVINO model."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops

# These give elements of their first operand as they are.
MOVES = frozenset(
    """Broadcast DepthToSpace Gather GatherElements GatherND Identity Reshape Reverse ReverseSequence
    Roll Slice SpaceToDepth Split Squeeze StridedSlice Tile Transpose Unsqueeze VariadicSplit""".split()
)
CONVERSIONS = ("Convert", "ConvertLike")
COMPARISONS = frozenset("Equal Greater GreaterEqual Less LessEqual NotEqual".split())


def is_float(value: Any) -> bool:
    """Whether the value's elements are floating-point."""
    return bool(value.get_element_type().is_real())


def rank(value: Any) -> int:
    """The value's number of axes."""
    return int(value.get_partial_shape().rank.get_length())


def constant(value: Any) -> np.ndarray | None:
    """The numbers of a constant, before any conversion."""
    op = value.get_node()
    while op.get_type_name() in CONVERSIONS:
        op = op.input_value(0).get_node()
    if op.get_type_name() != "Constant":
        return None
    numbers = np.asarray(op.get_data())
    if op.get_output_element_type(0) == ov.Type.bf16:  # whose bits it labels as float16
        return np.asarray(numbers.view(ml_dtypes.bfloat16), np.float32)
    return numbers


def like(number: Any, value: Any) -> Any:
    """A constant of the value's element type."""
    kind, array = value.get_element_type(), np.asarray(number, np.float32)
    if kind == ov.Type.bf16:  # it takes no infinity for that, except as bits
        bits = array.astype(ml_dtypes.bfloat16).reshape(1).view(np.uint16)
        return ov.op.Constant(ov.Tensor(bits, ov.Shape([]), kind), shared_memory=False)
    return ops.constant(array, kind)


def barrier(value: Any) -> Any:
    """The same value, through a node that the engine fuses and reorders no arithmetic across."""
    return ops.maximum(value, like(-np.inf, value)).output(0)


def magnitude(value: Any) -> Any:
    """Abs. The engine would move its own into a Concat of vectors, and so change that for all readers."""
    return ops.maximum(value, ops.negative(value)) if rank(value) == 1 else ops.abs(value)


def replace(value: Any, build: Any) -> None:
    """Give the value's readers the result of `build()`, which may itself read the value."""
    readers = value.get_target_inputs()
    if (node := build()) is not None:
        for reader in readers:
            reader.replace_source_output(node.output(0) if hasattr(node, "output") else node)
