"""Compiled regions on disk. Whatever goes wrong with the cache, the region is just compiled."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from onnxifi_py import __version__
from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.write import replacing

CacheChoice = bool | str | os.PathLike[str]
MAX_BYTES = 4 << 30
_LEAST_BYTES = 4096  # that an entry takes on disk
WORTH_STORING = 0.02  # seconds of compiling
_DIGEST_BYTES = 16


class Cache:
    """An entry is a backend's bytes and then their digest, in a file named for all that they depend on."""

    def __init__(self, choice: CacheChoice, *, stores_all: bool = False) -> None:
        self._stores_all = stores_all
        if choice is True:
            home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
            choice = os.environ.get("ONNXIFI_CACHE", os.path.join(home, "onnxifi"))
        self._folder = Path(choice).absolute() if choice else None

    def compile(self, backend: Handle, subgraph: Subgraph) -> Executable:
        """Restore the subgraph's entry, or else compile it, and store that if it took long."""
        is_small = sum(weight.nbytes for weight in subgraph.weights.values()) <= MAX_BYTES / 4
        if not (path := is_small and self._path(backend, subgraph, ".compiled")):
            return backend.compile(subgraph)
        with contextlib.suppress(Exception):
            return backend.restore(_read(path))
        started = time.perf_counter()
        executable = backend.compile(subgraph)
        if self._stores_all or time.perf_counter() - started >= WORTH_STORING:
            with contextlib.suppress(Exception):
                _write(path, executable.dump())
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


@dataclass(frozen=True)
class Entry:
    """A JSON object in the cache. Without a path, nothing is kept."""

    path: Path | None

    def read(self) -> dict[str, Any]:
        """What was written, or nothing."""
        with contextlib.suppress(Exception):
            return dict(json.loads(bytes(_read(self.path)))) if self.path else {}
        return {}

    def write(self, **facts: object) -> None:
        """Replace it."""
        with contextlib.suppress(Exception):
            if self.path:
                _write(self.path, json.dumps(facts).encode())


NO_CACHE = Cache(False)


def _digest(path: Path, data: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())  # so that no entry can pass for another
    digest.update(data)
    return digest.digest()


def _read(path: Path) -> memoryview:
    stored = np.memmap(path, np.uint8, "c").data  # reading it would cost more than many compiles
    data = stored[:-_DIGEST_BYTES]
    if _digest(path, data) != stored[-_DIGEST_BYTES:].tobytes():
        raise OnnxifiError(f"{path} is damaged.")
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries hold the weights
    with replacing(path, durable=False) as file:
        file.write(data)
        file.write(_digest(path, data))
    ours = (
        *path.parent.glob(f"{'[0-9a-f]' * 32}.compiled"),
        *path.parent.glob(f"{'[0-9a-f]' * 32}.verdict"),
        *path.parent.glob(f".{'[0-9a-f]' * 16}.tmp"),
    )
    entries = sorted(
        ((entry.stat(), entry) for entry in ours), key=lambda item: -item[0].st_mtime_ns
    )
    room = MAX_BYTES
    for status, entry in entries:
        room -= max(status.st_size, _LEAST_BYTES)
        if room < 0:
            entry.unlink(missing_ok=True)
