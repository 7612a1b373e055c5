"""What the bundled rewrites share: reading a node, and writing ops that differ between opsets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.rule import Results, Rewrite

END = np.iinfo(np.int64).max
OPEN = -1  # a size that is not known, as Reshape writes it
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}  # from this opset, and else 18
Write = Callable[..., Results]


class Inapplicable(Exception):
    """The rewrite does not hold for this node."""


class Rewrites(list[Rewrite]):
    """A module's rewrites, in order."""

    def add(
        self, name: str, ops: str, forms: Iterable[Any] | None = None, removes: str = ""
    ) -> Callable[[Write], Write]:
        """Register `write(node, tape)`, or `write(node, tape, form)` once for each of the `forms`."""

        def register(write: Write) -> Write:
            for extra in [()] if forms is None else [(form,) for form in forms]:
                self.append(
                    Rewrite(name, ops.split(), partial(_write, write, extra), removes.split())
                )
            return write

        return register


def _write(write: Write, extra: Sequence[Any], node: ir.Node, tape: Tape) -> Results:
    try:
        require(tape.opset >= 7)  # before which arithmetic does not broadcast as numpy does
        return write(node, tape, *extra)
    except Inapplicable:
        return None


def require(condition: object) -> None:
    """Leave the rewrite unless this holds."""
    if not condition:
        raise Inapplicable


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be absent."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None and value.name]


def stored(value: ir.Value | None) -> np.ndarray:
    """The value of what must be a constant."""
    if value is None or value.const_value is None:
        raise Inapplicable
    try:
        return value.const_value.numpy()
    except OnnxifiError:  # it cannot be computed, which harms only a run that needs it
        raise Inapplicable from None


def weight(value: ir.Value | None) -> np.ndarray:
    """`stored`, unless it is computed, as from codes. A rewrite would then enlarge the model."""
    require(value is not None and (value.producer() is None or giver(value, "Constant")))
    return stored(value)


def setting(node: ir.Node, name: str, index: int) -> Any:
    """What old opsets hold in an attribute, and new ones in an input, which must be constant."""
    value = optional(node, index)
    return attribute(node, name) if value is None else stored(value).tolist()


def settings(node: ir.Node) -> dict[str, Any]:
    """The attributes that it spells out."""
    return {name: item.value for name, item in node.attributes.items()}


def sizes(value: ir.Value | None) -> list[int]:
    """The shape of a value that must have a known rank, and no size of 0."""
    if value is None or value.shape is None or 0 in list(value.shape):
        raise Inapplicable
    return [size if isinstance(size, int) else OPEN for size in value.shape]


def product(shape: Sequence[int]) -> int:
    """The size of these axes as one."""
    return OPEN if OPEN in shape else math.prod(shape)


def number(like: ir.Node | ir.Value, value: Any) -> np.ndarray:
    """A constant of a value's type, or of that of a node's first input, which must be a float."""
    source = like.inputs[0] if isinstance(like, ir.Node) else like
    if source is None or source.dtype is None or source.dtype not in FLOATS:
        raise Inapplicable
    return np.array(value, source.dtype.numpy())


def giver(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that gives the value, if it is one of these standard ops."""
    node = None if value is None else value.producer()
    return node if node is not None and not node.domain and node.op_type in ops else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads the value, if nothing else needs it."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes of a reduction, ascending from 0."""
    rank, axes = len(sizes(node.inputs[0])), setting(node, "axes", 1)
    require(rank and (axes or not attribute(node, "noop_with_empty_axes")))
    return sorted({axis % rank for axis in axes or range(rank)})


def along(tape: Tape, op: str, x: Any, axes: Sequence[int], **attributes: Any) -> str:
    """A reduction, Squeeze or Unsqueeze."""
    if tape.opset >= _AXES_AS_INPUT.get(op, 18):
        return tape(op, x, np.array(axes, np.int64), **attributes)
    return tape(op, x, axes=list(axes), **attributes)


def sliced(tape: Tape, x: Any, axis: int, start: int, end: int) -> str:
    """A Slice on one axis."""
    if tape.opset < 10:
        return tape("Slice", x, starts=[start], ends=[end], axes=[axis])
    return tape("Slice", x, [start], [end], [axis])


def clipped(tape: Tape, x: Any, lowest: np.ndarray, highest: np.ndarray) -> str:
    """A Clip."""
    require(tape.opset >= 12 or lowest.dtype != np.float64)
    if tape.opset < 11:
        return tape("Clip", x, min=float(lowest), max=float(highest))
    return tape("Clip", x, lowest, highest)


def reshaped(tape: Tape, x: Any, shape: Sequence[int]) -> str:
    """A Reshape, which can infer one size."""
    require(list(shape).count(OPEN) <= 1)
    return tape("Reshape", x, np.array(shape, np.int64))


def transposed(tape: Tape, x: Any, order: Sequence[int]) -> Any:
    """A Transpose, unless the axes are in order."""
    return x if list(order) == sorted(order) else tape("Transpose", x, perm=list(order))


def plus(tape: Tape, x: Any, bias: ir.Value | None) -> Any:
    """With the bias, if there is one."""
    return x if bias is None else tape("Add", x, bias)
