"""Values that stay on a provider's device from one run to the next."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxifi_backends.onnxruntime.runner import Runner, to_array, to_value
from onnxifi_py import DeviceTensor, on_host


@dataclass(frozen=True)
class _Held:
    """An OrtValue, and the runner whose allocator it needs."""

    value: Any
    owner: Runner | None

    def __deepcopy__(self, _: object) -> _Held:
        return self  # no run writes to its inputs

    def __dlpack__(self, **options: Any) -> Any:
        return self.value.__dlpack__(stream=options.get("stream"))

    def __dlpack_device__(self) -> Any:
        return self.value.__dlpack_device__()


def _download(held: _Held) -> np.ndarray:
    return to_array(held.value)


def _wrapped(value: Any, owner: Runner | None) -> DeviceTensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    return DeviceTensor(_Held(value, owner), dtype, tuple(value.shape()), _download)


def adopt(tensor: Any) -> DeviceTensor:
    """Any DLPack tensor. A session copies it if it lies on another device."""
    if isinstance(tensor, DeviceTensor) and isinstance(tensor.value, _Held):
        return tensor
    return _wrapped(ort.OrtValue.from_dlpack(tensor), None)


class Bound:
    """Runs through a binding, where a DeviceTensor comes in or one of the `resident` outputs goes out."""

    def __init__(self, runner: Runner, device: tuple[str, int], resident: Collection[str]) -> None:
        self._runner, self._device = runner, device
        self._inputs = [port.name for port in runner.session.get_inputs()]
        self._outputs = runner.session.get_outputs()
        self._resident = {p.name for p in self._outputs if p.name in resident and _fits(p.type)}
        self._can_bind = all(_fits(p.type) for p in (*runner.session.get_inputs(), *self._outputs))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        has_use = self._resident or any(type(value) is DeviceTensor for value in inputs)
        if not (has_use and self._can_bind):
            return self._runner(*map(on_host, inputs))
        binding, values = self._runner.session.io_binding(), [*map(self._value, inputs)]
        for name, value in zip(self._inputs, values, strict=True):
            binding.bind_ortvalue_input(name, value)
        for port in self._outputs:
            binding.bind_output(port.name, *(self._device if port.name in self._resident else ()))
        self._runner.session.run_with_iobinding(binding)
        return [
            _wrapped(value, self._runner) if port.name in self._resident else to_array(value)
            for port, value in zip(self._outputs, binding.get_outputs(), strict=True)
        ]

    def _value(self, given: Any) -> Any:
        if type(given) is not DeviceTensor:
            return to_value(given)
        # A WebGPU buffer serves only the session that made it.
        is_foreign = self._device[0] == "webgpu" and given.value.owner is not self._runner
        return to_value(on_host(given)) if is_foreign else given.value.value


def _fits(type_text: str) -> bool:
    return type_text.startswith("tensor(") and "string" not in type_text
