"""A compiled subgraph, as the core holds it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.errors import DeclinedError, OnnxifiError


class Executable:
    """Call it with arrays, from any thread. It is closed by `close`, or when nothing holds it.

    Args:
        run: What a call does.
        dump: Gives bytes from which its backend can restore it.
        release: Frees what the backend holds for it.
        unguarded: The backend's own function, if `run` shields the caller from that.
    """

    # As a slot, `__call__` is the function itself, and a call costs no frame of ours.
    __slots__ = ("__call__", "__weakref__", "_dump", "_release", "unguarded")
    __call__: Compiled

    def __init__(
        self,
        run: Compiled,
        dump: Callable[[], bytes] | None = None,
        release: Callable[[], object] | None = None,
        unguarded: Compiled | None = None,
    ) -> None:
        self.__call__, self.unguarded, self._dump = run, unguarded or run, dump
        self._release = release and weakref.finalize(self, _release_in, os.getpid(), release)

    def dump(self) -> bytes:
        """Its bytes for the compile cache. Raises DeclinedError if it has none."""
        if self._dump is None:
            raise DeclinedError("it cannot be stored")
        return self._dump()

    def close(self) -> None:
        """Free it now. No call may be under way."""
        self.__call__, self.unguarded, self._dump = _closed, _closed, None
        if self._release:
            self._release()


def _release_in(process: int, release: Callable[[], object]) -> None:
    if os.getpid() == process:  # in a forked child, it is still the parent's
        release()


def _closed(*inputs: Any) -> Sequence[Any]:
    raise OnnxifiError("The session is closed.")
