"""Decline the runs whose data the chip has no numbers for. It computes in float16 and int32."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py import Compiled, DeclinedError, Subgraph

_FLOAT16_TINY, _FLOAT16_MAX, _INT32_MAX = 2**-20, 65504, 2**31 - 1
_LARGEST_SCORE = 256  # beyond which float16 is too coarse for a Softmax
_GROW = ("Add", "Sub", "Mul")
_CARRY_MASKS = frozenset(
    "Add Cast Expand Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)


class Guarded:
    """A compiled region that looks at its ports. An overflow gives no infinity, but twice the limit."""

    def __init__(self, run: Compiled, subgraph: Subgraph) -> None:
        masks = _masks(subgraph.members, subgraph.outputs)
        scores = {node.input[0] for node in subgraph.members if node.op_type.endswith("Softmax")}
        self._run, self._inputs = run, subgraph.inputs
        self._integers = _Integers(subgraph)
        self._ranges = [
            (
                -np.inf if name in masks else -_FLOAT16_MAX,
                _LARGEST_SCORE if name in scores else _FLOAT16_MAX,
            )
            for name in subgraph.inputs
        ]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        for array, (lowest, highest) in zip(inputs, self._ranges, strict=True):
            _check(array, lowest, highest)
        self._integers.check(dict(zip(self._inputs, inputs, strict=True)))
        outputs = self._run(*inputs)
        for array in outputs:
            _check(array, -_FLOAT16_MAX, _FLOAT16_MAX)
        return outputs


class _Integers:
    """Bounds the size of the int64 values inside a region, from that of its inputs."""

    def __init__(self, subgraph: Subgraph) -> None:
        def is_wide(name: str) -> bool:
            return subgraph.element_type(name) == onnx.TensorProto.INT64

        nodes = [n for n in subgraph.members if n.input and any(map(is_wide, n.output))]
        self._nodes = nodes if any(node.op_type in _GROW for node in nodes) else []
        self._stored: dict[str, float] = {}
        self._sizes: dict[str, int] = {}
        for name in {name for node in self._nodes for name in node.input}:
            self._sizes[name] = math.prod(
                n for n in subgraph.shape(name) or () if isinstance(n, int)
            )
            if is_wide(name) and (name in subgraph.tensors or subgraph.index.small_constant(name)):
                self._stored[name] = _largest(subgraph.index.stored(name))
            elif subgraph.element_type(name) == onnx.TensorProto.BOOL:
                self._stored[name] = 1

    def check(self, feed: Mapping[str, np.ndarray]) -> None:
        """Decline the run if a sum or a product could overflow."""
        if not self._nodes:
            return
        most = self._stored | {name: _largest(array) for name, array in feed.items()}
        for node in self._nodes:
            x, op = node.input[0], node.op_type
            data = (
                node.input if op in ("Add", "Sub", "Mul", "Concat", "Max", "Min", "Where") else [x]
            )
            found = [most.get(name, _INT32_MAX) for name in data]
            if op in ("ArgMax", "ArgMin", "Shape", "Size", "TopK"):
                found = [self._sizes[x]]
            elif op in ("CumSum", "ReduceSum"):
                found = [found[0] * self._sizes[x]]
            bound = math.prod(found) if op == "Mul" else sum(found) if op in _GROW else max(found)
            if bound > _INT32_MAX and op in _GROW:
                raise DeclinedError("an int64 could grow too large for the chip")
            most |= dict.fromkeys(node.output, bound)


def _largest(array: np.ndarray) -> float:
    return max(-float(array.min(initial=0)), float(array.max(initial=0)))


def _check(array: np.ndarray, lowest: float, highest: float) -> None:
    if array.dtype.kind in "iu" and array.itemsize == 8:
        lowest, highest = -_INT32_MAX, _INT32_MAX
    elif array.dtype.kind != "f":
        return
    least, most = float(array.min(initial=0)), float(array.max(initial=0))
    if not lowest <= least <= most <= highest or 0 < max(-least, most) < _FLOAT16_TINY:
        raise DeclinedError("a value is NaN, or too large or too small for the chip")
    if least == -np.inf and np.isneginf(np.atleast_1d(array)).all(-1).any():
        raise DeclinedError("a mask hides a whole row, which gives NaN")


def _masks(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    """The values that are only moved and added, on their way to a Softmax."""
    others = set(outputs)
    for node in reversed(nodes):
        passes_on = node.op_type in _CARRY_MASKS and others.isdisjoint(node.output)
        if not (passes_on or node.op_type == "Softmax"):
            others.update(node.input)
    return {name for node in nodes for name in node.input} - others
