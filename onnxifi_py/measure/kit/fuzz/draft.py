"""A graph under construction. Each node is run as it is added, so a step knows its real shapes."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxifi_py.backend.discovery import FALLBACK, backend_class

Shape = Sequence[int]
_MOST_ELEMENTS = 20_000


class UnfitError(Exception):
    """The step does not apply to this value."""


def require(condition: object) -> None:
    """Give the step up unless this holds."""
    if not condition:
        raise UnfitError


def unoptimised(model: onnx.ModelProto) -> Any:
    fallback: Any = backend_class(FALLBACK)
    return fallback.unoptimised(model)


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, with what it holds on the first request."""

    name: str
    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def rank(self) -> int:
        return self.array.ndim


@dataclass(frozen=True)
class Input:
    """One of the graph's inputs."""

    value: Value
    role: str  # "data", "mask", or "fixed" for one that every good request repeats


class Draft:
    """A graph under construction. Each node is run as it is added, so that the graph stays valid."""

    def __init__(self, opset: int, dtype: type) -> None:
        self.opset, self.dtype = opset, dtype
        self.random = random.Random(0)  # seeded again for each step
        self.inputs: list[Input] = []
        self.constants: list[Value] = []
        self.nodes: list[tuple[onnx.NodeProto, Any]] = []  # each with a session of its own
        self.results: list[Value] = []  # of the steps
        self._count = 0

    def pick[T](self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def axis(self, x: Value) -> int:
        require(x.rank)
        return self.between(-x.rank, x.rank - 1)

    def numbers(self) -> np.random.Generator:
        return np.random.default_rng(self.random.getrandbits(32))

    def weights(self, *shape: int, scale: float = 1) -> np.ndarray:
        """Normal numbers, or else a few round ones, which make ties."""
        drawn = np.asarray(self.numbers().standard_normal(shape) * scale)
        return np.asarray(np.round(drawn * 2) / 2 if self.chance(0.25) else drawn, self.dtype)

    def floats(self, values: Any) -> np.ndarray:
        return np.array(values, self.dtype)

    def _value(self, stem: str, array: Any) -> Value:
        self._count += 1
        return Value(f"{stem}{self._count}", np.asarray(array))

    def input(self, array: np.ndarray, role: str = "data") -> Value:
        self.inputs.append(Input(self._value("x", array), role))
        return self.inputs[-1].value

    def constant(self, array: Any) -> Value:
        self.constants.append(
            self._value("c", self.floats(array) if type(array) is float else array)
        )
        return self.constants[-1]

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> Value:
        """Add a node. An operand that is no Value becomes a constant, and None is omitted."""
        return self.several(op, 1, *operands, **attributes)[0]

    def several(self, op: str, count: int, *operands: Any, **attributes: Any) -> list[Value]:
        values = [v if v is None or isinstance(v, Value) else self.constant(v) for v in operands]
        while values[-1] is None:
            values.pop()
        names = [self._value("v", 0).name for _ in range(count)]
        domain, _, op_type = op.rpartition("::")
        reads = [value.name if value else "" for value in values]
        node = helper.make_node(op_type, reads, names, names[0], domain=domain, **attributes)
        feed = {value.name: value.array for value in values if value}
        ports = [
            helper.make_tensor_value_info(name, element_type(array.dtype), [None] * array.ndim)
            for name, array in feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in names]
        try:
            session = unoptimised(self.model_of(helper.make_graph([node], "one", ports, results)))
            arrays = session.run(None, feed)
        except Exception:
            raise UnfitError from None
        require(all(array.size <= _MOST_ELEMENTS for array in arrays))
        self.nodes.append((node, session))
        return [*map(Value, names, arrays)]

    def attempt(self, step: Callable[[], Value | None]) -> bool:
        """Take the step, or else leave the graph as it was."""
        lists: list[list[Any]] = [self.inputs, self.constants, self.nodes]
        lengths = [*map(len, lists)]
        try:
            if (result := step()) is not None and result.array.size:
                self.results.append(result)
                return True
        except UnfitError:
            pass
        for items, length in zip(lists, lengths, strict=True):
            del items[length:]
        return False

    def model_of(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        domains = sorted({node.domain for node in graph.node} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else self.opset) for domain in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[Value]
    ) -> onnx.ModelProto:
        results = [
            helper.make_tensor_value_info(v.name, element_type(v.array.dtype), [None] * v.rank)
            for v in outputs
        ]
        weights = [numpy_helper.from_array(value.array, value.name) for value in self.constants]
        nodes = [node for node, _ in self.nodes]
        return self.model_of(helper.make_graph(nodes, "fuzzed", inputs, results, weights))
