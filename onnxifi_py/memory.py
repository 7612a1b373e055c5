"""What the operating system says of memory, and what it can be given back."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from pathlib import Path

# A container's limit, its account, and the entry of that which cannot be reclaimed.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def return_free_memory() -> None:
    """glibc would keep what has been freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available_bytes() -> float:
    """On this machine, and in this container. Only Linux tells."""
    found, root = [math.inf], Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, KeyError):
        found.append(1024 * _table(Path("/proc/meminfo"))["MemAvailable:"])
    for limit, account, used in _CGROUPS:
        with contextlib.suppress(OSError, KeyError, ValueError):  # the limit may be "max"
            found.append(int((root / limit).read_text()) - _table(root / account)[used])
    return min(found)


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}
