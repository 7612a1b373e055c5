"""Divide a huge product by the columns of its weights, so that several devices can share it.

A small language model's output layer does half of its work, and no cut between nodes evens that out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from onnxifi_py.model.costs import Costs
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.weights import Weight, deferred
from onnxifi_py.rewrite.cleanup import without_dead_code

_LEAST_BYTES = 16 << 20  # of a matrix that is worth dividing
_PARTS_OF_A_SHARE = 8
_ALIGNMENT = 64  # columns


def by_columns(
    model: Model, stages: int, room: float, is_free: Callable[[Node], bool]
) -> tuple[Model, list[Node]]:
    """Divide each MatMul that is more than a stage's share of the work, or than its `room`. Also gives those."""
    large = {n: m for n in model.graph.live if (m := _matrix(model, n)) and is_free(n)}
    if not large or stages < 2:
        return model, []
    flops, names = Costs.of(model).flops_within, fresh_names(model)
    share = sum(map(flops, model.graph.nodes)) / stages
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    tensors, weights = [], dict(model.weights)
    for node, (weight, is_turned) in large.items():
        if (excess := max(flops(node) / share, weight.nbytes / room)) <= 1:
            continue
        depth, columns = weight.shape[:: -1 if is_turned else 1]
        width = _ALIGNMENT * math.ceil(columns / excess / _PARTS_OF_A_SHARE / _ALIGNMENT)
        tape, parts = Tape(names, node.name), []
        for start, end in itertools.pairwise([*range(0, columns, width), columns]):
            type_ = onnx.helper.make_tensor_type_proto(weight.dtype, (depth, end - start))
            tensor, part = deferred(type_, partial(_columns, weight, is_turned, start, end))
            tensor.name = names.claim(f"{node.reads[1]}_from_{start}")
            tensors.append(tensor)
            weights[tensor.name] = part
            parts.append(tape("MatMul", node.reads[0], tensor.name))
        tape("Concat", *parts, axis=-1, gives=node.writes[0])
        replacements[node] = tape.nodes
    if not replacements:
        return model, []
    new = edited(
        replace(model, weights=weights), replacements, lambda p: p.graph.initializer.extend(tensors)
    )
    return without_dead_code(new, model), [*replacements]


def _matrix(model: Model, node: Node) -> tuple[Weight, bool] | None:
    """The large weight that a MatMul multiplies by, and whether it is transposed first."""
    if node.op != "MatMul" or len(node.reads) < 2:
        return None
    name, giver = node.reads[1], model.producer.get(node.reads[1])
    if (
        giver
        and giver.op == "Transpose"
        and list(attributes(giver.proto).get("perm", [1, 0])) == [1, 0]
    ):
        name = giver.reads[0]
    weight = model.weights.get(name) if name in model.constants else None
    is_large = weight and len(weight.shape) == 2 and weight.nbytes >= _LEAST_BYTES
    return (weight, name != node.reads[1]) if weight and is_large else None


def _columns(weight: Weight, is_turned: bool, start: int, end: int) -> np.ndarray:
    matrix = weight.numpy().T if is_turned else weight.numpy()
    return np.ascontiguousarray(matrix[:, start:end])
