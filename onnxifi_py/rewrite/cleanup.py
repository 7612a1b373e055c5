"""Drop the nodes that change nothing, and the dead code that an edit leaves."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from copy import copy
from dataclasses import replace

import onnx

from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Graph, Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE, is_random, is_shape_check
from onnxifi_py.model.protos import all_graphs, refill
from onnxifi_py.model.types import UNKNOWN, dims, is_static

_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})


def changes_nothing(model: Model, node: Node) -> bool:
    """Whether it is an Identity, a cast to the same type, or a Dropout that does not train."""
    if node.op in ("Cast", "CastLike"):
        return model.element_type(node.reads[0]) == model.element_type(node.writes[0]) != 0
    if node.op == "Dropout" and model.opsets[""] >= 7 and not is_random(node.proto):
        return not any(_is_read(node.graph, name) for name in node.proto.output[1:])
    return node.op == "Identity"


def _is_read(graph: Graph, name: str) -> bool:
    return bool(name) and (bool(graph.readers.get(name)) or name in graph.outputs)


def without_copies(
    model: Model, is_copy: Callable[[Node], bool], kept: Container[str] = ()
) -> Model:
    """Bypass these nodes, whose result is their first input. The `kept` values keep their names.

    So do the outputs of graphs. Where both ends of a copy must keep theirs, it stays.
    """
    copies = [node for node in model.nodes.values() if node.reads and node.writes and is_copy(node)]
    if not copies:
        return model
    inner = (body for node in model.nodes.values() for body in node.bodies.values())
    results = {name for graph in (model.graph, *inner) for name in graph.outputs}
    renamed: dict[str, str] = {}
    dropped: dict[Node, list[onnx.NodeProto]] = {}

    def final(name: str) -> str:
        while name in renamed:
            name = renamed[name]
        return name

    for node in copies:
        source, result = final(node.proto.input[0]), node.proto.output[0]
        giver = model.producer.get(source)
        if result not in results and result not in kept:
            renamed[result] = source
        elif giver and giver.graph is node.graph and source not in results and source not in kept:
            renamed[source] = result
        else:
            continue
        dropped[node] = []

    def rename(proto: onnx.ModelProto) -> None:
        for graph in all_graphs(proto.graph):
            for side in (side for node in graph.node for side in (node.input, node.output)):
                if not renamed.keys().isdisjoint(side):
                    side[:] = [*map(final, side)]
            refill(graph.value_info, (v for v in graph.value_info if v.name not in renamed))

    if not dropped:
        return model
    declared = frozenset(map(final, model.only_declared))
    return edited(replace(model, only_declared=declared), dropped, rename, keeps_types=True)


def tidied(model: Model, before: Model, kept: Container[str] = ()) -> Model:
    """After an edit of `before`: join the new Reshapes to their neighbours, and drop what is idle."""

    def is_new(node: Node) -> bool:
        return node.name not in before.nodes or before.nodes[node.name].proto != node.proto

    joined = {}
    for node in (node for node in model.nodes.values() if node.op == "Reshape" and is_new(node)):
        shape = model.small_constant(node.proto.input[1])
        if shape is None or not onnx.numpy_helper.to_array(shape).all():  # 0 copies a size
            continue
        if (source := _unshaped(model, node, kept)) != node.proto.input[0]:
            joined[node] = [copy(node.proto)]
            joined[node][0].input[0] = source
    model = edited(model, joined, keeps_types=True)

    def is_copy(node: Node) -> bool:
        if node.op not in ("Identity", "Reshape") or not is_new(node):
            return False
        old, new = (model.types.get(name, UNKNOWN) for name in (node.reads[0], node.writes[0]))
        return node.op == "Identity" or (is_static(old) and dims(old) == dims(new))

    return without_dead_code(without_copies(model, is_copy, kept), before)


def _unshaped(model: Model, node: Node, kept: Container[str]) -> str:
    """The earliest value of which the node's input is only another shape."""
    source = str(node.proto.input[0])
    while source not in kept and (giver := model.producer.get(source)):
        steps = [*_steps_back(model, giver)]
        if not steps or any(is_shape_check(step.name) or step.writes[0] in kept for step in steps):
            break
        source = steps[-1].proto.input[0]
    return source


def _steps_back(model: Model, giver: Node) -> Iterator[Node]:
    """A reshaping node, with the rounding after it if its values are already rounded so."""
    if giver.op in _RESHAPES:
        yield giver
    elif giver.op in DEQUANTIZE:
        chain = [giver]
        for ops in (QUANTIZE, _RESHAPES, DEQUANTIZE):
            if (node := model.producer.get(chain[-1].proto.input[0])) is None or node.op not in ops:
                return
            chain.append(node)
        if len({_rounding(model, chain[index]) for index in (0, 1, 3)}) == 1:
            yield from chain[:3]


def _rounding(model: Model, node: Node) -> object:
    """What is equal for two quantizers with the same single scale and zero point."""
    tensors = [model.small_constant(name) for name in node.proto.input[1:]]
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors if tensor is not None]
    if len(arrays) != 2 or arrays[0].size != 1:
        return node
    return tuple((array.dtype, array.item()) for array in arrays)


def without_dead_code(model: Model, before: Model) -> Model:
    """Less the nodes that no output needs any more. What was dead `before` the edit stays."""
    if model is before:
        return model
    spared = {node.name for node in _dead(before.graph) if not node.constant}
    while dead := [*_dead(model.graph, spared)]:  # a body may then no longer read an outer value
        model = edited(model, {node: [] for node in dead}, keeps_types=True)
    return model


def _dead(graph: Graph, spared: Container[str] = ()) -> Iterator[Node]:
    needed = set(reach(graph.nodes, graph.outputs, roots=lambda node: node.name in spared))
    for node in graph.nodes:
        if node not in needed:
            yield node
        for body in node.bodies.values():
            yield from _dead(body, spared)
