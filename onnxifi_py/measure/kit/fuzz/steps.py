"""The steps that fuzzed graphs are made of: arithmetic, and moving data.

Each takes a float value and gives another, and is a few nodes, as exporters write them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxifi_py.measure.kit.fuzz.draft import Draft, Value, element_type, require

Step = Callable[[Draft, Value], Value]
STEPS: dict[str, Step] = {}
WEIGHTS: dict[str, float] = {}  # how often each is drawn
_LARGEST = 2**63 - 1


def step(weight: float = 1) -> Callable[[Step], Step]:
    def register(function: Step) -> Step:
        STEPS[function.__name__], WEIGHTS[function.__name__] = function, weight
        return function

    return register


def as_float(d: Draft, x: Value) -> Value:
    return d("Cast", x, to=element_type(d.dtype))


def broadcast_shape(d: Draft, x: Value) -> list[int]:
    """A scalar, one axis of x, or some of them, at times with more axes in front."""
    axis = d.between(0, max(x.rank - 1, 0))
    one = [size if index == axis else 1 for index, size in enumerate(x.shape)]
    some = [d.pick(size, 1) for size in x.shape]
    return d.pick([], [], [1], one, one[axis:], one[axis:], [*x.shape[-1:]], some, [1, *some][-5:])


def operand(d: Draft, x: Value) -> Any:
    """An earlier value, a new input or a constant, to combine with x."""
    if d.chance(0.3):
        return d.pick(x, *(value for value in d.results if value.shape == x.shape))
    if d.chance(0.15):
        return d.input(d.weights(*d.pick(x.shape, broadcast_shape(d, x))))
    if d.chance(0.4):
        return d.pick(0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 7.0, 0.1, 6.0, 255.0, -2.5, 1e-3)
    return d.weights(*broadcast_shape(d, x))


@step(6)
def arithmetic(d: Draft, x: Value) -> Value:
    op = d.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Div", "Max", "Min", "Sum", "Mean")
    operands = [x, operand(d, x)]
    return d(op, *operands[:: d.pick(1, 1, -1)])


@step(4)
def activation(d: Draft, x: Value) -> Value:
    plain = "Relu Relu Relu Sigmoid Tanh Erf Softplus Softsign HardSwish Mish Abs Neg Selu Gelu"
    if d.chance(0.7):
        return d(d.pick(*plain.split()), x)
    op = d.pick("LeakyRelu", "Elu", "Celu", "HardSigmoid", "ThresholdedRelu", "Gelu", "Shrink")
    settings: dict[str, Any] = {"Gelu": {"approximate": "tanh"}, "Shrink": {"bias": 0.5}}
    return d(op, x, **settings.get(op, {"alpha": d.pick(0.1, 0.5, 1.5, 2.0)}))


@step(3)
def function(d: Draft, x: Value) -> Value:
    ops = "Exp Exp Log Log Sqrt Sqrt Reciprocal Sin Cos Tan Atan Asin Acos Sinh Cosh Asinh Acosh Atanh"
    op = d.pick(*ops.split(), "Pow", "Pow", "Pow")
    if op in ("Log", "Sqrt", "Pow", "Reciprocal") and d.chance(0.7):
        x = d(d.pick("Abs", "Softplus", "Sigmoid", "Relu", "Exp"), x)
        x = d("Add", x, d.pick(1.0, 1e-3)) if d.chance(0.5) else x
    return d(
        op, x, *([d.pick(2.0, 3.0, 0.5, -1.0, 1.5, 0.0, operand(d, x))] if op == "Pow" else [])
    )


@step(1)
def gate(d: Draft, x: Value) -> Value:
    """Activations that are spelt out, which engines fuse."""
    match d.between(0, 3):
        case 0:
            return d("Mul", x, d("Sigmoid", d("Mul", x, 1.702) if d.chance(0.5) else x))
        case 1:
            erf = d("Erf", d("Div", x, d.pick(math.sqrt(2), 1.414, 1.5)))
            return d("Mul", d("Mul", x, d("Add", erf, 1.0)), 0.5)
        case 2:
            return d("Div", d("Mul", x, d("Clip", d("Add", x, 3.0), 0.0, 6.0)), d.pick(6.0, 5.0))
    return d("Mul", x, d("Tanh", d("Softplus", x)))


@step(1.5)
def clip(d: Draft, x: Value) -> Value:
    if d.chance(0.4):
        return d("PRelu", x, d.weights(*broadcast_shape(d, x)))
    return d("Clip", x, d.pick(None, -1.0, 0.0, 2.0, -math.inf), d.pick(None, 1.0, 6.0, math.inf))


@step(2)
def rounding(d: Draft, x: Value) -> Value:
    if d.chance(0.5):
        x = d(d.pick("Div", "Mul"), x, d.pick(7.0, 3.0, 0.1, 10.0, 2.0))
    op = d.pick("Floor", "Ceil", "Round", "Sign", "Mod", "Cast", "Cast")
    if op == "Cast":
        bounded = d("Clip", x, -100.0, 100.0)  # other casts to integers are undefined
        to = d.pick(np.int32, np.int64, np.int8, np.bool_, np.float16, np.float32)
        if to is np.bool_:  # or it would show who flushes tiny numbers to zero
            bounded = d("Round", bounded)
        return as_float(d, d("Cast", bounded, to=element_type(to)))
    return d("Mod", x, d.pick(2.0, 0.3, -3.0), fmod=1) if op == "Mod" else d(op, x)


@step(3)
def select(d: Draft, x: Value) -> Value:
    op = d.pick("Greater", "Less", "Equal", "GreaterOrEqual", "LessOrEqual", "IsNaN", "IsInf")
    if d.chance(0.2):
        x = d("Div", x, d.pick(7.0, 3.0))
    flags = d(op, x) if op.startswith("Is") else d(op, x, operand(d, x))
    if d.chance(0.2):
        flags = d(d.pick("And", "Or", "Xor"), d("Not", flags), d("Less", x, 1.0))
    if d.chance(0.3):
        return as_float(d, flags)
    return d("Where", flags, *[x, operand(d, x)][:: d.pick(1, -1)])


@step(3)
def reduction(d: Draft, x: Value) -> Value:
    kinds = "Sum Mean Mean Max Min Prod L1 L2 SumSquare LogSumExp LogSum"
    op, keep = f"Reduce{d.pick(*kinds.split())}", d.pick(0, 1, 1)
    axes = d.pick(None, [d.axis(x)], [d.axis(x)], sorted({d.axis(x) % x.rank for _ in "ab"}))
    if d.opset >= 18 or (op == "ReduceSum" and d.opset >= 13):
        y = d(op, x, axes, keepdims=keep)
    else:
        y = d(op, x, axes=axes, keepdims=keep)
    return d(d.pick("Sub", "Div", "Mul"), x, y) if keep and d.chance(0.5) else y


@step(1.5)
def ranking(d: Draft, x: Value) -> Value:
    axis, op = d.axis(x), d.pick("ArgMax", "ArgMin", "TopK", "Hardmax", "CumSum")
    if op == "TopK":
        k = [d.between(1, x.shape[axis])]
        values, indices = d.several(op, 2, x, k, axis=axis, largest=d.pick(0, 1))
        return as_float(d, indices) if d.chance(0.3) else values
    if op == "CumSum":
        return d(op, x, axis, exclusive=d.pick(0, 1), reverse=d.pick(0, 1))
    if op == "Hardmax":
        return d(op, x, axis=axis)
    return as_float(d, d(op, x, axis=axis, keepdims=d.pick(0, 1), select_last_index=d.pick(0, 1)))


@step(3)
def reshape(d: Draft, x: Value) -> Value:
    axis = d.axis(x)
    match d.between(0, 5):
        case 0 | 1:
            return d("Transpose", x, perm=d.random.sample(range(x.rank), x.rank))
        case 2:
            return d("Flatten", x, axis=axis)
        case 3:
            op = "Squeeze" if x.shape[axis] == 1 else "Unsqueeze"
            require(x.rank < 5)
            return d(op, x, [axis]) if d.opset >= 13 else d(op, x, axes=[axis])
        case 4:
            return d("Reshape", x, d.pick([0, -1], [-1, x.shape[-1]], [0, 1, -1], [0, -1, 1, 2]))
    return d("Reshape", x, d("Concat", d("Gather", d("Shape", x), [axis]), [-1], axis=0))


@step(2.5)
def part(d: Draft, x: Value) -> Value:
    axis = d.axis(x)
    length = x.shape[axis]
    if d.chance(0.3) and length > 1 and d.opset >= 13:
        first = d.between(1, length - 1)
        if d.opset >= 18 and d.chance(0.5):
            return d.pick(*d.several("Split", 2, x, axis=axis, num_outputs=2))
        return d.pick(*d.several("Split", 2, x, [first, length - first], axis=axis))
    start, end, stride = d.pick(
        *[(1, _LARGEST, 1), (0, -1, 1), (0, _LARGEST, 2), (-1, -_LARGEST, -1), (-2, 100, 1)],
        *[(2, 5, 1), (length - 1, 0, -2), (length, _LARGEST, 1)],
    )
    y = d("Slice", x, [start], [end], [axis], [stride])
    if y.array.size:
        return y
    if d.chance(0.5):  # an empty tensor inside the graph, as an empty cache is
        y = STEPS[d.pick("arithmetic", "activation", "gather", "softmax", "product", "pad")](d, y)
    return d("Concat", y, x, axis=axis)


@step(2)
def join(d: Draft, x: Value) -> Value:
    axis = d.axis(x)
    match d.between(0, 4):
        case 0:
            return d("Tile", x, [d.pick(1, 1, 2) for _ in x.shape])
        case 1:
            return d("Expand", x, [2, *(d.pick(1, 3) if n == 1 else 1 for n in x.shape)][-5:])
        case 2:
            return d("Concat", d.input(d.weights(*x.shape)), x, axis=axis)
        case 3:
            return d("Trilu", x, d.pick(None, 1, -1), upper=d.pick(0, 1))
    return d("Concat", x, d.pick(x, *(v for v in d.results if v.shape == x.shape)), axis=axis)


@step(2)
def pad(d: Draft, x: Value) -> Value:
    mode = d.pick("constant", "constant", "reflect", "edge", "wrap")
    pads = [d.pick(0, 0, 0, 1, 1, 2, d.pick(0, -1)) for _ in range(2 * x.rank)]
    require(x.rank and (mode != "wrap" or d.opset >= 19))
    require(mode == "constant" or (min(pads) >= 0 and x.array.size))
    return d(
        "Pad", x, pads, d.pick(None, 1.5, -math.inf) if mode == "constant" else None, mode=mode
    )


def _indices(d: Draft, length: int, *shape: int) -> Any:
    require(length)
    indices = np.asarray(d.numbers().integers(-length * d.pick(0, 1), length, shape))
    return d.input(indices, "fixed") if d.chance(0.4) else indices


@step(2)
def gather(d: Draft, x: Value) -> Value:
    axis = d.axis(x)
    if d.chance(0.2):
        return d("GatherElements", x, _indices(d, x.shape[axis], *x.shape), axis=axis)
    if d.chance(0.2):
        return d("GatherND", x, _indices(d, x.shape[0], 2, 1))
    require(x.rank < 5)
    return d("Gather", x, _indices(d, x.shape[axis], *d.pick((), (1,), (3,), (2, 2))), axis=axis)


@step(1)
def scatter(d: Draft, x: Value) -> Value:
    axis, reduction = d.axis(x), d.pick(None, "add", "mul", "max", "min")
    if d.chance(0.4):
        updates = d.input(d.weights(1, *x.shape[1:]))
        return d("ScatterND", x, _indices(d, x.shape[0], 1, 1), updates, reduction=reduction)
    shape = list(x.shape)
    shape[axis] = 2 if reduction else 1  # repeated indices are defined only with a reduction
    indices, updates = _indices(d, x.shape[axis], *shape), d.input(d.weights(*shape))
    return d("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@step(1)
def integers(d: Draft, x: Value) -> Value:
    kind: Any = d.pick(np.int32, np.int32, np.int64, np.uint8, np.int8)
    limits = np.iinfo(kind)
    whole = d("Cast", d("Clip", d("Mul", x, 20.0), 0.0, 100.0), to=element_type(kind))
    number = np.array(d.pick(3, 7, 100, limits.max, limits.min or 2, limits.max // 127), kind)
    op = d.pick("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Pad", "Where", "Clip", "Equal")
    if op == "Pad":
        result = d(op, whole, [1] * 2 * x.rank or None, number)
    else:
        result = d(op, *([d("Greater", x, 0.0)] if op == "Where" else []), whole, number)
    return as_float(d, d("Mod", result, np.array(97, kind)) if op != "Equal" else result)


@step(0.7)
def positions(d: Draft, x: Value) -> Value:
    require(x.rank)
    length = d("Gather", d("Shape", x), -1)
    match d.between(0, 4):
        case 4:  # y[mask] = x[mask], with a mask that may select nothing
            places = d("Transpose", d("NonZero", d("Greater", x, d.pick(0.0, 3.0))))
            return d("ScatterND", d("Neg", x), places, d("GatherND", x, places))
        case 0:
            return d("Add", x, as_float(d, d("Range", 0, length, 1)))
        case 1:
            return d("Div", x, d("Sqrt", as_float(d, length)))
        case 2:
            return d("Add", x, as_float(d, d("ConstantOfShape", d("Shape", x))))
    return d("GatherND", x, d("Transpose", d("NonZero", d("Greater", x, 0.0))))


@step(1)
def idle(d: Draft, x: Value) -> Value:
    """An engine drops these, and must still give each output an array of its own."""
    match d.between(0, 4):
        case 0:
            return d(d.pick("Identity", "Dropout", "Sum"), x)
        case 1:
            return d("Reshape", x, d("Shape", x))
        case 2:
            return d(*d.pick(("Mul", x, 1.0), ("Add", x, 0.0), ("Pow", x, 1.0), ("Expand", x, [1])))
        case 3:
            return d("Transpose", d("Transpose", x))
    return as_float(d, x)
