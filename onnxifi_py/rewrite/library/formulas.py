"""Elementwise ops as formulas in other ops."""

from __future__ import annotations

import ast
import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.writing import (
    Rewrites,
    clipped,
    number,
    operands,
    require,
    setting,
    stored,
)

REWRITES = Rewrites()
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div"}
# x and y are the inputs, and other names are attributes. None of these overflows before its op does.
_ACTIVATIONS = {
    "HardSigmoid": ["Clip(x * alpha + beta, 0, 1)", "Clip(x * (6 * alpha) + 6 * beta, 0, 6) / 6"],
    "HardSwish": ["x * HardSigmoid(x, alpha=1 / 6)", "x * (Clip(x + 3, 0, 6) * (1 / 6))"],
    "Relu": ["Max(x, 0)"],
    "LeakyRelu": ["Relu(x) + Relu(x * -1) * -alpha"],
    "PRelu": ["Relu(x) - Relu(x * -1) * y"],
    "Elu": ["Relu(x) + (Exp(Min(x, 0)) + -1) * alpha"],
    "Selu": ["Elu(x, alpha=alpha) * gamma"],
    "Celu": ["Relu(x) + (Exp(Min(x, 0) * (1 / alpha)) + -1) * alpha"],
    "Sigmoid": ["1 / (Exp(x * -1) + 1)"],
    "Softsign": ["x / (Abs(x) + 1)"],
    "Softplus": ["Relu(x) + Log(Exp(Abs(x) * -1) + 1)"],
    "Mish": ["x * Tanh(Softplus(x))"],
    "Swish": ["x * Sigmoid(x * alpha)"],
}
_ARITHMETIC = {
    "Neg": ["x * -1"],
    "Abs": ["Max(x, x * -1)", "Relu(x) + Relu(x * -1)"],
    "Sub": ["x + y * -1"],
    "Reciprocal": ["1 / x", "Pow(x, -1)"],
}
_POWERS = {
    1: "x",
    2: "x * x",
    3: "x * x * x",
    4: "x * x * x * x",
    0.5: "Sqrt(x)",
    -0.5: "1 / Sqrt(x)",
    -1: "1 / x",
    -2: "1 / x / x",
}
# The spellings that exporters write, and so those that compilers fuse.
_GELUS = ["x * {} * 0.5", "x * 0.5 * {}", "x * ({} * 0.5)"]
_CURVES = {
    "none": ["(Erf(x / root) + 1)", "(Erf(x * (1 / root)) + 1)"],
    "tanh": [
        "(Tanh((x + x * x * x * 0.044715) * slope) + 1)",
        "(Tanh((x + Pow(x, 3) * 0.044715) * slope) + 1)",
    ],
}
# A minimax fit of atanh(erf(x)) / x in powers of x², on [0, 4]. Its relative error is 2.5e-7.
_ERF = 1.12837927, 0.102769056, -1.91830759e-4, -6.19784703e-4, 8.76373458e-5, -5.6684789e-6, 1.41852425e-7  # fmt: skip


def formula(text: str, node: ir.Node, tape: Tape, /, **names: Any) -> Any:
    """Write the formula. Its numbers get the type of the node's first input."""
    number(node, 0)
    names = dict(zip("xy", operands(node), strict=False)) | names

    def value(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value=int() | float() as found):
                return float(found)
            case ast.Name(id=name):
                return names[name] if name in names else float(attribute(node, name))
            case ast.UnaryOp(operand=inner):
                return -value(inner)
            case ast.BinOp(left=left, op=operator, right=right):
                return call(_OPERATORS[type(operator)], value(left), value(right))
            case ast.Call(func=ast.Name(id=op), args=inputs, keywords=keywords):
                return call(
                    op, *map(value, inputs), **{str(k.arg): value(k.value) for k in keywords}
                )
        raise ValueError(ast.unparse(tree))

    def call(op: str, *inputs: Any, **attributes: Any) -> Any:
        if all(type(item) is float for item in inputs):
            require(inputs[1] or op == "Mul")
            return inputs[0] * inputs[1] if op == "Mul" else inputs[0] / inputs[1]
        typed = [number(node, item) if type(item) is float else item for item in inputs]
        require(tape.opset >= 8 or op not in ("Min", "Max"))  # which did not broadcast
        return clipped(tape, *typed) if op == "Clip" else tape(op, *typed, **attributes)

    return value(_parsed(text))


@functools.cache
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _spelt(node: ir.Node, tape: Tape, text: str) -> Any:
    return formula(text, node, tape)


for _name, _table in (("activation", _ACTIVATIONS), ("arithmetic", _ARITHMETIC)):
    for _op, _forms in _table.items():
        REWRITES.add(_name, _op, _forms)(_spelt)


def gelu(node: ir.Node, tape: Tape, x: Any, kind: str, form: tuple[str, int]) -> Any:
    """One of the GELU_FORMS, for the `kind` of curve that Gelu's `approximate` names."""
    text = form[0].format(_CURVES[kind][form[1]])
    return formula(text, node, tape, x=x, root=math.sqrt(2), slope=math.sqrt(2 / math.pi))


GELU_FORMS = [(outer, curve) for curve in (0, 1) for outer in _GELUS]


@REWRITES.add("activation", "Gelu", GELU_FORMS)
def _gelu(node: ir.Node, tape: Tape, form: tuple[str, int]) -> Any:
    return gelu(node, tape, node.inputs[0], attribute(node, "approximate"), form)


@REWRITES.add("erf", "Erf")
def _erf(node: ir.Node, tape: Tape) -> Any:
    """As close as the polynomials with which engines compute it."""
    require(number(node, 0).dtype == np.float32)
    x = formula("Clip(x, -4, 4)", node, tape)
    square, total = tape("Mul", x, x), _ERF[-1]
    for coefficient in _ERF[-2::-1]:
        total = formula("x * y + c", node, tape, x=square, y=total, c=coefficient)
    return formula("Tanh(x * y)", node, tape, x=x, y=total)


@REWRITES.add("activation", "Clip")
def _clip(node: ir.Node, tape: Tape) -> Any:
    most = float(np.finfo(number(node, 0).dtype).max)
    given = setting(node, "min", 1), setting(node, "max", 2)
    low, high = (
        own if b is None else float(np.ravel(b)[0])
        for b, own in zip(given, (-most, most), strict=True)
    )
    return formula("Min(Max(x, low), high)", node, tape, low=low, high=high)


@REWRITES.add("arithmetic", "Min Max")
def _bound(node: ir.Node, tape: Tape) -> Any:
    require(len(node.inputs) == 2)
    x, bound = sorted(operands(node), key=lambda value: value.const_value is not None)
    require(bound.shape == [] and not np.isnan(limit := number(node, stored(bound))))
    ends = number(node, -np.inf), limit, number(node, np.inf)
    return clipped(tape, x, *(ends[:2] if node.op_type == "Min" else ends[1:]))


@REWRITES.add("arithmetic", "Pow")
def _power(node: ir.Node, tape: Tape) -> Any:
    require(operands(node)[1].shape in ([], [1]) and len(node.outputs[0].shape or ()) > 0)
    require(operands(node)[0].shape != [])
    require((exponent := stored(node.inputs[1]).item()) in _POWERS)
    return formula(_POWERS[exponent], node, tape)


@REWRITES.add("arithmetic", "Div")
def _by_constant(node: ir.Node, tape: Tape) -> Any:
    limits, divisor = np.finfo(number(node, 0).dtype), stored(node.inputs[1])
    require(((abs(divisor) >= limits.tiny) & (abs(divisor) <= 1 / limits.tiny)).all())
    return tape("Mul", node.inputs[0], number(node, 1 / divisor))


@REWRITES.add("arithmetic", "Div")
def _of_one(node: ir.Node, tape: Tape) -> Any:
    require(operands(node)[0].shape == [] and stored(node.inputs[0]) == number(node, 1))
    return tape("Reciprocal", node.inputs[1])


@REWRITES.add("sum", "Sum Mean")
def _sum(node: ir.Node, tape: Tape) -> Any:
    names = [str(value.name) for value in operands(node)]
    total = functools.reduce(lambda a, b: tape("Add", a, b), names)
    return total if node.op_type == "Sum" else tape("Mul", total, number(node, 1 / len(names)))
