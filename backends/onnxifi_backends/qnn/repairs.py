"""Rewrites that keep an op's operands where Qualcomm's kernels are right."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_py import Rewrite, attribute

LEAST_EXPONENT = -80  # at -88 its Exp overflows. In float16 the result is 0 long before
INDEXED = ("GatherElements", "GatherND", "ScatterElements", "ScatterND")


def _bounded_exp(node: ir.Node, tape: Any) -> Any:
    (x,) = node.inputs
    if not x or x.dtype is None:
        return None
    return tape("Exp", tape("Max", x, np.array(LEAST_EXPONENT, x.dtype.numpy())))


def _positive_indices(node: ir.Node, tape: Any) -> Any:
    """The Abs changes nothing, and shows our own rule that none is negative."""
    data, indices, *rest = node.inputs
    if not (data and data.shape and indices and indices.shape and indices.dtype):
        return None
    if not (data.shape.is_static() and indices.shape.is_static()):
        return None
    if node.op_type.endswith("ND"):
        lengths: Any = data.shape.numpy()[attribute(node, "batch_dims") or 0 :][
            : indices.shape.numpy()[-1]
        ]
    else:
        lengths = data.shape.numpy()[attribute(node, "axis")]
    zero, lengths = (np.array(each, indices.dtype.numpy()) for each in (0, lengths))
    positive = tape("Where", tape("Less", indices, zero), tape("Add", indices, lengths), indices)
    own = {name: item.value for name, item in node.attributes.items()}
    return tape(node.op_type, data, tape("Abs", positive), *rest, **own)


def _one_matrix(node: ir.Node, tape: Any) -> Any:
    x, scale = node.inputs
    if not (x and x.shape and x.shape.is_static() and len(shape := x.shape.numpy()) > 2):
        return None
    if (
        attribute(node, "axis") not in (None, -1, len(shape) - 1)
        or not scale
        or len(scale.shape or ()) != 1
    ):
        return None
    own = {name: item.value for name, item in node.attributes.items()} | {"axis": -1}
    rows = tape("Reshape", x, [1, -1, shape[-1]])
    return tape("Reshape", tape(node.op_type, rows, scale, **own), shape)


REPAIRS = [
    Rewrite("qnn-rms-norm", ["RMSNormalization", "SimplifiedLayerNormalization"], _one_matrix),
    Rewrite("qnn-exp", ["Exp"], _bounded_exp),
    Rewrite("qnn-indices", INDEXED, _positive_indices),
]
