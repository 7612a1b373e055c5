"""Bound the runs that are under way at once, and make some in threads of their own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from onnxifi_py.errors import OnnxifiError


class Flights:
    """A run that waits for its place has computed nothing yet, and so holds no memory."""

    def __init__(self, most: int) -> None:
        if not isinstance(most, int) or most < 1:
            raise OnnxifiError(f"max_in_flight must be a whole number from 1 on, not {most!r}.")
        self._places = threading.Semaphore(most)
        self._own = threading.local()  # whether this thread has a place
        self._threads: set[threading.Thread] = set()

    def bounded(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """The function, whose calls wait for a place."""

        def call(*inputs: Any) -> Any:
            if getattr(self._own, "has_place", False):
                return run(*inputs)
            with self._places:
                return run(*inputs)

        return call

    def start(self, job: Callable[[], None]) -> None:
        """Wait for a place, and do the job in a new thread. A job that starts another gives up its own."""
        self._leave()
        self._places.acquire()
        thread = threading.Thread(target=self._fly, args=[job], name="onnxifi run", daemon=False)
        self._threads.add(thread)
        try:
            thread.start()
        except BaseException:
            self._threads.discard(thread)
            self._places.release()
            raise

    def _fly(self, job: Callable[[], None]) -> None:
        self._own.has_place = True
        try:
            job()
        finally:
            self._leave()
            self._threads.discard(threading.current_thread())

    def _leave(self) -> None:
        if getattr(self._own, "has_place", False):
            self._own.has_place = False
            self._places.release()

    def wait(self) -> None:
        """Until all jobs are done, with those that they start. A job waits for none, or two could for each other."""
        while threading.current_thread() not in (threads := self._threads.copy()) and threads:
            for thread in threads:
                with contextlib.suppress(RuntimeError):  # it is about to start
                    thread.join()
                    self._threads.discard(thread)  # which it has not done itself if we were forked
