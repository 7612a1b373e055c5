"""The limits that a profile puts on an op."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_py import Refusal, attribute

_QUANTIZERS = ("DequantizeLinear", "QuantizeLinear")


@dataclass(frozen=True)
class Operand:
    """The limits on one input. An empty one is no limit."""

    ranks: Sequence[int]
    types: frozenset[ir.DataType]
    bounds: dict[str, float]  # on its elements, which must then be constant

    def objections(self, label: str, value: ir.Value) -> Iterator[str]:
        """Each limit that the value breaks."""
        rank = "unknown" if value.shape is None else len(value.shape)
        if self.ranks and rank not in self.ranks:
            yield f"input {label} has rank {rank}; {_taken([*self.ranks])}"
        if self.types and value.dtype not in self.types:
            yield f"input {label} is {_wrong_type(value, self.types)}"
        if self.bounds and value.const_value is None:
            yield f"input {label} is not constant"
        numbers = value.const_value.numpy() if self.bounds and value.const_value is not None else ()
        if not _allows(self.bounds, np.ravel(numbers).tolist()):
            yield f"input {label} is out of range; {_taken(self.bounds)}"


@dataclass(frozen=True)
class Rule:
    """The limits on one op."""

    static_shapes: bool = False
    quantized: bool = False
    types: frozenset[ir.DataType] | None = None
    max_rank: int | None = None
    max_dim: int | None = None
    min_dim: int | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    constant: Sequence[int | str] = ()
    input: Mapping[str, Operand] = field(default_factory=dict)
    either: Sequence[Rule] = ()  # of which one must hold
    but_not: Sequence[Rule] = ()  # of which none may

    @property
    def limits_anything(self) -> bool:
        """Whether it could decline any node."""
        return self != Rule()

    def why_not(self, node: ir.Node) -> Refusal | None:
        """Its first objection to the node."""
        return Refusal.of(next(self._objections(node), None), "limit")

    def _objections(self, node: ir.Node) -> Iterator[str]:
        for name, allowed in self.attributes.items():
            value = attribute(node, name)
            if value is not None and not _allows(allowed, value):
                yield f"{name} is {_text(value)}; {_taken(allowed)}"
        formals = _formal_inputs(node)
        for index, value in enumerate(node.inputs):
            formal = formals[min(index, len(formals) - 1)] if formals else None
            label = formal.name if formal else index
            if value is None:
                continue
            if value.const_value is None and (index in self.constant or label in self.constant):
                code = "open-shape" if formal and _is_setting(formal) else "limit"
                yield Refusal(f"input {label} is not constant", code)
            if isinstance(label, str) and label in self.input:
                yield from self.input[label].objections(label, value)
            # A constant shape or list of axes is a setting of the op, not data for the device.
            if value.const_value is None or not (formal and _is_setting(formal)):
                yield from self._operand_objections(node, value)
        for value in node.outputs:
            if value.name:
                yield from self._operand_objections(node, value)
        for case in (case for case in self.but_not if not case.why_not(node)):
            yield f"it is ruled out with {case._in_words()}"
        reasons = [choice.why_not(node) for choice in self.either]
        if reasons and all(reasons):
            is_open = any(reason and reason.code == "open-shape" for reason in reasons)
            yield Refusal(
                "; or else ".join(dict.fromkeys(map(str, reasons))),
                "open-shape" if is_open else "limit",
            )

    def _in_words(self) -> str:
        said = [f"{name}={value}" for name, value in self.attributes.items()]
        said += [
            f"{name} of rank {list(each.ranks)}" for name, each in self.input.items() if each.ranks
        ]
        said += [
            f"{name} of {', '.join(sorted(map(type_name, e.types)))}"
            for name, e in self.input.items()
            if e.types
        ]
        return ", ".join(said) or "these operands"

    def _operand_objections(self, node: ir.Node, value: ir.Value) -> Iterator[str]:
        """Under `quantized` the device sees no floats, so the limits hold for their codes."""
        if not (
            self.quantized
            and value.dtype
            and value.dtype.is_floating_point()
            and value.dtype.bitwidth > 8
        ):
            yield from self._tensor_objections(value)
        elif node.op_type not in _QUANTIZERS:
            gives = value.producer() is node
            others = value.consumers() if gives else [value.producer()]
            op = _QUANTIZERS[gives]
            if (
                not others
                or value.is_graph_output()
                or any(not n or n.op_type != op for n in others)
            ):
                yield "it is not quantised"
            else:
                for other in filter(None, others):
                    codes = other.outputs[0] if gives else other.inputs[0]
                    yield from self._tensor_objections(value if codes is None else codes)

    def _tensor_objections(self, value: ir.Value) -> Iterator[str]:
        if self.types is not None and value.dtype not in self.types:
            yield f"a tensor is {_wrong_type(value, self.types)}"
        shape = value.shape
        if self.static_shapes and (shape is None or not shape.is_static()):
            yield Refusal("dynamic shape", "open-shape")
        if self.max_rank is not None and (shape is None or len(shape) > self.max_rank):
            yield f"rank {'unknown' if shape is None else len(shape)}, limit {self.max_rank}"
        if self.max_dim is not None and any(
            isinstance(dim, int) and dim > self.max_dim for dim in shape or ()
        ):
            yield f"a dimension is over {self.max_dim}"
        if self.min_dim and any(isinstance(dim, int) and dim < self.min_dim for dim in shape or ()):
            yield f"a dimension is under {self.min_dim}"


def type_name(dtype: ir.DataType) -> str:
    """An element type as profiles spell it."""
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_text, value))}]"
    return str(np.float32(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def _taken(allowed: Any) -> str:
    """What `_allows` allows, in words."""
    if isinstance(allowed, dict):
        low, high = (_text(allowed[end]) if end in allowed else "" for end in ("min", "max"))
        if low != high:
            span = (
                f"{low} to {high}" if low and high else f"{low} or more" if low else f"up to {high}"
            )
            return f"only {span} is taken"
        allowed = low
    choices = [*map(_text, allowed if isinstance(allowed, list) else [allowed])]
    return f"only {' or '.join(choices)} is taken" if choices else "it must be absent"


def _wrong_type(value: ir.Value, types: frozenset[ir.DataType]) -> str:
    own = type_name(value.dtype) if value.dtype else "of unknown type"
    return f"{own}; {_taken(sorted(map(type_name, types)))}"


def _formal_inputs(node: ir.Node) -> Sequence[onnx.defs.OpSchema.FormalParameter]:
    key = node.op_type, node.version or 1, node.domain
    return onnx.defs.get_schema(*key).inputs if onnx.defs.has(*key) else ()


def _is_setting(formal: onnx.defs.OpSchema.FormalParameter) -> bool:
    return formal.types <= {"tensor(int32)", "tensor(int64)"} or formal.name in ("roi", "scales")


def _allows(allowed: Any, value: Any) -> bool:
    """`allowed` is a value, a list of values, or a table with min and max.

    For an attribute that is itself a list, a list of plain values holds for each element.
    """
    items = list(value) if isinstance(value, tuple | list) else [value]
    if isinstance(allowed, dict):
        low, high = allowed.get("min", -math.inf), allowed.get("max", math.inf)
        return all(isinstance(item, int | float) and low <= item <= high for item in items)
    choices = allowed if isinstance(allowed, list) else [allowed]
    return items in choices or all(any(_equal(item, c) for c in choices) for item in items)


def _equal(value: Any, choice: Any) -> bool:
    if isinstance(value, float) and isinstance(choice, int | float):
        return math.isclose(value, choice, rel_tol=1e-6)  # attributes are float32
    return bool(value.lower() == str(choice).lower() if isinstance(value, str) else value == choice)
