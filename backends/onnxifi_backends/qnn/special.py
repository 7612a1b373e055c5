"""Decline the runs whose data the chip has no numbers for. It computes in float16 and int32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py import Compiled, DeclinedError, Subgraph

_FLOAT16_TINY, _FLOAT16_MAX, _INT32_MAX = 2**-20, 65504, 2**31 - 1
_LARGEST_SCORE = 256  # beyond which float16 is too coarse for a Softmax
_CARRY_MASKS = frozenset(
    "Add Cast Expand Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)


class Guarded:
    """A compiled region that looks at its ports. An overflow gives no infinity, but twice the limit."""

    def __init__(self, run: Compiled, subgraph: Subgraph) -> None:
        masks = _masks(subgraph.members, subgraph.outputs)
        scores = {node.input[0] for node in subgraph.members if node.op_type.endswith("Softmax")}
        self._run = run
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
        outputs = self._run(*inputs)
        for array in outputs:
            _check(array, -_FLOAT16_MAX, _FLOAT16_MAX)
        return outputs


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
