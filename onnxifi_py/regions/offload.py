"""Regions as offload nodes in a plain ONNX file, and back again."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.dataflow import reach, reads_of
from onnxifi_py.model.edit import fresh_names
from onnxifi_py.model.flatten import OFFLOAD_DOMAIN, Offloaded
from onnxifi_py.model.index import Graph, Model, Node, in_order
from onnxifi_py.model.inference import port
from onnxifi_py.model.protos import all_nodes, attributes, bodies, refill
from onnxifi_py.model.read import FORMAT_VERSION
from onnxifi_py.model.types import UNKNOWN, is_known
from onnxifi_py.regions.grouping import Grouper
from onnxifi_py.regions.region import MOST_STAGES, Region

_BACKEND, _OPTIONS, _OPSET = "onnxifi.backend", "onnxifi.options", "onnxifi.opset"
_SHAPES, _AVOIDED = "onnxifi.shapes", "onnxifi.avoided"
_UNIT, _STAGE = "onnxifi.unit", "onnxifi.stage"
_NODE_METADATA_IR_VERSION = 10
# onnxruntime dies on these ops in a function unless the default is spelt out.
_NEEDED_DEFAULTS = {
    "LayerNormalization": onnx.helper.make_attribute("stash_type", 1),
    "SimplifiedLayerNormalization": onnx.helper.make_attribute("stash_type", 1),
    "MeanVarianceNormalization": onnx.helper.make_attribute("axes", [0, 2, 3]),
}


def wrap(model: Model, regions: Sequence[Region]) -> onnx.ModelProto:
    """The model, less its weights' data, with a call to a local function for each region."""
    result = onnx.ModelProto()
    result.CopyFrom(model.proto)
    if regions:
        result.ir_version = max(result.ir_version, _NODE_METADATA_IR_VERSION)
        result.opset_import.add(domain=OFFLOAD_DOMAIN, version=FORMAT_VERSION)
        _Wrapper(model, regions, result).fill(result.graph, model.graph)
    return result


class _Wrapper:
    def __init__(self, model: Model, regions: Sequence[Region], result: onnx.ModelProto) -> None:
        self._model = model
        self._groups: defaultdict[Graph, list[list[Node]]] = defaultdict(list)
        self._calls: dict[Node, onnx.NodeProto] = {}
        self._ports: set[str] = set()
        names = fresh_names(model)
        for number, region in enumerate(regions):
            function = result.functions.add(domain=OFFLOAD_DOMAIN, name=f"region_{number}")
            _define(function, model, region)
            call = onnx.helper.make_node(
                function.name,
                function.input,
                function.output,
                name=names.claim(function.name),
                domain=OFFLOAD_DOMAIN,
            )
            call.metadata_props.add(key=_BACKEND, value=region.backend)
            if region.options:
                options = json.dumps(dict(region.options), sort_keys=True)
                call.metadata_props.add(key=_OPTIONS, value=options)
            if region.specializations is not None:
                call.metadata_props.add(key=_SHAPES, value=json.dumps(region.specializations))
            if region.avoided:
                call.metadata_props.add(key=_AVOIDED, value=" ".join(sorted(region.avoided)))
            if region.opset:
                call.metadata_props.add(key=_OPSET, value=str(region.opset))
            for key, place in ((_UNIT, region.unit), (_STAGE, region.stage)):
                if place is not None:
                    call.metadata_props.add(key=key, value=str(place))
            members = model.named(region.members)
            self._groups[members[0].graph].append(members)
            self._calls[members[0]] = call

    def fill(self, target: onnx.GraphProto, graph: Graph) -> set[str]:
        """Rewrite a copy of the graph, and return the names that it then reads."""
        groups = Grouper(self._model, graph).in_running_order(self._groups[graph])
        wanted = set(graph.outputs)
        nodes = []
        for head, *_ in groups:
            if call := self._calls.get(head):
                nodes.append(call)
                wanted.update(call.input)
                self._ports.update(call.input, call.output)
            elif head.bodies:
                nodes.append(onnx.NodeProto.FromString(head.proto.SerializeToString()))
                wanted.update(head.proto.input)
                for name, body in bodies(nodes[-1]):
                    wanted |= self.fill(body, head.bodies[name])
            else:
                nodes.append(head.proto)
                wanted.update(head.reads)
        chain = reach([node for node in graph.nodes if node.constant], wanted)
        wanted.update(reads_of(chain))
        refill(target.node, [*(node.proto for node in chain), *nodes])
        self._declare(target, graph)
        return wanted

    def _declare(self, target: onnx.GraphProto, graph: Graph) -> None:
        """Keep the declarations of values that are still there, and add those at the cuts."""
        model, results = self._model, set(graph.outputs)
        present = {n: None for node in target.node for n in node.output if n not in results}
        kept = (
            v for v in graph.proto.value_info if v.name in present or v.name in model.initializers
        )
        declared = {value.name: value for value in kept}
        declared |= {name: port(model.types, name) for name in present if name in self._ports}
        refill(target.value_info, (value for value in declared.values() if is_known(value.type)))


def _define(function: onnx.FunctionProto, model: Model, region: Region) -> None:
    members, copies = model.named(region.members), set(model.named(region.copies))
    nodes = in_order([*model.weight_chain(reads_of(members), copies), *members])
    function.input.extend(reads_of(nodes))
    function.output.extend(region.outputs)
    function.node.extend(node.proto for node in nodes)
    domains = {""}
    for node in all_nodes(function.node):
        if node.domain:
            domains.add(node.domain)
        elif default := _NEEDED_DEFAULTS.get(node.op_type):
            node.attribute.extend([] if default.name in attributes(node) else [default])
    for domain in sorted(domains):
        function.opset_import.add(domain=domain, version=model.opsets.get(domain, 1))
    # Inference cannot find these types again when the function is inlined.
    foreign = (name for node in nodes if "::" in node.op for name in node.writes)
    function.value_info.extend(
        port(model.types, name) for name in foreign if is_known(model.types.get(name, UNKNOWN))
    )


def unwrap(model: Model, offloaded: Sequence[Offloaded]) -> list[Region]:
    """The regions that a file's offload nodes stood for."""
    regions = []
    placed: set[Node] = set()
    for number, entry in enumerate(offloaded):
        try:
            backend, opset = entry.metadata[_BACKEND], int(entry.metadata.get(_OPSET, 0)) or None
            options = {
                str(k): str(v) for k, v in json.loads(entry.metadata.get(_OPTIONS, "{}")).items()
            }
            listed = json.loads(entry.metadata.get(_SHAPES, "null"))
            shapes = listed and [tuple(tuple(map(int, s)) for s in each) for each in listed]
            unit, stage = (_place(entry.metadata.get(key)) for key in (_UNIT, _STAGE))
        except (KeyError, TypeError, OverflowError, ValueError, AttributeError, RecursionError):
            problem = f"Offload node {number} does not say which backend runs it"
            raise OnnxifiError(f"{problem}. Partition the model again.") from None
        nodes = {model.nodes[name] for name in entry.nodes if name in model.nodes}
        if members := in_order(node for node in nodes - placed if not node.constant):
            placed.update(members)
            copies = frozenset(node.name for node in nodes.difference(members))
            avoided = frozenset(entry.metadata.get(_AVOIDED, "").split())
            region = Region(backend, options, None, opset, copies, shapes, avoided, unit, stage)
            regions.append(region.with_members(model, members))
    return regions


def _place(text: str | None) -> int | None:
    if text is not None and not 0 <= int(text) < MOST_STAGES:
        raise ValueError(text)
    return None if text is None else int(text)
