"""The files of the cache. Each holds some bytes and then their digest."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.atomic import replacing

MAX_BYTES = 4 << 30
_LEAST_BYTES = 4096  # that an entry takes on disk
_DIGEST_BYTES = 16
_OURS = re.compile(r"[0-9a-f]{32}\.(compiled|verdict|step|\d+\.trial)|\.[0-9a-f]{16}\.tmp")
_FRESH = 300  # seconds in which a step is not evicted, since its trial may not have ended


@dataclass(frozen=True)
class Entry:
    """A JSON object in the cache. Without a path, nothing is kept."""

    path: Path | None

    def read(self) -> dict[str, Any]:
        """What was written, or nothing."""
        with contextlib.suppress(Exception):
            return dict(json.loads(bytes(Mapped(self.path).data()))) if self.path else {}
        return {}

    def write(self, **facts: object) -> None:
        """Replace it."""
        with contextlib.suppress(Exception):
            if self.path:
                write(self.path, json.dumps(facts).encode())


class Mapped:
    """An entry in memory, where it outlasts its file. Reading it would cost more than many compiles."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError):
            os.utime(path)

    def data(self) -> memoryview:
        """What was written. Raises if it is damaged."""
        data = memoryview(self._mapping)[:-_DIGEST_BYTES]
        if _digest(self._path, data) != self._mapping[-_DIGEST_BYTES:]:
            raise OnnxifiError(f"{self._path} is damaged.")
        return data

    def release_pages(self) -> None:
        """Those that are read again come back from the file."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def _digest(path: Path, data: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())  # so that no entry can pass for another
    digest.update(data)
    return digest.digest()


def make_private(folder: Path) -> None:
    """Create the folder for this user alone, since entries hold the weights."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def write(path: Path, data: bytes) -> None:
    """Write an entry, and evict those that were used longest ago."""
    make_private(path.parent)
    with replacing(path, durable=False) as file:
        file.write(data)
        file.write(_digest(path, data))
    ours = [(entry.stat(), entry) for entry in path.parent.iterdir() if _OURS.fullmatch(entry.name)]
    room = MAX_BYTES
    for status, entry in sorted(ours, key=lambda item: -item[0].st_mtime_ns):
        room -= max(status.st_size, _LEAST_BYTES)
        if room < 0 and (entry.suffix != ".step" or status.st_mtime < time.time() - _FRESH):
            entry.unlink(missing_ok=True)
