"""OpenVINO in this process: its core, its threads, and what this processor computes exactly."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from onnxifi_py import in_forked_child, keep_after_fork

# No stream: the caller's own thread compiles and computes.
_CALLERS_THREAD: dict[str, object] = {"NUM_STREAMS": 0}
_forked = False


@cache
def core() -> Any:
    """This process's one Core."""
    return keep_after_fork(ov.Core())


@in_forked_child
def _note_fork() -> None:
    global _forked
    _forked = _forked or bool(core.cache_info().currsize)


def with_threads(device: str, config: dict[str, object], limit: int) -> dict[str, object]:
    """A device's configuration, with the `thread_settings` if it is the processor."""
    return config | (thread_settings(limit) if device == "CPU" else {})


def thread_settings(limit: int) -> dict[str, object]:
    """The processor's settings for at most so many threads, or for all if that is 0.

    A stream of one thread swallows a run's error, and leaves the last run's outputs in place. After
    a fork, the engine would hand a compile to threads that only the parent has.
    """
    return _CALLERS_THREAD if _forked else _with_stream_if_safe(limit)


@cache
def _with_stream_if_safe(limit: int) -> dict[str, object]:
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": limit} if limit else {}
    x = ops.parameter([1], np.float32)
    probe = core().compile_model(
        ov.Model([x], [x]), "CPU", settings | {"ENABLE_CPU_PINNING": False}
    )
    return settings if probe.get_property("INFERENCE_NUM_THREADS") > 1 else _CALLERS_THREAD


@cache
def has_exact_integer_kernels() -> bool:
    """Without VNNI, pairs of uint8 x int8 products are added in 16 bits, and saturate."""
    x = ops.parameter([1, 64, 1, 1], np.float32)
    low, high = (np.array(end, np.float32) for end in (0, 255))
    codes = ops.fake_quantize(x, low, high, low, high, 256)
    stored = ops.convert(ops.constant(np.full((16, 64, 1, 1), 127, np.int8)), "f32")
    weights = ops.multiply(stored, np.array(0.5, np.float32))
    model = ov.Model([ops.convolution(codes, weights, [1, 1], [0, 0], [0, 0], [1, 1])], [x])
    compiled = core().compile_model(
        model, "CPU", _CALLERS_THREAD | {"INFERENCE_PRECISION_HINT": "f32"}
    )
    return bool(np.all(compiled(np.full(x.shape, 255, np.float32))[0] == 32 * 255 * 127))


def cause(error: Exception) -> str:
    """The engine's message, without source locations and dumps of nodes."""
    noise = "Exception from|Check '|While validating|FrontEnd API|Summary:|To facilitate|http"
    noise += "|Model wasn't|-- Conv"
    lines = [line.strip() for line in str(error).splitlines()]
    kept = [line for line in lines if line and not re.match(noise, line)]
    return re.sub(r" Operation name: .*", "", (kept or [str(error)])[-1])[:200]
