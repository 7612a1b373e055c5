"""A handle whose plugin lives in a worker."""

from __future__ import annotations

import io
import pickle
import warnings
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any

from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.backend.settings import Settings
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning, WorkerError, gist
from onnxifi_py.model.inference import Types
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.view import View
from onnxifi_py.model.weights import Weight
from onnxifi_py.rewrite.rule import Rewrite
from onnxifi_py.worker.wire import Arena
from onnxifi_py.worker.worker import Remote, Worker, by_value

_FACTS = """answers context_sources name opset options precision saturates settings shapes takes_idle_regions
    wants_worker widens_float16""".split()
_MOST_DEATHS = 3  # over one batch of questions, after which the rest count as refused
_WORTH_SHARING = 1 << 16  # bytes


class WorkerHandle(Handle):
    """`make` gives the ordinary handle, and is called in the worker. Values cross on the host."""

    def __init__(
        self,
        make: Callable[[], Handle],
        python: str | None = None,
        start_timeout: float | None = None,
    ) -> None:
        self.make, self.python = make, python
        self.memory, self.reentrant = None, True
        self.worker = self._new_worker(start_timeout)
        self._executables = weakref.WeakSet()
        self._views: weakref.WeakKeyDictionary[View, Remote] = weakref.WeakKeyDictionary()
        try:
            facts, self._ops, self._patterns, notes = self.worker.call("facts")
        except RuntimeError as error:
            hint = (
                " That Python needs onnxifi-py, unless the backend has an engine's half."
                if python
                else ""
            )
            raise OnnxifiError(
                f"The backend did not start: {gist(error).rstrip('.')}.{hint}"
            ) from None
        vars(self).update(facts)
        self.worker.timeout = self.settings.timeout or self.worker.timeout
        for note in notes:
            warnings.warn(note, OnnxifiWarning, stacklevel=2)

    def _new_worker(self, start_timeout: float | None) -> Worker:
        return Worker(by_value(partial(Host, self.make)), self.python, None, start_timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerHandle, (self.make, self.python)

    def another(self) -> WorkerHandle:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _executables=weakref.WeakSet())
        return twin

    def close(self) -> None:
        """Also ends the worker, unless it holds another session's executables."""
        for executable in [*self._executables]:
            executable.close()
        self._views.clear()
        self.worker.rest()

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(handle, *arguments)`, computed in the worker."""
        return pickle.loads(self.worker.call("apply", self._pickled(function, *arguments)))

    def _pickled(self, *values: Any) -> bytes:
        with self.worker.storing:
            _Pickler(data := io.BytesIO(), self.worker).dump(values)
        return data.getvalue()

    def supported_ops(self) -> frozenset[str]:
        return frozenset(self._ops)

    def patterns(self) -> list[str]:
        return [*self._patterns]

    def rewrites(self) -> list[Rewrite]:
        return list(pickle.loads(self._must_survive(_rewrites, "rewrites")))

    def describe(self) -> dict[str, str]:
        return dict(self._must_survive(Handle.describe, "describe"))

    def _must_survive(self, function: Callable[[Handle], Any], hook: str) -> Any:
        try:
            return self.apply(function)
        except WorkerError as error:
            raise OnnxifiError(f"{hook}() of backend {self.name!r} failed: {error}.") from None

    def ask_about_nodes(self, view: View, names: Sequence[str]) -> dict[str, Refusal]:
        def ask(some: Sequence[str]) -> Any:
            if view not in self._views:
                pickled = partial(self._pickled, copy(view))  # a copy, or the key would never die
                self._views[view] = self.worker.keep("load", lambda: [pickled()])
            return self.worker.call("ask_about_nodes", self._views[view], {*some})

        return _despite_deaths(ask, names)

    def ask_about_values(self, types: Types) -> dict[str, Refusal]:
        def ask(some: Sequence[str]) -> Any:
            return self.apply(Handle.ask_about_values, {name: types[name] for name in some})

        return _despite_deaths(ask, [*types]) if types else {}

    def ask_about_region(self, subgraph: Subgraph) -> dict[str, Refusal]:
        return _despite_deaths(lambda _: self.apply(Handle.ask_about_region, subgraph), [""])

    def compile(self, subgraph: Subgraph) -> Executable:
        return self._kept("compile", lambda: [self._pickled(subgraph)])

    def restore(self, data: memoryview) -> Executable:
        return self._kept("restore", lambda: [bytes(data)])

    def precompile(self, subgraph: Subgraph) -> dict[str, bytes]:
        return dict(self.apply(Handle.precompile, subgraph))

    def fingerprint(self) -> str | None:
        found: str | None = self.apply(Handle.fingerprint)
        return found

    def _kept(self, function: str, arguments: Callable[[], Sequence[Any]]) -> Executable:
        call, remote = self.worker.call, self.worker.keep(function, arguments)
        executable = Executable(partial(call, remote), partial(call, "dump", remote), remote.close)
        self._executables.add(executable)
        return executable


def _despite_deaths(
    ask: Callable[[Sequence[str]], dict[str, Refusal]], names: Sequence[str]
) -> dict[str, Refusal]:
    """Ask about all at once. If that kills the worker, ask about each, and refuse the deadly ones."""
    refused: dict[str, Refusal] = {}
    pending, deaths = [names], 0
    while pending:
        try:
            refused |= ask(some := pending.pop())
        except WorkerError as error:
            if len(some) > 1:
                pending = [[name] for name in reversed(some)]
                continue
            if (deaths := deaths + 1) == _MOST_DEATHS:
                some, pending = [*some, *(name for (name,) in pending)], []
            refused |= dict.fromkeys(some, Refusal(f"failed when asked: {error}", Code.FAILED))
    return refused


class _Pickler(pickle.Pickler):
    """A weight that has no file goes into the worker's store once, and is mapped from there."""

    def __init__(self, file: io.BytesIO, worker: Worker) -> None:
        super().__init__(file)
        self._store, self._offsets = worker.store, worker.stored

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Weight or value.nbytes < _WORTH_SHARING or value.is_on_disk:
            return NotImplemented
        if not isinstance(value.source, bytes | memoryview):
            return NotImplemented
        if value not in self._offsets:
            self._offsets[value] = self._store.reserve(value.nbytes)
            self._store.view(self._offsets[value], value.nbytes)[:] = value.source
        place = self._store.descriptor, self._offsets[value], value.nbytes
        return _mapped_weight, (value.dtype, value.shape, *place)


# The rest runs in the worker.


_arena = cache(Arena)


def _mapped_weight(dtype: Any, shape: Any, descriptor: int, offset: int, size: int) -> Weight:
    return Weight(dtype, shape, _arena(descriptor).view(offset, size).toreadonly())


def _rewrites(handle: Handle) -> bytes:
    return by_value(handle.rewrites())


class Host:
    """The root of a worker: what a WorkerHandle calls."""

    def __init__(self, make: Callable[[], Handle]) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", OnnxifiWarning)
            self._made = made = make()
        # It is where it wanted to be, so that a Session made here starts no further worker.
        self._handle = Handle(made.plugin, made.profile, None, Settings(isolate=False))
        self._notes = [str(each.message) for each in caught if each.category is OnnxifiWarning]

    def facts(self) -> Any:
        handle = self._made
        facts = {name: getattr(handle, name) for name in _FACTS}
        return facts, handle.supported_ops(), handle.patterns(), self._notes

    def apply(self, data: bytes) -> bytes:
        function, *arguments = pickle.loads(data)
        return pickle.dumps(function(self._handle, *arguments))

    def load(self, data: bytes) -> Any:
        return pickle.loads(data)[0]

    def ask_about_nodes(self, view: View, names: set[str]) -> dict[str, Refusal]:
        return self._handle.ask_about_nodes(view, sorted(names))

    def compile(self, data: bytes) -> Executable:
        return self._handle.compile(self.load(data))

    def restore(self, data: bytes) -> Executable:
        return self._handle.restore(memoryview(bytearray(data)))

    def dump(self, executable: Executable) -> bytes:
        return executable.dump()
