"""Small tools for reading and changing an OpenVINO model."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino.opset13 as ops

# These give elements of their first operand as they are.
MOVES = frozenset(
    """Broadcast DepthToSpace Gather GatherElements GatherND Identity Reshape ReverseSequence Roll
    Slice SpaceToDepth Split Squeeze StridedSlice Tile Transpose Unsqueeze VariadicSplit""".split()
)
CONVERSIONS = ("Convert", "ConvertLike")
COMPARISONS = frozenset("Equal Greater GreaterEqual Less LessEqual NotEqual".split())


def is_float(value: Any) -> bool:
    return bool(value.get_element_type().is_real())


def rank(value: Any) -> int:
    return int(value.get_partial_shape().rank.get_length())


def constant(value: Any) -> np.ndarray | None:
    """The numbers of a constant, before any conversion."""
    op = value.get_node()
    while op.get_type_name() in CONVERSIONS:
        op = op.input_value(0).get_node()
    return np.asarray(op.get_data()) if op.get_type_name() == "Constant" else None


def like(number: Any, value: Any) -> Any:
    """A constant of the value's element type."""
    return ops.constant(np.asarray(number, np.float32), value.get_element_type())


def barrier(value: Any) -> Any:
    """The same value, through a node that the engine fuses and reorders no arithmetic across."""
    return ops.maximum(value, like(-np.inf, value)).output(0)


def replace(value: Any, build: Any) -> None:
    """Give the value's readers the result of `build()`, which may itself read the value."""
    readers = value.get_target_inputs()
    if (node := build()) is not None:
        for reader in readers:
            reader.replace_source_output(node.output(0) if hasattr(node, "output") else node)
