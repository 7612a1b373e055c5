"""The answers that others are held to: the uncut model's, on the fallback."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.error import Measure, error
from onnxifi_py.measure.trace import trace
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.protos import attributes, refill
from onnxifi_py.progress import announce
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

FULL_PRECISION = 1e-4  # what two float32 engines may differ by
_RELAYOUTS = frozenset("Cast Flatten Identity Reshape Squeeze Transpose Unsqueeze".split())


def checked_tolerance(tolerance: float | None, model: Model | None = None) -> float:
    """By default, what engines may differ by in the narrowest floats that the model computes in."""
    if tolerance is None:
        half = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
        return (
            1e-2
            if model and half & set(map(model.element_type, model.producer))
            else FULL_PRECISION
        )
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise OnnxifiError(
            f"No result can meet a tolerance of {tolerance!r}. Give a relative error, such as 1e-2."
        )
    return tolerance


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

    def __init__(self, model: Model, samples: Sequence[Feed], measure: Measure | None) -> None:
        announce("Running the reference")
        self.samples = samples
        self._names = model.graph.outputs
        self._measure = measure
        self._session = Session(model)
        self._random = any(is_random(node.proto) for node in model.nodes.values())
        self._passes = [self._one_pass(self._session)]
        trails = {
            n: trail for n in self._names if not measure and (trail := _back_to_concat(model, n))
        }
        watched = [
            n for trail in trails.values() for node in trail for n in (*node.reads, *node.writes)
        ]
        traces = trace(model, watched, samples) if trails else ({} for _ in samples)
        self._parts = [
            {n: _labels(trail, values) for n, trail in trails.items()} for values in traces
        ]

    def _one_pass(self, session: Session) -> list[list[Any]]:
        return [session.run(None, feed) for feed in self.samples]

    def errors(self, results: Sequence[Sequence[Any]], turn: int = 0) -> dict[str, float]:
        """For each output, its largest error on any sample.

        `turn` counts the session's earlier passes over the samples, on which its draws depend.
        """
        while self._random and len(self._passes) <= turn:
            self._passes.append(self._one_pass(self._session))
        right = self._passes[turn if self._random else 0]
        worst = dict.fromkeys(self._names, 0.0)
        for found, expected, parts in zip(results, right, self._parts, strict=True):
            for name, ours, theirs in zip(self._names, found, expected, strict=True):
                worst[name] = max(
                    worst[name], measured(self._measure, ours, theirs, parts.get(name))
                )
        return worst

    def errors_of(self, session: Session, turn: int = 0) -> dict[str, float]:
        """`errors`, for one pass of the session over the samples."""
        return self.errors(self._one_pass(session), turn)


def measured(
    measure: Measure | None, result: Any, reference: Any, parts: np.ndarray | None = None
) -> float:
    """The error by the user's measure, or else by ours."""
    if measure is None or getattr(result, "shape", None) != getattr(reference, "shape", None):
        return error(result, reference, parts)
    value = float(measure(result, reference))
    return math.inf if math.isnan(value) else value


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
