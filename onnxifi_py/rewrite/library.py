"""The rewrites that come with the project, in the order in which they are tried."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.definitions import DEFINITION
from onnxifi_py.rewrite.rule import Results, Rewrite

_END = np.iinfo(np.int64).max
_LONGEST_REFLECTION = 16  # it takes a Slice for each step
_Write = Callable[[ir.Node, Tape], Results]
_OWN: list[Rewrite] = []


def bundled() -> list[Rewrite]:
    """All of them."""
    return [*_OWN, DEFINITION]


def _rewrite(name: str, *ops: str) -> Callable[[_Write], _Write]:
    def register(write: _Write) -> _Write:
        _OWN.append(Rewrite(name, ops, write))
        return write

    return register


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _setting(node: ir.Node, name: str, index: int) -> Any:
    """What old opsets hold in an attribute and new ones in an input. None unless it is constant."""
    value = _input(node, index)
    if value is None:
        return attribute(node, name)
    return None if value.const_value is None else value.const_value.numpy().tolist()


def _shape(node: ir.Node) -> ir.Shape | None:
    return node.inputs[0].shape if node.inputs[0] is not None else None


def _number(node: ir.Node, value: float) -> np.ndarray:
    dtype = node.inputs[0].dtype if node.inputs[0] is not None else None
    return np.array(value, dtype.numpy() if dtype else np.float32)


def _with_axes(tape: Tape, op: str, since: int, x: Any, axes: list[int]) -> str:
    return tape(op, x, axes) if tape.opset >= since else tape(op, x, axes=axes)


def _slice(tape: Tape, x: Any, axis: int, start: int, end: int) -> str:
    if tape.opset < 10:
        return tape("Slice", x, starts=[start], ends=[end], axes=[axis])
    return tape("Slice", x, [start], [end], [axis])


def _element(tape: Tape, x: Any, axis: int, index: int) -> str:
    return _slice(tape, x, axis, index, index + 1 or _END)


@_rewrite("reflect-pad", "Pad")
def _reflect_pad(node: ir.Node, tape: Tape) -> Results:
    """Single slices, since the devices that lack this mode seldom have a negative step."""
    pads, mode, x = _setting(node, "pads", 1), attribute(node, "mode"), node.inputs[0]
    if (
        mode not in ("reflect", "edge")
        or not pads
        or not 0 <= min(pads) <= max(pads) <= _LONGEST_REFLECTION
    ):
        return None
    count = len(pads) // 2
    axes = range(count) if _input(node, 3) is None else _setting(node, "axes", 3)
    if axes is None or x is None:
        return None
    result, step = str(x.name), int(mode == "reflect")
    for axis, before, after in zip(axes, pads[:count], pads[count:], strict=True):
        length = None if x.shape is None else x.shape[axis]
        if step and isinstance(length, int) and max(before, after) >= length:
            return None
        head = [_element(tape, result, axis, step * i) for i in range(before, 0, -1)]
        tail = [_element(tape, result, axis, -1 - step * i) for i in range(1, after + 1)]
        result = tape("Concat", *head, result, *tail, axis=axis) if head or tail else result
    return result


@_rewrite("split", "Split")
def _split(node: ir.Node, tape: Tape) -> Results:
    axis, shape = attribute(node, "axis") or 0, _shape(node)
    sizes = _setting(node, "split", 1)
    if not sizes and _input(node, 1) is None and shape and isinstance(length := shape[axis], int):
        sizes = [math.ceil(length / len(node.outputs))] * len(node.outputs)
    if not sizes:
        return None
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_slice(tape, node.inputs[0], axis, start, end) for start, end in edges]


@_rewrite("scalar-gather", "Gather")
def _scalar_gather(node: ir.Node, tape: Tape) -> Results:
    indices, axis = node.inputs[1], attribute(node, "axis")
    if (
        indices is None
        or indices.shape not in ([], [1])
        or (index := _setting(node, "", 1)) is None
    ):
        return None
    if isinstance(index, list):
        return _element(tape, node.inputs[0], axis, index[0])
    return _with_axes(tape, "Squeeze", 13, _element(tape, node.inputs[0], axis, index), [axis])


@_rewrite("scalar-gather", "Gather")
def _scalar_gather_by_reshape(node: ir.Node, tape: Tape) -> Results:
    indices, shape = node.inputs[1], node.outputs[0].shape
    if (
        indices is None
        or indices.shape != []
        or shape is None
        or not shape.is_static()
        or 0 in list(shape)
    ):
        return None
    if (index := _setting(node, "", 1)) is None:
        return None
    part = _element(tape, node.inputs[0], attribute(node, "axis"), index)
    return tape("Reshape", part, np.array(shape.numpy(), np.int64))


@_rewrite("conv-1d", "Conv")
def _conv_1d(node: ir.Node, tape: Tape) -> Results:
    """As a picture of one row. Reshape keeps the sizes that are given as 0."""
    x, weight, *bias = node.inputs
    if len(_shape(node) or ()) != 3:
        return None
    own = {name: item.value for name, item in node.attributes.items()}
    own |= {
        name: [1, *own[name]] for name in ("kernel_shape", "strides", "dilations") if name in own
    }
    own |= {"pads": [0, own["pads"][0], 0, own["pads"][1]]} if "pads" in own else {}
    rows = (tape("Reshape", value, [0, 0, 1, -1]) for value in (x, weight))
    return tape("Reshape", tape("Conv", *rows, *bias, **own), [0, 0, -1])


@_rewrite("sum", "Sum")
def _sum(node: ir.Node, tape: Tape) -> Results:
    names = [str(value.name) for value in node.inputs if value is not None]
    return functools.reduce(lambda a, b: tape("Add", a, b), names) if tape.opset >= 7 else None


def _normalised(node: ir.Node, tape: Tape, x: Any, *, centred: bool, epsilon: float) -> str | None:
    """In float32, as the fused ops compute it. ONNX's own definition takes twice as many ops."""
    axis, shape = attribute(node, "axis"), _shape(node)
    axis, dtype = -1 if axis is None else axis, _number(node, 0).dtype
    if shape is None or attribute(node, "stash_type") not in (None, 1) or dtype == np.float64:
        return None
    axes = list(range(axis % len(shape), len(shape)))
    x = x if dtype == np.float32 else tape("Cast", x, to=1)
    if centred:
        x = tape("Sub", x, _with_axes(tape, "ReduceMean", 18, x, axes))
    variance = _with_axes(tape, "ReduceMean", 18, tape("Mul", x, x), axes)
    given = attribute(node, "epsilon")
    y = tape(
        "Div", x, tape("Sqrt", tape("Add", variance, float(epsilon if given is None else given)))
    )
    return y if dtype == np.float32 else tape("Cast", y, to=int(ir.DataType.from_numpy(dtype)))


def _plus(tape: Tape, x: Any, bias: ir.Value | None) -> Any:
    return x if bias is None else tape("Add", x, bias)


@_rewrite("layer-norm", "LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
def _layer_norm(node: ir.Node, tape: Tape) -> Results:
    if len({value.dtype for value in node.inputs if value is not None}) > 1:
        return None
    y = _normalised(
        node, tape, node.inputs[0], centred=node.op_type == "LayerNormalization", epsilon=1e-5
    )
    return y and _plus(tape, tape("Mul", y, node.inputs[1]), _input(node, 2))


def _fused(*ops: str) -> Callable[[_Write], _Write]:
    return _rewrite("unfuse", *(f"com.microsoft::{op}" for op in ops))


@_fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_layer_norm(node: ir.Node, tape: Tape) -> Results:
    centred = "Simplified" not in node.op_type
    total = _plus(tape, tape("Add", *node.inputs[:2]), _input(node, 4 if centred else 3))
    y = _normalised(node, tape, total, centred=centred, epsilon=1e-12)
    if y is None or any(value.name for value in node.outputs[1:3]):
        return None
    return [
        _plus(tape, tape("Mul", y, node.inputs[2]), _input(node, 3) if centred else None),
        "",
        "",
        total,
    ]


@_fused("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: ir.Node, tape: Tape) -> Results:
    x = _plus(tape, node.inputs[0], _input(node, 1))
    if node.op_type == "FastGelu":
        cubic = tape("Mul", tape("Mul", tape("Mul", x, x), x), _number(node, 0.044715))
        curve = tape(
            "Tanh", tape("Mul", tape("Add", x, cubic), _number(node, math.sqrt(2 / math.pi)))
        )
    else:
        curve = tape("Erf", tape("Div", x, _number(node, math.sqrt(2))))
    return tape("Mul", tape("Mul", x, tape("Add", curve, _number(node, 1))), _number(node, 0.5))


@_fused("QuickGelu")
def _quick_gelu(node: ir.Node, tape: Tape) -> Results:
    x, alpha = node.inputs[0], attribute(node, "alpha")
    return tape(
        "Mul", x, tape("Sigmoid", tape("Mul", x, _number(node, 1.702 if alpha is None else alpha)))
    )


@_fused("FusedConv", "FusedGemm")
def _with_activation(node: ir.Node, tape: Tape) -> Results:
    own = {k: a.value for k, a in node.attributes.items() if not k.startswith("activation")}
    y = tape(node.op_type.removeprefix("Fused"), *node.inputs[:3], **own)
    y, kind = _plus(tape, y, _input(node, 3)), attribute(node, "activation")
    numbers = attribute(node, "activation_params") or [
        attribute(node, f"activation_{k}") for k in ("alpha", "beta")
    ]
    if kind == "Clip" and tape.opset >= 11 and None not in numbers:
        return tape("Clip", y, *(_number(node, number) for number in numbers))
    takes = {
        "Relu": (),
        "Sigmoid": (),
        "Tanh": (),
        "LeakyRelu": ("alpha",),
        "HardSigmoid": ("alpha", "beta"),
    }
    return tape(kind, y, **dict(zip(takes[kind], numbers, strict=False))) if kind in takes else None


@_fused("FusedMatMul")
def _fused_matmul(node: ir.Node, tape: Tape) -> Results:
    operands: list[Any] = list(node.inputs)
    for index, side in enumerate("AB"):
        shape = operands[index].shape
        if attribute(node, f"transBatch{side}") or shape is None or len(shape) < 2:
            return None
        if attribute(node, f"trans{side}"):
            *batch, rows, columns = range(len(shape))
            operands[index] = tape("Transpose", operands[index], perm=[*batch, columns, rows])
    y, alpha = tape("MatMul", *operands), attribute(node, "alpha")
    return y if alpha in (None, 1) else tape("Mul", y, _number(node, alpha))
