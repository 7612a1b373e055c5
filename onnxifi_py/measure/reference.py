"""The answers that others are held to: the uncut model's, on the fallback."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.goal import Goal, Quality
from onnxifi_py.measure.trace import trace
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.protos import attributes, refill
from onnxifi_py.progress import announce
from onnxifi_py.runtime.checks.codes import zero_point
from onnxifi_py.runtime.checks.difference import (
    Difference,
    Measure,
    difference,
    least_tolerance,
    of_codes,
    worst,
)
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

_LAST_BITS = 1e-12  # by which a cosine may fall short of 1
_RELAYOUTS = frozenset("Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze".split())


def seeded(model: Model) -> Model:
    """The model with fixed seeds, so that two new sessions draw alike on the fallback."""
    replacements = {}
    for node in (node for node in model.nodes.values() if is_random(node.proto)):
        new = onnx.NodeProto.FromString(node.proto.SerializeToString())
        seed = node.index if "Dropout" in node.op or "::" in node.op else float(node.index)
        refill(
            new.attribute,
            [
                *(a for a in new.attribute if a.name != "seed"),
                onnx.helper.make_attribute("seed", seed),
            ],
        )
        replacements[node] = [new]
    return edited(model, replacements)


class Reference:
    """The uncut model's results on some samples. `is_inexact` is said of a backend of lower precision."""

    def __init__(
        self,
        model: Model,
        samples: Sequence[Feed],
        measure: Measure | None,
        goal: Goal | None = None,
        *,
        is_inexact: bool = False,
        **fallback: Any,
    ) -> None:
        announce("Running the reference")
        self.samples = samples
        self._names = model.graph.outputs
        self._measure = measure
        self._session = Session(model, **fallback)
        self.is_random = any(is_random(node.proto) for node in model.nodes.values())
        self._passes = [self._one_pass(self._session)]
        self.results = self._passes[0]
        self._zero_points = {
            name: zero_point(model, name, first, is_inexact=True)
            if is_inexact and not measure
            else None
            for name, first in zip(self._names, self.results[0], strict=True)
        }
        self._goal, self._full_score = goal or Goal(math.inf), None
        if goal and goal.score and goal.min_score is not None:
            self._full_score = goal.scored(self._passes[0], self._passes[0], samples)
            if self._full_score + _LAST_BITS < goal.min_score:
                raise OnnxifiError(
                    f"The model itself scores {self._full_score:g}, so no plan can reach {goal.min_score:g}."
                )
        trails = {
            n: trail for n in self._names if not measure and (trail := _back_to_concat(model, n))
        }
        watched = [
            n for trail in trails.values() for node in trail for n in (*node.reads, *node.writes)
        ]
        traces = trace(model, watched, samples, **fallback) if trails else ({} for _ in samples)
        self._parts = [
            {n: _labels(trail, values) for n, trail in trails.items()} for values in traces
        ]

    def _one_pass(self, session: Session) -> list[list[Any]]:
        return [session.run(None, feed) for feed in self.samples]

    def _right(self, turn: int) -> list[list[Any]]:
        while self.is_random and len(self._passes) <= turn:
            self._passes.append(self._one_pass(self._session))
        return self._passes[turn if self.is_random else 0]

    def differences(self, results: Sequence[Sequence[Any]], turn: int = 0) -> dict[str, Difference]:
        """For each output, its largest difference on any sample.

        `turn` counts the session's earlier passes over the samples, on which its draws depend.
        """
        right = self._right(turn)
        found: dict[str, list[Difference]] = {name: [] for name in self._names}
        for given, expected, parts in zip(results, right, self._parts, strict=True):
            for name, ours, theirs in zip(self._names, given, expected, strict=True):
                if (zero := self._zero_points[name]) is None:
                    found[name].append(difference(ours, theirs, parts.get(name), self._measure))
                else:
                    found[name].append(of_codes(ours, theirs, zero))
        return {name: worst(each) for name, each in found.items()}

    def differences_of(self, session: Session, turn: int = 0) -> dict[str, Difference]:
        """`differences`, for one pass of the session over the samples."""
        return self.differences(self._one_pass(session), turn)

    def quality(self, results: Sequence[Sequence[Any]], turn: int = 0) -> Quality:
        """How near to the goal the results on all the samples are."""
        goal, error = self._goal, largest(self.differences(results, turn))
        score = goal.scored(results, self._right(turn), self.samples) if goal.score else None
        return goal.quality(error, score, self._full_score)

    def quality_of(self, session: Session, turn: int = 0) -> Quality:
        """`quality`, for one pass of the session over the samples."""
        return self.quality(self._one_pass(session), turn)


def largest(differences: Mapping[str, Difference]) -> float:
    """The least tolerance that all of them are within."""
    return least_tolerance(worst(differences.values()))


def _back_to_concat(model: Model, name: str) -> list[Node]:
    """The Concat that an output is only a rearrangement of, and the nodes from there on."""
    trail: list[Node] = []
    while (node := model.producer.get(name)) and node.op in _RELAYOUTS:
        trail.insert(0, node)
        name = node.reads[0]
    return [node, *trail] if node and node.op == "Concat" else []


def _labels(trail: Sequence[Node], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each element of the output, which of the Concat's inputs it came from."""
    concat, *rest = trail
    blocks = [np.full(values[name].shape, index) for index, name in enumerate(concat.proto.input)]
    labels = np.concatenate(blocks, attributes(concat.proto)["axis"])
    for node in rest:
        if node.op == "Transpose":
            labels = labels.transpose(attributes(node.proto).get("perm"))
        labels = labels.reshape(values[node.writes[0]].shape)
    return labels
