"""onnxruntime's fused ops, taken apart again."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.view import attribute
from onnxifi_py.rewrite.library.formulas import GELU_FORMS, formula, gelu
from onnxifi_py.rewrite.library.norms import normalised
from onnxifi_py.rewrite.library.writing import (
    Rewrites,
    clipped,
    number,
    optional,
    plus,
    require,
    settings,
    sizes,
    transposed,
)

REWRITES = Rewrites()
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def _contrib(ops: str) -> str:
    return " ".join(f"com.microsoft::{op}" for op in ops.split())


@REWRITES.add("unfuse", _contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_layer_norm(node: ir.Node, tape: Tape) -> Any:
    require(not any(value.name for value in node.outputs[1:3]))
    centred, last = "Simplified" not in node.op_type, len(sizes(node.inputs[0])) - 1
    total = plus(tape, tape("Add", *node.inputs[:2]), optional(node, 4 if centred else 3))
    y = normalised(node, tape, total, [last], centred=centred, epsilon=1e-12)
    y = plus(tape, tape("Mul", y, node.inputs[2]), optional(node, 3) if centred else None)
    return [y, "", "", total]


@REWRITES.add("unfuse", _contrib("Gelu BiasGelu FastGelu"), [None, *GELU_FORMS])
def _gelu(node: ir.Node, tape: Tape, form: tuple[str, int] | None) -> Any:
    require(form or tape.opset >= 20)
    x = plus(tape, node.inputs[0], optional(node, 1))
    kind = "tanh" if node.op_type == "FastGelu" else "none"
    return gelu(node, tape, x, kind, form) if form else tape("Gelu", x, approximate=kind)


@REWRITES.add("unfuse", _contrib("QuickGelu"))
def _quick_gelu(node: ir.Node, tape: Tape) -> Any:
    return formula("x * Sigmoid(x * a)", node, tape, a=float(settings(node).get("alpha", 1.702)))


@REWRITES.add("unfuse", _contrib("FusedConv FusedGemm"))
def _with_activation(node: ir.Node, tape: Tape) -> Any:
    own = {key: value for key, value in settings(node).items() if not key.startswith("activation")}
    y = tape(node.op_type.removeprefix("Fused"), *node.inputs[:3], **own)
    y, kind = plus(tape, y, optional(node, 3)), attribute(node, "activation")
    numbers = attribute(node, "activation_params") or [
        attribute(node, f"activation_{key}") for key in ("alpha", "beta")
    ]
    if kind == "Clip" and None not in numbers:
        return clipped(tape, y, *(number(node, each) for each in numbers))
    require(kind in _ACTIVATIONS)
    return tape(kind, y, **dict(zip(_ACTIVATIONS[kind], numbers, strict=False)))


@REWRITES.add("unfuse", _contrib("FusedMatMul"))
def _fused_matmul(node: ir.Node, tape: Tape) -> Any:
    factors = []
    for value, side in zip(node.inputs, "AB", strict=True):
        require(len(sizes(value)) >= 2 and not attribute(node, f"transBatch{side}"))
        *batch, rows, columns = range(len(sizes(value)))
        is_swapped = attribute(node, f"trans{side}")
        factors.append(transposed(tape, value, [*batch, columns, rows]) if is_swapped else value)
    y, alpha = tape("MatMul", *factors), attribute(node, "alpha")
    return y if alpha in (None, 1) else tape("Mul", y, number(node, alpha))
