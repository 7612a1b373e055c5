"""Call into a worker, and start it again after each death."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from onnxifi_py.errors import DeclinedError, OnnxifiError, WorkerError, gist
from onnxifi_py.forking import in_forked_child
from onnxifi_py.worker import wire
from onnxifi_py.worker.process import Process, nameless_file

# Set by a thread whose calls nobody waits for. They take the second channel, and hold up no other.
is_beside: ContextVar[bool] = ContextVar("is_beside", default=False)
_ERRORS = (WorkerError, DeclinedError, OnnxifiError)  # which keep their kind on the way back
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


class Worker:
    """A root object in another process. Calls take turns, and are safe from any thread.

    A call raises WorkerError if the process dies or hangs in it. The next call starts another.

    Args:
        recipe: The path of a module, or a pickled function that makes the root.
        python: The interpreter, if it is not ours.
        timeout: The seconds that one call may take.
        start_timeout: Likewise for starting.
    """

    def __init__(
        self,
        recipe: str | bytes,
        python: str | None = None,
        timeout: float | None = None,
        start_timeout: float | None = None,
    ) -> None:
        self.timeout, self._start_timeout = timeout or math.inf, start_timeout or math.inf
        self.deadline = math.inf  # on time.monotonic(), after which every call fails
        self.gives_up = False  # whether its first death is final
        self.death: str | None = None  # the latest
        self._recipe, self._python = recipe, python
        self._folder, self._paths = os.getcwd(), [] if python else [*sys.path, os.getcwd()]
        self._numbers = itertools.count(1)
        self._remotes: weakref.WeakSet[Remote] = weakref.WeakSet()
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self._turns, self._starting = (threading.RLock(), threading.RLock()), threading.Lock()
        self.storing = threading.Lock()  # held by whoever adds to the store
        self._forget_process()

    def _forget_process(self) -> None:
        self._process: Process | None = None
        self._deadly = 0  # the id of the kept function in which it last died
        self._stop: Callable[[], object] = lambda: None
        self._dropped: deque[int] = deque()
        self.store = wire.Arena(nameless_file())  # for data that outlasts a call, and a death
        self.stored: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        weakref.finalize(self.store, os.close, self.store.descriptor)

    @property
    def is_running(self) -> bool:
        """Whether it has a process now."""
        return self._process is not None and not self._process.has_ended

    def call(self, function: str | Remote | None, *arguments: Any) -> Any:
        """The result of a function of the root, or of a kept one."""
        lane, death = is_beside.get(), self.death
        with self._turns[lane]:
            if self.death is not death and self._deadly == id(function):
                raise DeclinedError(
                    self.death
                )  # while this call waited. The other caller sees to it
            process = self._process
            if process is None or process.has_ended:
                process = self._start(lane)
            try:
                return self._send(process, lane, function, arguments)
            except WorkerError:
                if lane or not process.is_busy[True]:
                    self._deadly = id(function) if type(function) is Remote else 0
                    raise
            return self._send(
                self._start(lane), lane, function, arguments
            )  # the other may be to blame

    def keep(self, function: str, arguments: Callable[[], Sequence[Any]]) -> Remote:
        """Call a function of the root, and leave the result there. After a death it is made anew."""
        remote = Remote(self, next(self._numbers), function, arguments)
        self.call(None, remote)
        self._remotes.add(remote)
        return remote

    def drop(self, number: int) -> None:
        """Have a kept object closed with the next call. It takes no lock, so a finaliser may call it."""
        self._dropped.append(number)

    def rest(self) -> None:
        """End the process if it keeps no function that is still open."""
        if any(remote.is_open for remote in [*self._remotes]):
            if self.is_running:
                with contextlib.suppress(WorkerError):
                    self.call(None)
            return
        with self._turns[0], self._turns[1], self._starting:
            self._stop()
            self._forget_process()

    def kill(self) -> None:
        """End the process now, from any thread, and start no other. A call under way fails."""
        self.gives_up, self.death = True, self.death or "the worker was stopped"
        if process := self._process:
            process.stop(at_once=True)

    def _start(self, lane: bool) -> Process:
        with self._starting:
            if self._process is None or self._process.has_ended:
                if self.gives_up and self.death:
                    raise WorkerError(self.death)
                self._stop()
                process = self._new_process()
                self._stop = weakref.finalize(self, process.stop)
                request = "start", (self._paths, self._recipe), 0
                try:
                    self._exchange(process, lane, *request, self._start_timeout)
                except BaseException:
                    self._stop()
                    raise
                self._process = process
                if self.gives_up and self.death:  # it was killed meanwhile
                    process.stop(at_once=True)
            return self._process

    def _new_process(self) -> Process:
        return Process(self._python, self._folder, self.store.descriptor)

    def _send(
        self, process: Process, lane: bool, function: Any, arguments: Sequence[Any], keep: int = 0
    ) -> Any:
        if type(function) is Remote:  # whose arguments are only data
            if function.home is not process:
                self._make(process, lane, function)
            function = function.number
        else:
            for each in arguments:
                if type(each) is Remote and each.home is not process:
                    self._make(process, lane, each)
        return self._exchange(process, lane, function, arguments, keep, self.timeout)

    def _make(self, process: Process, lane: bool, remote: Remote) -> None:
        self._send(process, lane, remote.function, remote.arguments(), remote.number)
        remote.home = process

    def _exchange(
        self, process: Process, lane: bool, target: Any, arguments: Any, keep: int, seconds: float
    ) -> Any:
        channel, dropped = process.channels[lane], []
        while self._dropped and not lane:
            dropped.append(self._dropped.popleft())
        request = pickle.dumps((target, channel.pack(arguments), keep, dropped), wire.PROTOCOL)
        now = time.monotonic()
        process.deadlines[lane] = deadline = min(now + seconds, self.deadline)
        process.is_busy[lane] = True
        try:
            channel.send(request)
            reply = channel.receive()
        except (EOFError, BrokenPipeError):
            error = process.death(deadline - now)
            self.death = str(error)
            raise error from None
        except BaseException:  # as on Ctrl-C. The next call would get this one's reply
            process.stop(at_once=True)
            raise
        process.deadlines[lane] = math.inf
        process.is_busy[lane] = False
        kinds, result = pickle.loads(reply)
        if kinds is None:
            return channel.unpack(result, {}, True)
        raise raised(kinds, result)


def raised(kinds: Sequence[str], message: str) -> Exception:
    """An error from a worker, by the names of its classes. That may have a worker of its own."""
    return next((kind for kind in _ERRORS if kind.__name__ in kinds), RuntimeError)(message)


class Remote(wire.Kept):
    """An object that a worker keeps. It can be called, or passed to a call."""

    def __init__(
        self, worker: Worker, number: int, function: str, arguments: Callable[[], Sequence[Any]]
    ) -> None:
        self.number, self.function, self.arguments = number, function, arguments
        self.home: Process | None = None  # in which it was last made
        self._worker = worker
        self.close = weakref.finalize(self, worker.drop, number)

    @property
    def is_open(self) -> bool:
        """Whether it has yet to be closed."""
        return self.close.alive

    def __call__(self, *arguments: Any) -> Any:
        return self._worker.call(self, *arguments)


def by_value(thing: object) -> bytes:
    """Unlike pickle, it takes a class that the program's main script or a function defines."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception as error:
        raise OnnxifiError(
            f"The backend or score cannot be sent to another process: {gist(error)}. Define its class "
            "at the top of a module, and give its spec, such as 'module:Class'."
        ) from None


@in_forked_child
def _leave_the_parents_workers() -> None:
    """The child starts its own when it needs them."""
    for worker in _workers:
        if worker._process:
            worker._process.abandon()
        worker._reset()
