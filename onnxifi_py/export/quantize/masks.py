"""Ranges for attention masks, which would otherwise leave no code for the scores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnxifi_py.export.quantize.codes import SELECTS, Range, data_of, is_float
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.subgraph import fold
from onnxifi_py.regions.engines import evaluate

_MASKED = 9e3  # a constant of this size on its way to a Softmax is a mask
_SOFTMAXES = "LogSoftmax", "Softmax"
_CARRY_MASKS = SELECTS | {"Add", "Concat", "Div", "Max", "Min", "Mul", "Neg", "Sub", "Where"}


class Masks:
    """An attention mask is the lowest float, or -inf. Any value will do that a Softmax makes 0.

    So a mask, and the scores that it is added to, get the range of the scores and a margin below,
    and their rounding saturates. Masks are found by their constants, since a sample may hide nothing.
    """

    def __init__(self, model: Model, seen: Mapping[str, Range]) -> None:
        self._model, self._seen = model, seen
        self._ordinary: dict[
            str, Range
        ] = {}  # for each value that holds a mask, the range of the rest of it
        self._nodes: list[Node] = []
        leading = self._leading_to_softmax()
        for name in leading:
            if name in model.constants:
                values = fold(model, [name], evaluate)[0]
                if (is_mask := abs(values) >= _MASKED).any() and not self._scales(name):
                    rest = values[~is_mask]
                    self._ordinary[name] = float(rest.min(initial=0)), float(rest.max(initial=0))
            elif name in model.graph.inputs:  # which is a mask if it holds nothing else
                low, high = seen.get(name, (1, 1))
                self._ordinary |= {name: (0, 0)} if high == 0 and not -_MASKED < low < 0 else {}
        for node in (node for node in model.graph.live if node.op in _CARRY_MASKS):
            if node.writes[0] in leading and not self._ordinary.keys().isdisjoint(node.reads):
                self._nodes.append(node)
                self._ordinary |= dict.fromkeys(node.writes, self._carried(node))

    def _leading_to_softmax(self) -> Collection[str]:
        """The floats that are used for nothing else."""
        model, others, found = self._model, set(self._model.graph.outputs), set[str]()
        for node in reversed(model.graph.live):
            carries = node.op in _CARRY_MASKS and others.isdisjoint(node.writes)
            (found if carries or node.op in _SOFTMAXES else others).update(node.reads)
        return {name for name in found - others if is_float(model, name)}

    def _scales(self, name: str) -> bool:
        """Whether a constant is a divisor, or a factor of more than zeros and ones."""
        return any(
            node.op == "Div" or not {*self._seen.get(other, (2,))} <= {-1, 0, 1}
            for node in self._model.graph.readers[name]
            for other in node.reads
            if node.op in ("Div", "Mul") and other != name
        )

    def _rest(self, name: str) -> Range:
        if name in self._ordinary or name in self._seen:
            return self._ordinary.get(name) or self._seen[name]
        values = fold(self._model, [name], evaluate)[0]
        return float(values.min()), float(values.max())

    def _carried(self, node: Node) -> Range:
        spans = [*map(self._rest, data_of(self._model, node).values())]
        operation: Any = {
            "Add": np.add,
            "Sub": np.subtract,
            "Mul": np.multiply,
            "Div": np.divide,
        }.get(node.op)
        ends = (
            [operation(*pair) for pair in itertools.product(*spans)]
            if operation
            else np.ravel(spans)
        )
        ends = np.negative(ends) if node.op == "Neg" else ends
        low, high = self._seen.get(node.writes[0], (-math.inf, math.inf))
        low, high = max(low, min(ends)), min(high if high > -_MASKED else math.inf, max(ends))
        return float(min(low, high)), float(high)

    def ranges(self, margin: float) -> dict[str, Range]:
        """`margin` is how far below the least score a masked one must lie."""
        ranges: dict[str, Range] = {}
        depths: dict[str, float] = {}  # how far a mask must reach, to sink the largest score
        for node in (node for node in self._model.graph.live if node.op in _SOFTMAXES):
            if (name := node.reads[0]) in self._ordinary:
                low, high = self._ordinary[name]
                below = margin if node.op == "Softmax" else math.inf  # a logarithm shows it all
                ranges[name], depths[name] = (low - below, high), high - low + below
                ranges |= {node.writes[0]: (-below, 0)} if node.op == "LogSoftmax" else {}
        for node in reversed(self._nodes):
            depth = max(depths.get(name, 0) for name in node.writes)
            for name in self._ordinary.keys() & node.reads:
                others = [n for n in node.reads if n != name and node.op in ("Mul", "Div")]
                factor = next((max(map(abs, self._rest(other))) for other in others), 1) or 1
                scaled = depth * factor if node.op == "Div" else depth / factor
                depths[name] = max(depths.get(name, 0), scaled)
                if (
                    node.op in SELECTS
                    and self._model.graph.only_reader(name)
                    and node.writes[0] in ranges
                ):
                    ranges[name] = ranges[node.writes[0]]
        for name in depths.keys() - ranges.keys():
            (low, high), depth = self._ordinary[name], depths[name]
            is_only_below = self._seen.get(name, (0, 0))[0] <= -_MASKED
            ranges[name] = low - depth, high if is_only_below else high + depth
        return ranges
