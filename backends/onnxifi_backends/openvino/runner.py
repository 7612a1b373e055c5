"""Run a compiled OpenVINO model on the caller's own memory. This module loads without onnx."""

from __future__ import annotations

import io
import json
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import openvino as ov

from onnxifi_backends.openvino.engine import cause, core, with_threads
from onnxifi_py import DeclinedError, keep_after_fork

_BEYOND_NUMPY = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "i4": "int4",
    "u4": "uint4",
}
_LOWEST, _HIGHEST = np.array(-(2**31)), np.array(2**31 - 1)


def _numpy_type(kind: Any) -> Any:
    """Importing ml_dtypes holds up every thread for a third of a second, so that waits for a need."""
    if (name := _BEYOND_NUMPY.get(kind.get_type_name())) is None:
        return np.dtype(kind.to_dtype())
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def _as_float32(array: np.ndarray) -> np.ndarray:
    return array.ravel()


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _clipped(array: np.ndarray) -> np.ndarray:
    """OpenVINO would drop the upper half. What is that large is an index, and may be clipped."""
    return _as_bytes(np.minimum(np.maximum(array.ravel(), _LOWEST), _HIGHEST))


def _packed(array: np.ndarray) -> np.ndarray:
    import onnx_ir as ir

    return np.frombuffer(ir.tensor(array).tobytes(), np.uint8)


def _layout(kind: Any) -> Callable[[np.ndarray], np.ndarray]:
    """What gives an array's memory, contiguous, in a form that the engine takes for this type."""
    if kind.bitwidth < 8:
        return _packed
    return {"f32": _as_float32, "i64": _clipped}.get(kind.get_type_name(), _as_bytes)


def compile_model(model: Any, device: str, settings: object) -> tuple[Any, list[int | None]]:
    """Also, for each output that its optimiser finds to be just an input, which one.

    The engine would write that to an earlier run's input, so it gives a dummy in its place.
    """
    compiled = core().compile_model(model, device, settings)
    places = {port.get_node().get_friendly_name(): n for n, port in enumerate(compiled.inputs)}
    graph = compiled.get_runtime_model()
    sources = {
        result.get_friendly_name(): places[source.get_friendly_name()]
        for result in graph.get_results()
        if (source := result.input_value(0).get_node()).get_type_name() == "Parameter"
    }
    passed_on = [sources.get(port.get_node().get_friendly_name()) for port in compiled.outputs]
    if not sources:
        return compiled, passed_on
    for result, source in zip(model.get_results(), passed_on, strict=True):
        if source is not None:
            dummy = ov.op.Constant(result.get_element_type(), ov.Shape([1]), [0])
            result.input(0).replace_source_output(dummy.output(0))
    model.validate_nodes_and_infer_types()
    return core().compile_model(model, device, settings), passed_on


class Ports(NamedTuple):
    """What a Runner must know beside the compiled model. It is stored with that."""

    positions: list[int]  # of each of the engine's inputs among the region's
    passed_on: list[int | None]  # for each output that is just one of the engine's inputs, which
    limits: list[tuple[float, str]]  # of each figure in the output after the region's, and why
    exportable: bool
    threads: int


class Runner:
    """One inference request. It declines a run whose checks fail."""

    def __init__(self, compiled: Any, ports: Ports, memory: object) -> None:
        self.compiled = compiled
        keep_after_fork(self)
        self.ports = ports
        self._memory = memory  # that the engine's constants point into
        self._count = len(compiled.outputs) - 1 - bool(ports.limits)  # of the region's outputs
        self._request = compiled.create_infer_request()
        self._figures, self._receipt = (
            np.zeros(len(ports.limits), np.float32),
            np.zeros(1, np.float32),
        )
        extras = [buffer for buffer in (self._figures, self._receipt) if buffer.size]
        for index, buffer in enumerate(extras, self._count):
            self._request.set_output_tensor(index, ov.Tensor(buffer, shared_memory=True))
        kinds = [port.get_element_type() for port in compiled.inputs]
        self._inputs = [
            (index, position, kind, _layout(kind))
            for index, (position, kind) in enumerate(zip(ports.positions, kinds, strict=True))
        ]
        self._fixed, self._varying, self._copied = [], [], []
        for index, port in enumerate(compiled.outputs[: self._count]):
            kind = port.get_element_type()
            dtype = _numpy_type(kind)
            if (source := ports.passed_on[index]) is not None:
                self._copied.append((index, ports.positions[source], dtype))
            elif port.get_partial_shape().is_static:
                layout = _as_float32 if dtype == np.float32 else _as_bytes
                self._fixed.append((index, tuple(port.shape), dtype, layout, port.shape, kind))
            else:
                self._varying.append((index, dtype))

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        request, receipt = self._request, self._receipt
        tensors = []  # the request does not keep their memory alive
        for index, position, kind, layout in self._inputs:
            if not (array := inputs[position]).size:
                raise DeclinedError("an empty tensor can crash it")
            tensors.append(tensor := ov.Tensor(layout(array), ov.Shape(array.shape), kind))
            try:
                request.set_input_tensor(index, tensor)
            except RuntimeError as error:  # which spoils nothing
                raise ValueError(cause(error)) from None
        outputs: list[Any] = [None] * self._count
        for index, shape, dtype, layout, engine_shape, kind in self._fixed:
            outputs[index] = array = np.empty(shape, dtype)
            request.set_output_tensor(index, ov.Tensor(layout(array), engine_shape, kind))
        receipt[0] = 0
        request.infer(share_outputs=True)
        if not receipt[0]:  # the outputs would be those of an earlier run
            raise RuntimeError("the run ended early, and gave no error")
        for index, dtype in self._varying:  # the request reuses these buffers
            outputs[index] = request.get_output_tensor(index).data.view(dtype).copy()
        for index, position, dtype in self._copied:
            outputs[index] = np.array(inputs[position], dtype, order="C")
        for (limit, reason), figure in zip(self.ports.limits, self._figures.tolist()):  # noqa: B905
            if not figure <= limit:  # nor is NaN
                raise DeclinedError(reason)
        return outputs


class Renewing:
    """A run fails on shapes that do not fit, and leaves them in the model. A new one takes its place.

    Runs take turns, as they would inside the engine, so that none uses a model that is spoilt.
    """

    def __init__(self, build: Callable[[], Runner]) -> None:
        self._build = build
        # Whoever has just had a turn must pass the gate, where the others wait. Or one could starve.
        self._gate, self._turn = threading.Lock(), threading.Lock()
        self._is_spoilt = False
        self.runner = build()

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        with self._gate:
            self._turn.acquire()
        try:
            if self._is_spoilt:
                self.runner, self._is_spoilt = self._build(), False
            try:
                return self.runner(*inputs)
            except RuntimeError as error:
                self._is_spoilt = True
                raise DeclinedError(f"it fails on these inputs: {cause(error)}") from error
        finally:
            self._turn.release()


def dump(runner: Runner, device: str, config: object) -> bytes:
    """The exported model, then its Ports and settings as JSON, then the length of those."""
    if not runner.ports.exportable:
        raise DeclinedError("an exported LSTM, GRU or RNN forgets which axis is time")
    stream = runner.compiled.export_model()
    stream.seek(0, io.SEEK_END)
    text = json.dumps([runner.ports, device, config]).encode()
    stream.write(text + len(text).to_bytes(4))
    return bytes(stream.getvalue())


def load(data: memoryview, threads: int | None = None) -> Renewing:
    """The function that `dump` was given, by default on as many threads as it had."""
    end = -4 - int.from_bytes(data[-4:])
    blob = ov.Tensor(np.frombuffer(data[:end], np.uint8), shared_memory=True)
    listed, device, config = json.loads(bytes(data[end:-4]))
    ports = Ports(*listed)
    settings = with_threads(device, config, ports.threads if threads is None else threads)
    imported = partial(core().import_model, blob, device, settings)
    return Renewing(lambda: Runner(imported(), ports, blob))
