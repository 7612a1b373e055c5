"""From a subgraph to an OpenVINO model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import openvino as ov

from onnxifi_backends.openvino.quantization import Lowering
from onnxifi_backends.openvino.sizes import pin_broadcast_sizes
from onnxifi_py import Subgraph, spell_out_defaults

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


@dataclass(frozen=True)
class Converted:
    """An OpenVINO model, and how it relates to its subgraph."""

    model: Any
    positions: list[int]  # of each of its inputs among the subgraph's
    memory: list[np.ndarray]  # that its constants point into, and do not keep alive


def convert(
    core: Any,
    subgraph: Subgraph,
    *,
    with_weights: bool,
    integer_kernels: Callable[[], bool] = lambda: False,
) -> Converted:
    """Weights pass the ONNX reader as inputs, and then become constants that share our memory.

    That saves two copies, and has no 2 GB limit.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(subgraph.skeleton)
    graph, weights = proto.graph, dict(subgraph.weights)
    pin_broadcast_sizes(graph, subgraph)
    if any(node.op_type.endswith("uantizeLinear") for node in graph.node):
        Lowering(graph, subgraph, integer_kernels()).apply()
    read_by_converter = {name for node in graph.node if node.domain for name in node.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in weights and tensor.name in read_by_converter:
            tensor.ClearField("data_location")
            tensor.raw_data = weights.pop(tensor.name).raw().tobytes()
        elif tensor.name in weights:
            graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
            del graph.initializer[index]
    _spell_out_attributes(proto)
    _spell_out_bounds(proto, subgraph)
    for value in graph.output:
        value.ClearField("type")  # or the reader would convert to it, and hide a disagreement
    model = core.read_model(proto.SerializeToString())
    _check_outputs(model, subgraph.skeleton.graph)
    origin = _origins(graph)
    positions, memory = [], []
    for parameter in model.get_parameters():
        name = origin[next(name for name in parameter.output(0).get_names() if name in origin)]
        if name not in weights:
            positions.append(list(subgraph.inputs).index(name))
        elif with_weights:
            weight = weights[name]
            memory.append(weight.raw())
            tensor = ov.Tensor(memory[-1], ov.Shape(weight.shape), TYPES[weight.dtype])
            ov.utils.replace_node(parameter, ov.op.Constant(tensor, shared_memory=True))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    _leave_large_results_unfolded(model, 1 << 28 if with_weights else 1 << 16)
    return Converted(model, positions, memory)


def _spell_out_attributes(model: onnx.ModelProto) -> None:
    """The reader has defaults of its own for some attributes, such as RoiAlign's sampling_ratio."""
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    for node in model.graph.node:
        if not node.domain:
            spell_out_defaults(node, version)


def _spell_out_bounds(model: onnx.ModelProto, subgraph: Subgraph) -> None:
    """After a node that it refuses, the reader dies on a Clip that leaves a bound out."""
    version = next(opset.version for opset in model.opset_import if not opset.domain)
    for node in (n for n in model.graph.node if n.op_type == "Clip" and version >= 11):
        result = node.output[0]
        dtype = _T(subgraph.element_type(result)).numpy()
        limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
        node.input.extend([""] * (3 - len(node.input)))
        for position, bound in ((1, limits.min), (2, limits.max)):
            if not node.input[position]:
                node.input[position] = name = f"{result}\1bound{position}"
                bound = np.clip(bound, -(2**31), 2**31 - 1) if dtype == np.int64 else bound
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.array(bound, dtype), name)
                )


def _leave_large_results_unfolded(model: Any, most: int) -> None:
    """The engine would compute a constant of any size ahead, even to answer a query."""
    for op in model.get_ops():
        size = _elements(op.output(0))
        if size > most and size > 32 * sum(map(_elements, op.input_values())):
            op.get_rt_info()["DisableConstantFolding_0"] = True


def _elements(value: Any) -> int:
    shape = value.get_partial_shape()
    return math.prod(shape.to_shape()) if shape.is_static else 0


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
        is_open = (
            op.get_type_name().endswith("BackpropData") and op.get_input_partial_shape(0).is_dynamic
        )
        if is_open and "same" in op.get_attributes()["auto_pad"].lower():
            raise RuntimeError("automatic padding of a dynamic shape is left out")
    if len(model.outputs) != len(graph.output):
        raise RuntimeError("it drops a result")
    for found, declared in zip(model.outputs, graph.output, strict=True):
        tensor = declared.type.tensor_type
        sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
        if found.get_element_type() != TYPES.get(_T(tensor.elem_type)):
            raise RuntimeError(f"it gives {found.get_element_type().get_type_name()} results")
        if tensor.HasField("shape") and not found.get_partial_shape().compatible(
            ov.PartialShape(sizes)
        ):
            raise RuntimeError("it gives another shape than ONNX defines")
