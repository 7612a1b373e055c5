"""Work that no request waits for."""

from __future__ import annotations

import threading
from collections.abc import Callable

from onnxifi_py.forking import delays_fork, in_forked_child
from onnxifi_py.worker.worker import is_beside

_turn = [threading.Lock()]  # one job at a time in a process, which leaves the cores to requests


@in_forked_child
def _new_lock() -> None:
    _turn[0] = threading.Lock()


class Background:
    """One session's jobs, each in a thread. Those that have not begun at exit never do."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._is_closed, self._lock = False, threading.Lock()

    def start(self, job: Callable[[], None]) -> threading.Thread:
        """Begin the job as soon as it is its turn."""
        # No daemon, since an engine crashes if the interpreter ends under it.
        thread = threading.Thread(target=self._run, args=[job], name="onnxifi", daemon=False)
        thread.start()
        with self._lock:
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        return thread

    def _run(self, job: Callable[[], None]) -> None:
        is_beside.set(True)
        with _turn[0]:
            if not self._is_closed and threading.main_thread().is_alive():
                delays_fork(job)()

    def wait(self) -> None:
        """Until all jobs so far are done."""
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the one that has."""
        self._is_closed = True
        self.wait()
