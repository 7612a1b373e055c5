"""The kit's use of a worker, in which a crash or a hang costs one case."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from onnxifi_py.backend.discovery import Spec, handle_of, in_worker
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.errors import WorkerError
from onnxifi_py.measure.kit.outcome import CRASHED, HUNG, Finding

_STARTING = 60  # seconds that imports may take, beside the timeout


def start(spec: Spec, timeout: float) -> WorkerHandle:
    """The backend in a worker of its own, whatever its spec says."""
    handle = handle_of(spec, distrust=_STARTING + timeout)
    if isinstance(spec, WorkerHandle):
        handle = WorkerHandle(spec.make, spec.python, _STARTING + timeout)
    isolated = in_worker(handle, _STARTING + timeout)
    isolated.worker.timeout = isolated.settings.timeout or timeout
    return isolated


def attempted(backend: WorkerHandle, function: Callable[..., Any], *arguments: object) -> Any:
    """`function(handle, *arguments)`, or a Finding if the worker dies or hangs in it."""
    try:
        return backend.apply(_quietly, function, *arguments)
    except WorkerError as error:
        return Finding(HUNG if error.has_hung else CRASHED, str(error))


def _quietly(backend: Handle, function: Callable[..., Any], *arguments: object) -> Any:
    warnings.simplefilter("ignore")
    return function(backend, *arguments)
