"""The steps of fuzzed graphs that are the layers of networks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from onnxifi_py.measure.kit.fuzz.draft import Draft, Value, element_type, require
from onnxifi_py.measure.kit.fuzz.steps import STEPS, as_float, broadcast_shape, step


def _window(d: Draft, x: Value, *, dilates: bool = True) -> dict[str, Any]:
    require(3 <= x.rank <= 5)
    axes = range(x.rank - 2)
    kernel = [d.pick(1, 2, 3, 3) for _ in axes]
    settings: dict[str, Any] = {"kernel_shape": kernel, "strides": [d.pick(1, 1, 2) for _ in axes]}
    if d.chance(0.2) and all(map(int.__ge__, kernel, settings["strides"])):
        return settings | {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and d.chance(0.2):
        settings["dilations"] = [d.pick(1, 2) for _ in axes]
    if d.chance(0.3):
        return settings | {"pads": [size // 2 for size in kernel * 2]}
    return settings | {"pads": [d.between(0, size - 1) for size in kernel * 2]}


def _filters(d: Draft, x: Value, settings: dict[str, Any]) -> list[int]:
    channels = x.shape[1]
    settings["group"] = groups = d.pick(1, 1, channels, 2 if channels % 2 == 0 else 1)
    return [groups * d.pick(1, 1, 2, 3, 16), channels // groups, *settings["kernel_shape"]]


@step(4)
def convolution(d: Draft, x: Value) -> Value:
    settings = _window(d, x)
    shape = _filters(d, x, settings)
    if d.chance(0.25):  # engines fold such a neighbour into the filters
        x = d(d.pick("Mul", "Add"), x, d.weights(*broadcast_shape(d, x)[-x.rank :]))
    if d.chance(0.25):
        shape[:2] = x.shape[1], d.pick(1, 2)
        bias = d.pick(None, d.weights(shape[1] * settings["group"]))
        y = d("ConvTranspose", x, d.weights(*shape), bias, **settings)
    else:
        y = d(
            "Conv", x, d.weights(*shape, scale=0.5), d.pick(None, d.weights(shape[0])), **settings
        )
    return STEPS[d.pick("arithmetic", "activation", "clip")](d, y) if d.chance(0.3) else y


@step(3)
def pooling(d: Draft, x: Value) -> Value:
    op = d.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global")
    settings = _window(d, x, dilates=d.opset >= 19 or op == "MaxPool")
    if op == "Global":
        return d(d.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if d.chance(0.3):
        settings["ceil_mode"] = 1
    extra = {"AveragePool": {"count_include_pad": d.pick(0, 1)}, "LpPool": {"p": d.pick(1, 2, 3)}}
    return d(op, x, **settings, **extra.get(op, {}))


@step(2.5)
def resize(d: Draft, x: Value) -> Value:
    require(x.rank >= 2)
    if x.rank == 4 and d.chance(0.2):
        op = d.pick("DepthToSpace", "SpaceToDepth")
        return d(op, x, blocksize=2, mode=d.pick(None, "CRD") if op == "DepthToSpace" else None)
    if x.rank == 4 and d.chance(0.15):
        grid = d.weights(x.shape[0], 2, 3, 2, scale=0.7)
        padding = d.pick("zeros", "border", "reflection")
        return d("GridSample", x, grid, padding_mode=padding, align_corners=d.pick(0, 1))
    coordinates = "half_pixel half_pixel asymmetric asymmetric align_corners pytorch_half_pixel"
    settings = {
        "mode": d.pick("nearest", "nearest", "linear", "linear", "cubic"),
        "coordinate_transformation_mode": d.pick(*coordinates.split()),
        "nearest_mode": d.pick(None, "floor", "floor", "ceil", "round_prefer_ceil"),
    }
    kept = 0 if x.rank == 2 else 2
    nothing = np.zeros(0, np.float32) if d.opset < 13 else None
    if d.chance(0.5):
        sizes = [*x.shape[:kept], *(d.pick(d.between(1, 19), 2 * n) for n in x.shape[kept:])]
        return d("Resize", x, nothing, nothing, sizes, **settings)
    scales = [1] * kept + [d.pick(2, 2, 2, 3, 0.5, 1.5, 1.1, 0.7, 1) for _ in x.shape[kept:]]
    return d("Resize", x, nothing, np.array(scales, np.float32), **settings)


@step(3.5)
def product(d: Draft, x: Value) -> Value:
    require(x.rank)
    depth, width = x.shape[-1], d.pick(1, 3, 4, 16, 40)
    if x.rank == 2 and d.chance(0.5):
        bias = d.pick(None, d.weights(width), d.weights(1, width), d.weights())
        scales = {"alpha": d.pick(1.0, 0.5), "beta": d.pick(1.0, 2.0, 0.0)}
        return d("Gemm", x, d.weights(width, depth), bias, transB=1, **scales)
    if x.rank > 1 and d.chance(0.2):
        return d("MatMul", x, _swapped(d, x))
    if d.chance(0.15):
        return d("Einsum", x, d.weights(depth, width), equation="...i,ij->...j")
    if x.rank > 1 and d.chance(0.15):
        return d("MatMul", d.weights(width, x.shape[-2]), x)
    y = d("MatMul", x, d.weights(*d.pick((depth, width), (depth, width), (depth,))))
    return d(d.pick("Add", "Mul"), y, d.weights(*broadcast_shape(d, y))) if d.chance(0.5) else y


def _swapped(d: Draft, x: Value) -> Value:
    return d("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@step(1.5)
def softmax(d: Draft, x: Value) -> Value:
    return d(d.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=d.pick(-1, d.axis(x)))


@step(2)
def attention(d: Draft, x: Value) -> Value:
    require(2 <= x.rank <= 4)
    length, lowest = x.shape[-2], d.pick(-math.inf, float(np.finfo(d.dtype).min), -1e4)
    keys = d("MatMul", x, d.weights(x.shape[-1], x.shape[-1], scale=0.5)) if d.chance(0.5) else x
    scores = d(d.pick("Mul", "Div"), d("MatMul", x, _swapped(d, keys)), d.pick(0.5, 3.0))
    allowed = np.tri(length, dtype=bool)
    match d.between(0, 4):
        case 0:
            scores = d("Add", scores, d.floats(np.where(allowed, 0, lowest)))
        case 1:
            scores = d("Where", allowed, scores, lowest)
        case 2:
            shape = d.pick(scores.shape, (*scores.shape[:-2], 1, length), (length, length))
            scores = d("Add", scores, d.input(np.zeros(shape, d.dtype), "mask"))
        case 3:
            ones = d.input((np.arange(length) < d.between(0, length)).astype(np.int64), "fixed")
            scores = d("Add", scores, d("Mul", d("Sub", 1.0, as_float(d, ones)), lowest))
    return d("MatMul", d("Softmax", scores, axis=-1), x)


@step(3.5)
def normalisation(d: Draft, x: Value) -> Value:
    require(x.rank >= 2)
    channels, epsilon = x.shape[1], d.pick(1e-5, 1e-2)
    scale, bias, mean = (d.weights(channels) for _ in range(3))
    match d.between(0, 7):
        case 0 | 1:
            axis = d.pick(-1, -1, d.axis(x))
            shape = x.shape[axis:]
            operands = d.weights(*shape), d.pick(None, d.weights(*shape))
            return d("LayerNormalization", x, *operands, axis=axis, epsilon=d.pick(None, epsilon))
        case 2:
            variance = d.floats(np.abs(d.weights(channels)) + 0.1)
            return d("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon)
        case 3:
            return d("InstanceNormalization", x, scale, bias, epsilon=epsilon)
        case 4:
            require(d.opset >= 21)
            groups = d.pick(1, channels, 2 if channels % 2 == 0 else 1)
            y = d("GroupNormalization", x, scale, bias, num_groups=groups)
            return d("Sub", y, x) if d.chance(0.3) else y
        case 5:
            return d("LRN", x, size=3) if d.chance(0.5) else d("LpNormalization", x, axis=d.axis(x))

    def average(value: Value) -> Value:
        return d("ReduceMean", value, [-1]) if d.opset >= 18 else d("ReduceMean", value, axes=[-1])

    centred = d("Sub", x, average(x)) if d.chance(0.6) else x
    deviation = d("Sqrt", d("Add", average(d("Pow", centred, 2.0)), epsilon))
    if d.chance(0.3):
        return d("Mul", centred, d("Reciprocal", deviation))
    return d("Mul", d("Div", centred, deviation), d.weights(x.shape[-1]))


def _grid(d: Draft, x: Value) -> tuple[Any, Any, dict[str, Any]]:
    """A scale, a zero point, and the attributes that go with them."""
    kind = d.pick(np.uint8, np.uint8, np.int8, np.int8, np.int16 if d.opset >= 21 else np.int8)
    point = d.pick(0, 128, 3, 255) if kind is np.uint8 else d.pick(0, 0, -7, -128, 10)
    scale = d.pick(0.05, 0.1, 0.25, 1, 0.0213, 0.0078125)
    if x.rank > 1 and d.opset >= 13 and d.chance(0.15):
        axis = d.axis(x)
        scales = scale * (1 + np.arange(x.shape[axis]) % 3)
        return d.floats(scales), np.full(x.shape[axis], point, kind), {"axis": axis}
    return d.floats(scale), np.array(point, kind), {}


@step(3)
def quantised(d: Draft, x: Value) -> Value:
    scale, point, settings = _grid(d, x)
    domain = d.pick(*[""] * 9, "com.microsoft::")
    codes = d(f"{domain}QuantizeLinear", x, scale, point, **settings)
    return d(f"{domain}DequantizeLinear", codes, scale, point, **settings)


def _codes(d: Draft, *shape: int) -> np.ndarray:
    return d.numbers().choice([-128, -127, -30, 0, 1, 5, 64, 127, 127], shape).astype(np.int8)


@step(3)
def quantised_unit(d: Draft, x: Value) -> Value:
    def weights(shape: list[int], axis: int) -> Value:
        if d.chance(0.5) or d.opset < 13:
            return d(
                "DequantizeLinear", _codes(d, *shape), d.pick(0.01, 1.0), np.int8(d.pick(0, 0, 2))
            )
        axis = d.pick(axis, axis, d.between(0, len(shape) - 1))
        scales = d.floats(0.004 * (1 + np.arange(shape[axis]) % 5))
        return d(
            "DequantizeLinear", _codes(d, *shape), scales, np.zeros(shape[axis], np.int8), axis=axis
        )

    if d.chance(0.1):
        require(x.rank)
        return d(
            "Add", x, d("Gather", weights([20, x.shape[-1]], 0), d.input(np.array([3]), "fixed"))
        )
    x, inner = quantised(d, x) if d.chance(0.85) else x, d.between(0, 3)
    if inner == 0:
        require(x.rank)
        y = d("MatMul", x, weights([x.shape[-1], d.pick(1, 5, 300)], 1))
    elif inner == 1:
        settings = _window(d, x)
        shape = _filters(d, x, settings)
        shape[0] *= d.pick(1, 8)
        y = d("Conv", x, weights(shape, 0), d.pick(None, d.weights(shape[0])), **settings)
    else:
        names = (
            "pooling pooling arithmetic activation normalisation join pad resize softmax reduction"
        )
        y = STEPS[d.pick(*names.split())](d, x)
    return quantised(d, y) if d.chance(0.7) else y


@step(0.7)
def integer_product(d: Draft, x: Value) -> Value:
    require(x.rank > 1)
    weights = _codes(d, x.shape[-1], 4)
    if d.chance(0.5):
        codes, scale, point = d.several("DynamicQuantizeLinear", 3, x)
    else:
        scale, point = d.constant(0.05), d.constant(d.pick(np.uint8(128), np.uint8(3), np.int8(0)))
        codes = d("QuantizeLinear", x, scale, point)
    if d.chance(0.6):
        return d("Mul", as_float(d, d("MatMulInteger", codes, weights, point)), scale)
    y = d("QLinearMatMul", codes, scale, point, weights, 0.01, np.int8(0), 0.1, point)
    return d("DequantizeLinear", y, 0.1, point)


@step(1.2)
def recurrent(d: Draft, x: Value) -> Value:
    require(x.rank == 3)
    op, size = d.pick("LSTM", "LSTM", "GRU", "RNN"), d.pick(1, 3, 8)
    direction = d.pick("forward", "forward", "reverse", "bidirectional")
    ways, rows = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * size
    operands = [d.weights(ways, rows, columns, scale=0.5) for columns in (x.shape[2], size)]
    lengths = d.numbers().integers(1, x.shape[0] + 1, x.shape[1]).astype(np.int32)
    optional = d.weights(ways, 2 * rows), lengths, d.weights(ways, x.shape[1], size)
    settings = {
        "clip": d.pick(None, None, None, 0.5),
        "linear_before_reset": d.pick(0, 1) if op == "GRU" else None,
    }
    given = [value if d.chance(0.4) else None for value in optional]
    return d.pick(
        *d.several(op, 2, x, *operands, *given, hidden_size=size, direction=direction, **settings)
    )


@step(1)
def control_flow(d: Draft, x: Value) -> Value:
    kind = f"{onnx.TensorProto.DataType.Name(element_type(d.dtype)).lower()}"
    kind += f"[{','.join('?' * x.rank)}]" if x.rank else ""
    inner = d.pick("Tanh", "Relu", "Sigmoid", "Abs"), d.pick("Add", "Mul", "Sub", "Max")
    name = f"{x.name}_{len(d.nodes)}"
    body = onnx.parser.parse_graph(f"""body (int64 {name}i, bool {name}c, {kind} {name}s)
        => (bool {name}d, {kind} {name}u) {{ {name}d = Identity({name}c)
        {name}t = {inner[0]}({name}s) {name}u = {inner[1]}({name}t, {name}s) }}""")
    return d("Loop", d.pick(0, 1, 3), np.array(True), x, body=body)


@step(1.5)
def contrib(d: Draft, x: Value) -> Value:
    require(x.rank)
    bias = d.weights(x.shape[-1])
    match d.between(0, 5):
        case 0:
            return d(f"com.microsoft::{d.pick('Gelu', 'QuickGelu', 'FastGelu')}", x)
        case 1:
            return d(f"com.microsoft::{d.pick('BiasGelu', 'FastGelu')}", x, bias)
        case 2:
            weights = d.weights(3, x.shape[-1])
            return d("com.microsoft::FusedMatMul", x, weights, transB=1, alpha=d.pick(1.0, 0.3))
        case 3:
            return d("com.microsoft::SkipLayerNormalization", x, x, bias, bias, epsilon=1e-5)
        case 4:
            return d("SimplifiedLayerNormalization", x, bias, epsilon=1e-5)
    return d(
        "com.microsoft::FusedGemm", x, d.weights(x.shape[-1], 3), d.weights(3), activation="Relu"
    )
