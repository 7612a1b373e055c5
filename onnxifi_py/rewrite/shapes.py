"""Fix the shapes of inputs and inner tensors, and fold the arithmetic on them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.model.doubts import doubtful
from onnxifi_py.model.edit import Tape, edited, fresh_names, replace_nodes
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.inference import knowledge, refined
from onnxifi_py.model.ops import CHECK
from onnxifi_py.model.protos import all_graphs, attributes, bodies, refill
from onnxifi_py.model.sizes import fits, shape_text
from onnxifi_py.model.types import (
    UNKNOWN,
    dims,
    input_shapes,
    is_known,
    is_static,
    loosened,
    numpy_type,
)
from onnxifi_py.progress import announce
from onnxifi_py.rewrite.cleanup import without_dead_code

Shapes = Mapping[str, Sequence[int]]
_MOST_FOLDED = 128  # elements
# What shape arithmetic is made of. onnx.reference computes these as onnxruntime does, at any opset.
_FOLDED = frozenset(
    "Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Div Equal Expand Flatten Floor "
    "Gather Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Range "
    "Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Slice Sqrt Squeeze Sub Tile Transpose "
    "Unsqueeze Where".split()
)


def with_shapes(model: Model, shapes: Shapes, *, always: bool = False) -> Model:
    """The model for these shapes alone. It refuses to run on any other.

    With `always`, its shape arithmetic and its branches are folded even if no shape is given.
    """
    if not (shapes or always):
        return model
    announce("Fixing shapes")
    wanted = {name: _checked(model, name, shape) for name, shape in shapes.items()}
    declared = {name: model.types[name] for name in model.graph.inputs}
    inputs = input_shapes(declared, {n: s for n, s in wanted.items() if n in declared})

    def declare(proto: onnx.ModelProto) -> None:
        for value in (value for value in proto.graph.input if inputs.get(value.name) is not None):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, inputs[value.name]))
        _forget_declarations(model, proto)  # their open sizes may now contradict the inputs

    model = edited(
        model, _checks(model, {n: s for n, s in wanted.items() if n not in declared}), declare
    )
    if any("::" in node.op for node in model.nodes.values()):
        model = refined(model)
    folder = _Folder(model)
    folder.visit(model.graph)

    def declare_outputs(proto: onnx.ModelProto) -> None:
        for value in (
            value
            for value in proto.graph.output
            if is_static(folder.types.get(value.name, UNKNOWN))
        ):
            value.type.CopyFrom(folder.types[value.name])

    return without_dead_code(edited(model, folder.replacements, declare_outputs), model)


def with_static_shapes(model: Model) -> Model:
    """With its shape arithmetic folded, if its inputs are static. Its ports stay as they are."""
    if not all(is_static(model.types[name]) for name in model.graph.inputs):
        return model
    if all(
        node.op not in ("Shape", "Size")
        and all(is_static(model.types.get(n, UNKNOWN)) for n in node.writes)
        for node in model.nodes.values()
    ):
        return model
    trusted = model
    if any(graph.value_info for graph in all_graphs(model.proto.graph)):  # which may be stale
        trusted = edited(model, {}, partial(_forget_declarations, model))
    folder = _Folder(trusted)
    folder.visit(trusted.graph)
    doubted = doubtful(replace(trusted, types=folder.types), folder.values)
    folded = (node for node in folder.replacements if node not in doubted)
    replacements = {model.nodes[node.name]: folder.replacements[node] for node in folded}
    return without_dead_code(edited(model, replacements), model)


def _forget_declarations(model: Model, proto: onnx.ModelProto) -> None:
    """Of inner values, unless they come from an op that onnx does not know."""
    for graph in all_graphs(proto.graph):
        givers = ((value, model.producer.get(value.name)) for value in graph.value_info)
        refill(graph.value_info, (value for value, giver in givers if giver and "::" in giver.op))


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
    dtype = numpy_type(model.types.get(name, UNKNOWN))
    if name in model.producer and dtype is not None and dtype.isbuiltin == 2:
        raise OnnxifiError(
            f"The shape of {name!r}, which is {dtype}, cannot be checked. Fix that of a float beside it."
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
        self._names = fresh_names(model)
        self._valid = True  # whether the graph being visited can run at these shapes
        self.values = {n: t for n in model.constants if (t := model.small_constant(n)) is not None}

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "If" and node.reads[0] in self.values:
                self._take_branch(node)
                continue
            for name, body in node.bodies.items():
                valid, self._valid = self._valid, True
                self.visit(body)
                if node.op == "If" and not self._valid:
                    self._close_branch(node, name)
                self._valid = valid
            if node.is_literal or node.proto.domain or len(node.writes) == 0:
                continue
            if graph is not self._model.graph or not all(
                is_static(self.types.get(n, UNKNOWN)) for n in node.writes
            ):
                self._infer(node)
            if (value := self._value(node)) is not None:
                tensor = self.values[node.writes[0]] = numpy_helper.from_array(
                    value, node.writes[0]
                )
                self.replacements[node] = [
                    onnx.helper.make_node("Constant", [], node.writes, node.name, value=tensor)
                ]

    def _take_branch(self, node: Node) -> None:
        """The other branch may be invalid at these shapes."""
        taken = numpy_helper.to_array(self.values[node.reads[0]]).item()
        body = node.bodies["then_branch" if taken else "else_branch"]
        self.visit(body)
        nodes = [
            onnx.helper.make_node("Constant", [], [t.name], f"{t.name}/Constant", value=t)
            for t in body.proto.initializer
        ]
        nodes += [
            self._rebuilt(new)
            for inner in body.nodes
            for new in self.replacements.get(inner, [inner.proto])
        ]
        for result, name in zip(body.outputs, node.proto.output, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [result], [name], f"{node.name}/{name}"))
            self.types[name] = self.types.get(result, UNKNOWN)
            self.values |= {name: self.values[result]} if result in self.values else {}
        self.replacements[node] = nodes

    def _close_branch(self, node: Node, name: str) -> None:
        """A branch that cannot run at these shapes must fail when it is taken, not when it is loaded."""
        body, tape = (
            node.bodies[name],
            Tape(self._names, f"{CHECK}: {name} cannot run at the fixed shapes"),
        )
        for result in (result for result in body.outputs if result in self._model.producer):
            dtype = numpy_type(self._model.types.get(result, UNKNOWN))
            impossible = [-2] * max(1, len(dims(self._model.types.get(result, UNKNOWN)) or ()))
            tape(
                "Reshape",
                np.zeros(1, dtype),
                tape("Where", node.reads[0], impossible, impossible),
                gives=result,
            )
        self.replacements |= {inner: [] for inner in body.nodes} | {body.nodes[0]: tape.nodes}

    def _rebuilt(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A copy with the replacements made in its bodies."""
        copy = onnx.NodeProto.FromString(node.SerializeToString())
        for _, body in bodies(copy):
            replace_nodes(body, self.replacements)
        return copy

    def _infer(self, node: Node) -> None:
        types = {name: self.types.get(name, UNKNOWN) for name in node.reads}
        if not all(map(is_known, types.values())) or not onnx.defs.has(
            node.op, self._model.opsets[""]
        ):
            return
        found = self._outputs(node, types)
        if found is None and not node.bodies:  # unless inference rejects the node at any shape
            self._valid &= self._outputs(node, {n: loosened(t) for n, t in types.items()}) is None
        for name, type_ in (found or {}).items():
            self.types[name] = max(self.types.get(name, UNKNOWN), type_, key=knowledge)

    def _outputs(
        self, node: Node, types: dict[str, onnx.TypeProto]
    ) -> dict[str, onnx.TypeProto] | None:
        schema = onnx.defs.get_schema(node.op, self._model.opsets[""])
        values = {name: self.values[name] for name in node.reads if name in self.values}
        opsets, proto = list(self._model.proto.opset_import), copy(node.proto)
        for value in (value for _, body in bodies(proto) for value in body.output):
            value.type.CopyFrom(loosened(value.type))  # since what it declares may be stale
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return onnx.shape_inference.infer_node_outputs(
                schema, proto, types, values, opset_imports=opsets
            )
        return None

    def _value(self, node: Node) -> np.ndarray | None:
        from onnx.reference import ReferenceEvaluator

        if node.op in ("Shape", "Size"):
            shape, settings = dims(self.types.get(node.reads[0], UNKNOWN)), attributes(node.proto)
            sizes = (None,) if shape is None else shape[settings.get("start") : settings.get("end")]
            whole = [size for size in sizes if isinstance(size, int)]
            result = whole if node.op == "Shape" else math.prod(whole)
            return np.array(result, np.int64) if len(whole) == len(sizes) else None
        type_ = self.types.get(node.writes[0], UNKNOWN)
        if node.op not in _FOLDED:
            return None
        if not (is_static(type_) and self.values.keys() >= set(node.reads)):
            return None
        dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
        if (
            dtype.isbuiltin != 1
            or math.prod(dim.dim_value for dim in type_.tensor_type.shape.dim) > _MOST_FOLDED
        ):
            return None
        feed = {name: numpy_helper.to_array(self.values[name]) for name in node.reads}
        ends, steps = (
            feed.get(name, np.zeros(1)) for name in [*node.proto.input, *[""] * 5][2:5:2]
        )
        if (
            node.op == "Slice" and steps.min() < 0 and ends.max() >= 2**31 - 1
        ):  # onnxruntime has its own rule
            return None
        alone = onnx.GraphProto(
            node=[node.proto], output=[onnx.ValueInfoProto(name=node.writes[0])]
        )
        try:  # given a bare node, the evaluator would assume the newest opset
            (value,) = ReferenceEvaluator(alone, opsets=dict(self._model.opsets)).run(None, feed)
        except Exception:  # it stays a node, and an engine computes it or says why not
            return None
        return np.asarray(value, dtype)
