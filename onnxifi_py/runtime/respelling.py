"""Give a backend an equal form of a node that it accepted and then cannot compile.

The region and its fallback keep the node. Only the subgraphs that the backend is shown change.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE, is_denied
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.view import View
from onnxifi_py.regions.engines import evaluate, subgraph_of, why_not_compiled
from onnxifi_py.regions.equal_forms import Finder, Option
from onnxifi_py.regions.region import Region
from onnxifi_py.rewrite.library import bundled

_CONTENTS = "members", "ops", "types", "constants", "tensors", "data", "origin"


def compilable_forms(
    model: Model, region: Region, backend: Handle, nodes: Collection[Node]
) -> dict[str, Option]:
    """For those of the nodes that have one, a form whose every node compiles."""
    ops = backend.supported_ops()

    def judge(view: View) -> Callable[[Node], Refusal | None]:
        def why_not(node: Node) -> Refusal | None:
            if node.op not in ops or is_denied(node.op, region.avoided):
                return Refusal("not taken", Code.NOT_LISTED)
            if node.op in QUANTIZE | DEQUANTIZE:  # which it may take only in a unit
                return None
            return backend.ask_about_nodes(view, [node.name]).get(node.name) or Refusal.of(
                why_not_compiled(backend, lambda: _alone(view.model, node, ops, region.opset))
            )

        return why_not

    rewrites = [
        each for each in (*backend.rewrites(), *bundled()) if each.name not in region.avoided
    ]
    if "all" in region.avoided or not rewrites:
        return {}
    found = Finder(rewrites, judge, ops).options(View(model, evaluate), nodes, {})
    return {
        node.name: option
        for node in nodes
        for option in reversed(found.get(node, ()))
        if not (option.needs or option.leaves_some)
        and all(each.op in QUANTIZE | DEQUANTIZE for each in option.covers)
    }


def _alone(model: Model, node: Node, ops: Collection[str], opset: int | None) -> Subgraph:
    return subgraph_of(model, [node], copies=_copies(model, ops), opset=opset)


def _copies(model: Model, ops: Collection[str]) -> set[Node]:
    return {n for n in model.nodes.values() if n.constant and (n.op in ops or n.op == "Constant")}


def respelt(subgraph: Subgraph, forms: Mapping[str, Option], backend: Handle) -> Subgraph:
    """The subgraph with these forms in place of the nodes of those names."""
    if not forms or not (names := forms.keys() & subgraph.index.nodes.keys()):
        return subgraph
    model = edited(subgraph.index, {subgraph.index.nodes[n]: forms[n].nodes for n in names})
    model = replace(model, types={**model.types, **subgraph.types})
    copies = _copies(model, backend.supported_ops())
    new = subgraph_of(model, model.graph.live, outputs=subgraph.outputs, copies=copies)
    return replace(subgraph, **{field: getattr(new, field) for field in _CONTENTS})
