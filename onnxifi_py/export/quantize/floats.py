"""A float model to FP8 QuantizeLinear and DequantizeLinear.

onnxruntime's quantiser has only E4M3FN, cannot leave activations in float with it, and scales by the
standard deviation, which clips the largest weights. Here the largest value sets each scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxifi_py import fp8
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.export.quantize.result import Quantized, weight_bytes
from onnxifi_py.measure.reference import Reference, seeded
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import attributes, refill
from onnxifi_py.model.types import dims
from onnxifi_py.progress import announce
from onnxifi_py.runtime.checks.difference import least_tolerance
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def to_fp8(
    original: Model, samples: Sequence[Feed], target: np.dtype[Any], activations: bool
) -> Quantized:
    """Quantise the weights of products, convolutions and embeddings, by output channel.

    With `activations`, so are the other inputs of those products and convolutions, each by the
    largest value that it takes on the samples.
    """
    model = at_opset(original, max(21, original.opsets[""]))
    sites = {node: site for node in model.nodes.values() if (site := _site(model, node))}
    if not sites:
        raise OnnxifiError(
            "The model has no float weights of a MatMul, Gemm, Conv or Gather to quantise."
        )
    fed = [n.proto.input[0] for n in sites if n.op != "Gather" and n.graph is model.graph]
    live = [name for name in dict.fromkeys(fed) if name not in model.constants]
    largest = _calibrate(model, live, samples) if activations and live else {}
    writer = _Writer(model, target)
    replacements = {node: writer.rewrite(node, *site, largest) for node, site in sites.items()}
    result = edited(model, replacements, lambda proto: writer.prepend(proto.graph))
    announce("Measuring the error")
    found = Reference(seeded(original), samples, None).differences_of(Session(seeded(result)))
    errors = {name: least_tolerance(each) for name, each in found.items()}
    counts = len(writer.weights), len(largest)
    return Quantized(
        result, target.name, *counts, weight_bytes(original), weight_bytes(result), errors
    )


def _site(model: Model, node: Node) -> tuple[int, int] | None:
    """Which input is the weight, and which of its axes gets a scale for each entry."""
    position = 0 if node.op == "Gather" else 1
    if node.op not in ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"):
        return None
    name = node.proto.input[position]
    weight = model.weights.get(name)
    tensor = model.small_constant(name) if node.op != "Gather" else None
    rank = len(weight.shape if weight else tensor.dims if tensor is not None else ())
    if name not in model.constants or model.element_type(name) not in _FLOATS or rank < 2:
        return None
    by_row = node.op in ("Conv", "Gather") or attributes(node.proto).get("transB")
    return position, 0 if by_row else rank - 1 if node.op == "MatMul" else 1


def _calibrate(model: Model, names: list[str], samples: Sequence[Feed]) -> dict[str, float]:
    announce("Calibrating")
    tape = Tape(fresh_names(model), "calibration")
    sizes = (tape("Abs", tape("Cast", name, to=onnx.TensorProto.FLOAT)) for name in names)
    results = [tape("ReduceMax", size, keepdims=0) for size in sizes]

    def watch(proto: onnx.ModelProto) -> None:
        proto.graph.node.extend(tape.nodes)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)

    session = Session(edited(model, {}, watch))
    largest = np.max([session.run(results, feed) for feed in samples], axis=0)
    for name, value in zip(names, largest, strict=True):
        if not np.isfinite(value):
            raise OnnxifiError(f"Tensor {name!r} is {value} on these inputs, so it has no scale.")
    return dict(zip(names, map(float, largest), strict=True))


class _Writer:
    def __init__(self, model: Model, target: np.dtype[Any]) -> None:
        self.weights: dict[tuple[str, int], str] = {}
        self._model = model
        self._target = target
        self._names = fresh_names(model)
        self._shared = Tape(self._names, "fp8")  # goes in the main graph, where every body sees it
        self._activations: dict[str, str] = {}

    def prepend(self, graph: onnx.GraphProto) -> None:
        refill(graph.node, [*self._shared.nodes, *graph.node])

    def _scale(self, largest: np.ndarray, name: str) -> np.ndarray:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._model.element_type(name))
        scale = np.where(largest > 0, largest / float(ml_dtypes.finfo(self._target).max), 1)
        return np.asarray(np.maximum(scale, ml_dtypes.finfo(dtype).tiny), dtype)

    def rewrite(
        self, node: Node, position: int, axis: int, largest: dict[str, float]
    ) -> list[onnx.NodeProto]:
        new = onnx.NodeProto.FromString(node.proto.SerializeToString())
        new.input[position] = self._weight(new.input[position], axis)
        tape, name = Tape(self._names, node.name), new.input[0]
        if name in largest and node.graph is self._model.graph:
            if name not in self._activations:
                scale = tape.constant(self._scale(np.array(largest[name]), name))
                element = onnx.helper.np_dtype_to_tensor_dtype(self._target)
                codes = tape("QuantizeLinear", name, scale, output_dtype=element)
                self._activations[name] = tape("DequantizeLinear", codes, scale)
            new.input[0] = self._activations[name]
            if any(new.input[2:]):
                return [*tape.nodes, new, *self._bias_apart(node, new)]
        return [*tape.nodes, new]

    def _bias_apart(self, node: Node, new: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Stock onnxruntime would round a bias beside quantised inputs to int32, which can overflow."""
        tape, bias, settings = Tape(self._names, node.name), new.input.pop(), attributes(new)
        if node.op != "Gemm":
            spatial = len(dims(self._model.types[node.proto.input[1]]) or ()) - 2
            bias = tape("Reshape", bias, [-1] + [1] * spatial)
        elif settings.get("beta", 1) != 1:
            bias = tape("Mul", bias, tape("CastLike", settings["beta"], bias))
        new.output[0] = self._names.claim(f"{node.writes[0]}_without_bias")
        tape("Add", new.output[0], bias, gives=node.writes[0])
        return tape.nodes

    def _weight(self, name: str, axis: int) -> str:
        if (name, axis) not in self.weights:
            values = self._model.stored(name).astype(np.float32)
            others = tuple(other for other in range(values.ndim) if other != axis)
            if not np.isfinite(values).all():
                raise OnnxifiError(f"Weight {name!r} holds NaN or infinity, so it has no scale.")
            scale = self._scale(np.abs(values).max(others, keepdims=True, initial=0), name)
            codes = fp8.encode(values / scale.astype(np.float32), self._target)
            self.weights[name, axis] = self._shared(
                "DequantizeLinear", codes, scale.ravel(), axis=axis
            )
        return self.weights[name, axis]
