"""Which values stay on a device, and bringing them back for everyone else.

They stay in the main graph and through the branches of an If, such as a merged decoder's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.tensor import DeviceTensor, on_host
from onnxifi_py.model.index import Graph, Model
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.program import Program, Step


class Residence:
    """`wanted` are the outputs that the caller takes on a device."""

    def __init__(
        self, model: Model, regions: Sequence[tuple[Region, Handle]], wanted: Collection[str]
    ) -> None:
        self._graph, self._wanted = model.graph, wanted
        self.graphs = {model.graph}
        self._becomes: dict[str, list[str]] = {}  # for a branch's result, the If's
        self._enter_branches(model.graph)
        self._readers: dict[str, list[Handle]] = {}
        self._given: set[str] = set()
        for region, backend in regions:
            if backend.memory and region.graph(model) in self.graphs:
                self._given.update(n for name in region.outputs for n in self._aliases(name))
                for name in region.inputs:
                    self._readers.setdefault(name, []).append(backend)
        self._homes: dict[str, set[str | None]] = {}  # the memories that a value may lie in
        for name in (name for name in self._graph.inputs if name in self._readers):
            self._may_lie_in(name, self._readers[name][0].memory)

    def _enter_branches(self, graph: Graph) -> None:
        for node in (node for node in graph.live if node.op == "If"):
            for body in node.bodies.values():
                self.graphs.add(body)
                for inner, outer in zip(body.outputs, node.proto.output, strict=False):
                    self._becomes.setdefault(inner, []).append(outer)
                self._enter_branches(body)

    def _aliases(self, name: str) -> Iterator[str]:
        yield name
        for outer in self._becomes.get(name, ()):
            yield from self._aliases(outer)

    def _may_lie_in(self, name: str, memory: str | None) -> None:
        for alias in self._aliases(name):
            self._homes.setdefault(alias, set()).add(memory)

    @property
    def adopters(self) -> dict[str, Callable[[Any], DeviceTensor]]:
        """For each input that a device reads, what takes the caller's tensor."""
        return {n: self._readers[n][0].adopt for n in self._graph.inputs if n in self._readers}

    @property
    def on_device(self) -> set[str]:
        """The values that stay on a device if a region there gives them."""
        staying = {*self._wanted, *(name for name in self._readers if name in self._given)}
        return staying | {name for name in self._becomes if staying & {*self._aliases(name)}}

    def keep(self, outputs: Sequence[str], backend: Handle) -> frozenset[str]:
        """Those of a region's outputs that stay on its device."""

        def is_used_there(name: str) -> bool:
            readers = self._readers.get(name, ())
            return name in self._wanted or any(each.memory == backend.memory for each in readers)

        if not backend.memory:
            return frozenset()
        kept = frozenset(name for name in outputs if any(map(is_used_there, self._aliases(name))))
        for name in kept:
            self._may_lie_in(name, backend.memory)
        return kept

    def reading(self, step: Step, memory: str | None, passed_on: Collection[str] = ()) -> Step:
        """The step, given on the host each value that may lie in another memory than this.

        Those that it has only `passed_on` to other steps stay where they are.
        """
        foreign = [
            name not in passed_on and self._homes.get(name, {memory}) != {memory}
            for name in step.inputs
        ]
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
