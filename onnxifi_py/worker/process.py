"""One life of a worker: start it, watch it, and say how it ended."""

from __future__ import annotations

import contextlib
import math
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future

from google.protobuf.internal import api_implementation

from onnxifi_py.errors import OnnxifiError, WorkerError
from onnxifi_py.worker import wire

_KEPT_OUTPUT = 2000  # bytes
_TICK = 0.05  # seconds between looks at the deadlines
_GRACE = 2  # seconds in which it may release its device
_RUN_BY_PATH = """import runpy, sys
if sys.version_info < (3, 8): sys.exit("A worker needs Python 3.8 or later")
runpy.run_path(sys.argv[1], run_name="__main__")"""


def nameless_file() -> int:
    """The descriptor of a file in memory that no kill can leave behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("onnxifi")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Process:
    """It has two channels, each served by a thread of its own. What it prints goes to our stderr.

    Args:
        python: The interpreter, if it is not ours.
        folder: Its working directory.
        shared: A further descriptor that it inherits.
    """

    def __init__(self, python: str | None, folder: str, shared: int) -> None:
        if os.name != "posix":
            raise OnnxifiError("A backend can run in a worker only on Linux and macOS.")
        self.channels: list[wire.Channel] = []
        self.deadlines = [math.inf, math.inf]  # of the call on each channel
        self.is_busy = [False, False]  # whether there is one
        self.has_ended = self.has_hung = False
        self._output, self._owner = b"", os.getpid()
        pipes, theirs = list[int](), list[int]()
        for _ in range(2):
            (requests, ask), (replies, answer) = os.pipe(), os.pipe()
            inputs, outputs = nameless_file(), nameless_file()
            self.channels.append(wire.Channel(replies, ask, outputs, inputs))
            theirs += requests, answer, inputs, outputs
            pipes += requests, answer
        self._descriptors = [each for channel in self.channels for each in channel.descriptors]
        # The kernel kills a worker when the thread that started it ends, so that is the watcher.
        started: Future[subprocess.Popen[bytes]] = Future()
        arguments = python, folder, [*theirs, shared], started
        self._watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self._watcher.start()
        try:
            self._child = started.result()
        except OSError as error:
            self.has_ended = True
            raise OnnxifiError(
                f"{python or 'Python'} cannot be started: {error.strerror}."
            ) from None
        finally:
            for descriptor in pipes:
                os.close(descriptor)

    def __del__(self) -> None:
        """Not sooner, since another thread may still be reading a channel."""
        self.abandon()

    def abandon(self) -> None:
        """Close our ends, which is all that a forked child may do to its parent's worker."""
        self.has_ended = True
        for descriptor in vars(self).pop("_descriptors", ()):
            os.close(descriptor)

    def _watch(
        self,
        python: str | None,
        folder: str,
        inherited: list[int],
        started: Future[subprocess.Popen[bytes]],
    ) -> None:
        try:
            child = subprocess.Popen(
                [
                    python or sys.executable,
                    "-uc",
                    _RUN_BY_PATH,
                    wire.__file__,
                    *map(str, inherited),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=inherited,
                cwd=folder,
                env=_environment(python),
                start_new_session=True,  # so that Ctrl-C is ours, and its children die with it
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(child)
        assert child.stdout
        with child.stdout as output:
            while child.poll() is None:
                if time.monotonic() > min(self.deadlines):
                    self.has_hung = True
                    break
                if self._relay(output.fileno(), _TICK) == b"":
                    time.sleep(0.001)  # it has closed its output, as it does when it ends
            self.has_ended = True
            _kill(child)
            child.wait()
            while self._relay(output.fileno(), 0):
                pass

    def _relay(self, output: int, seconds: float) -> bytes | None:
        waiting = select.poll()
        waiting.register(output)
        if not waiting.poll(1000 * seconds):
            return None
        data = os.read(output, 1 << 16)
        self._output = (self._output + data)[-_KEPT_OUTPUT:]
        with contextlib.suppress(OSError):
            os.write(2, data)
        return data

    def stop(self, *, at_once: bool = False) -> None:
        """End it, and wait until it is gone."""
        if os.getpid() != self._owner:
            return
        if not (self.has_ended or at_once or self.is_busy[0]):  # then it would not notice
            self.has_ended = True
            with open(os.devnull, "wb") as nowhere:  # which ends the pipe, and keeps the number
                os.dup2(nowhere.fileno(), self.channels[0].descriptors[1], inheritable=False)
            self._join(_GRACE)
        self.has_ended = True
        if self._child.returncode is None:
            _kill(self._child)
        self._join(_GRACE)

    def _join(self, seconds: float) -> None:
        if threading.current_thread() is not self._watcher:  # the collector may run anywhere
            self._watcher.join(seconds)

    def death(self, allowed: float) -> WorkerError:
        """How it ended, once a call that was allowed so many seconds has found it gone."""
        self._join(_GRACE)
        self.stop(at_once=True)
        code = self._child.returncode or 0
        if self.has_hung:
            what = f"no answer in {allowed:.3g} s, so the worker was killed"
        elif code < 0:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            what = f"the worker died of {name} ({signal.strsignal(-code)})"
        else:
            what = f"the worker ended with exit status {code}"
        output = self._output.decode(errors="replace")
        last = " ".join(re.sub(r"(?s).*\n(?=\w+Error\b)", "", output, count=1).split())[-240:]
        return WorkerError(f"{what}. Its last output: {last}" if last else what, self.has_hung)


def _environment(python: str | None) -> dict[str, str]:
    """Another Python gets none of our paths. Importing onnxruntime-extensions asks later processes
    for a protobuf in pure Python, though this one has the quick one."""
    ours = ["PYTHONHOME", "PYTHONPATH"] if python else []
    if api_implementation.Type() != "python":
        ours.append("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION")
    return {name: value for name, value in os.environ.items() if name not in ours}


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
