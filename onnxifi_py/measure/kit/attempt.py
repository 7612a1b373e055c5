"""Try one case on a backend, with none of the protection that Session would give."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.outputs import why_not_outputs
from onnxifi_py.errors import DeclinedError, gist
from onnxifi_py.measure.kit.cases import Case, Results, altered, on_the_fallback
from onnxifi_py.measure.kit.outcome import (
    CRASHED,
    DECLINED,
    NEVER_COMPUTED,
    NO_COMPILE,
    RIGHT,
    WRONG,
    Finding,
)
from onnxifi_py.model.ops import is_random
from onnxifi_py.model.sizes import why_not_tensor
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.transform import transform
from onnxifi_py.runtime.checks.difference import error
from onnxifi_py.runtime.feeds import Feed

_THREADS, _CALLS = 4, 40
_MOST_SECONDS = 3  # for those calls, or an emulator would seem to hang


class _FoundError(Exception):
    """A status and its detail."""


def attempt(backend: Handle, case: Case, tolerance: float) -> Finding:
    """Whether the backend takes the case, and if so whether it gets it right."""
    try:
        part = transform(case.model, backend, strict=True)
    except Exception as failure:
        return Finding(CRASHED, gist(failure))
    if part.refusals or len(part.regions) != 1:
        return Finding(DECLINED, next((str(reasons[0]) for reasons in part.refusals.values()), ""))
    subgraph = part.regions[0].subgraph(part.source)
    trial = _Attempt(backend, subgraph, case, 1e-14 if case.exact else tolerance)
    try:
        return Finding(RIGHT, trial.run())
    except _FoundError as found:
        if found.args[0] == NEVER_COMPUTED and any(
            map(_is_special, case.feeds[trial.turn].values())
        ):
            return Finding(DECLINED, found.args[1])
        return Finding(found.args[0], found.args[1], trial.turn)


class _Attempt:
    def __init__(self, backend: Handle, subgraph: Subgraph, case: Case, tolerance: float) -> None:
        self._backend, self._subgraph, self._case = backend, subgraph, case
        self._tolerance = tolerance
        self.turn = 0
        self._forms: dict[object, Executable] = {}
        self._random = any(map(is_random, subgraph.members))

    def _inputs(self, feed: Feed) -> list[Any]:
        return [deepcopy(feed[name]) for name in self._subgraph.inputs]

    def _compiled(self, inputs: Sequence[Any]) -> Executable:
        subgraph = self._subgraph
        fixed = self._backend.shapes == "fixed" and subgraph.has_open_shapes
        shapes = tuple(value.shape for value in inputs) if fixed else None
        if shapes not in self._forms:
            try:
                run = self._backend.compile(subgraph.fixed(shapes) if fixed else subgraph)
            except Exception as failure:
                raise _FoundError(NO_COMPILE, _with_kind(failure)) from None
            self._forms[shapes] = run
        return self._forms[shapes]

    def _call(self, run: Callable[..., Any], inputs: Sequence[Any], when: str = "") -> Any:
        try:
            return run(*inputs)
        except DeclinedError as reason:
            raise _FoundError(NEVER_COMPUTED, gist(reason)) from None
        except Exception as failure:
            raise _FoundError(CRASHED, when + _with_kind(failure)) from None

    def run(self) -> str:
        case, remark = self._case, ""
        for number, (feed, expected) in enumerate(zip(case.feeds, case.expected, strict=True)):
            self.turn = number
            run = self._compiled(inputs := self._inputs(feed)).unguarded
            try:
                outputs = self._call(run, inputs)
                self._compare(outputs, expected)
            except _FoundError as found:
                if found.args[0] == NEVER_COMPUTED:
                    raise
                # No user is worse off where the fallback departs from the test in the same way.
                if (theirs := on_the_fallback(case.model, [feed])) is None:
                    if found.args[0] == CRASHED:
                        raise _FoundError(DECLINED, "onnxruntime cannot run it either") from None
                    raise
                if found.args[0] == CRASHED or any(self._differences(outputs, theirs[0])):
                    raise
                expected, remark = theirs[0], "as on onnxruntime, though not as the test expects"
            self._check_sharing(run, feed, inputs, outputs)
            if self._backend.reentrant and not number:
                when = "on read-only, non-contiguous inputs: "
                self._compare(self._call(run, [*map(_strided, inputs)], when), expected, when)
        if case.threads and not remark:
            self._check_cache()
            self._check_threads()
        return remark

    def _compare(self, outputs: Any, expected: Results, when: str = "") -> None:
        for difference in self._differences(outputs, expected):
            raise _FoundError(WRONG, when + difference)

    def _differences(self, outputs: Any, expected: Results) -> Iterator[str]:
        names = self._subgraph.outputs
        if problem := why_not_outputs(outputs, len(names)):
            yield problem
        else:
            for name, result in zip(names, outputs, strict=True):
                if problem := self._difference(result, expected[name]):
                    swapped = (
                        n
                        for n, theirs in zip(names, outputs, strict=True)
                        if not (
                            self._difference(result, expected[n])
                            or self._difference(theirs, expected[name])
                        )
                    )
                    other = next(swapped, None) if not self.turn else None
                    yield f"output {name!r} " + (f"is {other!r}: wrong order" if other else problem)

    def _difference(self, result: Any, wanted: Any) -> str | None:
        tolerance = self._tolerance
        if isinstance(wanted, np.ndarray):
            arrays = np.ndarray if self._backend.reentrant else np.ndarray | np.generic
            if problem := why_not_tensor(result, wanted.dtype, wanted.shape, arrays):
                return problem
            if wanted.dtype.name in ("float16", "bfloat16"):
                tolerance = max(tolerance, 1e-2)
        distance = 0 if self._random else error(result, wanted)
        return f"has wrong values (error {distance:.1e})" if distance > tolerance else None

    def _check_sharing(
        self, run: Compiled, feed: Feed, inputs: Sequence[Any], outputs: Any
    ) -> None:
        if error(list(inputs), self._inputs(feed)):
            raise _FoundError(WRONG, "it changed its input")
        arrays = [[v for v in side if isinstance(v, np.ndarray)] for side in (inputs, outputs)]
        if self._backend.reentrant and any(
            np.shares_memory(a, b) for a in arrays[0] for b in arrays[1]
        ):
            raise _FoundError(
                WRONG, "an output shares memory with an input, though it is reentrant"
            )
        before = deepcopy(arrays[1])
        with contextlib.suppress(Exception):  # the op may not take the other values
            run(*self._inputs(altered(feed)))
        if error(arrays[1], before):
            raise _FoundError(WRONG, "it reuses a buffer: the next run overwrote this one's output")

    def _check_cache(self) -> None:
        backend, inputs, when = (
            self._backend,
            self._inputs(self._case.feeds[0]),
            "restored from a dump: ",
        )
        if backend.fingerprint() is not None:
            try:
                data = self._call(self._compiled(inputs).dump, [], when)
            except _FoundError as found:
                if found.args[0] == NEVER_COMPUTED:  # it declines to store this region
                    return
                raise
            run = self._call(backend.restore, [memoryview(bytearray(data))], when)
            self._compare(self._call(run, inputs, when), self._case.expected[0], when)

    def _check_threads(self) -> None:
        case, when = self._case, f"from {_THREADS} threads: "
        run = self._compiled(self._inputs(case.feeds[0]))

        deadline = time.monotonic() + _MOST_SECONDS

        def once(turn: int) -> None:
            if turn >= _THREADS and time.monotonic() > deadline:
                return
            index = turn % len(case.feeds)
            outputs = self._call(run, self._inputs(case.feeds[index]), when)
            self._compare(outputs, case.expected[index], when)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(once, range(_CALLS)))


def _with_kind(failure: Exception) -> str:
    """What comes from a worker is a RuntimeError, and names its own kind."""
    is_named = type(failure) in (KeyError, RuntimeError)
    return gist(failure) if is_named else f"{type(failure).__name__}: {gist(failure)}"


def _is_special(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return is_float and not (value.size and np.isfinite(value).all())


def _strided(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    view = np.stack([value, np.zeros_like(value)], -1)[..., 0]
    view.flags.writeable = False
    return view
