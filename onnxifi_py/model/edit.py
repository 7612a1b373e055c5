"""Replace nodes of a model, giving a new model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.inference import infer
from onnxifi_py.model.protos import Names, all_graphs, refill


def fresh_names(model: Model) -> Names:
    """A source of names that no node or value of the model has."""
    return Names({*model.nodes, *model.types, *model.producer, *model.initializers})


def edited(model: Model, replacements: Mapping[Node, Sequence[onnx.NodeProto]]) -> Model:
    """The model with each of these nodes, at any depth, replaced. New names must be fresh."""
    if not replacements:
        return model
    by_name = {node.name: nodes for node, nodes in replacements.items()}
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for graph in reversed(all_graphs(proto.graph)):
        refill(graph.node, (new for old in graph.node for new in by_name.get(old.name, (old,))))
    result = Model(proto, model.weights, model.files)
    infer(result)
    return result
