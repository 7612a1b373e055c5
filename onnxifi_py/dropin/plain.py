"""The session that the user asked onnxruntime for. It can be freed, and made again."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from onnxifi_py.forking import delays_fork, keep_after_fork

Stock = InferenceSession  # which `patch` leaves alone here
Stamps = Mapping[str, list[int]]
PORTABLE = 2  # the first numbers of a stamp, which a copy in another container has too


def stamp(path: str) -> list[int]:
    """What changes when a file is rewritten, replaced or removed."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def are_intact(stamps: Stamps) -> bool:
    """Whether the files are still as they were."""
    return all(stamp(path)[: len(earlier)] == earlier for path, earlier in stamps.items())


class Plain:
    """`source` is an absolute path or the model's bytes, and `arguments` are the rest of the call."""

    def __init__(
        self, session: Any, source: str | bytes, stamps: Stamps, arguments: Mapping[str, Any]
    ) -> None:
        self.source, self.stamps, self.arguments = source, stamps, arguments
        self.backup: Callable[[], bytes] | None = None  # the model, for when its files have changed
        self.is_pinned = False  # something of the user's may refer to the session
        self.session: Any = keep_after_fork(session)
        self.lock = threading.Lock()

    def get(self) -> Any:
        """The session, made again if need be."""
        return self.session or self._again()

    @delays_fork
    def _again(self) -> Any:
        with self.lock:
            if self.session is None:
                source = (
                    self.backup() if self.backup and not are_intact(self.stamps) else self.source
                )
                self.session = keep_after_fork(Stock(source, **self.arguments))
            return self.session

    def pin(self) -> Any:
        """The session, which then stays for good."""
        with self.lock:
            self.is_pinned = True
        return self.get()

    def release(self) -> object:
        """Let go of the session and return it, unless it is pinned."""
        with self.lock:
            if self.is_pinned:
                return None
            session, self.session = self.session, None
            return session
