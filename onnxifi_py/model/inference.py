"""Find each value's type and shape.

Files often hold stale shapes (a batch of 1 from before an input was made dynamic), so only the
model's inputs are believed. What else the file declares fills the gaps that inference leaves.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TypeProto

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.index import Model, indexed
from onnxifi_py.model.protos import all_graphs, refill
from onnxifi_py.model.stand_ins import has_unknown_ops, use_stand_ins
from onnxifi_py.model.types import UNKNOWN, dims, has_rank, is_known, is_static, loosened
from onnxifi_py.model.weights import Weight
from onnxifi_py.progress import announce

Types = Mapping[str, TypeProto]


def inferred(
    proto: onnx.ModelProto, weights: Mapping[str, Weight], files: Iterable[Path] = ()
) -> Model:
    """The model indexed, with the types from onnx's own shape inference, which is quick."""
    return with_types(indexed(proto, weights, files))


def with_types(model: Model) -> Model:
    """`inferred`, for a model that is indexed already."""
    types, declared = _infer(model, {})
    return replace(model, types=types, only_declared=declared)


def refined(model: Model) -> Model:
    """The model with gaps in its types closed by symbolic inference, which is slow.

    If none closes, the result has the very same `types`.
    """
    if model.is_refined:
        return model
    better = _symbolic(model, model.types)
    types = {**model.types, **better} if better else model.types
    return replace(model, types=types, is_refined=True)


def types_at(
    model: Model, shapes: Mapping[str, tuple[int, ...]], *, ranks_suffice: bool = False
) -> Types:
    """Each value's type when the named values have these shapes."""
    pinned = {
        name: onnx.helper.make_tensor_type_proto(model.types[name].tensor_type.elem_type, shape)
        for name, shape in shapes.items()
    }
    types = _infer(model, pinned)[0] if pinned else model.types
    if ranks_suffice and all(has_rank(types.get(name, UNKNOWN)) for name in model.producer):
        return types
    return {**types, **_symbolic(model, types)}


def _ports(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    return iter((*graph.value_info, *graph.output, *graph.input))


def bare(model: Model) -> tuple[onnx.ModelProto, list[onnx.GraphProto]]:
    """A copy of the model with dense weights only, and none that a run can override."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model.proto)
    graphs = all_graphs(probe.graph) if len(model.nodes) > len(model.graph.nodes) else [probe.graph]
    for graph in graphs:
        graph.initializer.extend(
            model.initializers[sparse.values.name] for sparse in graph.sparse_initializer
        )
        graph.ClearField("sparse_initializer")
        refill(graph.initializer, (t for t in graph.initializer if t.name in model.constants))
    return probe, graphs


def _infer(model: Model, pinned: Types) -> tuple[Types, frozenset[str]]:
    """The types, and the values of which only the file says what shape they have."""
    probe, graphs = bare(model)
    if has_unknown_ops(model):
        for graph in graphs:
            use_stand_ins(graph, model)
    declared = {v.name: loosened(v.type, keep_rank=True) for v in probe.graph.output}
    for value in probe.graph.input:
        value.type.CopyFrom(pinned.get(value.name, value.type))
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or (dim.dim_param and not dim.dim_param.isidentifier()):
                dim.Clear()  # exporters write -1 or "?" for sizes that need not be equal
    believed = all(is_static(v.type) for v in model.proto.graph.input)
    fixed = {
        name for node in probe.graph.node if node.op_type == "EPContext" for name in node.output
    }
    if fixed:  # by precompiled code
        ports = (*probe.graph.value_info, *probe.graph.output)
        pinned = {**{v.name: copy(v.type) for v in ports if v.name in fixed}, **pinned}
    for graph in graphs:
        for value in graph.value_info:
            trusted = believed and graph is graphs[0]
            declared[value.name] = value.type if trusted else loosened(value.type, keep_rank=True)
        graph.ClearField("value_info")
        for value in graph.output:
            value.type.CopyFrom(loosened(value.type))
    for value in (value for body in graphs[1:] for value in body.input):
        value.type.CopyFrom(loosened(value.type, keep_rank=True))
    inner = {name: type_ for name, type_ in pinned.items() if name not in model.graph.inputs}
    types = _run_onnx(model, probe, graphs, inner)
    gaps = {
        name: type_
        for name, type_ in declared.items()
        if name in model.producer and not has_rank(types.get(name, UNKNOWN)) and is_known(type_)
    }
    return _run_onnx(model, probe, graphs, gaps | inner) if gaps else types, frozenset(gaps)


def _declare(graphs: list[onnx.GraphProto], types: Types) -> None:
    if not types:
        return
    for graph in graphs:
        outputs = {value.name: value for value in graph.output}
        graph.ClearField("value_info")
        for name in (name for node in graph.node for name in node.output if name in types):
            (outputs.get(name) or graph.value_info.add(name=name)).type.CopyFrom(types[name])


def _run_onnx(
    model: Model, probe: onnx.ModelProto, graphs: list[onnx.GraphProto], given: Types
) -> Types:
    _declare(graphs, given)
    # A model that inference rejects may run all the same; it is then cut on less knowledge.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        probe = onnx.shape_inference.infer_shapes(probe, data_prop=True)
    inferred = all_graphs(probe.graph) if len(graphs) > 1 else [probe.graph]
    # Outer graphs come last, since a body may list an outer value among its outputs.
    types = {value.name: value.type for graph in reversed(inferred) for value in _ports(graph)}
    for name, tensor in model.initializers.items():
        if name in model.constants:
            types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def to_ir(model: Model, types: Types, *, inner_types: bool = True) -> ir.Model:
    """The model as onnx-ir objects, less the maps that onnx-ir cannot hold."""
    probe, graphs = bare(model)
    for graph in graphs:
        graph.ClearField("value_info")
        for value in graph.input:
            value.type.CopyFrom(types.get(value.name, value.type))
    _declare(graphs, types if inner_types else {})
    for value in (value for graph in graphs for value in _ports(graph)):
        if not value.type.HasField("tensor_type") and "map_type" in str(value.type):
            value.ClearField("type")
    try:
        return ir.from_proto(probe)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OnnxifiError(f"The model is not valid: {gist(cause)}") from error


def _symbolic(model: Model, types: Types) -> Types:
    """The types that onnx-shape-inference knows better than `types` does."""
    gaps = {name for name in model.producer if not is_static(types.get(name, UNKNOWN))}
    if not gaps:
        return {}
    import onnx_shape_inference  # imports sympy, which takes a second

    announce("Inferring shapes")
    logging.getLogger("onnx_shape_inference").setLevel(logging.ERROR)
    inputs = {*model.graph.inputs, *(n for n in model.producer if n not in gaps)}
    view = to_ir(model, {n: t if n in inputs else _unnamed(t) for n, t in types.items()})
    with contextlib.suppress(Exception):  # it works in place, so what it found so far is kept
        onnx_shape_inference.infer_symbolic_shapes(view, warn_on_missing=False)
    better = {}
    for value in (value for node in view.graph.all_nodes() for value in node.outputs):
        if value.name in gaps and isinstance(value.type, ir.TensorType):
            sizes = None if value.shape is None else [_size(dim) for dim in value.shape]
            found = onnx.helper.make_tensor_type_proto(value.type.dtype, sizes)
            if knowledge(found) > knowledge(types.get(value.name, UNKNOWN)):
                better[value.name] = found
    return better


def _size(dim: int | ir.SymbolicDim) -> int | None:
    return dim if isinstance(dim, int) and 0 <= dim < 2**63 else None


def _unnamed(type_: TypeProto) -> TypeProto:
    """The type without the names that onnx invents for dimensions, which would hide real ones."""
    shape = dims(type_)
    if shape is None:
        return type_
    sizes = [None if str(dim).startswith("unk__") else dim for dim in shape]
    return onnx.helper.make_tensor_type_proto(type_.tensor_type.elem_type, sizes)


def knowledge(type_: TypeProto) -> tuple[bool, bool, int]:
    """A key that is larger for a type of which more is known."""
    shape = dims(type_)
    return is_known(type_), shape is not None, sum(isinstance(dim, int) for dim in shape or ())


def port(types: Types, name: str, type_: TypeProto | None = None) -> onnx.ValueInfoProto:
    """A value's declaration, for a piece's input or output."""
    type_ = _unnamed(types.get(name, UNKNOWN)) if type_ is None else type_
    return onnx.ValueInfoProto(name=name, type=type_ if is_known(type_) else None)
