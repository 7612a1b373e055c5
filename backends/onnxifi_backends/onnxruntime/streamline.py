"""Exact rewrites that make a transformer quicker on onnxruntime, and that it does not do by itself."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxifi_backends.onnxruntime.graph import Draft, graphs, refill

Shapes = Mapping[str, list[int | str]]  # "" for a size of which nothing is known
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
# All the elements of a sequence get one shape, and a window's sizes may differ from the kernel's.
_MISLEAD_INFERENCE = ("Sequence", "Optional", "Pool", "Resize", "Upsample", "ConvTranspose", "STFT")
_SWAP = [0, 1, 3, 2]
_MOST_ROUNDS = 3


def streamline(draft: Draft, *, fuses: bool) -> None:
    """Fuse an encoder's attention, if allowed. Or else shorten what surrounds the products."""
    if fuses and _fuse_encoder(draft):
        return
    nodes = (node for graph in graphs(draft.model.graph) for node in graph.node)
    if any(word in node.op_type for node in nodes for word in _MISLEAD_INFERENCE):
        return
    for _ in range(_MOST_ROUNDS):  # a size that has become a constant lets more be inferred
        shapes, small = _shapes(draft.model), _small_constants(draft.model)
        if not sum([_share_sizes(graph, shapes, small) for graph in graphs(draft.model.graph)]):
            break
    for graph in graphs(draft.model.graph):
        _group_queries(graph, shapes, small)
    draft.remove_dead_code()


def _fuse_encoder(draft: Draft) -> bool:
    """By onnxruntime's own optimiser. Its other fusions are a loss unless attention is among them."""
    graph = draft.model.graph
    types = [value.type.tensor_type.elem_type for value in graph.input]
    takes_ids_and_mask = len(types) > 1 and all(each in _INTEGERS for each in types)
    if not takes_ids_and_mask or all(node.op_type != "Softmax" for node in graph.node):
        return False
    whole = Draft(onnx.ModelProto(), dict(draft.weights))
    whole.model.CopyFrom(draft.model)
    whole.inline()
    for name in ("onnx_model", "fusion_attention", "fusion_embedlayer", "fusion_skiplayernorm"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with contextlib.suppress(Exception):  # it knows only some exporters' graphs
        from onnxruntime.transformers.fusion_options import FusionOptions
        from onnxruntime.transformers.onnx_model_bert import BertOnnxModel

        options = FusionOptions("bert")
        options.enable_shape_inference = False
        options.enable_embed_layer_norm = False  # which would change the types of the inputs
        options.enable_skip_layer_norm = False  # whose kernel is slower
        options.use_raw_attention_mask(True)  # or it would take every mask for padding on the right
        (fused := BertOnnxModel(whole.model)).optimize(options)
        if fused.get_nodes_by_op_type("Attention") and fused.model.graph.input == graph.input:
            fused.topological_sort()
            draft.guards |= dict.fromkeys(fused.attention_mask.mask_indice, "0 or 1")
            if not draft.guards.keys() <= {value.name for value in graph.input}:
                draft.guards.clear()
                return False
            draft.take(fused.model)
            return True
    return False


def _shapes(model: onnx.ModelProto) -> Shapes:
    """Inferred from a new name for each open size, so that equal names are proof of equal sizes."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    for graph in graphs(probe.graph):
        graph.ClearField("value_info")
        for value in (*graph.output, *(() if graph is probe.graph else graph.input)):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    sizes = (dim for value in probe.graph.input for dim in value.type.tensor_type.shape.dim)
    for number, dim in enumerate(sizes):
        if not dim.HasField("dim_value"):
            dim.dim_param = f"size{number}"
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        probe = onnx.shape_inference.infer_shapes(probe, data_prop=True)
    ports = (v for g in graphs(probe.graph) for v in (*g.input, *g.value_info, *g.output))
    return {
        value.name: [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param
            for dim in value.type.tensor_type.shape.dim
        ]
        for value in ports
        if value.type.tensor_type.HasField("shape")
    }


def _small_constants(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    tensors: dict[str, onnx.TensorProto] = {}
    for graph in graphs(model.graph):
        tensors |= {tensor.name: tensor for tensor in graph.initializer}
        literals = (node for node in graph.node if node.op_type == "Constant")
        tensors |= {
            n.output[0]: n.attribute[0].t for n in literals if n.attribute[0].name == "value"
        }
    return {name: numpy_helper.to_array(t) for name, t in tensors.items() if t.dims in ([], [1])}


def _constant(name: str, value: object) -> onnx.NodeProto:
    array = numpy_helper.from_array(np.array(value, np.int64))
    return helper.make_node("Constant", [], [name], value=array)


def _share_sizes(graph: onnx.GraphProto, shapes: Shapes, small: Mapping[str, np.ndarray]) -> int:
    """Make each Gather from a Shape a constant, or a copy of the first one of the same size.

    onnxruntime then merges the shape arithmetic of all layers. Returns how many changed.
    """
    read: dict[str, list[int | str]] = {}
    first: dict[object, str] = {}
    changed = 0
    for node in graph.node:
        if node.op_type == "Shape" and not node.attribute and node.input[0] in shapes:
            read[node.output[0]] = shapes[node.input[0]]
        if node.op_type != "Gather" or node.input[0] not in read or node.input[1] not in small:
            continue
        sizes, index, (result,) = read[node.input[0]], small[node.input[1]], node.output
        size = sizes[index.item()] if -len(sizes) <= index.item() < len(sizes) else ""
        if isinstance(size, int):
            node.CopyFrom(_constant(result, np.full(index.shape, size)))
        elif size and (earlier := first.setdefault((size, index.shape), result)) != result:
            node.CopyFrom(helper.make_node("Identity", [earlier], [result]))
        else:
            continue
        changed += 1
    return changed


def _group_queries(graph: onnx.GraphProto, shapes: Shapes, small: Mapping[str, np.ndarray]) -> None:
    """Grouped-query attention: stack the heads that share a key or value, instead of copying those."""
    producer = {name: node for node in graph.node for name in node.output}
    nodes = []
    for node in graph.node:
        found = node.op_type == "MatMul" and _repeated(node.input[1], producer, shapes, small)
        left = shapes.get(node.input[0], [""] * 4) if found else []
        if not found or len(left) != 4 or (isinstance(left[1], int) and left[1] != found[3]):
            nodes.append(node)
            continue
        (operand, steps, groups, heads), (result,) = found, node.output
        names = (f"{result}\1grouped{number}" for number in itertools.count())
        for step in steps:
            nodes.append(new := onnx.NodeProto(op_type=step.op_type, attribute=step.attribute))
            new.input.extend([operand, *step.input[1:]])
            new.output.append(operand := next(names))
        same, checked, fewer, stacked, product, more = itertools.islice(names, 6)
        nodes += [
            _constant(same, [0, heads, 0, 0]),  # which fails if the heads were to be broadcast
            helper.make_node("Reshape", [node.input[0], same], [checked]),
            _constant(fewer, [0, groups, -1, 0]),
            helper.make_node("Reshape", [checked, fewer], [stacked]),
            helper.make_node("MatMul", [stacked, operand], [product], node.name),
            _constant(more, [0, heads, -1, 0]),
            helper.make_node("Reshape", [product, more], [result]),
        ]
    refill(graph, nodes)


def _repeated(
    name: str,
    producer: Mapping[str, onnx.NodeProto],
    shapes: Shapes,
    small: Mapping[str, np.ndarray],
) -> tuple[str, list[onnx.NodeProto], int, int] | None:
    """The tensor whose heads this one repeats, the nodes after that, and both numbers of heads."""
    steps: list[onnx.NodeProto] = []
    while (node := producer.get(name)) and (
        (node.op_type == "Mul" and node.input[1] in small)
        or (node.op_type == "Transpose" and [item.ints for item in node.attribute] == [_SWAP])
    ):
        steps.insert(0, node)
        name = node.input[0]
    wide = shapes.get(name, [])
    for op in ("Reshape", "Expand", "Unsqueeze"):
        if not (node := producer.get(name)) or node.op_type != op:
            return None
        name = node.input[0]
    axes, narrow = small.get(node.input[-1]) if node else None, shapes.get(name, [])
    if axes is None or axes.item() != 2 or len(wide) != 4 or len(narrow) != 4:
        return None
    groups, heads = narrow[1], wide[1]
    keeps_other_sizes = all(narrow[axis] == wide[axis] != "" for axis in (0, 2, 3))
    if isinstance(groups, int) and isinstance(heads, int) and keeps_other_sizes:
        return name, steps, groups, heads
    return None
