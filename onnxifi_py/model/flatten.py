"""Inline local functions and give every node and value a name that is unique in the model."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field

import onnx
from onnx import FunctionProto, GraphProto, NodeProto

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.protos import Names, all_nodes, bodies, refill

OFFLOAD_DOMAIN = "onnxifi"
MAX_NODES = 2_000_000
MAX_DEPTH = 30  # protobuf itself parses no graph nested much deeper

_Key = tuple[str, str, str]
_Scope = MutableMapping[str, str]


@dataclass
class Offloaded:
    """What an offload node of an earlier partition held."""

    metadata: dict[str, str]
    nodes: list[str] = field(default_factory=list)


def flatten(model: onnx.ModelProto, keep: Callable[[FunctionProto], bool]) -> list[Offloaded]:
    """Change the model in place, in linear time. Calls to functions that `keep` picks remain.

    The main graph's values keep their names, and so does whatever else has a name of its own.
    """
    flattener = _Flattener(model, keep)
    if flattener.count(model.graph, 0) > MAX_NODES:
        raise OnnxifiError(f"The model has over {MAX_NODES:,} nodes, which is the limit.")
    flattener.graph(model.graph, ChainMap())
    kept = [f for f in model.functions if f.domain != OFFLOAD_DOMAIN]
    refill(model.functions, kept if len(flattener.inlined) < len(model.functions) else ())
    opsets = {"": onnx.defs.onnx_opset_version()} if not model.opset_import else {}
    for imports in (*(f.opset_import for f in flattener.inlined.values()), model.opset_import):
        opsets |= {_domain(opset.domain): opset.version for opset in imports}
    opsets.pop(OFFLOAD_DOMAIN, None)
    refill(model.opset_import, (onnx.helper.make_opsetid(*item) for item in opsets.items()))
    return flattener.offloaded


def _domain(written: str) -> str:
    return "" if written == "ai.onnx" else written


class _Flattener:
    def __init__(self, model: onnx.ModelProto, keep: Callable[[FunctionProto], bool]) -> None:
        self.inlined = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
            if function.domain == OFFLOAD_DOMAIN or not keep(function)
        }
        self.offloaded: list[Offloaded] = []
        owners: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
        self._nodes = Names(reserved=(n.name for owner in owners for n in all_nodes(owner.node)))
        self._values = Names()
        self._counts: dict[_Key, int] = {}

    def _callee(self, node: NodeProto) -> FunctionProto | None:
        if not self.inlined:
            return None
        return self.inlined.get((node.domain, node.op_type, node.overload))

    def count(self, owner: GraphProto | FunctionProto, depth: int) -> int:
        """How many nodes there will be, found without building them."""
        if depth > MAX_DEPTH:
            raise OnnxifiError(
                f"Bodies and function calls nest over {MAX_DEPTH} deep, which is the limit "
                f"(at {owner.name!r}). Does a function call itself?"
            )
        total = len(owner.node)
        if total > MAX_NODES:
            return total
        for node in owner.node:
            if node.attribute:
                total += sum(self.count(body, depth + 1) for _, body in bodies(node))
            if function := self._callee(node):
                key = (function.domain, function.name, function.overload)
                if key not in self._counts:
                    self._counts[key] = self.count(function, depth + 1)
                total += self._counts[key]
        return total

    def graph(self, graph: GraphProto, outer: ChainMap[str, str]) -> None:
        local: dict[str, str] = {"": ""}
        tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        holders: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *tensors]
        for holder in holders:
            if holder.name not in local:
                local[holder.name] = self._values.claim(holder.name)
            holder.name = local[holder.name]
        for node in graph.node:
            for name in node.output:
                if name and name in local:
                    raise OnnxifiError(f"The model is not valid: {name!r} is defined twice.")
                local[name] = name and self._values.claim(name)
        scope = outer.new_child(local)
        lookup: _Scope = scope if any(outer.maps) else local
        for value in (*graph.output, *graph.value_info):
            if value.name not in lookup and value in graph.output:
                raise OnnxifiError(f"The model is not valid: nothing gives output {value.name!r}.")
            value.name = lookup.get(value.name, "")
        shared: dict[bytes, NodeProto] = {}
        nodes: list[NodeProto] = []
        for node in graph.node:
            _rename(node, lookup)
            nodes += self._expand(node, scope, graph, shared)
        if self.inlined:
            refill(graph.node, nodes)

    def _expand(
        self,
        node: NodeProto,
        scope: ChainMap[str, str],
        graph: GraphProto,
        shared: dict[bytes, NodeProto],
    ) -> Iterator[NodeProto]:
        """Finish a node whose inputs and outputs are renamed; a call gives its function's nodes."""
        function = self._callee(node)
        if function is None:
            if node.domain == OFFLOAD_DOMAIN:
                raise OnnxifiError(f"Offload node {node.name!r} has lost its function.")
            if node.domain == "ai.onnx":
                node.domain = ""
            node.name = self._nodes.claim(node.name, node.op_type)
            for _, body in bodies(node):
                self.graph(body, scope)
            yield node
            return
        body_copy = bind(function, node)
        local = dict.fromkeys(("", *function.input), "") | dict(
            zip(function.input, node.input, strict=False)
        )
        for formal, actual in zip(function.output, node.output, strict=False):
            if formal not in local and actual:
                local[formal] = actual
            elif actual:  # the function returns an input, or one value twice
                alias = f"\0{actual}"
                local[alias] = actual
                body_copy.node.add(op_type="Identity", input=[formal], output=[alias])
        region = None
        if function.domain == OFFLOAD_DOMAIN:
            region = Offloaded({entry.key: entry.value for entry in node.metadata_props})
            self.offloaded.append(region)
        pending = []
        for inner in body_copy.node:
            key = _copy_key(inner, local) if region else None
            if region and key in shared:  # a weight-only node that several regions have a copy of
                local.update(zip(inner.output, shared[key].output, strict=True))
                region.nodes.append(shared[key].name)
                continue
            local.update({n: self._values.claim(n) for n in inner.output if n not in local})
            pending.append((inner, key))
        for inner, key in pending:
            _rename(inner, local)
            for done in self._expand(inner, ChainMap(local), graph, shared):
                if region:
                    region.nodes.append(done.name)
                if key and done is inner:
                    shared[key] = done
                yield done
        for value in body_copy.value_info:
            graph.value_info.add(name=local.get(value.name, ""), type=value.type)


def _copy_key(node: NodeProto, local: _Scope) -> bytes | None:
    """Equal for two copies of one node that read the same values."""
    if is_random(node) or any(name in local for name in node.output) or any(bodies(node)):
        return None
    return node.SerializeToString() + repr([local.get(name) for name in node.input]).encode()


def _rename(node: NodeProto, scope: _Scope) -> None:
    for names in (node.input, node.output):
        for index, name in enumerate(names):
            new = scope.get(name)
            if new is None:
                reader = node.name or node.op_type
                raise OnnxifiError(
                    f"The model is not valid: node {reader!r} reads {name!r}, which nothing gives."
                )
            if new != name:
                names[index] = new


def bind(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """A copy of the function with the call's attributes in place of its references to them."""
    bound = FunctionProto()
    bound.CopyFrom(function)
    given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    for node in reversed(list(all_nodes(bound.node))):
        if any(item.ref_attr_name for item in node.attribute):
            refill(
                node.attribute,
                (a for a in node.attribute if not a.ref_attr_name or a.ref_attr_name in given),
            )
            for item in node.attribute:
                if item.ref_attr_name:
                    name = item.name
                    item.CopyFrom(given[item.ref_attr_name])
                    item.name = name
    return bound
