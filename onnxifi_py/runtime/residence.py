"""Which values of the main graph stay on a device, and bringing them back for everyone else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.tensor import DeviceTensor, on_host
from onnxifi_py.model.index import Model
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.program import Program, Step


class Residence:
    """`wanted` are the outputs that the caller takes on a device."""

    def __init__(
        self, model: Model, regions: Sequence[tuple[Region, Handle]], wanted: Collection[str]
    ) -> None:
        self._graph, self._wanted = model.graph, wanted
        self._readers: dict[str, list[Handle]] = {}
        self._given: set[str] = set()
        for region, backend in regions:
            if backend.memory and region.graph(model) is model.graph:
                self._given.update(region.outputs)
                for name in region.inputs:
                    self._readers.setdefault(name, []).append(backend)
        self._homes = {name: found[0].memory for name, found in self._readers.items()}

    @property
    def adopters(self) -> dict[str, Callable[[Any], DeviceTensor]]:
        """For each input that a device reads, what takes the caller's tensor."""
        return {n: self._readers[n][0].adopt for n in self._graph.inputs if n in self._readers}

    @property
    def on_device(self) -> set[str]:
        """The values that stay on a device if a region there gives them."""
        return {*self._wanted, *(name for name in self._readers if name in self._given)}

    def keep(self, outputs: Sequence[str], backend: Handle) -> frozenset[str]:
        """Those of a region's outputs that stay on its device."""
        if not backend.memory:
            return frozenset()
        kept = frozenset(
            name
            for name in outputs
            if name in self._wanted
            or any(reader.memory == backend.memory for reader in self._readers.get(name, ()))
        )
        self._homes |= dict.fromkeys(kept, backend.memory)
        return kept

    def reading(self, step: Step, memory: str | None) -> Step:
        """The step, given on the host each value that may lie in another memory than this."""
        foreign = [self._homes.get(name, memory) != memory for name in step.inputs]
        if not any(foreign):
            return step
        return replace(step, run=lambda *inputs: step.run(*_fetched(inputs, foreign)))

    def returning(self, program: Program) -> Callable[..., list[Any]]:
        """The program, giving on the host each output that the caller did not ask to stay."""
        unwanted = [
            name in self._homes and name not in self._wanted for name in self._graph.outputs
        ]
        return (lambda *inputs: _fetched(program(*inputs), unwanted)) if any(unwanted) else program


def _fetched(values: Sequence[Any], which: Sequence[bool]) -> list[Any]:
    return [on_host(value) if fetch else value for value, fetch in zip(values, which, strict=True)]
