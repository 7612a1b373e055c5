"""Put QuantizeLinear and DequantizeLinear around some of a float model's nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx

from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.protos import attributes, refill
from onnxifi_py.model.subgraph import fold
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.rewrite.cleanup import without_dead_code

Range = tuple[float, float]
Bits = Mapping[str, int]  # of the activations, for each node that is quantised, by name
WeightForm = Literal["by channel", "unsigned", "signed"]
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
_SCALED = (*PRODUCTS, *_NORMS, "RMSNormalization")  # their second input is a weight of 8 bits
# Their results are among their first input's values, so they keep its scale.
SELECTS = frozenset(
    """DepthToSpace Expand Flatten Gather GatherElements GatherND GlobalMaxPool Identity MaxPool
    ReduceMax ReduceMin Reshape Slice SpaceToDepth Split Squeeze Tile TopK Transpose Unsqueeze""".split()
)
_ONLY_FIRST = ("Clip", "Pad", "Resize")  # is data. Their other floats are settings
_MULTIPLIER_BITS = 10
_LEAST_SCALE = 1e-12  # so that the product of two is a normal float


@dataclass(frozen=True)
class Scheme:
    """The kinds of codes that a backend takes."""

    is_signed: bool = False  # of activations
    weights: Mapping[str, WeightForm] = field(default_factory=dict)  # by op

    def dtype(self, bits: int) -> np.dtype[np.integer]:
        """That of activations."""
        return np.dtype(f"{'int' if self.is_signed else 'uint'}{bits}")


@dataclass(frozen=True)
class Rounding:
    """A scale and a zero point, which has the codes' type."""

    scale: np.ndarray
    point: np.ndarray

    @classmethod
    def of(cls, span: Range, dtype: np.dtype[np.integer]) -> Rounding:
        """The finest that covers the range, and has a code for 0. Sixteen signed bits are symmetric."""
        (low, high), codes = (min(span[0], 0), max(span[1], 0)), np.iinfo(dtype)
        low, high = (low, high) if high > low else (-1, 1)
        if dtype == np.int16:
            return cls(np.array(max(-low, high, 1e-7) / codes.max, np.float32), np.zeros((), dtype))
        scale = max((high - low) / (codes.max - codes.min), _LEAST_SCALE)
        return cls(np.array(scale, np.float32), np.array(codes.min + round(-low / scale), dtype))

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Values beyond the range saturate."""
        limits = np.iinfo(self.point.dtype)
        with np.errstate(over="ignore"):
            exact = np.rint(values / self.scale).astype(
                np.float64 if limits.bits > 16 else np.float32
            )
        return np.asarray(np.clip(exact + self.point, limits.min, limits.max), self.point.dtype)


def data_of(model: Model, node: Node) -> dict[int, str]:
    """The node's float inputs that get codes, by position."""
    inputs = node.proto.input[:1] if node.op in _ONLY_FIRST else node.proto.input
    return {index: name for index, name in enumerate(inputs) if is_float(model, name)}


def is_float(model: Model, name: str) -> bool:
    """Whether it is float32."""
    return model.element_type(name) == onnx.TensorProto.FLOAT


def with_codes(model: Model, bits: Bits, ranges: Mapping[str, Range], scheme: Scheme) -> Model:
    """The model with these nodes of its main graph as quantised units. The others stay in float."""
    writer = _Writer(model, bits, ranges, scheme)
    replacements = {node: writer.unit(node) for node in model.graph.live if node.name in bits}

    def prepend(proto: onnx.ModelProto) -> None:
        refill(proto.graph.node, [*writer.weights.nodes, *proto.graph.node])

    return without_dead_code(edited(model, replacements, prepend), model)


class _Writer:
    def __init__(
        self, model: Model, bits: Bits, ranges: Mapping[str, Range], scheme: Scheme
    ) -> None:
        self._model, self._bits, self._ranges, self._scheme = model, bits, ranges, scheme
        self._names = fresh_names(model)
        self.weights = Tape(self._names, "weights")
        # For a value and a width: the name of its rounded form, and the rounding.
        self._rounded: defaultdict[str, dict[int, tuple[str, Rounding]]] = defaultdict(dict)
        self._stored: dict[object, str] = {}
        self._absorbed: set[Node] = set()

    def unit(self, node: Node) -> list[onnx.NodeProto]:
        if node in self._absorbed:
            return []
        model, bits = self._model, self._bits[node.name]
        tape, new, roundings = Tape(self._names, node.name), copy(node.proto), dict[int, Rounding]()
        for index, name in data_of(model, node).items():
            if name not in model.constants:
                new.input[index], roundings[index] = self._read(tape, name, bits)
            elif index == 1 and node.op in _SCALED and 0 in roundings:
                new.input[index], roundings[index] = self._weight(node, roundings[0], bits)
            elif (
                index == 2
                and node.op in _SCALED
                and node.proto.input[1] in model.constants
                and 0 in roundings
            ):
                new.input[index] = self._bias(name, roundings[0].scale * roundings[1].scale.ravel())
            else:
                values = self._values(name)
                roundings[index] = self._of_constant(name, values, self._scheme.dtype(bits))
                new.input[index] = self._store(name, values, roundings[index])
        tape.nodes.append(new)
        for index, name in enumerate(node.proto.output):
            if is_float(model, name):
                keeps = node.op in SELECTS or (
                    node.op == "Resize" and attributes(new).get("mode") != b"cubic"
                )
                result, span = (
                    (name, self._ranges[name]) if keeps else self._through_activation(name, bits)
                )
                rounding = (
                    roundings[0] if keeps else self._rounding(node, result == name, span, bits)
                )
                new.output[index] = self._names.claim(f"{result}_unrounded")
                self._rounded[result][bits] = (
                    _round(tape, new.output[index], rounding, result),
                    rounding,
                )
        return tape.nodes

    def _values(self, name: str) -> np.ndarray:
        return fold(self._model, [name], evaluate)[0]

    def _of_constant(self, name: str, values: np.ndarray, dtype: np.dtype[np.integer]) -> Rounding:
        """Whole numbers stay exact, as an exponent must. Only a mask has a range of its own."""
        if name in self._ranges:
            return Rounding.of(self._ranges[name], dtype)
        rounding = Rounding.of(_span(values), dtype)
        if rounding.scale < 1 and (values == np.rint(values)).all():
            scale = np.exp2(np.ceil(np.log2(rounding.scale * 1.01))).clip(max=1)
            return Rounding(np.array(scale, np.float32), rounding.point)
        return rounding

    def _read(self, tape: Tape, name: str, bits: int) -> tuple[str, Rounding]:
        if bits not in self._rounded[name]:
            rounding = Rounding.of(self._ranges[name], self._scheme.dtype(bits))
            self._rounded[name][bits] = _round(tape, name, rounding), rounding
        return self._rounded[name][bits]

    def _through_activation(self, name: str, bits: int) -> tuple[str, Range]:
        """A Relu or Clip that follows is left to the rounding, which saturates."""
        model, reader = self._model, self._model.graph.only_reader(name)
        if reader and reader.op in ("Relu", "Clip") and self._bits.get(reader.name) == bits:
            bounds = [*reader.proto.input[1:], "", ""][:2]
            if model.constants.issuperset(filter(None, bounds)):
                low, high = (
                    self._values(bound).item() if bound else default
                    for bound, default in zip(
                        bounds, (0 if reader.op == "Relu" else -np.inf, np.inf), strict=True
                    )
                )
                least, most = self._ranges[reader.writes[0]]
                if low <= 0 < min(high, most) and not (self._scheme.is_signed and bits == 16):
                    self._absorbed.add(reader)
                    return reader.writes[0], (max(least, low), min(most, high))
        return name, self._ranges[name]

    def _rounding(self, node: Node, is_own: bool, span: Range, bits: int) -> Rounding:
        """Devices fix the scales of these curves."""
        dtype = self._scheme.dtype(bits)
        if is_own and node.op in ("Sigmoid", "Softmax", "Tanh"):
            is_centred = node.op == "Tanh" or dtype == np.int16
            point = np.iinfo(dtype).min + is_centred * 2 ** (bits - 1)
            return Rounding(
                np.array(2.0 ** (is_centred - bits), np.float32), np.array(point, dtype)
            )
        return Rounding.of(span, dtype)

    def _weight(self, node: Node, data: Rounding, bits: int) -> tuple[str, Rounding]:
        """Its scale is raised where the bias would otherwise overflow 32 bits."""
        name, values = node.proto.input[1], self._values(node.proto.input[1])
        plain: WeightForm = "signed" if self._scheme.is_signed else "unsigned"
        form, axis = self._scheme.weights.get(node.op, plain), _channel_axis(node, values.ndim)
        bias = node.proto.input[2] if len(node.proto.input) > 2 else ""
        least = (
            abs(self._values(bias)) / data.scale / 2**30
            if bias in self._model.constants
            else np.zeros(1)
        )
        if form == "by channel" and axis is not None and least.size == (least.shape or [1])[-1]:
            others = tuple(other for other in range(values.ndim) if other != axis)
            largest = abs(values).max(others, keepdims=True)
            scale = np.maximum(largest / 127, np.resize(least, largest.shape).clip(_LEAST_SCALE))
            rounding = Rounding(scale.astype(np.float32), np.zeros(scale.shape, np.int8))
        elif form == "unsigned":
            low, high = _span(values)
            rounding = Rounding.of((low, max(high, low + 255 * least.max())), np.dtype(np.uint8))
        else:
            scale = max(abs(values).max() / 127, least.max(), _LEAST_SCALE)
            rounding = Rounding(np.array(scale, np.float32), np.zeros((), np.int8))
        if node.op in PRODUCTS and node.graph.only_reader(name):  # or each would need a copy
            span = self._through_activation(node.writes[0], bits)[1]
            factor = data.scale / Rounding.of(span, self._scheme.dtype(bits)).scale
            rounding = Rounding(_with_short_multiplier(rounding.scale, factor), rounding.point)
        return self._store(name, values, rounding, axis), rounding

    def _bias(self, name: str, scale: np.ndarray) -> str:
        values, scale = self._values(name), scale if scale.size > 1 else scale.reshape(())
        values = np.broadcast_to(values.ravel(), scale.shape) if scale.ndim else values
        return self._store(name, values, Rounding(scale, np.zeros(scale.shape, np.int32)), 0)

    def _store(
        self, name: str, values: np.ndarray, rounding: Rounding, axis: int | None = None
    ) -> str:
        scale, point = rounding.scale, rounding.point
        key = name, scale.tobytes(), scale.shape, point.dtype, point.tobytes()
        if key not in self._stored:
            codes = rounding.codes(values)
            self._stored[key] = (
                self.weights("DequantizeLinear", codes, scale.ravel(), point.ravel(), axis=axis)
                if scale.ndim
                else self.weights("DequantizeLinear", codes, scale, point)
            )
        return self._stored[key]


def _round(tape: Tape, name: str, rounding: Rounding, gives: str = "") -> str:
    scale, point = tape.constant(rounding.scale), tape.constant(rounding.point)
    return tape(
        "DequantizeLinear", tape("QuantizeLinear", name, scale, point), scale, point, gives=gives
    )


def _with_short_multiplier(scale: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """A weight's scale, raised until its product with the factor has few bits.

    That product turns a sum into codes. An NPU may hold it as a float16, and apply it to the
    result's zero point too, so that its rounding would shift a whole channel by several codes.
    """
    fraction, exponent = np.frexp(scale.astype(np.float64) * factor)
    short = np.ldexp(np.ceil(fraction * 2**_MULTIPLIER_BITS), exponent - _MULTIPLIER_BITS)
    return np.asarray(short / factor, np.float32)


def _span(values: np.ndarray) -> Range:
    finite = values if np.isfinite(values).all() else values[np.isfinite(values)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def _channel_axis(node: Node, rank: int) -> int | None:
    """Of a weight: the axis along which the result's channels run."""
    settings = attributes(node.proto)
    if node.op == "Conv" or (node.op == "Gemm" and settings.get("transB")):
        return 0
    return (
        1 if (rank == 2 or node.op == "ConvTranspose") and settings.get("group", 1) == 1 else None
    )
