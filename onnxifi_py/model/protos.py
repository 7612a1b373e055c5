"""Small tools for ONNX's protobuf messages."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from onnxifi_py.errors import gist


def bodies(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    """The graphs in a node's attributes, each with the attribute's name."""
    for attribute in node.attribute:
        kind = attribute.type
        if kind == AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.name, attribute.g
        elif kind == AttributeProto.GRAPHS:
            for index, graph in enumerate(attribute.graphs):
                yield f"{attribute.name}[{index}]", graph


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        if node.attribute:
            for _, body in bodies(node):
                yield from all_nodes(body.node)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    """The graph and its bodies at any depth, outer ones first."""
    inner = (bodies(node) for node in all_nodes(graph.node) if node.attribute)
    return [graph, *(body for found in inner for _, body in found)]


def attributes(node: NodeProto) -> dict[str, Any]:
    """The values of the attributes that the node spells out."""
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def is_literal(node: NodeProto) -> bool:
    """Whether the node is a Constant that holds a plain tensor."""
    return node.op_type == "Constant" and [item.name for item in node.attribute] == ["value"]


def refill(field: Any, items: Iterable[Any]) -> None:
    """Replace a repeated field's items, which may come from the field itself."""
    items = list(items)
    del field[:]
    field.extend(items)


class Names:
    """Hands out unique names, keeping the wanted one where it is free."""

    def __init__(self, taken: Iterable[str] = (), *, reserved: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._reserved = set(reserved)  # will be asked for later, so never generated
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str, stem: str = "value") -> str:
        """The wanted name, with a number added if it is taken. `stem` serves if none is wanted."""
        name = wanted
        while not name or name in self._taken or (name != wanted and name in self._reserved):
            base = wanted or stem
            self._counts[base] += 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name


def schema_problem(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    """How a node without bodies breaks its op's schema, if it does."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    try:
        onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        return gist(error).partition(" ==> Context")[0].rstrip(".")
    return None
