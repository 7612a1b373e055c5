"""Fix the shapes of inputs and inner tensors, and fold the arithmetic on them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.inference import knowledge, refine
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE, is_random
from onnxifi_py.model.protos import all_graphs, attributes, refill
from onnxifi_py.model.types import (
    UNKNOWN,
    dims,
    fits,
    input_shapes,
    is_known,
    is_static,
    shape_text,
)
from onnxifi_py.progress import announce

Shapes = Mapping[str, Sequence[int]]
CHECK = "shape check"  # begins the name of each node that checks an inner tensor
_MOST_FOLDED = 128  # elements


def with_shapes(model: Model, shapes: Shapes) -> Model:
    """The model for these shapes alone. It refuses to run on any other."""
    if not shapes:
        return model
    announce("Fixing shapes")
    wanted = {name: _checked(model, name, shape) for name, shape in shapes.items()}
    declared = {name: model.types[name] for name in model.graph.inputs}
    inputs = input_shapes(declared, {n: s for n, s in wanted.items() if n in declared})

    def declare(proto: onnx.ModelProto) -> None:
        for value in (value for value in proto.graph.input if inputs.get(value.name) is not None):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, inputs[value.name]))
        for graph in all_graphs(proto.graph):  # their open sizes may now contradict the inputs
            refill(
                graph.value_info,
                (
                    v
                    for v in graph.value_info
                    if "::" in getattr(model.producer.get(v.name), "op", "")
                ),
            )

    model = edited(
        model, _checks(model, {n: s for n, s in wanted.items() if n not in declared}), declare
    )
    if any("::" in node.op for node in model.nodes.values()):
        refine(model)
    folder = _Folder(model)
    folder.visit(model.graph)

    def declare_outputs(proto: onnx.ModelProto) -> None:
        for value in (
            value
            for value in proto.graph.output
            if is_static(folder.types.get(value.name, UNKNOWN))
        ):
            value.type.CopyFrom(folder.types[value.name])

    return edited(model, folder.replacements, declare_outputs)


def _checked(model: Model, name: str, shape: Sequence[int]) -> tuple[int, ...]:
    known = [*model.graph.inputs, *model.producer]
    if name not in known:
        raise OnnxifiError(
            f"The model has no tensor {name!r} to fix the shape of.{suggest(name, known)}"
        )
    if not isinstance(shape, Sequence) or not all(
        isinstance(n, int | np.integer) and 0 <= n < 2**63 for n in shape
    ):
        raise OnnxifiError(
            f"The shape of {name!r} must be whole numbers, such as (1, 3, 224, 224)."
        )
    sizes, declared = tuple(map(int, shape)), dims(model.types.get(name, UNKNOWN))
    if not fits(sizes, declared):
        raise OnnxifiError(
            f"{name!r} has shape {shape_text(declared)}, which {shape_text(sizes)} does not fit."
        )
    return sizes


def _checks(
    model: Model, shapes: Mapping[str, tuple[int, ...]]
) -> dict[Node, list[onnx.NodeProto]]:
    """Plain ONNX that fails on another shape: there, Expand is asked for a size of -2."""
    names = fresh_names(model)
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    for name, shape in shapes.items():
        node = model.producer[name]
        nodes = replacements.setdefault(
            node, [onnx.NodeProto.FromString(node.proto.SerializeToString())]
        )
        unchecked, sizes = names.claim(f"{name}_unchecked"), np.array(shape, np.int64)
        nodes[0].output[list(node.proto.output).index(name)] = unchecked
        tape = Tape(names, f"{CHECK}: {name} was fixed at {shape_text(shape)}")
        same = tape(
            "Equal",
            *(
                tape("Cast", s, to=onnx.TensorProto.INT32)
                for s in (tape("Shape", unchecked), sizes)
            ),
        )
        tape(
            "Reshape", tape("Expand", unchecked, tape("Where", same, sizes, -2)), sizes, gives=name
        )
        nodes += tape.nodes
    return replacements


class _Folder:
    """One pass that infers each node's types from the values of the small constants before it."""

    def __init__(self, model: Model) -> None:
        self.types = dict(model.types)
        self.replacements: dict[Node, list[onnx.NodeProto]] = {}
        self._model = model
        self._values = {n: t for n in model.constants if (t := model.small_constant(n)) is not None}

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.bodies.values():
                self.visit(body)
            if node.is_literal or node.proto.domain or len(node.writes) == 0:
                continue
            self._infer(node)
            if (value := self._value(node)) is not None:
                tensor = self._values[node.writes[0]] = numpy_helper.from_array(
                    value, node.writes[0]
                )
                self.replacements[node] = [
                    onnx.helper.make_node("Constant", [], node.writes, node.name, value=tensor)
                ]

    def _infer(self, node: Node) -> None:
        model, types = self._model, {name: self.types.get(name, UNKNOWN) for name in node.reads}
        if not all(map(is_known, types.values())) or not onnx.defs.has(node.op, model.opsets[""]):
            return
        schema = onnx.defs.get_schema(node.op, model.opsets[""])
        values = {name: self._values[name] for name in node.reads if name in self._values}
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            found = onnx.shape_inference.infer_node_outputs(
                schema, node.proto, types, values, opset_imports=list(model.proto.opset_import)
            )
            for name, type_ in found.items():
                self.types[name] = max(self.types.get(name, UNKNOWN), type_, key=knowledge)

    def _value(self, node: Node) -> np.ndarray | None:
        from onnx.reference import ReferenceEvaluator

        if node.op in ("Shape", "Size"):
            shape, settings = dims(self.types.get(node.reads[0], UNKNOWN)), attributes(node.proto)
            sizes = (None,) if shape is None else shape[settings.get("start") : settings.get("end")]
            whole = [size for size in sizes if isinstance(size, int)]
            result = whole if node.op == "Shape" else math.prod(whole)
            return np.array(result, np.int64) if len(whole) == len(sizes) else None
        type_ = self.types.get(node.writes[0], UNKNOWN)
        if (
            len(node.writes) > 1
            or node.bodies
            or is_random(node.proto)
            or node.op in QUANTIZE | DEQUANTIZE
        ):
            return None
        if not (is_static(type_) and self._values.keys() >= set(node.reads)):
            return None
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
        if (
            dtype.isbuiltin != 1
            or math.prod(dim.dim_value for dim in type_.tensor_type.shape.dim) > _MOST_FOLDED
        ):
            return None
        feed = {name: numpy_helper.to_array(self._values[name]) for name in node.reads}
        alone = onnx.GraphProto(
            node=[node.proto], output=[onnx.ValueInfoProto(name=node.writes[0])]
        )
        try:  # given a bare node, the evaluator would assume the newest opset
            (value,) = ReferenceEvaluator(alone, opsets=self._model.opsets).run(None, feed)
        except Exception:  # it stays a node, and an engine computes it or says why not
            return None
        return np.asarray(value, dtype)
