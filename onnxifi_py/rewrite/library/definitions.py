"""A standard op as the nodes that ONNX defines it by."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from onnxifi_py.model.edit import Tape
from onnxifi_py.model.flatten import bind
from onnxifi_py.model.ops import spell_out_defaults
from onnxifi_py.model.protos import attributes, bodies
from onnxifi_py.rewrite.rule import Results, Rewrite

_WIDE = (
    ir.DataType.DOUBLE,
    ir.DataType.INT32,
    ir.DataType.INT64,
    ir.DataType.UINT32,
    ir.DataType.UINT64,
)


def _expand(node: ir.Node, tape: Tape) -> Results:
    call = ir.serde.serialize_node(node)
    function = _definition(node, call)
    if function is None or any(any(bodies(inner)) for inner in function.node):
        return None
    nodes = bind(function, call).node
    casts = (attributes(inner).get("to") for inner in nodes if inner.op_type == "Cast")
    if (
        node.inputs
        and node.inputs[0]
        and node.inputs[0].dtype in _WIDE
        and ir.DataType.FLOAT in casts
    ):
        return None
    local = dict.fromkeys(("", *function.input), "") | dict(
        zip(function.input, call.input, strict=False)
    )
    types = {value.name: value.dtype for value in node.inputs if value is not None}
    for inner in nodes:
        op, reads, settings = (
            inner.op_type,
            [local[name] for name in inner.input],
            attributes(inner),
        )
        if op == "CastLike" and (dtype := types.get(reads[1])):  # a cast constant stays constant
            op, reads, settings = "Cast", reads[:1], {"to": int(dtype)}
        results = tape.several(op, len(inner.output), *reads, **settings)
        local.update(zip(inner.output, results, strict=True))
    return [local.get(name, "") for name in function.output]


def _definition(node: ir.Node, call: onnx.NodeProto) -> onnx.FunctionProto | None:
    version = node.version or 1
    if not onnx.defs.has(node.op_type, version):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, version)
    spell_out_defaults(call, version)
    if fixed := [v for v in schema.function_opset_versions if v <= version]:
        data = schema.get_function_with_opset_version(max(fixed))
    elif varying := [v for v in schema.context_dependent_function_opset_versions if v <= version]:
        if any(value is not None and value.dtype is None for value in node.inputs):
            return None
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            max(varying), call.SerializeToString(), [t.SerializeToString() for t in types]
        )
    else:
        return None
    return onnx.FunctionProto.FromString(data) if data else None


def _defined_ops() -> set[str]:
    schemas: Any = (s for s in onnx.defs.get_all_schemas() if not s.domain)
    ops = {s.name for s in schemas if s.has_function or s.has_context_dependent_function}
    # The first would draw other numbers, the next two overflow, and in a norm's the digits cancel.
    norms = {op for op in ops if op.endswith("Normalization")}
    return ops - {"Bernoulli", "ReduceLogSumExp", "Softplus", *norms}


REWRITES = [Rewrite("definition", _defined_ops(), _expand)]
