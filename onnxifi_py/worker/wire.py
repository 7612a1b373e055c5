"""The messages between a process and its worker, and the worker's main loop.

A worker runs this file by its path, perhaps in an environment that has nothing of ours. So it
imports only numpy, of any version, and it runs on Python 3.8.
"""

from __future__ import annotations

import ctypes
import importlib.util
import mmap
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

PROTOCOL = 4
_IN_MESSAGE = 4096  # bytes; a larger array goes through shared memory
_ALIGNMENT = 64
_PLAIN, _ARRAY, _OBJECTS, _LIST, _KEPT = range(5)
_PR_SET_PDEATHSIG = 1


class Kept:
    """Stands for an object that the worker keeps."""

    number: int


class Arena:
    """A file that two processes map. It only grows."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.used = descriptor, 0
        self._mapping: Any = b""

    def reserve(self, size: int) -> int:
        """The offset of so many bytes after those that are used."""
        offset, self.used = self.used, self.used + size + -size % _ALIGNMENT
        if self.used > len(self._mapping) and self.used > os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, 2 * self.used)
        return offset

    def view(self, offset: int, size: int) -> memoryview:
        """These bytes of it, without a copy."""
        if offset + size > len(self._mapping):
            self._mapping = mmap.mmap(self.descriptor, 0)
        return memoryview(self._mapping)[offset : offset + size]


class Channel:
    """One end of two pipes, each with an arena that holds the arrays of its latest message."""

    def __init__(self, reads: int, writes: int, incoming: int, outgoing: int) -> None:
        self.descriptors = reads, writes, incoming, outgoing
        self._reads, self._writes = reads, writes
        self._incoming, self._outgoing = Arena(incoming), Arena(outgoing)

    def send(self, data: bytes) -> None:
        """Send one message."""
        data = len(data).to_bytes(8, "little") + data
        sent = os.write(self._writes, data)
        while sent < len(data):
            sent += os.write(self._writes, memoryview(data)[sent:])

    def receive(self) -> bytes:
        """Wait for one message. Raises EOFError if the other end is gone."""
        data = os.read(self._reads, 1 << 15)
        missing = int.from_bytes(data[:8], "little") + 8 - len(data)
        if not missing:
            return data[8:]
        parts = [data[8:]]
        while missing and data:
            parts.append(data := os.read(self._reads, min(missing, 1 << 20)))
            missing -= len(data)
        if missing:
            raise EOFError
        return b"".join(parts)

    def pack(self, values: Any) -> Any:
        """A value for the next message. numpy's own pickles would not load in an older numpy."""
        self._outgoing.used = 0
        return self._packed(values)

    def _packed(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            dtype = value.dtype
            if dtype.kind == "O":
                return _OBJECTS, value.shape, value.ravel().tolist()
            name = dtype.name if dtype.isbuiltin == 2 else dtype.str  # as for bfloat16
            if value.nbytes <= _IN_MESSAGE:
                return _ARRAY, value.shape, name, value.tobytes()
            place = self._outgoing.reserve(value.nbytes), value.nbytes
            np.ndarray(value.shape, dtype, self._outgoing.view(*place))[...] = value
            return _ARRAY, value.shape, name, place
        if type(value) is list or type(value) is tuple:
            return _LIST, [*map(self._packed, value)]
        if isinstance(value, Kept):
            return _KEPT, value.number
        return _PLAIN, value

    def unpack(self, packed: Any, kept: Mapping[int, Any], copy: bool) -> Any:
        """Without `copy`, arrays last only until the next message. Tuples come as lists."""
        kind = packed[0]
        if kind == _ARRAY:
            _, shape, name, data = packed
            if type(data) is bytes:
                return np.ndarray(shape, name, bytearray(data))
            array: Any = np.ndarray(shape, name, self._incoming.view(*data))
            return array.copy() if copy else array
        if kind == _LIST:
            return [self.unpack(item, kept, copy) for item in packed[1]]
        if kind == _OBJECTS:
            return np.array(packed[2], object).reshape(packed[1])
        return kept[packed[1]] if kind == _KEPT else packed[1]


class _Server:
    """A request names a function of the root or a kept object, and may ask to keep the result."""

    def __init__(self) -> None:
        self.kept: dict[int, Any] = {}
        self._root: Any = self
        self._copies = True

    def start(self, paths: Sequence[str], recipe: bytes | str) -> None:
        """The root is the module in a file, or else what a pickled function makes."""
        sys.path[:] = paths or sys.path
        if isinstance(recipe, bytes):
            self._root, self._copies = pickle.loads(recipe)(), False
            return
        spec: Any = importlib.util.spec_from_file_location("__engine__", recipe)
        self._root = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._root)

    def serve(self, channel: Channel) -> None:
        while True:
            try:
                request = channel.receive()
            except EOFError:
                return
            try:
                reply = pickle.dumps((None, self._answer(channel, request)), PROTOCOL)
            except SystemExit as stop:
                print(f"sys.exit({stop.code!r})", flush=True)
                os._exit(stop.code if isinstance(stop.code, int) else 1)
            except Exception as error:
                kinds = [kind.__name__ for kind in type(error).__mro__]
                reply = pickle.dumps((kinds, self._in_words(error, kinds)), PROTOCOL)
            channel.send(reply)

    def _in_words(self, error: Exception, kinds: Sequence[str]) -> str:
        """A slip in an engine's half comes with its kind and its line."""
        file = getattr(self._root, "__file__", None)
        lines = [
            at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file
        ]
        if not file or kinds[0] in ("DeclinedError", "OnnxifiError", "RuntimeError"):
            return str(error) or kinds[0]
        where = f", line {lines[-1]}" if lines else ""
        return f"{kinds[0]} in {os.path.basename(file)}{where}: {error}"

    def _answer(self, channel: Channel, request: bytes) -> Any:
        target, packed, keep, dropped = pickle.loads(request)
        if dropped:
            self.drop(dropped)
        if target is None:
            return channel.pack(None)
        function = self.kept[target] if type(target) is int else getattr(self._root, target)
        result = function(*channel.unpack(packed, self.kept, self._copies))
        if keep:
            self.kept[keep], result = result, None
        return channel.pack(result)

    def drop(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if close := getattr(self.kept.pop(number, None), "close", None):
                close()


def _end_with_parent() -> None:
    """The kernel's signal ends even a process that hangs with the GIL. Only Linux has it."""
    parent = os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _main(descriptors: list[int]) -> None:
    _end_with_parent()  # if that is gone already, its pipes have ended too
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    server, first, second = _Server(), Channel(*descriptors[:4]), Channel(*descriptors[4:8])
    threading.Thread(target=server.serve, args=[second], daemon=True).start()
    server.serve(first)
    server.drop([*server.kept])


if __name__ == "__main__":
    _main([*map(int, sys.argv[2:])])
