"""onnx's own evaluator, in numpy: slow, and the last resort for what onnxruntime lacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_backends.fp8_faults import restore_old_infinity_rule
from onnxifi_py import Backend, Compiled, Subgraph, standard_ops


class Reference(Backend):
    """Takes every standard op."""

    name = "reference"
    shapes = "open"

    def supported_ops(self) -> Collection[str]:
        return standard_ops() - {"Scatter"}

    def why_unsupported(self, node: ir.Node) -> str | None:
        has_batch_axis = node.op_type == "Scan" and (node.version or 9) < 9
        return "it has no Scan of opset 8" if has_batch_axis else None

    def compile(self, subgraph: Subgraph) -> Compiled:
        from onnx.reference import ReferenceEvaluator

        model = subgraph.model
        restore_old_infinity_rule(model, subgraph)
        is_old = any(not each.domain and each.version < 13 for each in model.opset_import)
        evaluator = ReferenceEvaluator(model, new_ops=_old_softmaxes() if is_old else None)
        names = [value.name for value in model.graph.input]
        types = [value.type for value in model.graph.output]

        def run(*inputs: Any) -> Sequence[Any]:
            with np.errstate(all="ignore"):
                outputs = evaluator.run(None, dict(zip(names, inputs, strict=True)))
            return [_as_declared(*pair) for pair in zip(outputs, types, strict=True)]

        return run


def _old_softmaxes() -> list[Any]:
    """Before opset 13 they work on all the axes from `axis` on, which the evaluator overlooks."""
    from onnx.reference.op_run import OpRun

    def log_softmax(rows: np.ndarray) -> Any:
        shifted = rows - rows.max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    kernels: dict[str, Callable[[np.ndarray], Any]] = {
        "LogSoftmax": log_softmax,
        "Softmax": lambda rows: np.exp(log_softmax(rows)),
        "Hardmax": lambda rows: rows.argmax(1, keepdims=True) == np.arange(rows.shape[1]),
    }

    def run(self: OpRun, x: np.ndarray, **_: object) -> tuple[np.ndarray]:
        axis = next((item.i for item in self.onnx_node.attribute), 1)
        rows = (
            kernels[self.onnx_node.op_type](x.reshape(math.prod(x.shape[:axis]), -1))
            if x.size
            else x
        )
        return (rows.astype(x.dtype).reshape(x.shape),)

    return [type(op, (OpRun,), {"op_domain": "", "_run": run}) for op in kernels]


def _as_declared(value: Any, type_: onnx.TypeProto) -> Any:
    """The evaluator lets numpy promote types, and returns views of its inputs and weights."""
    if element := type_.tensor_type.elem_type:
        return np.array(value, onnx.helper.tensor_dtype_to_np_dtype(element), order="C")
    if type_.HasField("sequence_type"):
        return [_as_declared(item, type_.sequence_type.elem_type) for item in value]
    if type_.HasField("optional_type") and value is not None:
        return _as_declared(value, type_.optional_type.elem_type)
    return value
