"""Run an onnxruntime session on arrays, also of the types that it does not take from numpy."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort


class Runner:
    """A session as a function of positional arrays."""

    def __init__(self, session: Any, keep_alive: object, graph: onnx.GraphProto) -> None:
        self._session = session
        self._run = session._sess.run  # `run` less its checks of the feed, which Session has made
        self._keep_alive = keep_alive
        self._inputs = [value.name for value in graph.input]
        self._outputs = [value.name for value in graph.output]
        ports = (*session.get_inputs(), *session.get_outputs())
        self._plain = not any(_beyond_numpy(port.type) for port in ports)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feed = dict(zip(self._inputs, inputs))  # noqa: B905  (strict would cost 0.2 µs)
        if self._plain:
            outputs: list[Any] = self._run(self._outputs, feed, None)
            return outputs
        values = {name: _to_value(array) for name, array in feed.items()}
        return [*map(_to_array, self._session.run_with_ort_values(self._outputs, values))]


def _beyond_numpy(type_text: str) -> bool:
    return any(
        word in type_text for word in ("bfloat", "float8", "float6", "float4", "int4)", "int2)")
    )


def _to_value(array: np.ndarray) -> Any:
    tensor = ir.tensor(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), int(tensor.dtype))
    data = tensor.tobytes()
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _to_array(value: Any) -> np.ndarray:
    if not _beyond_numpy(value.data_type()):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return np.array(onnx.numpy_helper.to_array(tensor))
