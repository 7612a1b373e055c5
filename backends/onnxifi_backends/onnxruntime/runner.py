"""Run an onnxruntime session on arrays, store it and load it again. This module loads without onnx."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from onnxifi_backends.onnxruntime.stock import CPU, config_entry, new_options, new_session
from onnxifi_py import DeclinedError

_ALIGNMENT = 64
_HOLDS: dict[str, Callable[[np.ndarray], Any]] = {
    "finite": lambda array: np.isfinite(array).all(),
    "0 or 1": lambda array: not (array >> 1).any(),
}


class Recipe(NamedTuple):
    """All that a session is made from, beside the user's own options."""

    model: bytes  # empty once it has served, if it holds the weights
    files: Mapping[str, np.ndarray]  # the model's external data, which must outlive the session
    entries: Mapping[str, str]  # of its configuration, unless the user has set them
    disabled: Sequence[str]  # optimisers
    guards: Mapping[str, str]  # what the model assumes of some inputs

    def session(self, options: Any, providers: Any = CPU) -> Any:
        """It adds to the options."""
        for key, value in self.entries.items():
            if config_entry(options, key) is None:
                options.add_session_config_entry(key, value)
        if buffers := list(self.files.values()):
            options.add_external_initializers_from_files_in_memory(
                list(self.files), buffers, [buffer.nbytes for buffer in buffers]
            )
        return new_session(self.model, options, providers, disabled_optimizers=self.disabled)


class Runner:
    """A session as a function of positional arrays, also of the types that numpy lacks."""

    def __init__(self, session: Any, recipe: Recipe) -> None:
        self.session, self.recipe = session, recipe
        self._guards = [*recipe.guards.items()]
        self._run = session._sess.run  # `run` less its checks of the feed, which Session has made
        self._inputs = [port.name for port in session.get_inputs()]
        self._outputs = [port.name for port in session.get_outputs()]
        ports = (*session.get_inputs(), *session.get_outputs())
        self._plain = not any(_beyond_numpy(port.type) for port in ports)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        feed = dict(zip(self._inputs, inputs))  # noqa: B905  (strict would cost 0.2 µs)
        for name, rule in self._guards:
            if not _HOLDS[rule](feed[name]):
                raise DeclinedError(f"a value of {name!r} is not {rule}")
        if self._plain:
            outputs: list[Any] = self._run(self._outputs, feed, None)
            return outputs
        values = {name: to_value(array) for name, array in feed.items()}
        return [*map(to_array, self.session.run_with_ort_values(self._outputs, values))]


class Phases:
    """A decoder's two sessions. A run is a step if an input's open second axis has one token."""

    def __init__(self, prompt: Runner, step: Runner) -> None:
        self.runners = prompt, step
        shapes = enumerate(port.shape for port in step.session.get_inputs())
        self._sequences = [n for n, s in shapes if len(s) > 1 and not isinstance(s[1], int)]

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        is_step = any(inputs[position].shape[1] == 1 for position in self._sequences)
        return self.runners[is_step](*inputs)


def dump(compiled: Runner | Phases) -> bytes:
    """Each recipe's model and files, then where they lie as JSON, then the length of that."""
    chunks: list[Any] = []
    index, end = [], 0
    for runner in compiled.runners if isinstance(compiled, Phases) else [compiled]:
        model, files, *settings = runner.recipe
        if not model:
            raise DeclinedError("its model was not kept")
        places = {}
        for name, data in {"": model, **files}.items():
            chunks += data, bytes(-len(data) % _ALIGNMENT)
            places[name], end = (end, end + len(data)), end + len(data) + len(chunks[-1])
        index.append((places, *settings))
    text = json.dumps(index).encode()
    return b"".join([*chunks, text, len(text).to_bytes(4)])


def load(data: memoryview, threads: int) -> Callable[..., Sequence[Any]]:
    """The function that `dump` was given. It goes on using the data."""
    runners, whole = [], np.frombuffer(data, np.uint8)
    for places, *settings in json.loads(bytes(data[-4 - int.from_bytes(data[-4:]) : -4])):
        files = {name: whole[start:end] for name, (start, end) in places.items()}
        recipe = Recipe(files.pop("").tobytes(), files, *settings)
        runners.append(Runner(recipe.session(new_options(threads)), recipe._replace(model=b"")))
    return Phases(*runners) if len(runners) > 1 else runners[0]


def _beyond_numpy(type_text: str) -> bool:
    return any(
        word in type_text for word in ("bfloat", "float8", "float6", "float4", "int4)", "int2)")
    )


def to_value(array: np.ndarray) -> Any:
    """A copy as an OrtValue."""
    import onnx_ir as ir

    tensor = ir.tensor(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), int(tensor.dtype))
    data = tensor.tobytes()
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def to_array(value: Any) -> np.ndarray:
    """A copy of an OrtValue."""
    if not _beyond_numpy(value.data_type()):
        return np.array(value.numpy())
    import onnx

    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return np.array(onnx.numpy_helper.to_array(tensor))
