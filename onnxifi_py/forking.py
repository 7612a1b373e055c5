"""Make `os.fork` safe. A child has only the thread that forked, and a copy of every lock."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from threading import get_ident

_PATIENCE = 60  # seconds that a fork waits for other threads, one of which may have hung
_SETTLING = 1  # seconds that it then waits for the engines' own threads
_inside: list[int] = []  # a thread for each call that is under way
_forking: list[int] = []
_threaded: weakref.WeakSet[object] = weakref.WeakSet()


def delays_fork[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A fork waits for other threads' calls of the function, so that it copies no lock that is held.

    Calls take no lock themselves: each list operation is atomic.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        _inside.append(thread := get_ident())
        try:
            while _forking and _inside.count(thread) == 1 and thread not in _forking:
                _inside.remove(thread)
                time.sleep(0.001)
                _inside.append(thread)
            return function(*arguments, **keywords)
        finally:
            _inside.remove(thread)

    return call


def keep_after_fork[T](owner: T) -> T:
    """Never free this object in a forked child, where it would wait for threads that are not there."""
    _threaded.add(owner)
    return owner


def in_forked_child(function: Callable[[], None]) -> Callable[[], None]:
    """Have each forked child call the function first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def _wait_for_calls() -> None:
    _forking.append(get_ident())
    deadline = time.monotonic() + _PATIENCE
    while not set(_forking).issuperset(_inside) and time.monotonic() < deadline:
        time.sleep(0.001)
    deadline = time.monotonic() + _SETTLING
    while _threaded and _engine_threads_are_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _engine_threads_are_busy() -> bool:
    """They go on spinning after a run, and take locks as they go to sleep. Only Linux tells."""
    ours = {str(thread.native_id) for thread in threading.enumerate()}
    for task in (task for task in Path("/proc/self/task").glob("*") if task.name not in ours):
        with contextlib.suppress(OSError):  # it has ended
            if (task / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R":
                return True
    return False


@in_forked_child
def _start_afresh() -> None:
    _forking.clear()
    _inside[:] = [thread for thread in _inside if thread == get_ident()]
    for owner in _threaded:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a list would be cleared at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_calls, after_in_parent=lambda: _forking.remove(get_ident())
    )
