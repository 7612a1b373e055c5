"""Compile a model's regions, contain the ones that fail, and schedule all the pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.remote import RemoteHandle
from onnxifi_py.errors import OnnxifiError, complain, gist
from onnxifi_py.model.contexts import context_sources
from onnxifi_py.model.index import Graph, Node
from onnxifi_py.progress import announce
from onnxifi_py.regions.blame import blame, without
from onnxifi_py.regions.engines import subgraph_of, why_not_compiled
from onnxifi_py.regions.grouping import Group
from onnxifi_py.regions.pieces import Piece, can_cut_inside, pieces_of
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.control import control_flow
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.feeds import Feed, Feeds
from onnxifi_py.runtime.float16 import narrow_name, narrowing_step, wide_values
from onnxifi_py.runtime.notices import listing
from onnxifi_py.runtime.offloaded import OffloadedPiece
from onnxifi_py.runtime.policy import Policy
from onnxifi_py.runtime.program import Program, Step
from onnxifi_py.runtime.remote import RemotePiece, repeating
from onnxifi_py.runtime.residence import Residence
from onnxifi_py.runtime.respelling import compilable_forms, respelt
from onnxifi_py.wording import count


class Schedule(NamedTuple):
    """All that a run needs, so that one assignment replaces it."""

    feeds: Callable[[Feed], list[Any]]
    run: Callable[..., list[Any]]
    program: Program


class Builder:
    """Makes one session's Program, and makes it again after nodes have moved.

    `pieces` are the regions that compiled. A piece whose ports stay the same is used again.
    """

    def __init__(self, context: Context, policy: Policy, device_outputs: Collection[str]) -> None:
        self.pieces: dict[Region, OffloadedPiece] = {}
        self.retired: list[OffloadedPiece] = []  # regions that have moved as a whole
        self.moved: dict[str, str] = {}  # the nodes at fault, with the reasons
        self._context, self._model, self._engines = context, context.model, context.engines
        self._policy, self._device_outputs = policy, device_outputs
        self._fallbacks: dict[object, FallbackPiece] = {}
        self._earlier: dict[object, FallbackPiece] = {}  # those of the build before
        self._regions: dict[Graph, list[Region]] = {}

    def build(self, regions: Sequence[tuple[Region, Handle]]) -> Schedule:
        """The schedule of the main graph."""
        model, graph = self._model, self._model.graph
        remote = (region for region, backend in regions if isinstance(backend, RemoteHandle))
        sent = {name for region in remote for name in (*region.inputs, *region.outputs)}
        self._residence = Residence(model, regions, {*self._device_outputs} - sent)
        alone = len(regions) == 1 and len(regions[0][0].members) == len(graph.live)
        wide = (
            wide_values(model, self._residence.on_device | sent)
            if regions and not alone
            else frozenset()
        )
        self._context = replace(self._context, wide=wide)
        pieces: dict[Region, OffloadedPiece] = {}
        failures: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for number, (region, backend) in enumerate(regions, 1):
            announce(f"Compiling region {number}/{len(regions)} for {region.backend}")
            pending = [region]
            while pending:
                found = self._compile(part := pending.pop(), backend, alone and part is region)
                if isinstance(found, OffloadedPiece):
                    pieces[part] = found
                    continue
                how, at_fault = found
                if self._policy.notices.strict:
                    self._complain(region.backend, how, at_fault)
                failures[region.backend, how] |= at_fault
                self.moved |= at_fault
                pending += reversed(without(model, part, model.named(at_fault), backend))
        self.pieces, self._regions = pieces, {}
        for region in pieces:
            self._regions.setdefault(region.graph(model), []).append(region)
        for (name, how), at_fault in failures.items():
            self._complain(name, how, at_fault)
        announce("Compiling the fallback")
        self._earlier, self._fallbacks = self._fallbacks, {}
        program = self._program(graph, [], alone=not pieces)
        self._earlier = {}
        feeds = Feeds(model, self._residence.adopters)
        run = self._residence.returning(program)
        if actors := [piece for piece in pieces.values() if isinstance(piece, RemotePiece)]:
            run = repeating(run, actors)
        if self._policy.bound:
            run = self._policy.bound.bounded(run)
        return Schedule(feeds, run, program)

    def without(self, moves: Mapping[Region, Mapping[str, str]]) -> Schedule:
        """The schedule once these nodes of these regions have moved to the fallback."""
        model, regions, heirs = self._model, [], dict[Region, OffloadedPiece]()
        for region, piece in self.pieces.items():
            parts = [region] if piece.offloaded else []
            if region in moves:
                self.moved |= moves[region]
                parts = without(model, region, model.named(moves[region]), piece.backend)
                heirs |= dict.fromkeys(parts, piece)
            if not parts:
                piece.retire()
                self.retired.append(piece)
            regions += [(part, piece.backend) for part in parts]
        schedule = self.build(regions)
        for part in heirs.keys() & self.pieces.keys():
            self.pieces[part].count_as(heirs[part])
        return schedule

    def _complain(self, backend: str, how: str, at_fault: Mapping[str, str]) -> None:
        nodes, reason = listing(self._model, at_fault), next(iter(at_fault.values()))
        problem = f"Backend {backend!r} accepted {nodes} but {how}: {reason}"
        complain(problem, "the fallback runs that", strict=self._policy.notices.strict)

    def _compile(
        self, region: Region, backend: Handle, alone: bool
    ) -> OffloadedPiece | tuple[str, dict[str, str]]:
        """The region's piece, or else how the backend fails, and on which nodes."""
        model, earlier = self._model, self.pieces.get(region)
        settings = {
            "alone": alone,
            "resident": self._residence.keep(region.outputs, backend),
            "threads": self._engines.threads,
            "wide": self._context.wide.intersection((*region.inputs, *region.outputs)),
        }
        if earlier and all(getattr(earlier.subgraph, k) == v for k, v in settings.items()):
            return earlier
        if isinstance(backend, RemoteHandle):  # whose actor contains its failures
            subgraph = region.subgraph(model, **settings)
            return RemotePiece(self._context, self._policy, region, backend, subgraph)
        try:
            subgraph = region.subgraph(model, **settings)
            piece = OffloadedPiece(self._context, self._policy, region, backend, subgraph)
        except Exception as error:
            reason = gist(error)
            if context_sources(model):  # which no other engine could run
                raise OnnxifiError(f"{backend.label} cannot load the model: {reason}") from error
        else:
            if earlier:
                piece.count_as(earlier)
            if culprits := piece.known_culprits:
                return "an earlier session found it wrong there", culprits
            return piece

        forms = self._context.forms

        def fails(nodes: Group) -> str | None:
            part = region.with_members(model, nodes)
            return why_not_compiled(backend, lambda: respelt(part.subgraph(model), forms, backend))

        at_fault = blame(model, model.named(region.members), backend, fails, reason)
        untried = [node for node in at_fault if node.name not in forms]
        if found := compilable_forms(model, region, backend, untried):
            forms |= found
            return self._compile(region, backend, alone)
        return "cannot compile that", {node.name: why for node, why in at_fault.items()}

    def _holds_region(self, node: Node) -> bool:
        return any(inner.graph in self._regions for inner in [*node.walk()][1:])

    def _program(self, graph: Graph, outer: Sequence[str], *, alone: bool = False) -> Program:
        model = self._model
        control = {
            n for n in graph.live if n.bodies and self._holds_region(n) and can_cut_inside(n, model)
        }
        steps = []
        for piece in pieces_of(model, self._regions.get(graph, ()), graph, control):
            memory, passed_on = None, list[str]()
            if piece.region:
                run = self.pieces[piece.region]
                step = Step(run, run.subgraph.inputs, run.subgraph.outputs, _label(piece))
                memory = run.backend.memory if graph in self._residence.graphs else None
            elif not piece.members:
                continue
            elif piece.members[0] in control:
                step = self._control_step(node := piece.members[0])
                passed_on = [*step.inputs] if node.op == "If" else []
            else:
                step = self._fallback_step(piece, alone)
            steps.append(self._residence.reading(step, memory, passed_on))
        wanted = dict.fromkeys((*graph.outputs, *(name for s in steps for name in s.inputs)))
        if constants := [name for name in wanted if name in model.constants]:
            steps.insert(0, self._fallback_step(Piece(None, [], [], constants), alone))
        if wide := [name for name in dict.fromkeys(graph.outputs) if name in self._context.wide]:
            steps.append(narrowing_step(wide))
        results = [narrow_name(name) if name in wide else name for name in graph.outputs]
        return Program(steps, [*graph.inputs, *outer], results)

    def _fallback_step(self, piece: Piece, alone: bool) -> Step:
        graph, wide = (
            self._model.graph,
            self._context.wide.intersection((*piece.reads, *piece.writes)),
        )
        subgraph = piece.subgraph(self._model, alone=alone, wide=wide)
        if alone:  # it is then fused as onnxruntime fuses the file itself
            inner = {name for node in subgraph.members for name in node.output} - {*piece.writes}
            declared = [value for value in graph.proto.value_info if value.name in inner]
            subgraph = replace(subgraph, declared=declared)
            if {*piece.reads, *piece.writes} == {*graph.inputs, *graph.outputs}:
                ordered = [name for name in dict.fromkeys(graph.outputs) if name in piece.writes]
                subgraph = replace(subgraph, inputs=graph.inputs, outputs=ordered)
        key = (*piece.members,), (*piece.writes,), wide, alone
        run = self._fallbacks[key] = self._earlier.get(key) or FallbackPiece(
            self._engines, subgraph
        )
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
    place = piece.region.device_name if piece.region else "fallback"
    return f"{place}: {count(len(piece.members), 'node')} from {piece.members[0].name}"
