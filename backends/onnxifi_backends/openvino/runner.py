"""Run a compiled OpenVINO model on the caller's own memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from onnxifi_backends.openvino.convert import TYPES

_NUMPY = {engine.get_type_name(): dtype.numpy() for dtype, engine in TYPES.items()}
_LOWEST, _HIGHEST = np.int64(-(2**31)), np.int64(2**31 - 1)


class Runner:
    def __init__(self, compiled: Any, positions: Sequence[int], guarded: bool) -> None:
        self._compiled = compiled
        self._guarded = guarded
        self._idle = [compiled.create_infer_request()]  # one more for each thread that overlaps
        self._inputs = [
            (index, position, port.get_element_type(), port.get_element_type() == ov.Type.i64)
            for index, (position, port) in enumerate(zip(positions, compiled.inputs, strict=True))
        ]
        self._count = len(compiled.outputs)
        self._fixed, self._varying = [], []
        for index, port in enumerate(compiled.outputs):
            kind = port.get_element_type()
            dtype = _NUMPY[kind.get_type_name()]
            if port.get_partial_shape().is_static:
                self._fixed.append((index, tuple(port.shape), dtype, port.shape, kind))
            else:
                self._varying.append((index, dtype))

    def __call__(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        tensors = []  # the request does not keep their memory alive
        for index, position, kind, is_wide in self._inputs:
            array = inputs[position]
            if is_wide:  # it would drop the upper half; what is larger is an index, and may be clipped
                array = np.minimum(np.maximum(array, _LOWEST), _HIGHEST)
            tensors.append(ov.Tensor(np.ravel(array).view(np.uint8), ov.Shape(array.shape), kind))
            request.set_input_tensor(index, tensors[-1])
        outputs: list[Any] = [None] * self._count
        for index, shape, dtype, engine_shape, kind in self._fixed:
            outputs[index] = np.empty(shape, dtype)
            request.set_output_tensor(index, ov.Tensor(outputs[index].ravel().view(np.uint8), engine_shape, kind))
        request.infer(share_outputs=True)
        for index, dtype in self._varying:  # the request reuses these buffers
            outputs[index] = request.get_output_tensor(index).data.view(dtype).copy()
        self._idle.append(request)
        if self._guarded and not outputs.pop():
            raise IndexError("an index is out of range")
        return outputs
