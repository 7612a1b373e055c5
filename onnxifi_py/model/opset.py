"""Move a model to another opset."""

from __future__ import annotations

import math
from functools import cache

import onnx
import onnx.version_converter

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.inference import port, refined
from onnxifi_py.model.protos import Names, all_graphs, attributes, schema_problem
from onnxifi_py.model.types import UNKNOWN, dims, is_known, loosened

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def at_opset(model: Model, version: int) -> Model:
    """The same computation at this opset, or an error that names the node which prevents it.

    onnx's converter is shown one node at a time, since it drops what it does not know from a model.
    """
    if model.opsets[""] == version:
        return model
    converter = Converter(model, version)
    replacements = {n: new for n in model.nodes.values() if (new := converter.convert(n))}

    def relabel(proto: onnx.ModelProto) -> None:
        for imports in (proto.opset_import, *(f.opset_import for f in proto.functions)):
            for opset in imports:
                opset.version = opset.version if opset.domain else version
        lowest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = max(proto.ir_version, lowest)

    for function in model.proto.functions:
        graph = onnx.GraphProto(node=function.node)
        for node in (node for inner in all_graphs(graph) for node in inner.node):
            if not node.domain and _differs(node.op_type, model.opsets[""], version):
                problem = f"function {function.name!r} holds {node.op_type}, which would change"
                raise OnnxifiError(f"The model cannot move to opset {version}: {problem}.")
    return edited(model, replacements, relabel)


@cache
def _differs(op: str, old: int, new: int) -> bool:
    if not onnx.defs.has(op, old):  # onnxruntime defines some ops of its own in this domain
        return False
    versions = {
        onnx.defs.has(op, v) and onnx.defs.get_schema(op, v).since_version for v in (old, new)
    }
    return len(versions) > 1


class Converter:
    """Converts single nodes of one model to one opset."""

    def __init__(self, model: Model, version: int) -> None:
        self._model = model
        self._version = version
        self._names: Names = fresh_names(model)
        self._ops: dict[object, set[str] | None] = {}

    def changes(self, node: Node) -> bool:
        """Whether the two opsets define the node's op differently."""
        return "::" not in node.op and _differs(node.op, self._model.opsets[""], self._version)

    def ops_for(self, node: Node) -> set[str] | None:
        """The ops that the node becomes, or None if it has no equal. Like nodes are tried once."""
        model = self._model
        settings = [item.SerializeToString() for item in node.proto.attribute if not node.bodies]
        operands = [
            (
                model.element_type(n),
                len(dims(model.types.get(n, UNKNOWN)) or ()),
                model.small_constant(n) is None,
            )
            for n in (*node.proto.input, *node.proto.output)
        ]
        key = (
            node.op,
            self._allows_no_zero(node),
            node.op in _QUANTIZERS and dims(model.types.get(node.proto.input[1], UNKNOWN)),
            self._change_of_meaning(node),
            *settings,
            *operands,
        )
        if key not in self._ops:
            try:
                self._ops[key] = {new.op_type for new in self.convert(node) or ()}
            except OnnxifiError:
                self._ops[key] = None
        return self._ops[key]

    def convert(self, node: Node) -> list[onnx.NodeProto] | None:
        """The node's replacement, or None if it stays as it is."""
        old, new = self._model.opsets[""], self._version
        if not self.changes(node):
            return None
        if node.op == "Constant" and "value" in attributes(node.proto):
            return None
        if node.op in ("If", "Loop", "Scan") and min(old, new) >= 11:  # only their types changed
            return None
        if node.op in _SOFTMAXES and min(old, new) < 13:  # their meaning depends on the rank
            self._model = refined(self._model)
        try:
            if change := self._change_of_meaning(node):
                raise ValueError(change)
            converted = self._alone(node)
            if node.op in _QUANTIZERS and 10 <= new < 13 <= old:
                converted = _per_tensor(onnx.version_converter.convert_version(converted, 13), new)
            else:
                converted = onnx.version_converter.convert_version(converted, new)
            if new < old:  # it lets pass some attributes and types that the older op lacks
                _check(converted)
        except Exception as error:
            cause = gist(error).rpartition("failed: ")[2]
            problem = f"node {node.name!r} ({node.op}) has no equal there: {cause}"
            raise OnnxifiError(f"The model cannot move to opset {new}: {problem}") from None
        graph = converted.graph
        nodes = [
            onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            for tensor in graph.initializer
            if tensor.name not in node.reads
        ]
        nodes += graph.node
        if len(nodes) == 1 and _same(nodes[0], node.proto):
            return None
        renamed = {name: name for name in ("", *node.reads, *node.writes)}
        main = next((each for each in nodes if each.op_type == node.op), nodes[-1])
        for each in nodes:
            each.name = (
                node.name if each is main else self._names.claim(f"{node.name}/{each.op_type}")
            )
            for name in each.output:
                renamed.setdefault(name, self._names.claim(f"{each.name}_result"))
            each.input[:], each.output[:] = (
                [renamed[n] for n in names] for names in (each.input, each.output)
            )
        main.doc_string = node.proto.doc_string
        main.metadata_props.extend(node.proto.metadata_props)
        return nodes

    def _change_of_meaning(self, node: Node) -> str | None:
        """What onnx's converter overlooks."""
        model, settings = self._model, attributes(node.proto)
        old, new = model.opsets[""], self._version

        def crosses(version: int) -> bool:
            return min(old, new) < version <= max(old, new)

        last = len(dims(model.types.get(node.reads[0], UNKNOWN)) or ()) - 1 if node.reads else -1
        if node.op in _SOFTMAXES and new < 13 <= old and settings.get("axis", -1) not in (-1, last):
            return "before opset 13 it works on all the axes from `axis` on"
        if node.op == "GroupNormalization" and crosses(21):
            return "its scale is by group before opset 21, and by channel since"
        if node.op == "Resize" and crosses(11) and settings.get("mode", b"nearest") == b"nearest":
            scales = model.small_constant(node.proto.input[-1])
            if scales is None or onnx.numpy_helper.to_array(scales).min(initial=1) < 1:
                return "shrinking picks other neighbours before opset 11"
        return None

    def _allows_no_zero(self, node: Node) -> bool:
        """Whether it is a Reshape to a constant shape without zeros, where `allowzero` is idle."""
        shape = self._model.small_constant(node.proto.input[-1]) if node.op == "Reshape" else None
        return shape is not None and bool(onnx.numpy_helper.to_array(shape).all())

    def _alone(self, node: Node) -> onnx.ModelProto:
        model = self._model
        alone = onnx.ModelProto(ir_version=max(model.proto.ir_version, 4))
        alone.opset_import.add(domain="", version=model.opsets[""])
        if (
            node.op == "Split"
            and self._version < 18
            and "num_outputs" not in attributes(node.proto)
        ):
            alone.opset_import[0].version = min(model.opsets[""], 17)  # a step that onnx lacks
        graph = alone.graph
        graph.node.append(node.proto)
        if self._allows_no_zero(node):
            graph.node[0].ClearField("attribute")
        for name in node.reads:
            if (tensor := model.small_constant(name)) is not None:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
            else:
                graph.input.append(port(model.types, name))
        for name in node.writes:
            type_ = model.types.get(name, UNKNOWN)
            graph.output.add(name=name, type=loosened(type_) if is_known(type_) else None)
        return alone


def _per_tensor(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """A quantizer before opset 13, which has no axis. onnx's converter cannot take that step."""
    (node,) = model.graph.node
    scales = [tensor for tensor in model.graph.initializer if tensor.name == node.input[1]]
    if not scales or math.prod(scales[0].dims) != 1:
        raise ValueError("before opset 13 it has one scale for the whole tensor")
    node.ClearField("attribute")
    model.opset_import[0].version = version
    return model


def _check(model: onnx.ModelProto) -> None:
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for node in model.graph.node:
        if problem := schema_problem(node, opsets):
            raise ValueError(problem)
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def _same(a: onnx.NodeProto, b: onnx.NodeProto) -> bool:
    return (a.op_type, a.input, a.output, attributes(a)) == (
        b.op_type,
        b.input,
        b.output,
        attributes(b),
    )
