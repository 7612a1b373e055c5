"""A handle whose plugin lives in a Ray actor."""

from __future__ import annotations

import io
import os
import pickle
import secrets
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.isolated import Host, WorkerHandle
from onnxifi_py.model.weights import Computed, Span, Weight, stamp_of
from onnxifi_py.worker.actor import ActorWorker, inbox
from onnxifi_py.worker.worker import Remote, by_value

MEMORY = "ray"  # all actors share the object store
_keys: weakref.WeakKeyDictionary[Weight, str] = weakref.WeakKeyDictionary()


class RemoteHandle(WorkerHandle):
    """`make` gives the ordinary handle, and is called in the actor. `resources` are Ray's options."""

    worker: ActorWorker

    def __init__(self, make: Callable[[], Handle], resources: Mapping[str, Any]) -> None:
        self.resources = resources
        super().__init__(make)
        self.memory, self.wants_worker = MEMORY, True

    def _new_worker(self, start_timeout: float | None) -> ActorWorker:
        return ActorWorker(by_value(partial(_Host, self.make)), self.resources)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteHandle, (self.make, self.resources)

    def adopt(self, tensor: Any) -> Any:
        """A caller's tensor travels from the host."""
        return np.from_dlpack(tensor, device="cpu")

    def keep(self, function: Callable[..., Any], *arguments: Any) -> tuple[Remote, Executable]:
        """Leave `function(handle, *arguments)` in the actor, for as long as the Executable is open."""
        remote = self.worker.keep("make", lambda: [self._pickled(function, *arguments)])
        self._executables.add(executable := Executable(remote, None, remote.close))
        return remote, executable

    def _pickled(self, *values: Any) -> bytes:
        _Pickler(data := io.BytesIO(), self.worker).dump(values)
        return data.getvalue()


class _Pickler(pickle.Pickler):
    """A weight goes by name: the place in its file, and a key by which the actor can ask for it."""

    def __init__(self, file: io.BytesIO, worker: ActorWorker) -> None:
        super().__init__(file)
        self._offered = worker.offered

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Weight or isinstance(value.source, Computed):
            return NotImplemented
        key = _keys.setdefault(value, secrets.token_hex(8))
        self._offered[key] = value
        span = value.source if isinstance(value.source, Span) else value.origin
        return _weight, (value.dtype, value.shape, value.nbytes, key, span)


# The rest runs in the actor.


def _weight(dtype: Any, shape: Any, size: int, key: str, span: Span | None) -> Weight:
    if shared := span and _seen_from_here(span):
        return Weight(dtype, shape, shared)
    data = inbox().view(key)
    return Weight(dtype, shape, Computed(partial(_late, key), size) if data is None else data)


def _seen_from_here(span: Span) -> Span | None:
    """Another machine has other numbers for the same file, so its size and its time must do."""
    try:
        stamp = stamp_of(os.stat(span.path))
    except OSError:
        return None
    is_same = stamp[1:3] == span.stamp[1:3] and os.access(span.path, os.R_OK)
    return Span(Path(span.path), stamp, span.offset, span.length) if is_same else None


def _late(key: str) -> np.ndarray:
    """Most questions read no weight. One that does is asked again, once the weights have come."""
    if (data := inbox().view(key)) is None:
        inbox().needed.add(key)
        raise LookupError("a weight has yet to come")
    return np.frombuffer(data, np.uint8)


class _Host(Host):
    def _whole(self, data: bytes) -> Any:
        values = pickle.loads(data)
        if inbox().absent:
            inbox().needed |= inbox().absent
            raise LookupError("the weights have yet to come")
        return values

    def compile(self, data: bytes) -> Any:
        return self._handle.compile(*self._whole(data))

    def make(self, data: bytes) -> Any:
        function, *arguments = self._whole(data)
        return function(self._made, *arguments)

    def ask(self, kept: Any, method: str) -> Any:
        return getattr(kept, method)()
