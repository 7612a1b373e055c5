"""From a subgraph to an OpenVINO model."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import openvino as ov
import openvino.opset13 as ops

from onnxifi_py import Subgraph

_T = ir.DataType
TYPES = {
    _T.BOOL: ov.Type.boolean,
    _T.FLOAT: ov.Type.f32,
    _T.FLOAT16: ov.Type.f16,
    _T.BFLOAT16: ov.Type.bf16,
    _T.FLOAT8E4M3FN: ov.Type.f8e4m3,
    _T.FLOAT8E5M2: ov.Type.f8e5m2,
    _T.INT4: ov.Type.i4,
    _T.INT8: ov.Type.i8,
    _T.INT16: ov.Type.i16,
    _T.INT32: ov.Type.i32,
    _T.INT64: ov.Type.i64,
    _T.UINT4: ov.Type.u4,
    _T.UINT8: ov.Type.u8,
    _T.UINT16: ov.Type.u16,
}


def convert(core: Any, subgraph: Subgraph, *, with_weights: bool) -> tuple[Any, list[int]]:
    """The model, and for each of its inputs the position among the subgraph's.

    Weights pass the ONNX reader as inputs, and then become constants that share our memory. That
    saves two copies, and has no 2 GB limit.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(subgraph.skeleton)
    graph, weights = proto.graph, dict(subgraph.weights)
    read_by_converter = {name for node in graph.node if node.domain for name in node.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in weights and tensor.name in read_by_converter:
            tensor.ClearField("data_location")
            tensor.raw_data = weights.pop(tensor.name).raw().tobytes()
        elif tensor.name in weights:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[index]
    for value in graph.output:
        value.ClearField("type")  # or the reader would convert to it, and hide a disagreement
    model = core.read_model(proto.SerializeToString())
    _check_outputs(model, subgraph.skeleton.graph)
    origin = _origins(graph)
    positions = []
    for parameter in model.get_parameters():
        name = origin[next(name for name in parameter.output(0).get_names() if name in origin)]
        if name not in weights:
            positions.append(list(subgraph.inputs).index(name))
        elif with_weights:
            weight = weights[name]
            tensor = ov.Tensor(weight.raw(), ov.Shape(weight.shape), TYPES[weight.dtype])
            ov.utils.replace_node(parameter, ov.op.Constant(tensor, shared_memory=True))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model, positions


def _origins(graph: onnx.GraphProto) -> dict[str, str]:
    """The reader drops unused inputs, and gives an input the name of a result that it passes on."""
    origin = {value.name: value.name for value in graph.input}
    for node in graph.node:
        if node.input and node.input[0] in origin:
            origin[node.output[0]] = origin[node.input[0]]
    return origin


def _check_outputs(model: Any, graph: onnx.GraphProto) -> None:
    for op in model.get_ops():
        if any(output.get_partial_shape().rank.is_dynamic for output in op.outputs()):
            raise RuntimeError("it cannot tell the rank of the result")
    if len(model.outputs) != len(graph.output):
        raise RuntimeError("it drops a result")
    for found, declared in zip(model.outputs, graph.output, strict=True):
        tensor = declared.type.tensor_type
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        if found.get_element_type() != TYPES.get(_T(tensor.elem_type)):
            raise RuntimeError(f"it gives {found.get_element_type().get_type_name()} results")
        if tensor.HasField("shape") and not found.get_partial_shape().compatible(ov.PartialShape(sizes)):
            raise RuntimeError("it gives another shape than ONNX defines")


def guard_indices(model: Any) -> bool:
    """Add an output that says whether all computed indices are in range, if there are any.

    ONNX makes a token id past the vocabulary an error. OpenVINO returns zeros, or reads wild.
    """
    checks = []
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        if kind not in ("Gather", "GatherElements", "GatherND"):
            continue
        data, indices = op.input_value(0), op.input_value(1)
        if indices.get_node().get_type_name() == "Constant":
            continue
        axes: Any
        if kind == "GatherND":
            first, depth = op.get_attributes()["batch_dims"], indices.get_partial_shape()[-1]
            if depth.is_dynamic:
                continue
            axes = np.arange(first, first + depth.get_length())
        else:
            axes = op.input_value(2) if kind == "Gather" else np.array(op.get_attributes()["axis"])
        size = ops.gather(ops.shape_of(data, indices.get_element_type()), axes, 0)
        in_range = ops.logical_and(ops.less(indices, size), ops.less_equal(ops.negative(size), indices))
        flat = ops.reshape(in_range, [-1], special_zero=False)
        # One more element, since a reduction over none is not to be trusted.
        checks.append(ops.reduce_logical_and(ops.concat([flat, ops.constant([True])], 0), [0]))
        if kind != "Gather":
            safe = ops.multiply(indices, ops.convert(in_range, indices.get_element_type()))
            op.input(1).replace_source_output(safe.output(0))
    if checks:
        model.add_results([ops.result(reduce(ops.logical_and, checks))])
    return bool(checks)
