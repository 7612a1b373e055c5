"""Show whether rounding alone moves the fallback's own result as far as a backend's is from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto, helper

from onnxifi_py.model.ops import ROUND_NOTHING, op_name
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.runtime.checks.difference import Difference, worst

MARGIN = 3  # since one draw of noise is not the largest that there could be
# The error of a sum follows the size of its terms, and so is large where they cancel.
_SUMS = (
    "Attention",
    "Conv",
    "CumSum",
    "DFT",
    "Einsum",
    "Gemm",
    "GRU",
    "LSTM",
    "MatMul",
    "Norm",
    "Pool",
    "Reduce",
    "RNN",
    "STFT",
)
_OWN_ROUNDING: dict[int, float] = {
    TensorProto.FLOAT: 0.0,
    TensorProto.FLOAT16: 2.0**-10,
    TensorProto.BFLOAT16: 2.0**-7,
}
_TRANSFORMS = 2.0**-14  # onnxruntime's own DFT is this far off at a length of 400
_INPUT_BITS = 2.0**-20  # a backend that rounds by more than this rounds its inputs too


def disturbed(subgraph: Subgraph, size: float) -> Subgraph:
    """The subgraph with a random relative error of up to this size in each float that it computes.

    Each run draws anew, and the series of draws is the same each time.
    """
    seeds, nodes = itertools.count(1), list[onnx.NodeProto]()
    inputs = [n for n in subgraph.inputs if size > _INPUT_BITS and _is_float(subgraph, n)]
    renamed = {name: f"{name}\1rounded" for name in inputs}
    for name, new in renamed.items():
        nodes += _noise(subgraph, name, new, size, False, seeds)
    for node in subgraph.members:
        own = onnx.NodeProto.FromString(node.SerializeToString())
        own.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(own)
        for position, name in enumerate(node.output):
            is_exact = op_name(node) in ROUND_NOTHING or name in subgraph.constants
            if _is_float(subgraph, name) and not is_exact:
                own.output[position] = f"{name}\1exact"
                is_sum = any(word in node.op_type for word in _SUMS)
                least = _TRANSFORMS if node.op_type in ("DFT", "STFT") else 0
                nodes += _noise(
                    subgraph, own.output[position], name, max(size, least), is_sum, seeds
                )
    return replace(subgraph, members=nodes, ops=subgraph.ops | {"Constant"})


def _is_float(subgraph: Subgraph, name: str) -> bool:
    return bool(name) and subgraph.element_type(name) in _OWN_ROUNDING


def _noise(
    subgraph: Subgraph, source: str, result: str, size: float, is_sum: bool, seeds: Iterator[int]
) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []
    element = subgraph.element_type(result)
    size = max(size, _OWN_ROUNDING[element])

    def add(op: str, *inputs: str, **attributes: object) -> str:
        name = f"{result}\2{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    x = add("Cast", source, to=TensorProto.FLOAT)
    scale = add("Abs", x)
    if subgraph.opsets[""] >= 9:  # masks and infinities stay as they are
        limit = 6e4 if element == TensorProto.FLOAT16 else 1e30
        most, zero = (
            add("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [], [number]))
            for number in (limit, 0.0)
        )
        scale = add("Where", add("Less", scale, most), scale, zero)
    if is_sum and subgraph.opsets[""] >= 7:
        scale = add("Add", scale, add("ReduceMean", scale))
    draw = add("RandomUniformLike", x, low=-size, high=size, seed=float(next(seeds)))
    add("Cast", add("Add", x, add("Mul", scale, draw)), to=element)
    nodes[-1].output[0] = result
    return nodes


def allowance(found: Difference, moves: Sequence[Difference]) -> Difference:
    """How far rounding moved a result in these draws, as far as that bears on what was found.

    A draw that changed the shape, say, is no excuse for an error where other draws did not.
    """
    comparable = [each for each in moves if each.error < math.inf]
    return worst(comparable if comparable and found.error < math.inf else moves)


def explains(moved: Difference, found: Difference) -> bool:
    """Whether rounding has moved a result about as far as was found."""
    return (
        found.error <= MARGIN * moved.error
        and found.codes <= MARGIN * moved.codes
        and found.share <= MARGIN * moved.share
    )
