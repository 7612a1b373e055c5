"""The table of ops, and which nodes they compute exactly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch

from onnxifi_py import attribute, op_name

_T = ir.DataType
FP8 = frozenset({_T.FLOAT8E4M3FN, _T.FLOAT8E5M2})
FLOATS = frozenset({_T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.BFLOAT16})
INTEGERS = frozenset({_T.INT64, _T.INT32, _T.INT16, _T.INT8, _T.UINT8})
NUMBERS = FLOATS | INTEGERS
PLAIN = NUMBERS | {_T.BOOL}
DTYPES = {dtype: getattr(torch, dtype.numpy().name) for dtype in PLAIN | FP8}


@dataclass(frozen=True, eq=False)
class Op:
    """`function` takes the operands in order, and those attributes that it names.

    It may also name `version` (the opset), `count` (of outputs), `dtype` (the result's) and `device`.
    """

    function: Callable[..., Any]
    types: Collection[ir.DataType] = PLAIN  # of its first operand
    settings: Collection[int] = ()  # operands that it takes as Python numbers or lists
    narrowed: Collection[int] = ()  # operands that are rounded under a 16-bit precision
    any_float: bool = False  # whether the others may come rounded, rather than in float32
    only: Mapping[str, Collection[Any]] = field(default_factory=dict)  # other attributes' values
    ignored: Collection[str] = ()  # attributes that change nothing
    outputs: int | None = 1  # the most that it gives
    why_not: Callable[[ir.Node], str | None] = lambda node: None
    checks_indices: bool = False  # it also returns whether one was out of range
    reads_only_shape: bool = False

    @cached_property
    def parameters(self) -> list[str]:
        """The attributes that its function takes."""
        return (
            list(inspect.signature(self.function).parameters)
            if inspect.isfunction(self.function)
            else []
        )


OPS: dict[str, Op] = {}


def op[F: Callable[..., Any]](name: str, **facts: Any) -> Callable[[F], F]:
    """Register the decorated function for these ops."""

    def register(function: F) -> F:
        OPS[name] = Op(function, **facts)
        return function

    return register


def constant(node: ir.Node, position: int) -> Any:
    """An operand's array. None if it is omitted or computed."""
    value = node.inputs[position] if position < len(node.inputs) else None
    return None if value is None or value.const_value is None else value.const_value.numpy()


def has_operand(node: ir.Node, position: int) -> bool:
    return position < len(node.inputs) and node.inputs[position] is not None


def why_not(node: ir.Node) -> str | None:
    """The first reason to decline the node."""
    found = OPS[op_name(node)]
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    for value in values:
        if not isinstance(value.type, ir.TensorType):
            return "a value that is not a tensor" if value.type else "a value of unknown type"
        allowed = found.types if value is values[0] else {*PLAIN, *found.types}
        if value.type.dtype not in allowed:
            return (
                f"it is not computed in {value.type.dtype.numpy().name.replace('object', 'string')}"
            )
    for name in {*node.attributes, *found.only}.difference(found.ignored):
        value = attribute(node, name)
        if (
            value not in (None, *found.only[name])
            if name in found.only
            else name not in found.parameters
        ):
            return f"{name}={value} is not implemented"
    if found.outputs and any(value.name for value in node.outputs[found.outputs :]):
        return "its optional outputs are not implemented"
    return found.why_not(node)
