"""A backend in a process of its own, so that a crash or a hang costs one case."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from onnxifi_py.backend.discovery import Spec, handle_of
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.measure.kit.outcome import CRASHED, HUNG, Finding

_STARTING = 60  # seconds that imports may take, beside the timeout


class Claimed(NamedTuple):
    name: str
    ops: frozenset[str]
    patterns: list[str]
    is_reduced_precision: bool
    opset: tuple[int, int] | None


def _serve(pipe: Any, pickled: bytes) -> None:
    os.dup2(2, 1)  # what a backend prints must not spoil the report
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    warnings.simplefilter("ignore")
    try:
        backend = handle_of(pickle.loads(pickled))
        ops, patterns = backend.supported_ops(), backend.patterns()
        pipe.send(Claimed(backend.name, ops, patterns, backend.is_reduced_precision, backend.opset))
    except Exception as error:
        pipe.send(gist(error))
        return
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(backend, *arguments))


class Worker:
    def __init__(self, spec: Spec, timeout: float) -> None:
        try:
            self._pickled = pickle.dumps(spec)
        except Exception as error:
            raise OnnxifiError(
                f"The backend cannot be sent to another process: {gist(error)}. Define its class "
                "at the top of a module, and give its spec, such as 'module:Class'."
            ) from None
        self._timeout = timeout
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # the engines' threads do not survive a fork
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._pickled))
        self._process.start()
        theirs.close()
        self._started = False

    def claims(self) -> Claimed:
        """Waits until the backend has started."""
        answer = self._receive(_STARTING + self._timeout)
        if isinstance(answer, str):
            raise OnnxifiError(answer)
        if not isinstance(answer, Claimed):
            unguarded = self._process.exitcode == 1  # as multiprocessing ends when a script reruns
            hint = " In a script, call check_backend under `if __name__ == '__main__':`."
            raise OnnxifiError(
                f"The backend did not start: {answer[1]}.{hint if unguarded else ''}"
            )
        self._started = True
        return answer

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """`function(backend, *arguments)`, or a Finding if the process dies or hangs in it."""
        if not self.alive:
            self.close()
            self._start()
        if not self._started:
            self.claims()
        self._pipe.send((function, arguments))
        return self._receive(self._timeout)

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def _receive(self, seconds: float) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(seconds)
        code = self._process.exitcode
        self.close()
        if code is None:
            return Finding(HUNG, f"no answer in {seconds:g} s")
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Finding(CRASHED, f"the process died ({cause})")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
