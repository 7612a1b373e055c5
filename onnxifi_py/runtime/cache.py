"""Compiled regions on disk. Whatever goes wrong with the cache, the region is just compiled."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import xxhash

from onnxifi_py import __version__
from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.cache_folder import CacheChoice, cache_folder
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.runtime import store
from onnxifi_py.runtime.store import Entry

WORTH_STORING = 0.02  # seconds of compiling


class Cache:
    """An entry is a backend's bytes, in a file named for all that they depend on."""

    def __init__(self, choice: CacheChoice, *, stores_all: bool = False) -> None:
        self._folder, self._stores_all = cache_folder(choice), stores_all

    @property
    def is_on(self) -> bool:
        """Whether anything is kept."""
        return self._folder is not None

    def compile(self, backend: Handle, subgraph: Subgraph) -> Executable:
        """Restore the subgraph's entry, or else compile it, and store that if it took long."""
        is_small = sum(weight.nbytes for weight in subgraph.weights.values()) <= store.MAX_BYTES / 4
        if not (path := is_small and self._path(backend, subgraph, ".compiled")):
            return backend.compile(subgraph)
        with contextlib.suppress(Exception):
            return backend.restore(store.Mapped(path).data())
        started = time.perf_counter()
        executable = backend.compile(subgraph)
        if self._stores_all or time.perf_counter() - started >= WORTH_STORING:
            with contextlib.suppress(Exception):
                store.write(path, executable.dump())
        return executable

    def verdict(self, backend: Handle, subgraph: Subgraph, *criteria: object) -> Entry:
        """The place for what a check by these criteria finds of the subgraph."""
        return Entry(self._path(backend, subgraph, ".verdict", *criteria))

    def _path(self, backend: Handle, subgraph: Subgraph, suffix: str, *more: object) -> Path | None:
        """Where the entry belongs, if the region can have one."""
        with contextlib.suppress(Exception):
            if self._folder and (fingerprint := backend.fingerprint()) is not None:
                settings = (
                    subgraph.threads,
                    sorted(subgraph.resident),
                    sorted(subgraph.rounded_later),
                )
                key = xxhash.xxh3_128(repr((__version__, fingerprint, settings, more)).encode())
                key.update(subgraph.digest)
                return self._folder / f"{key.hexdigest()}{suffix}"
        return None


NO_CACHE = Cache(False)
