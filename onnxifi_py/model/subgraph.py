"""Some nodes of a model, cut loose from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import numpy_helper

from onnxifi_py.model.dataflow import outputs_of, reach, reads_of
from onnxifi_py.model.index import Model, Node, in_order, indexed
from onnxifi_py.model.inference import Types, inferred, port
from onnxifi_py.model.ops import is_shape_check
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import is_literal
from onnxifi_py.model.sizes import Shape
from onnxifi_py.model.standalone import constants_to_initializers, widen_ports
from onnxifi_py.model.types import UNKNOWN, dims, is_static, nominal
from onnxifi_py.model.weights import Weight, attach, deferred, is_worth_deferring, take

Evaluate = Callable[["Subgraph"], Sequence[np.ndarray]]  # computes one that has no inputs


@dataclass(frozen=True, repr=False, eq=False)
class Subgraph:
    """What a backend compiles. It holds only its own nodes, ports and weights, and pickles.

    `model` is a standalone ONNX model. A backend that should take weights over 2 GB, or take them
    without a copy, reads `skeleton` and `weights` instead.
    """

    members: Sequence[onnx.NodeProto]  # as the model has them, weight-only ones included
    inputs: Sequence[str]
    outputs: Sequence[str]
    ops: frozenset[str]  # at any depth
    types: Types  # of all its values, as inferred
    constants: frozenset[str]  # those of its values that are the same in every run
    tensors: Mapping[str, onnx.TensorProto]  # its initializers, with placeholders for `data`
    data: Mapping[str, Weight]
    functions: Sequence[onnx.FunctionProto]
    opsets: Mapping[str, int]
    ir_version: int
    origin: str  # equal for subgraphs of one model, in which a name means one constant
    checked_outputs: Types  # those whose shapes the user fixed
    port_types: Types = field(default_factory=dict)  # in place of the inferred
    opset: int | None = None  # in place of the model's
    declared: Sequence[onnx.ValueInfoProto] = ()  # the file's own, on which some fusions depend
    alone: bool = False  # nothing else runs in turn with it, so its threads may wait busily
    threads: int = 0  # the most that the user allows it, if they have said
    resident: frozenset[str] = frozenset()  # outputs that may stay in the backend's memory
    rounded_later: frozenset[str] = frozenset()  # outputs whose last bit counts
    wide: frozenset[str] = frozenset()  # float16 values that are float32 where they are ports
    standby: bool = False  # it serves only odd runs, so memory and exactness come before speed

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _type(self, name: str) -> onnx.TypeProto:
        """A name that is another's with "\\1" and more added stands for a value of the same type."""
        while name not in self.types and "\1" in name:
            name = name.rpartition("\1")[0]
        return self.types.get(name, UNKNOWN)

    def element_type(self, name: str) -> int:
        """The ONNX element type of any value in it, or 0 if that is not known."""
        return self._type(name).tensor_type.elem_type

    def shape(self, name: str) -> Shape | None:
        """What the model says of any value's shape: a number, a name or None for each axis."""
        return dims(self._type(name))

    def port_type(self, name: str) -> onnx.TypeProto:
        """The type of the arrays that an input takes, or an output gives."""
        type_ = self.port_types.get(name, self.types.get(name, UNKNOWN))
        if name in self.wide:
            return onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, dims(type_))
        return type_

    @cached_property
    def element_types(self) -> frozenset[int]:
        """The element types of all its values, at any depth."""
        return frozenset(type_.tensor_type.elem_type for type_ in self.types.values())

    @property
    def has_open_shapes(self) -> bool:
        """Whether its inputs are all tensors, and the size of some is not known."""
        types = [*map(self.port_type, self.inputs)]
        return all(t.tensor_type.elem_type for t in types) and not all(map(is_static, types))

    def fixed(self, shapes: Sequence[Sequence[int]] | None = None) -> Subgraph:
        """Specialised for inputs of these shapes, or of nominal ones, with its outputs inferred."""
        shapes = shapes or [nominal(self.shape(name) or ()) for name in self.inputs]
        pairs = zip(self.inputs, shapes, strict=True)
        types = {n: onnx.helper.make_tensor_type_proto(self.element_type(n), s) for n, s in pairs}
        found = inferred(self.retyped(types).skeleton, {}).types
        free = (n for n in self.outputs if n in found and n not in self.checked_outputs)
        return self.retyped(types | {name: port(found, name).type for name in free})

    def retyped(self, types: Types) -> Subgraph:
        """The subgraph with these types at its ports."""
        return replace(self, port_types=types)

    @property
    def model(self) -> onnx.ModelProto:
        """A new standalone model, with its weights inside."""
        return attach(self.skeleton, self.weights)

    @property
    def skeleton(self) -> onnx.ModelProto:
        """`model`, with each large initializer marked as external and holding no data."""
        return self._standalone[0]

    @property
    def weights(self) -> Mapping[str, Weight]:
        """The data that `skeleton` leaves out, by initializer name."""
        return self._standalone[1]

    @cached_property
    def digest(self) -> bytes:
        """16 bytes that differ for any other nodes, ports or weights."""
        digest = xxhash.xxh3_128(self.skeleton.SerializeToString(deterministic=True))
        for weight in self.weights.values():
            digest.update(weight.digest)
        return digest.digest()

    @cached_property
    def index(self) -> Model:
        """Its `members` as a Model, before any change of opset or of its ports' types."""
        return replace(
            indexed(self._proto(self.members, {}), self.data),
            types=self.types,
            identity=self.origin,
        )

    def _proto(self, nodes: Sequence[onnx.NodeProto], stored: Mapping[str, Any]) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=self.ir_version, producer_name="onnxifi-py")
        graph, given = model.graph, {**self.checked_outputs, **self.port_types}
        graph.name = "piece"
        graph.input.extend(port(self.types, n, self.port_types.get(n)) for n in self.inputs)
        graph.output.extend(port(self.types, name, given.get(name)) for name in self.outputs)
        graph.node.extend(nodes)
        for name, tensor in {**self.tensors, **stored}.items():
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
        model.functions.extend(self.functions)
        for domain, version in self.opsets.items():
            model.opset_import.add(domain=domain, version=version)
        return model

    @cached_property
    def _standalone(self) -> tuple[onnx.ModelProto, Mapping[str, Weight]]:
        nodes, literals = self.members, {}
        if "Constant" in self.ops:
            literals = {node.output[0]: node.attribute[0].t for node in nodes if is_literal(node)}
            nodes = [node for node in nodes if not is_literal(node)]
        model = self._proto(nodes, literals)
        if not self.port_types:
            model.graph.value_info.extend(self.declared)
        if "Constant" in self.ops:  # such as one with a value_float
            constants_to_initializers(model.graph)
        if not self.wide.isdisjoint((*self.inputs, *self.outputs)):
            widen_ports(model.graph, self.wide)
        if self.opset is None:
            return model, self.data
        del model.functions[:]  # a call is here only because the backend knows it by name
        converted = at_opset(inferred(model, self.data), self.opset)
        constants_to_initializers(converted.proto.graph)
        return converted.proto, converted.weights


def extract(
    source: Model,
    nodes: Sequence[Node],
    evaluate: Evaluate,
    *,
    outputs: Sequence[str] | None = None,
    copies: Set[Node] | None = None,
    **settings: Any,
) -> Subgraph:
    """These nodes, less dead code, as a Subgraph with these `settings`. O(nodes).

    `copies` are the weight-only nodes that may come along (default: all). The others are
    constant-folded by `evaluate`, and their results become initializers.
    """
    outputs = outputs_of(nodes) if outputs is None else outputs
    nodes = reach(nodes, outputs)
    members = in_order({*source.weight_chain([*reads_of(nodes), *outputs], copies), *nodes})
    reads, given = reads_of(members), {name for node in members for name in node.writes}
    wanted = (name for name in dict.fromkeys((*reads, *outputs)) if name not in given)
    tensors, data = _initializers(source, [n for n in wanted if n in source.constants], evaluate)
    inside = [inner for node in members for inner in node.walk()]
    values = {name for node in inside for name in (*node.reads, *node.writes)}.union(outputs)
    ops = frozenset(node.op for node in inside)
    domains = {op.rpartition("::")[0] for op in ops} | {""}
    functions = []
    if any(function.domain in domains for function in source.proto.functions):
        functions = [*source.proto.functions]
        domains.update(source.opsets)
    return Subgraph(
        members=[node.proto for node in members],
        inputs=[name for name in reads if name not in source.constants],
        outputs=outputs,
        ops=ops,
        types={name: source.types.get(name, UNKNOWN) for name in values},
        constants=source.constants.intersection(values),
        tensors=tensors,
        data=data,
        functions=functions,
        opsets={domain: source.opsets.get(domain, 1) for domain in sorted(domains)},
        ir_version=source.proto.ir_version,
        origin=source.identity,
        checked_outputs={n: type_ for n in outputs if (type_ := _checked_type(source, n))},
        **settings,
    )


def fold(model: Model, names: Sequence[str], evaluate: Evaluate) -> Sequence[np.ndarray]:
    """Constant folding: the values of these constants."""
    if all(name in model.initializers or model.small_constant(name) for name in names):
        return [model.stored(name) for name in names]
    return evaluate(extract(model, [], evaluate, outputs=names))


def _initializers(
    source: Model, names: Collection[str], evaluate: Evaluate
) -> tuple[dict[str, onnx.TensorProto], dict[str, Weight]]:
    """A large constant that has to be folded waits, as a Subgraph of its own, until it is read."""
    tensors, small = {}, []
    data = {name: source.weights[name] for name in names if name in source.weights}
    for name in names:
        if stored := source.initializers.get(name) or source.small_constant(name):
            tensors[name] = stored
        elif is_worth_deferring(source.types.get(name, UNKNOWN)):
            compute = partial(_only_result, extract(source, [], evaluate, outputs=[name]), evaluate)
            tensors[name], data[name] = deferred(source.types[name], compute)
        else:
            small.append(name)
    for name, array in zip(small, fold(source, small, evaluate), strict=True):
        tensors[name] = numpy_helper.from_array(array, name)
        if weight := take(tensors[name], Path()):
            data[name] = weight
    return tensors, data


def _only_result(subgraph: Subgraph, evaluate: Evaluate) -> np.ndarray:
    return evaluate(subgraph)[0]


def _checked_type(source: Model, name: str) -> onnx.TypeProto | None:
    """The type that the user fixed for this value, which the nodes after it check."""
    giver = source.producer.get(name)
    readers = giver.graph.readers if giver else {}
    for check in readers.get(name, ()):
        if check.op == "Expand" and is_shape_check(check.name):
            for last in readers.get(check.writes[0], ()):
                return source.types.get(last.writes[0])
    return None
