"""A Ray actor as a worker. Large data reaches it through the object store, once it asks for that."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

from onnxifi_py.errors import OnnxifiError, WorkerError, gist
from onnxifi_py.worker import cluster, wire
from onnxifi_py.worker.worker import Remote, Worker, raised

_SCHEDULING = 10  # seconds that an actor may wait for resources that others hold
_STARTING = 120  # and for any other cause


class Bulk(Protocol):
    """Data that an actor may ask for."""

    @property
    def nbytes(self) -> int: ...
    def chunks(self) -> Iterator[bytes | memoryview]: ...


class _Number(NamedTuple):
    """Stands for an object that the actor keeps."""

    number: int


class Life:
    """One actor, which Ray does not restart. It serves where a Worker has a Process."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.ray = ray = cluster.joined()
        if problem := cluster.why_no_node(ray, options):
            raise OnnxifiError(problem)
        self.has_ended, self.is_busy, self._owner = False, [False, False], os.getpid()
        self.actor = _actor_class().options(scheduling_strategy="SPREAD", **options).remote()
        ready, started = self.actor.ping.remote(), time.monotonic()
        while not ray.wait([ready], timeout=1)[0]:
            waited = time.monotonic() - started
            problem = cluster.why_no_node(ray, options, free=waited > _SCHEDULING)
            if problem or waited > _STARTING:
                self.stop()
                raise OnnxifiError(
                    problem or f"Ray has not started an actor in {_STARTING} s. See 'ray status'."
                )

    def get(self, reference: Any) -> Any:
        """A result. Raises WorkerError if the actor is gone."""
        try:
            return self.ray.get(reference)
        except self.ray.exceptions.RayError as error:
            self.stop()
            raise WorkerError(f"its Ray actor died: {gist(error)}") from None

    def stop(self, *, at_once: bool = True) -> None:
        """End it, and free its resources."""
        self.has_ended = True
        if os.getpid() == self._owner and self.ray.is_initialized():
            with contextlib.suppress(Exception):  # the cluster may be gone
                self.ray.kill(self.actor)

    def abandon(self) -> None:
        """As a forked child must."""
        self.has_ended = True


class ActorWorker(Worker):
    """`offered` is the bulk data that calls may refer to, by a key."""

    def __init__(self, recipe: bytes, options: Mapping[str, Any]) -> None:
        super().__init__(recipe)
        self._options = options
        self.offered: weakref.WeakValueDictionary[str, Bulk] = weakref.WeakValueDictionary()

    def _new_process(self) -> Any:
        return Life(self._options)

    def _exchange(
        self, process: Any, lane: bool, target: Any, arguments: Any, keep: int, seconds: float
    ) -> Any:
        given = [_Number(each.number) if type(each) is Remote else each for each in arguments]
        while True:
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            kinds, result, wanted = process.get(
                process.actor.call.remote(target, given, keep, dropped)
            )
            if not wanted:
                if kinds is None:
                    return result
                raise raised(kinds, result)
            for key in wanted:
                data, offset = self.offered[key], 0
                for chunk in data.chunks():  # one at a time, which keeps our memory flat
                    process.get(
                        process.actor.receive.remote(key, data.nbytes, offset, bytes(chunk))
                    )
                    offset += len(chunk)

    def submit(self, function: Remote, results: int, arguments: Sequence[Any]) -> list[Any]:
        """References to the results of a kept function. Arguments that are references go straight there."""
        process: Any = self._process
        if process is None or process.has_ended or function.home is not process:
            self.call(None, function)
            process = function.home
        run = process.actor.run if results == 1 else process.actor.run.options(num_returns=results)
        references = run.remote(function.number, *arguments)
        return [references] if results == 1 else references

    def check(self) -> None:
        """Find out whether the actor lives, so that the next call starts another if not."""
        process: Any = self._process
        with contextlib.suppress(WorkerError):
            if process and not process.has_ended:
                process.get(process.actor.ping.remote())


@cache
def _actor_class() -> Any:
    return cluster.joined().remote(Actor)


# The rest runs in the actor.


class Inbox:
    """The bulk data that has come, in a nameless file on the node's disk."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[int, int]] = {}
        self.absent: set[str] = set()  # what the present call refers to, and has not come
        self.needed: set[str] = set()  # what it cannot do without
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.arena = wire.Arena(self._file.fileno())

    def view(self, key: str) -> memoryview | None:
        """The data, if it has come."""
        if key in self.places:
            return self.arena.view(*self.places[key]).toreadonly()
        self.absent.add(key)
        return None


inbox = cache(Inbox)


class Actor:
    """As a worker's server: a root object, and others that it keeps by number."""

    def __init__(self) -> None:
        self._root: Any = self
        self._kept: dict[int, Any] = {}
        self._arriving = 0

    def start(self, paths: Sequence[str], recipe: bytes) -> None:
        """The caller's own modules are found where the machines share its folders."""
        sys.path += [path for path in paths if path not in sys.path]
        self._root = pickle.loads(recipe)()

    def ping(self) -> None:
        """Return."""

    def receive(self, key: str, size: int, offset: int, chunk: bytes) -> None:
        """Take one part of some bulk data."""
        box = inbox()
        if not offset:
            self._arriving = box.arena.reserve(size)
        os.pwrite(box.arena.descriptor, chunk, self._arriving + offset)
        if offset + len(chunk) == size:
            box.places[key] = self._arriving, size

    def call(self, target: Any, arguments: Sequence[Any], keep: int, dropped: Sequence[int]) -> Any:
        """The kinds of its error, its result or message, and the keys that it needs first."""
        for number in dropped:
            if close := getattr(self._kept.pop(number, None), "close", None):
                close()
        box, kinds, result = inbox(), None, None
        box.absent, box.needed = set(), set()
        try:
            if target is not None:
                function = (
                    self._kept[target] if type(target) is int else getattr(self._root, target)
                )
                result = function(
                    *(self._kept[a.number] if type(a) is _Number else a for a in arguments)
                )
        except Exception as error:
            kinds, result = [kind.__name__ for kind in type(error).__mro__], gist(error)
        if box.needed:
            return None, None, sorted(box.needed | box.absent)
        if keep and not kinds:
            self._kept[keep], result = result, None
        return kinds, result, []

    def run(self, number: int, *inputs: Any) -> Any:
        """Call a kept function."""
        results = self._kept[number](*inputs)
        return results[0] if len(results) == 1 else results
