"""A flat schedule of calls over numbered slots. It knows nothing of ONNX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """A function, with the names of the values that it takes and gives."""

    run: Callable[..., Sequence[Any]]
    inputs: Sequence[str]
    outputs: Sequence[str]
    label: str = ""


class Program:
    """Runs steps in order, and lets go of each value after its last use. Safe across threads."""

    def __init__(self, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]):
        self.steps, self.outputs = steps, outputs
        names = [*inputs, *(name for step in steps for name in step.outputs)]
        slot = {name: index for index, name in enumerate(names)}
        self._blank = [None] * (len(names) - len(inputs))
        self._results = [slot[name] for name in outputs]
        # An output that is an input, or another output, must still be the caller's own array.
        self._aliases = [
            position
            for position, index in enumerate(self._results)
            if index < len(inputs) or self._results.index(index) < position
        ]
        needed, end = set(self._results), len(names)
        self._plan = []
        for step in reversed(steps):
            reads, start = [slot[name] for name in step.inputs], end - len(step.outputs)
            frees = {*reads, *range(start, end)} - needed
            needed.update(reads)
            self._plan.append((step.run, reads, slice(start, end), tuple(frees)))
            end = start
        self._plan.reverse()
        ports = [([*step.inputs], [*step.outputs]) for step in steps[:2]]
        self._only = steps[0].run if ports == [([*inputs], [*outputs])] else None

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._only:
            return [*self._only(*inputs)]
        slots = [*inputs, *self._blank]
        fetch = slots.__getitem__
        for run, reads, writes, frees in self._plan:
            slots[writes] = run(*map(fetch, reads))
            for index in frees:
                slots[index] = None
        results = [*map(fetch, self._results)]
        for position in self._aliases:
            results[position] = deepcopy(results[position])
        return results
