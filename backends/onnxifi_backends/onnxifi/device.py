"""The handles of one backend of an ONNXIFI library, each released when nothing needs it."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

import numpy as np

from onnxifi_backends.onnxifi import abi
from onnxifi_py import DeclinedError, OnnxifiError

Arrays = Mapping[str, np.ndarray]


class _Owner:
    """Makes every call from one thread, which the interface demands unless a backend says otherwise.

    An executor would not do: those stop before the handles are released at exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="onnxifi", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            del job, future  # or they would keep a graph alive

    def __call__[T](self, job: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread:  # the collector may run anywhere
            return job()
        if not self._thread.is_alive():
            raise DeclinedError("the library was loaded before this process was forked")
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future.result()

    def finish(self, job: Callable[[], object]) -> None:
        """Release something, except in a forked child, where it is the parent's."""
        if self._thread.is_alive():
            self(job)

    def stop(self) -> None:
        self._jobs.put(None)


class Device:
    """`all` holds the information on each of the library's backends, and `information` on this one."""

    def __init__(self, path: str, index: int) -> None:
        self._library, self._own = abi.load(path), _Owner()
        self._handles = contextlib.ExitStack()
        self._handles.callback(self._own.stop)
        weakref.finalize(self, self._own.finish, self._handles.close)
        self._own(partial(self._open, path, index))

    def _open(self, path: str, index: int) -> None:
        library, count = self._library, c_size_t(0)
        library.onnxGetBackendIDs(None, byref(count))
        ids = (c_void_p * count.value)()
        while library.onnxGetBackendIDs(ids, byref(count)) == abi.FALLBACK and count.value > len(
            ids
        ):
            ids = (c_void_p * count.value)()  # a device was plugged in meanwhile
        for each in ids[: count.value]:
            self._handles.callback(library.onnxReleaseBackendID, each)
        self.all = [self._information(each) for each in ids[: count.value]]
        if not 0 <= index < len(self.all):
            offered = "; ".join(f"{n}: {found['name']}" for n, found in enumerate(self.all))
            raise OnnxifiError(f"{path} has no backend {index}. It offers {offered or 'none'}.")
        self._id, self.information, self._backend = ids[index], self.all[index], c_void_p()
        library.onnxInitBackend(self._id, None, byref(self._backend))
        self._handles.callback(library.onnxReleaseBackend, self._backend)

    def _information(self, backend_id: int | None) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, kind in abi.TEXTS.items():
            size = c_size_t(0)
            self._library.onnxGetBackendInfo(backend_id, kind, None, byref(size))
            text = ctypes.create_string_buffer(size.value + 1)
            self._library.onnxGetBackendInfo(backend_id, kind, text, byref(size))
            found[key] = text.value.decode(errors="replace")
        for key, kind in abi.NUMBERS.items():
            number = c_uint64()
            self._library.onnxGetBackendInfo(backend_id, kind, byref(number), byref(c_size_t(8)))
            found[key] = number.value
        return found

    def check(self, model: bytes) -> None:
        """Raises StatusError unless the backend takes the model."""
        self._own(partial(self._library.onnxGetBackendCompatibility, self._id, len(model), model))

    def graph(self, model: bytes, weights: Arrays) -> Callable[[Arrays, Arrays], None]:
        """A function that runs the model on some arrays and fills others."""
        handle = c_void_p()
        # A library may keep the pointers that it is given: those to the inputs and outputs until
        # they are set again, and the others until the graph is released.
        lent: dict[str, Any] = {"model": model, "weights": (weights, abi.descriptors(weights))}
        arguments = self._backend, None, len(model), model, *lent["weights"][1], byref(handle)
        self._own(partial(self._library.onnxInitGraph, *arguments))

        def run(inputs: Arrays, outputs: Arrays) -> None:
            self._own(partial(self._run, handle, inputs, outputs, lent))

        weakref.finalize(run, self._release, handle, lent)  # which keeps the backend until then
        return run

    def _release(self, graph: c_void_p, lent: dict[str, Any]) -> None:
        self._own.finish(partial(self._library.onnxReleaseGraph, graph))

    def _run(self, graph: c_void_p, inputs: Arrays, outputs: Arrays, lent: dict[str, Any]) -> None:
        library, ready = self._library, c_void_p()
        ports = *abi.descriptors(inputs), *abi.descriptors(outputs)
        lent["offered"] = inputs, outputs, ports
        library.onnxSetGraphIO(graph, *ports)
        lent["ports"] = lent.pop("offered")
        with contextlib.ExitStack() as events:
            library.onnxInitEvent(self._backend, byref(ready))
            events.callback(library.onnxReleaseEvent, ready)
            library.onnxSignalEvent(ready)  # first, since a synchronous library waits for it
            before, after = abi.MemoryFence(abi.FENCE_TAG, 0, ready), abi.MemoryFence(abi.FENCE_TAG)
            library.onnxRunGraph(graph, byref(before), byref(after))
            events.callback(library.onnxReleaseEvent, after.event)
            library.onnxWaitEvent(after.event)
