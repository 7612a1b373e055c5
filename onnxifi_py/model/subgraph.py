"""Some nodes of a model, as a model of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx
import xxhash
from onnx import numpy_helper

from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.inference import infer, port
from onnxifi_py.model.ops import CHECK, JUMPS, KEEP_TIES, op_name
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import refill
from onnxifi_py.model.types import UNKNOWN, Shape, dims, is_static, nominal
from onnxifi_py.model.weights import Weight, attach, deferred, densify, take

Fold = Callable[[Sequence[str]], Sequence[np.ndarray]]
_NEAR = 6  # nodes
_NARROW = "\1float16"  # ends the inner name of a port that is widened


def reads_of(nodes: Collection[Node]) -> list[str]:
    """What the nodes read and do not give themselves, in order of first use."""
    given = {name for node in nodes for name in node.writes}
    return list({name: None for node in nodes for name in node.reads if name not in given})


def outputs_of(nodes: Collection[Node]) -> list[str]:
    """What the nodes give that the rest of their graph needs; failing that, the last result."""
    inside, graph = set(nodes), next(iter(nodes)).graph
    results = set(graph.outputs)
    written = [name for node in nodes for name in node.writes]
    needed = [
        name
        for name in written
        if name in results or not inside.issuperset(graph.readers.get(name, ()))
    ]
    return needed or written[-1:]


def needed_for(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """The nodes, in their order, less those that no output depends on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.writes):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


@dataclass(frozen=True, repr=False, eq=False)
class Subgraph:
    """What a backend compiles.

    `model` is a standalone ONNX model. A backend that should take weights over 2 GB, or take them
    without a copy, reads `skeleton` and `weights` instead.
    """

    source: Model
    members: Sequence[Node]  # weight-only ones included
    inputs: Sequence[str]
    outputs: Sequence[str]
    fold: Fold
    types: Mapping[str, onnx.TypeProto] = field(default_factory=dict)  # in place of the inferred
    opset: int | None = None  # in place of the model's
    as_declared: bool = False  # keep the file's value_info, on which some fusions depend
    alone: bool = False  # nothing else runs in turn with it, so its threads may wait busily
    threads: int = 0  # the most that the user allows it, if they have said
    resident: frozenset[str] = frozenset()  # outputs that may stay in the backend's memory
    wide: frozenset[str] = frozenset()  # float16 values that are float32 where they are ports
    standby: bool = False  # it serves only odd runs, so memory and exactness come before speed

    @classmethod
    def of(
        cls,
        source: Model,
        nodes: Sequence[Node],
        fold: Fold,
        *,
        outputs: Sequence[str] | None = None,
        copies: set[Node] | None = None,
    ) -> Subgraph:
        """`copies` are the weight-only nodes that may come along (default: all).

        Results of the others are computed by `fold`, and become initializers.
        """
        outputs = outputs_of(nodes) if outputs is None else outputs
        nodes = needed_for(nodes, outputs)
        chain = source.weight_chain([*reads_of(nodes), *outputs], copies)
        members = in_order({*chain, *nodes})
        inputs = [name for name in reads_of(members) if name not in source.constants]
        return cls(source, members, inputs, outputs, fold)

    def _original(self, name: str) -> str:
        """A name that is another's with "\\1" and more added stands for a value of the same type."""
        while name not in self.source.types and "\1" in name:
            name = name.rpartition("\1")[0]
        return name

    def element_type(self, name: str) -> int:
        """The ONNX element type of any value in it, or 0 if that is not known."""
        return self.source.element_type(self._original(name))

    def shape(self, name: str) -> Shape | None:
        """What the model says of any value's shape: a number, a name or None for each axis."""
        return dims(self.source.types.get(self._original(name), UNKNOWN))

    def port_type(self, name: str) -> onnx.TypeProto:
        """The type of the arrays that an input takes, or an output gives."""
        type_ = self.types.get(name, self.source.types.get(name, UNKNOWN))
        if name in self.wide:
            return onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, dims(type_))
        return type_

    @property
    def element_types(self) -> set[int]:
        """The element types of all its values, at any depth."""
        nodes = (inner for node in self.members for inner in node.walk())
        return {self.element_type(name) for node in nodes for name in (*node.reads, *node.writes)}

    @property
    def has_open_shapes(self) -> bool:
        """Whether its inputs are all tensors, and the size of some is not known."""
        types = [*map(self.port_type, self.inputs)]
        return all(t.tensor_type.elem_type for t in types) and not all(map(is_static, types))

    def fixed(self, shapes: Sequence[Sequence[int]] | None = None) -> Subgraph:
        """For inputs of these shapes, or of nominal ones, with the outputs' shapes that follow."""
        shapes = shapes or [nominal(dims(self.source.types[n]) or ()) for n in self.inputs]
        pairs = zip(self.inputs, shapes, strict=True)
        types = {n: onnx.helper.make_tensor_type_proto(self.element_type(n), s) for n, s in pairs}
        probe = Model(self.retyped(types).skeleton, {})
        infer(probe)
        inferred = (n for n in self.outputs if n in probe.types and not self._hint(n))
        return self.retyped(types | {name: port(probe, name).type for name in inferred})

    def _hint(self, name: str) -> onnx.TypeProto | None:
        """The type that the user fixed for this value, which the nodes after it check."""
        giver = self.source.producer.get(name)
        readers = giver.graph.readers if giver else {}
        for check in readers.get(name, ()):
            if check.op == "Expand" and check.name.startswith(f"{CHECK}: "):
                for last in readers.get(check.writes[0], ()):
                    return self.source.types.get(last.writes[0])
        return None

    def retyped(self, types: Mapping[str, onnx.TypeProto]) -> Subgraph:
        return replace(self, types=types)

    @property
    def model(self) -> onnx.ModelProto:
        return attach(self.skeleton, self.weights)

    @property
    def skeleton(self) -> onnx.ModelProto:
        """`model`, with each large initializer marked as external and holding no data."""
        return self._parts[0]

    @property
    def weights(self) -> dict[str, Weight]:
        """The data that `skeleton` leaves out, by initializer name."""
        return self._parts[1]

    @cached_property
    def rounded_later(self) -> frozenset[str]:
        """The outputs that are soon compared or rounded outside it, so that their last bit counts."""
        readers = self.members[-1].graph.readers if self.members else {}

        def is_rounded(name: str) -> bool:
            names = {name}
            for _ in range(_NEAR):
                nodes = {node for each in names for node in readers.get(each, ())}
                if any(node.op in JUMPS for node in nodes):
                    return True
                names = {each for node in nodes if node.op in KEEP_TIES for each in node.writes}
            return False

        return frozenset(filter(is_rounded, self.outputs))

    @property
    def digest(self) -> bytes:
        """16 bytes that differ for any other nodes, ports or weights."""
        digest = xxhash.xxh3_128(self.skeleton.SerializeToString(deterministic=True))
        for weight in self.weights.values():
            digest.update(weight.digest)
        return digest.digest()

    @cached_property
    def _parts(self) -> tuple[onnx.ModelProto, dict[str, Weight]]:
        source = self.source
        model = onnx.ModelProto(ir_version=source.proto.ir_version, producer_name="onnxifi-py")
        graph = model.graph
        graph.name = "piece"
        graph.input.extend(port(source, name, self.types.get(name)) for name in self.inputs)
        graph.output.extend(
            port(source, n, self.types.get(n) or self._hint(n)) for n in self.outputs
        )
        computing = [node for node in self.members if not node.is_literal]
        graph.node.extend(node.proto for node in computing)
        given = {name for node in computing for name in node.writes}
        if self.as_declared and not self.types:
            inner = given.difference(self.outputs)
            graph.value_info.extend(v for v in source.proto.graph.value_info if v.name in inner)
        wanted = dict.fromkeys((*reads_of(computing), *self.outputs))
        constants = [name for name in wanted if name in source.constants and name not in given]
        weights = self._add_constants(graph, constants)
        if any(node.op == "Constant" for node in computing):  # such as one with a value_float
            _constants_to_initializers(graph)
        if not self.wide.isdisjoint((*self.inputs, *self.outputs)):
            _widen_ports(graph, self.wide)
        domains = {inner.proto.domain for node in computing for inner in node.walk()}
        if any(function.domain in domains for function in source.proto.functions):
            model.functions.extend(source.proto.functions)
            domains |= source.opsets.keys()
        for domain in sorted(domains | {""}):
            model.opset_import.add(domain=domain, version=source.opsets.get(domain, 1))
        if self.opset is None:
            return model, weights
        del model.functions[:]  # a call is here only because the backend knows it by name
        unconverted = Model(model, weights)
        infer(unconverted)
        converted = at_opset(unconverted, self.opset)
        _constants_to_initializers(converted.proto.graph)
        return converted.proto, converted.weights

    def _add_constants(self, graph: onnx.GraphProto, names: list[str]) -> dict[str, Weight]:
        source = self.source
        weights = {name: source.weights[name] for name in names if name in source.weights}
        computed = []
        for name in names:
            if stored := source.initializers.get(name) or source.small_constant(name):
                graph.initializer.append(stored)
                graph.initializer[-1].name = name
            elif later := deferred(
                name, source.types.get(name, UNKNOWN), partial(_fold_one, self.fold, name)
            ):
                graph.initializer.append(later[0])
                weights[name] = later[1]
            else:
                computed.append(name)
        for name, array in zip(computed, self.fold(computed) if computed else (), strict=True):
            tensor = numpy_helper.from_array(array, name)
            if weight := take(tensor, Path()):
                weights[name] = weight
            graph.initializer.append(tensor)
        return weights


def _fold_one(fold: Fold, name: str) -> np.ndarray:
    return fold([name])[0]


def _widen_ports(graph: onnx.GraphProto, wide: Collection[str]) -> None:
    """Put a Cast behind each such input and before each such output. Engines then cancel them."""
    float32, float16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    inputs, outputs = ([v for v in side if v.name in wide] for side in (graph.input, graph.output))
    inner = {value.name: value.name + _NARROW for value in (*inputs, *outputs)}
    for value in (*inputs, *outputs):
        value.type.tensor_type.elem_type = float32
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]

    def cast(source: str, result: str, to: int) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [result], f"{result}\1cast", to=to)

    before = [cast(value.name, inner[value.name], float16) for value in inputs]
    after = [cast(inner[value.name], value.name, float32) for value in outputs]
    refill(graph.node, [*before, *graph.node, *after])


def _constants_to_initializers(graph: onnx.GraphProto) -> None:
    constants = [node for node in graph.node if op_name(node) == "Constant"]
    for node in constants:
        graph.initializer.append(_tensor_of(node.attribute[0]))
        graph.initializer[-1].name = node.output[0]
    if constants:
        refill(graph.node, (node for node in graph.node if op_name(node) != "Constant"))


def _tensor_of(attribute: onnx.AttributeProto) -> onnx.TensorProto:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.SparseTensorProto):
        return densify(value)
    if isinstance(value, onnx.TensorProto):
        return value
    kind = attribute.name.removeprefix("value_").removesuffix("s")
    return numpy_helper.from_array(
        np.array(value, {"float": np.float32, "int": np.int64}.get(kind, object))
    )
