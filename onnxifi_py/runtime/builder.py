"""Compile a model's regions, contain the ones that fail, and schedule all the pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import complain, gist
from onnxifi_py.model.index import Graph, Node
from onnxifi_py.progress import announce
from onnxifi_py.regions.blame import blame, without
from onnxifi_py.regions.engines import subgraph_of, why_not_compiled
from onnxifi_py.regions.grouping import Group
from onnxifi_py.regions.pieces import Piece, can_cut_inside, pieces_of
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.control import control_flow
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.float16 import narrow_name, narrowing_step, wide_values
from onnxifi_py.runtime.offloaded import Context, OffloadedPiece
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.residence import Residence
from onnxifi_py.wording import count


class Builder:
    """Makes one session's Program. `pieces` are then the regions that compiled."""

    def __init__(self, context: Context, residence: Residence) -> None:
        self.pieces: dict[Region, OffloadedPiece] = {}
        self._context, self._model, self._engines = context, context.model, context.engines
        self._residence = residence
        self._wide: frozenset[str] = frozenset()
        self._regions: dict[Graph, list[Region]] = {}

    def build(self, regions: Sequence[tuple[Region, Handle]]) -> Program:
        """The schedule of the main graph."""
        moved: defaultdict[str, dict[Node, str]] = defaultdict(dict)
        graph = self._model.graph
        alone = len(regions) == 1 and len(regions[0][0].members) == len(graph.live)
        if regions and not alone:
            self._wide = wide_values(self._model, self._residence.on_device)
        for number, (region, backend) in enumerate(regions, 1):
            announce(f"Compiling region {number}/{len(regions)} for {region.backend}")
            pending = [region]
            while pending:
                if at_fault := self._compile(part := pending.pop(), backend, alone):
                    moved[region.backend] |= at_fault
                    pending += reversed(without(self._model, part, at_fault, backend))
        for name, nodes in moved.items():
            complain(_summary(name, nodes), "the fallback runs that", strict=False)
        announce("Compiling the fallback")
        return self._program(graph, [], alone=not self.pieces)

    def _compile(self, region: Region, backend: Handle, alone: bool) -> dict[Node, str]:
        """Compile the region, or else return the nodes at fault."""
        model = self._model
        try:
            subgraph = region.subgraph(
                model,
                alone=alone,
                resident=self._residence.keep(region.outputs, backend),
                threads=self._engines.threads,
                wide=self._wide.intersection((*region.inputs, *region.outputs)),
            )
            self.pieces[region] = OffloadedPiece(self._context, region, backend, subgraph)
        except Exception as error:
            reason = gist(error)
        else:
            self._regions.setdefault(region.graph(model), []).append(region)
            return {}

        def fails(nodes: Group) -> str | None:
            return why_not_compiled(
                backend, lambda: region.with_members(model, nodes).subgraph(model)
            )

        at_fault = blame(model, model.named(region.members), backend, fails, reason)
        if self._context.strict:
            complain(_summary(region.backend, at_fault), "the fallback runs that", strict=True)
        return at_fault

    def _holds_region(self, node: Node) -> bool:
        return any(inner.graph in self._regions for inner in [*node.walk()][1:])

    def _program(self, graph: Graph, outer: Sequence[str], *, alone: bool = False) -> Program:
        model = self._model
        control = {
            n for n in graph.live if n.bodies and self._holds_region(n) and can_cut_inside(n, model)
        }
        steps = []
        for piece in pieces_of(model, self._regions.get(graph, ()), graph, control):
            memory = None
            if piece.region:
                run = self.pieces[piece.region]
                step = Step(run, run.subgraph.inputs, run.subgraph.outputs, _label(piece))
                memory = run.backend.memory if graph is model.graph else None
            elif not piece.members:
                continue
            elif piece.members[0] in control:
                step = self._control_step(piece.members[0])
            else:
                step = self._fallback_step(piece, alone)
            steps.append(self._residence.reading(step, memory))
        wanted = dict.fromkeys((*graph.outputs, *(name for s in steps for name in s.inputs)))
        if constants := [name for name in wanted if name in model.constants]:
            steps.insert(0, self._fallback_step(Piece(None, [], [], constants), alone))
        if wide := [name for name in dict.fromkeys(graph.outputs) if name in self._wide]:
            steps.append(narrowing_step(wide))
        results = [narrow_name(name) if name in wide else name for name in graph.outputs]
        return Program(steps, [*graph.inputs, *outer], results)

    def _fallback_step(self, piece: Piece, alone: bool) -> Step:
        graph, wide = self._model.graph, self._wide.intersection((*piece.reads, *piece.writes))
        subgraph = piece.subgraph(self._model, alone=alone, wide=wide)
        if alone:  # it is then fused as onnxruntime fuses the file itself
            inner = {name for node in subgraph.members for name in node.output} - {*piece.writes}
            declared = [value for value in graph.proto.value_info if value.name in inner]
            subgraph = replace(subgraph, declared=declared)
            if {*piece.reads, *piece.writes} == {*graph.inputs, *graph.outputs}:
                ordered = [name for name in dict.fromkeys(graph.outputs) if name in piece.writes]
                subgraph = replace(subgraph, inputs=graph.inputs, outputs=ordered)
        run = FallbackPiece(self._engines, subgraph)
        return Step(run, subgraph.inputs, subgraph.outputs, _label(piece))

    def _control_step(self, node: Node) -> Step:
        captured = (name for body in node.bodies.values() for name in body.captures)
        outer = [name for name in dict.fromkeys(captured) if name not in self._model.constants]
        inputs = list(dict.fromkeys((*filter(None, node.proto.input), *outer)))
        bodies = {name: self._program(body, outer) for name, body in node.bodies.items()}
        whole = subgraph_of(self._model, [node], outputs=node.writes)
        piece = FallbackPiece(self._engines, whole, lazy=True)
        without_trips = Program([Step(piece, whole.inputs, node.writes)], inputs, node.writes)
        return Step(
            control_flow(node, inputs, outer, bodies, without_trips),
            inputs,
            node.writes,
            f"{node.op}: 1 node from {node.name}",
        )


def _label(piece: Piece) -> str:
    if not piece.members:
        return "constants"
    place = piece.region.backend if piece.region else "fallback"
    return f"{place}: {count(len(piece.members), 'node')} from {piece.members[0].name}"


def _summary(backend: str, nodes: dict[Node, str]) -> str:
    named = ", ".join(f"{node.name!r} ({node.op})" for node in [*nodes][:5])
    more = f" and {len(nodes) - 5} more" if len(nodes) > 5 else ""
    return f"Backend {backend!r} accepted {named}{more} but cannot compile that: {next(iter(nodes.values()))}"
