"""Whether a result is right: onnxruntime's without its optimiser, onnx.reference's, or a rounding of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx.version_converter

from onnxifi_py.measure.kit.fuzz.draft import unoptimised
from onnxifi_py.measure.kit.fuzz.graphs import Fuzzed
from onnxifi_py.model.ops import JUMPS, KEEP_TIES, ROUND_NOTHING
from onnxifi_py.model.sizes import shape_text
from onnxifi_py.runtime.feeds import Feed

Arrays = Sequence[np.ndarray]
_DRAWS = 48
_ROUNDING = {"float32": 1e-6, "float16": 1e-3}  # what one node may be off by
_SUMS = frozenset(
    "Conv ConvTranspose Einsum FusedGemm FusedMatMul Gemm MatMul CumSum Resize".split()
)
# The error of these is relative to each result. That of others is relative to the largest operand.
_RELATIVE = frozenset(
    "DequantizeLinear Div Exp Mul Pow Reciprocal ReduceProd Softplus Sqrt".split()
)


class Oracle:
    """Judges results by unoptimised onnxruntime and by onnx.reference."""

    def __init__(self, fuzzed: Fuzzed, tolerance: float) -> None:
        self._draft, self._model, self._tolerance = fuzzed.draft, fuzzed.model, tolerance
        self._is_half = (
            any(
                node.op_type == "Cast" and node.attribute[0].i == 10
                for node in self._model.graph.node
            )
            or fuzzed.draft.dtype is np.float16
        )
        session = unoptimised(fuzzed.model)
        self._requests = fuzzed.requests
        self.refuses_all_bad, self.allows_saturation = True, False
        self.is_whole = True  # so that the backend sees the inputs, and can decline special ones
        self.expected: list[Arrays | None] = []  # None for a bad request
        for feed in fuzzed.requests:
            try:
                self.expected.append(session.run(None, feed))
            except Exception:
                self.expected.append(None)

    def problem(self, turn: int, results: Arrays) -> str | None:
        """How the results for this request are wrong, if they are."""
        feed, expected = self._requests[turn], self.expected[turn]
        if expected is None and not self.refuses_all_bad:
            return None
        problem = (
            "it answered a bad request" if expected is None else self._differs(results, expected)
        )
        if problem is None or self.is_undefined(turn):
            return None
        if self.allows_saturation and self._overflows_inside(turn):
            return None
        oracles = [each for each in (expected, self._reference(feed)) if each is not None]
        if any(self._differs(results, each) is None for each in oracles):
            return None
        if expected is not None and (
            self._only_float16_overflows(feed, results) or self._is_rounding(feed, results, oracles)
        ):
            return None
        return problem

    def is_undefined(self, turn: int) -> bool:
        """onnxruntime joins an empty tensor of any shape, and then leaves its result unwritten."""
        if self.expected[turn] is None:
            return False
        try:
            values = self._values(self._requests[turn], None)
        except Exception:  # even its rank was another
            return True
        for node in (node for node in self._model.graph.node if node.op_type == "Concat"):
            shapes = {tuple(np.delete(values[n].shape, node.attribute[0].i)) for n in node.input}
            if len(shapes) > 1:
                return True
        return False

    def _overflows_inside(self, turn: int) -> bool:
        """Whether ordinary inputs lead to a NaN, or to a value beyond float16's range."""

        def is_ordinary(array: np.ndarray) -> bool:
            size = float(np.abs(array).max(initial=0)) if array.dtype.kind == "f" else 0
            return size == 0 or 2**-20 <= size <= 65504

        feed = self._requests[turn]
        if self.expected[turn] is None or (
            self.is_whole and not all(map(is_ordinary, feed.values()))
        ):
            return False
        values = self._values(feed, None)
        roots = (node.output[0] for node in self._model.graph.node if node.op_type == "ReduceL2")
        return not all(map(is_ordinary, (*values.values(), *(values[n] ** 2 for n in roots))))

    def _reference(self, feed: Feed) -> Arrays | None:
        with contextlib.suppress(Exception):
            return [*map(np.asarray, self._evaluator.run(None, dict(feed)))]
        return None

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        if self._draft.opset < 19:  # before which it has no DequantizeLinear
            with contextlib.suppress(Exception):
                return ReferenceEvaluator(onnx.version_converter.convert_version(self._model, 19))
        return ReferenceEvaluator(self._model)

    def _differs(self, results: Arrays, expected: Arrays) -> str | None:
        for port, ours, theirs in zip(self._model.graph.output, results, expected, strict=True):
            if ours.shape != theirs.shape:
                shapes = f"{shape_text(ours.shape)}, not {shape_text(theirs.shape)}"
                return f"output {port.name!r} has shape {shapes}"
            if (wrong := np.flatnonzero(~self._close(ours, theirs))).size:
                pair = f"{ours.flat[wrong[0]]:.7g}, not {theirs.flat[wrong[0]]:.7g}"
                return f"output {port.name!r} has {pair}, and {wrong.size} of {ours.size} are wrong"
        return None

    def _close(self, ours: np.ndarray, theirs: np.ndarray, slack: Any = 0) -> np.ndarray:
        tolerance = max(self._tolerance, 4e-3 * self._is_half)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        sizes = np.abs(theirs[np.isfinite(theirs)])
        floor = tolerance * float(np.median(sizes)) if sizes.size else 0
        allowed = tolerance * np.abs(theirs) + floor + slack + (1e-7 if self._is_half else 1e-30)
        near = np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed)
        return np.asarray(near | (_distance(ours, theirs) == 0) | np.isposinf(slack))

    def _only_float16_overflows(self, feed: Feed, results: Arrays) -> bool:
        """Engines differ in which values they keep wide. Finite results are then as good as any."""
        if not self._is_half or not all(np.isfinite(v).all() for v in (*feed.values(), *results)):
            return False
        values = self._values(feed, None)
        return any(
            values[name].dtype == np.float16
            and np.isinf(values[name]).any()
            and all(np.isfinite(values[n]).all() for n in node.input if n)
            and node.op_type not in ("Div", "Log", "Reciprocal")
            for node in self._model.graph.node
            for name in node.output
        )

    def _is_rounding(self, feed: Feed, results: Arrays, oracles: Sequence[Arrays]) -> bool:
        """Whether the right results move as far when each node's are disturbed by a rounding error."""
        numbers = np.random.default_rng(0)
        try:
            traces = (self._values(feed, numbers) for _ in range(_DRAWS))
            draws = [[values[v.name] for v in self._model.graph.output] for values in traces]
        except Exception:  # rounding changed a shape, and a later node refused that
            return True
        for index, ours in enumerate(results):
            rights = [each[index] for each in oracles if each[index].shape == ours.shape]
            drawn = [each[index] for each in draws]
            if len({each.shape for each in drawn} | {oracles[0][index].shape}) > 1:
                continue
            spread = np.max([_distance(each, oracles[0][index]) for each in drawn], 0)
            if not any(self._close(ours, right, 3 * spread).all() for right in rights):
                return False
        return True

    @cached_property
    def _undisturbed(self) -> set[str]:
        """The nodes whose results must be exact, since a comparison or a rounding follows."""
        if self._tolerance > 1e-3 or self._is_half:
            return set()
        found: set[str] = set()
        wanted: set[str] = set()
        for node in reversed(self._model.graph.node):
            passes = node.op_type in KEEP_TIES and not wanted.isdisjoint(node.output)
            if passes or node.op_type in JUMPS:
                found.add(node.name)
                wanted.update(node.input)
        return found

    def _values(self, feed: Feed, numbers: np.random.Generator | None) -> dict[str, np.ndarray]:
        """Every value, computed node by node. With `numbers`, each gets a rounding error."""
        stored = {value.name: value.array for value in self._draft.constants}
        values = stored | dict(feed)
        for node, session in self._draft.nodes:
            operands = {name: values[name] for name in node.input if name}
            exact = node.op_type in ROUND_NOTHING or node.name in self._undisturbed
            divides_roughly = node.op_type == "QuantizeLinear" and (
                self._is_half or self.allows_saturation
            )
            if numbers and (
                divides_roughly or "Normalization" in node.op_type or node.op_type == "ReduceLogSum"
            ):
                x = operands[node.input[0]]
                operands[node.input[0]] = self._with_noise("Mul", x, [x], numbers)
            for name, result in zip(node.output, session.run(None, operands), strict=True):
                if numbers and result.dtype.kind == "f" and not exact:
                    result = self._with_noise(node.op_type, result, [*operands.values()], numbers)
                if numbers and self.allows_saturation and node.op_type == "DequantizeLinear":
                    result = (
                        result
                        if node.input[0] in stored
                        else _unrounded(result, operands[node.input[1]], numbers)
                    )
                values[name] = np.asarray(result)
        return values

    def _with_noise(
        self, op: str, result: np.ndarray, operands: Arrays, numbers: np.random.Generator
    ) -> np.ndarray:
        size: Any = np.abs(np.nan_to_num(result.astype(np.float64), posinf=0, neginf=0))
        if op in ("Add", "Sub"):
            sizes = [np.abs(np.nan_to_num(each)) for each in operands]
            size = size + np.minimum(sizes[0], sizes[-1])
        elif op == "Softmax":
            size = size + 1e-3
        elif op not in _RELATIVE:
            largest = np.abs(operands[0][np.isfinite(operands[0])]).max(initial=0)
            largest = (
                largest if op in _SUMS or "Reduce" in op or "Pool" in op else min(largest, 1e4)
            )
            size = size + max(size.max(initial=0), float(largest), 0.1)
        if op.startswith("Reduce"):  # the errors of a long sum add up
            size = size * max(1, np.sqrt(operands[0].size / max(result.size, 1)) / 16)
        if op == "Resize":  # whose positions are rounded too
            size = size * max(1, max(operands[0].shape) / 16)
        relative = max(
            _ROUNDING[result.dtype.name], self._tolerance / 10 * (self._tolerance > 1e-3)
        )
        if numbers.random() < 0.3:  # as engines flush what is too small to be normal, or to matter
            least = 2**-14 if self.allows_saturation else 2e-38
            return np.where(np.abs(result) < least + relative * size, result.dtype.type(0), result)
        return np.asarray(
            result + relative * size * numbers.uniform(-1, 1, result.shape), result.dtype
        )


def _unrounded(result: np.ndarray, scale: np.ndarray, numbers: np.random.Generator) -> np.ndarray:
    """An NPU may skip a rounding, or round the other way, so an activation is sure only to half a code."""
    return np.asarray(result + scale.max() * numbers.uniform(-0.5, 0.5, result.shape), result.dtype)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """0 between equal infinities or two NaNs, and infinite between others that are not finite."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
