"""The answers that others are held to: the uncut model's, on the fallback."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py.measure.trace import trace
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.protos import attributes, refill
from onnxifi_py.progress import announce
from onnxifi_py.runtime.checks.difference import (
    Difference,
    Measure,
    difference,
    least_tolerance,
    worst,
)
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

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
    """The uncut model's results on some samples."""

    def __init__(
        self, model: Model, samples: Sequence[Feed], measure: Measure | None, **fallback: Any
    ) -> None:
        announce("Running the reference")
        self.samples = samples
        self._names = model.graph.outputs
        self._measure = measure
        self._session = Session(model, **fallback)
        self._random = any(is_random(node.proto) for node in model.nodes.values())
        self._passes = [self._one_pass(self._session)]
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

    def differences(self, results: Sequence[Sequence[Any]], turn: int = 0) -> dict[str, Difference]:
        """For each output, its largest difference on any sample.

        `turn` counts the session's earlier passes over the samples, on which its draws depend.
        """
        while self._random and len(self._passes) <= turn:
            self._passes.append(self._one_pass(self._session))
        right = self._passes[turn if self._random else 0]
        found: dict[str, list[Difference]] = {name: [] for name in self._names}
        for given, expected, parts in zip(results, right, self._parts, strict=True):
            for name, ours, theirs in zip(self._names, given, expected, strict=True):
                found[name].append(difference(ours, theirs, parts.get(name), self._measure))
        return {name: worst(each) for name, each in found.items()}

    def differences_of(self, session: Session, turn: int = 0) -> dict[str, Difference]:
        """`differences`, for one pass of the session over the samples."""
        return self.differences(self._one_pass(session), turn)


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
