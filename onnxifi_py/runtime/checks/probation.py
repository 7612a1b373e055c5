"""An executable's runs are compared with the fallback's, until it has earned trust."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import DeclinedError, InputError, OnnxifiError, gist
from onnxifi_py.memory import return_free_memory
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.blame import head_of, nodes_of
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.checks.difference import Difference, worst
from onnxifi_py.runtime.checks.trial import Judge, Result, Trial, draws
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.notices import Notices
from onnxifi_py.runtime.store import Entry

Check = Literal["first", "always", "never"]
PASSES = 2
_MOST_GRADUAL = 3  # stretches in which small errors add up, after which no culprit is sought
MOST_WARM_UPS = 8  # runs on inputs of one value each, which do not count as passes


class MismatchError(Exception):
    """A result is wrong. `expected` is the fallback's, and `culprits` are set if they are known."""

    def __init__(
        self, found: Difference, expected: Sequence[Any], culprits: dict[str, str] | None = None
    ) -> None:
        super().__init__(str(found))
        self.found, self.expected, self.culprits = found, expected, culprits


@dataclass(eq=False)
class Checker:
    """Compares the runs of one region, in any of its forms, and keeps count."""

    judge: Judge
    region: Region
    fallback: FallbackPiece
    mode: Check
    notices: Notices
    is_warm_up: Callable[[], bool]  # whether this thread's run of the whole model is one
    compared: int = 0
    largest: Difference = field(default_factory=Difference)
    rounding: Difference | None = None  # how far that has been shown to move its results
    why_unchecked: str | None = None

    def on_probation(self, run: Compiled, subgraph: Subgraph) -> Probation:
        """A new form of the region."""
        return Probation(run, self, self.verdict(subgraph) if self.mode == "first" else Entry(None))

    def verdict(self, subgraph: Subgraph) -> Entry:
        """Where the cache keeps what is found of this form."""
        judge = self.judge
        criteria = judge.tolerance, judge.allows_rounding
        return judge.context.cache.verdict(judge.backend, subgraph, *criteria)

    def compare(self, inputs: Sequence[Any], outputs: Any) -> None:
        """Raises MismatchError if the outputs are wrong, and InputError if the inputs are."""
        subgraph = self.fallback.subgraph
        inputs = [*map(on_host, inputs)]
        try:
            expected = self.fallback(*inputs)
        except InputError:
            raise
        except OnnxifiError as error:
            self.why_unchecked = f"the fallback cannot run it: {gist(error)}"
            return
        trial = Trial(self.judge, self.region, [dict(zip(subgraph.inputs, inputs, strict=True))])
        if not any(map(draws, self.judge.context.model.named(self.region.members))):
            result = self.judge.compare(subgraph, inputs, outputs, expected, self.rounding)
        else:  # the others are compiled by themselves, and fed the fallback's draws
            result = trial.run(trial.nodes) if trial.nodes else Result()
        self.compared += 1
        if result.is_wrong:
            raise MismatchError(result.difference, expected)
        if result.rounding and not self.rounding:
            if culprits := find_culprits(trial, in_chunks=True):
                raise MismatchError(result.difference, expected, culprits)
            self.notices.amplifies(self.region, result)
        self.largest = worst([self.largest, result.difference])
        self.rounding = result.rounding or self.rounding


def find_culprits(trial: Trial, *, in_chunks: bool = False) -> dict[str, str]:
    """The name of the last node of each fault, with what is wrong. Empty if there is no smaller one."""
    faults, gradual = [], 0
    for fault in trial.faults(in_chunks=in_chunks):
        if not trial.is_gradual(fault):
            faults.append(fault)
        elif not in_chunks and (gradual := gradual + 1) == _MOST_GRADUAL:
            break
        if faults and trial.is_nearly_all(faults):
            return {}
    return {head_of(f[-1]).name: str(trial.run(nodes_of(f)).difference) for f in faults}


class Probation:
    """One executable. Once it is trusted, a call goes straight to it."""

    __slots__ = ("__call__", "__dict__")
    __call__: Compiled

    def __init__(self, run: Compiled, checker: Checker, verdict: Entry) -> None:
        self.run, self.checker, self._verdict = run, checker, verdict
        self._passes = self._warm_ups = 0
        self._turn, self._has_failed = threading.Lock(), False
        self.is_trusted = checker.mode == "never" or verdict.read().get("trusted", False)
        self.__call__ = run if self.is_trusted and checker.mode != "always" else self._checked

    def drop(self) -> None:
        """Let it be freed when its last call ends. On probation it refers to itself."""
        self.__call__ = _dropped

    def _checked(self, *inputs: Any) -> Sequence[Any]:
        if self.is_trusted:  # and so every run is checked
            self.checker.compare(inputs, outputs := self.run(*inputs))
            return outputs
        # In turn, or two passes could vouch for it while a third run was finding it wrong.
        with self._turn:
            if self._has_failed:
                raise DeclinedError("another run has found it wrong")
            outputs = self.run(*inputs)
            if not self.is_trusted or self.checker.mode == "always":
                self._compare(inputs, outputs)
        return outputs

    def _compare(self, inputs: Sequence[Any], outputs: Any) -> None:
        checker = self.checker
        try:
            checker.compare(inputs, outputs)
        except MismatchError:
            self._has_failed = not checker.notices.strict
            raise
        if self._warm_ups < MOST_WARM_UPS and (are_uniform(inputs) or checker.is_warm_up()):
            self._warm_ups += 1
        else:
            self._passes += 1
        if self._passes >= PASSES or checker.why_unchecked:
            self.is_trusted = True
            if checker.mode == "first" or checker.why_unchecked:
                self.__call__ = self.run
                checker.fallback.release()
                return_free_memory()
            if not checker.why_unchecked:
                self._verdict.write(trusted=True)


def _dropped(*inputs: Any) -> Sequence[Any]:
    raise DeclinedError("the form for these shapes has just made room for another")


def are_uniform(inputs: Sequence[Any]) -> bool:
    """Whether each is all one value, as in a warm-up."""
    return bool(inputs) and all(map(_is_uniform, inputs))


def _is_uniform(value: Any) -> bool:
    array = on_host(value)
    return isinstance(array, np.ndarray) and bool(not array.size or (array == array.flat[0]).all())
