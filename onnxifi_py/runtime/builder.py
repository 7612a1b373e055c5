"""Compile a model's regions, contain the ones that fail, and schedule all the pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.patterns import without_parts
from onnxifi_py.errors import complain, gist
from onnxifi_py.model.index import Graph, Node
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.claims import matches_in, pattern_ties, supported_ops
from onnxifi_py.partition.cutter import Cutter, Group
from onnxifi_py.partition.engines import Engines, why_not_compiled
from onnxifi_py.partition.placement import can_cut_inside
from onnxifi_py.partition.region import Region
from onnxifi_py.progress import announce
from onnxifi_py.runtime.cache import Cache
from onnxifi_py.runtime.control import control_flow
from onnxifi_py.runtime.fallback import FallbackPiece, needed_steps
from onnxifi_py.runtime.float16 import narrow_name, narrowing_step, wide_values
from onnxifi_py.runtime.offloaded import OffloadedPiece
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.residence import Residence
from onnxifi_py.wording import count

BackendOf = Callable[[Region], Backend]


class Builder:
    def __init__(self, engines: Engines, strict: bool, cache: Cache, residence: Residence) -> None:
        self._residence = residence
        self._cache = cache
        self.pieces: list[OffloadedPiece] = []
        self._engines = engines
        self._model = engines.model
        self._strict = strict
        self._wide: frozenset[str] = frozenset()
        self._by_graph: defaultdict[Graph, dict[Node, OffloadedPiece]] = defaultdict(dict)

    def build(self, regions: Sequence[tuple[Region, Backend]]) -> Program:
        moved: defaultdict[str, dict[Node, str]] = defaultdict(dict)
        graph = self._model.graph
        alone = len(regions) == 1 and len(regions[0][0].members) == len(graph.live)
        if regions and not alone:
            self._wide = wide_values(self._model, self._residence.on_device)
        for number, (region, backend) in enumerate(regions, 1):
            announce(f"Compiling region {number}/{len(regions)} for {region.backend}")
            pending = [region]
            while pending:
                pending += reversed(self._compile(pending.pop(), backend, moved, alone))
        for name, nodes in moved.items():
            if nodes:
                complain(_summary(name, nodes), "the fallback runs that", strict=False)
        announce("Compiling the fallback")
        return self._program(graph, [], alone=not self.pieces)

    def _compile(
        self,
        region: Region,
        backend: Backend,
        moved: defaultdict[str, dict[Node, str]],
        alone: bool,
    ) -> list[Region]:
        """Compile the region, or else return what is left of it without the nodes at fault."""
        engines, fold = self._engines, self._engines.fold
        try:
            subgraph = region.subgraph(fold)
            resident = self._residence.keep(subgraph.outputs, backend)
            subgraph = replace(
                subgraph,
                alone=alone,
                resident=resident,
                threads=engines.threads,
                wide=self._wide_in(subgraph),
            )
            piece = OffloadedPiece(region, backend, subgraph, engines, self._strict, self._cache)
        except Exception as error:
            reason = gist(error)
        else:
            self.pieces.append(piece)
            self._by_graph[region.members[0].graph][region.members[0]] = piece
            return []

        matches = matches_in(region, backend)

        def fails(nodes: Sequence[Node]) -> str | None:
            if not (whole := without_parts(nodes, matches)):
                return None
            part = region.with_members(whole).subgraph(fold)
            return why_not_compiled(backend, part.fixed() if backend.shapes == "fixed" else part)

        at_fault = culprits(region.members, fails) or dict.fromkeys(region.members, reason)
        if self._strict:
            complain(_summary(region.backend, at_fault), "the fallback runs that", strict=True)
        moved[region.backend] |= at_fault
        cutter = Cutter(self._model, region.members)
        rest = set(region.members) - at_fault.keys()
        ties = cutter.ties(partial(_why_not_at_cut, backend), lambda _: None)
        groups, _ = cutter.regions(rest, ties + pattern_ties(matches, supported_ops(backend), rest))
        return [region.with_members(group) for group in groups]

    def _wide_in(self, subgraph: Subgraph) -> frozenset[str]:
        return self._wide.intersection((*subgraph.inputs, *subgraph.outputs))

    def _holds_region(self, node: Node) -> bool:
        return bool(node.bodies) and any(
            inner.graph in self._by_graph for inner in [*node.walk()][1:]
        )

    def _program(self, graph: Graph, outer: Sequence[str], *, alone: bool = False) -> Program:
        model, pieces = self._model, self._by_graph.get(graph, {})
        cutter = Cutter(model, graph.live)
        taken = [piece.region.members for piece in pieces.values()]
        control = {n for n in cutter.nodes if self._holds_region(n) and can_cut_inside(n, model)}

        def step(group: Group, outputs: Sequence[str]) -> Step:
            if group and group[0] in control:
                return self._control_step(group[0])
            if group and (piece := pieces.get(group[0])):
                return Step(
                    piece,
                    piece.subgraph.inputs,
                    piece.subgraph.outputs,
                    _label(piece.region.backend, group),
                )
            subgraph = self._engines.subgraph(group, outputs)
            subgraph = replace(
                subgraph, alone=alone, as_declared=alone, wide=self._wide_in(subgraph)
            )
            if alone and {*subgraph.inputs, *outputs} == {*graph.inputs, *graph.outputs}:
                ordered = [name for name in dict.fromkeys(graph.outputs) if name in outputs]
                subgraph = replace(subgraph, inputs=graph.inputs, outputs=ordered)
            return Step(
                FallbackPiece(self._engines, subgraph),
                subgraph.inputs,
                subgraph.outputs,
                _label("fallback", group),
            )

        def on_its_side(group: Group, outputs: Sequence[str]) -> Step:
            piece = pieces.get(group[0]) if graph is model.graph else None
            return self._residence.reading(
                step(group, outputs), piece.backend.memory if piece else None
            )

        steps = needed_steps(cutter.pieces(taken, control), graph.outputs, on_its_side)
        wanted = dict.fromkeys((*graph.outputs, *(name for s in steps for name in s.inputs)))
        if constants := [name for name in wanted if name in model.constants]:
            steps.insert(0, step([], constants))
        if wide := [name for name in dict.fromkeys(graph.outputs) if name in self._wide]:
            steps.append(narrowing_step(wide))
        results = [narrow_name(name) if name in wide else name for name in graph.outputs]
        return Program(steps, [*graph.inputs, *outer], results)

    def _control_step(self, node: Node) -> Step:
        captured = (name for body in node.bodies.values() for name in body.captures)
        outer = [name for name in dict.fromkeys(captured) if name not in self._model.constants]
        inputs = list(dict.fromkeys((*filter(None, node.proto.input), *outer)))
        bodies = {name: self._program(body, outer) for name, body in node.bodies.items()}
        whole = self._engines.subgraph([node], node.writes)
        piece = FallbackPiece(self._engines, whole, lazy=True)
        without_trips = Program([Step(piece, whole.inputs, node.writes)], inputs, node.writes)
        return Step(
            control_flow(node, inputs, outer, bodies, without_trips),
            inputs,
            node.writes,
            _label(node.op, [node]),
        )


def _why_not_at_cut(backend: Backend, value: ir.Value) -> str | None:
    try:
        return backend.why_not_at_cut(value)
    except Exception as error:
        return gist(error)


def _label(place: str, group: Group) -> str:
    return f"{place}: {count(len(group), 'node')} from {group[0].name}" if group else "constants"


def _summary(backend: str, nodes: dict[Node, str]) -> str:
    named = ", ".join(f"{node.name!r} ({node.op})" for node in [*nodes][:5])
    more = f" and {len(nodes) - 5} more" if len(nodes) > 5 else ""
    return f"Backend {backend!r} accepted {named}{more} but cannot compile that: {next(iter(nodes.values()))}"
