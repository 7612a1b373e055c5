"""Refuse a damaged model at once, with the place and the cause.

onnx's checker would also refuse much that onnxruntime runs, such as outputs without a shape.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import onnx

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.protos import all_graphs, schema_problem

_TYPES = frozenset(onnx.TensorProto.DataType.values())
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def check_texts_and_types(model: onnx.ModelProto) -> None:
    """Refuse a damaged model before anything relies on its strings or types."""
    graphs = [*all_graphs(model.graph)]
    graphs += (g for f in model.functions for g in all_graphs(onnx.GraphProto(node=f.node)))
    imports = (model.opset_import, *(function.opset_import for function in model.functions))
    _check_texts(opset.domain for each in imports for opset in each)
    _check_texts(text for f in model.functions for text in (f.name, f.domain, *f.input, *f.output))
    for graph in graphs:
        for node in graph.node:
            _check_texts((node.name, node.op_type, node.domain, *node.input, *node.output))
        for value in (*graph.input, *graph.output, *graph.value_info):
            tensor = value.type.tensor_type
            _check_texts((value.name, *(dim.dim_param for dim in tensor.shape.dim)))
            _check_type(tensor.elem_type, value.name)
        if not all(value.name for value in (*graph.input, *graph.output)):
            raise OnnxifiError("The model is not valid: an input or output has no name.")
        for name, times in Counter(value.name for value in graph.input).most_common(1):
            if times > 1:
                raise OnnxifiError(f"The model is not valid: it has {times} inputs named {name!r}.")
        _check_texts(tensor.name for tensor in graph.initializer)


def _check_texts(texts: Iterable[str]) -> None:
    try:
        "".join(texts)
    except TypeError:  # protobuf gives bytes for what is not UTF-8
        raise OnnxifiError("The model is damaged: a name in it is not UTF-8 text.") from None


def _check_type(number: int, owner: str) -> None:
    if number not in _TYPES:
        problem = f"{owner!r} has the unknown element type {number}"
        raise OnnxifiError(f"{problem}. The file is damaged, or needs a newer onnx.")


def check_nodes(model: Model) -> None:
    """Each standard node against its op's schema, as onnxruntime does. Like nodes are checked once."""
    for name in model.graph.captures:  # a function's output may be missing from its body
        raise OnnxifiError(f"The model is not valid: nothing gives {name!r}.")
    if not all(0 < version < 2**31 for version in model.opsets.values()):
        raise OnnxifiError(f"The model is not valid: it imports the opsets {model.opsets}.")
    passed = set()
    for node in model.nodes.values():
        proto = node.proto
        settings = [] if node.bodies else [item.SerializeToString() for item in proto.attribute]
        kind = (node.op, len(proto.output), len(node.writes), *map(bool, proto.input), *settings)
        if node.bodies or kind not in passed:
            passed.add(kind)
            if problem := _problem(node, model.opsets):
                raise OnnxifiError(f"Node {node.name!r} ({node.op}) is not valid: {problem}.")
    for name in (name for name in model.initializers if name not in model.weights):
        try:
            model.stored(name)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise OnnxifiError(f"Tensor {name!r} is damaged: {gist(error)}.") from None


def _problem(node: Node, opsets: Mapping[str, int]) -> str | None:
    proto, version = node.proto, opsets.get(node.proto.domain)
    _check_texts(item.name for item in proto.attribute)
    if not (version and onnx.defs.has(proto.op_type, version, proto.domain)):
        return None
    for item in proto.attribute:
        if item.name in _TYPE_ATTRIBUTES:
            _check_type(item.i, node.name)
    if node.op == "Constant" and len(proto.attribute) != 1:
        return "it needs exactly one value"
    if node.op in ("If", "Loop") or (node.op == "Scan" and version >= 9):
        return _control_problem(node)
    if node.bodies or onnx.defs.get_schema(proto.op_type, version, proto.domain).deprecated:
        return None
    return schema_problem(proto, opsets)


def _control_problem(node: Node) -> str | None:
    """Whether its bodies take and give as many values as it does."""
    inputs, outputs = len(node.proto.input), len(node.proto.output)
    wanted = {
        "If": dict.fromkeys(("then_branch", "else_branch"), (0, outputs)),
        "Loop": {"body": (max(inputs, 2), outputs + 1)},
        "Scan": {"body": (inputs, outputs)},
    }[node.op]
    if node.op == "If" and [*map(bool, node.proto.input)] != [True]:
        return "it needs one condition"
    for name, counts in wanted.items():
        if (body := node.bodies.get(name)) is None:
            return f"it has no {name}"
        required = [n for n in body.inputs if n not in {t.name for t in body.proto.initializer}]
        if not len(required) <= counts[0] <= len(body.inputs) or len(body.outputs) != counts[1]:
            return "its {} must take {} values and give {}".format(name, *counts)
    return None
