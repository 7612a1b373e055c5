"""Group ONNX nodes by the cut, keeping together those that may not be parted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import networkx as nx
import onnx

from onnxifi_py import fp8
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Graph, Model, Node, dag_of, in_order
from onnxifi_py.model.ops import QUANTIZE
from onnxifi_py.model.types import UNKNOWN
from onnxifi_py.model.units import quantized_units
from onnxifi_py.regions.cut import contract, cut, leaders

Group = Sequence[Node]


@dataclass(frozen=True)
class Tie:
    """Nodes that go into one region, or stay behind together."""

    nodes: Group
    reason: str = ""
    must_fall_back: bool = False


def pattern_ties(
    matches: Iterable[Group], listed: Collection[str], free: Collection[Node]
) -> list[Tie]:
    """A tie for each match. One that is not all `free` loses only the nodes that depend on it."""
    reason = "part of a pattern that is not taken whole"
    return [
        Tie(match, reason)
        if all(node in free for node in match)
        else Tie([node for node in match if node.op not in listed], reason, must_fall_back=True)
        for match in matches
    ]


class Grouper:
    """Groups a graph's live nodes, or some of them such that no path leaves them and comes back.

    The values in `cuts` must lie between two groups.
    """

    def __init__(self, model: Model, nodes: Graph | Group, cuts: Iterable[str] = ()) -> None:
        self.model = model
        self.dag = nodes.dag if isinstance(nodes, Graph) else dag_of(nodes)
        self.nodes: Group = list(self.dag)
        givers = ((name, model.producer.get(name)) for name in cuts)
        self._breaks = [
            (giver, reader)
            for name, giver in givers
            if giver and giver in self.dag
            for reader in giver.graph.readers.get(name, ())
        ]
        self._grows = cache(partial(_grows, model, Costs(model.types)))

    @cached_property
    def units(self) -> list[list[Node]]:
        """The quantised units whose op is among the nodes."""
        return [unit for unit in quantized_units(self.model, self.nodes) if unit[0] in self.dag]

    @cached_property
    def values(self) -> dict[str, list[Node]]:
        """Each value that is not constant, with the nodes that write or read it."""
        touching = defaultdict(list)
        for node in self.nodes:
            for name in (*node.reads, *node.writes):
                touching[name].append(node)
        return {name: nodes for name, nodes in touching.items() if name not in self.model.constants}

    @cached_property
    def unusual_values(self) -> list[str]:
        """Those that are not numeric tensors of known rank."""
        return [n for n in self.values if not _is_ordinary(self.model.types.get(n, UNKNOWN))]

    def unit_ties(self, why_not: Callable[[Node], object] = lambda _: None) -> list[Tie]:
        """A tie for each quantised unit, given the backend's refusals."""
        ties = []
        for whole in self.units:
            # No engine fuses the rounding to FP8 into the op, so the op need not wait for it.
            unit = [n for n in whole if not (self.rounds_to_fp8(n) and why_not(n))]
            broken = any(why_not(node) if node.constant else node not in self.dag for node in unit)
            inside = [node for node in unit if node in self.dag]
            refused = next((f"its {node.op}" for node in unit if why_not(node)), "another part")
            ties.append(
                Tie(inside, f"part of a quantised unit, and {refused} is not taken", broken)
            )
        return ties

    def value_ties(self, refused: Mapping[str, Refusal]) -> list[Tie]:
        """A tie around each value that the backend cannot take at a cut."""
        ties = []
        for name, refusal in refused.items():
            nodes = self.values[name]
            graph = nodes[0].graph
            readers = graph.readers.get(name, ())
            is_port = self.model.producer.get(name) not in self.dag or name in graph.outputs
            failed = refusal.code is Code.FAILED
            if failed and _is_ordinary(self.model.types.get(name, UNKNOWN)):
                continue  # without an answer, the default holds
            if is_port or readers:
                what = f"a value about which the backend {refusal}," if failed else refusal
                leaves = any(reader not in self.dag for reader in readers)
                ties.append(Tie(nodes, f"would put {what} at a cut", is_port or leaves))
        return ties

    def rounds_to_fp8(self, node: Node) -> bool:
        """Whether the node quantises to FP8."""
        return node.op in QUANTIZE and self.model.element_type(node.writes[0]) in fp8.TYPES

    def regions(
        self, accepted: Iterable[Node], ties: Sequence[Tie] = (), taken: Sequence[Group] = ()
    ) -> tuple[list[list[Node]], dict[Node, Refusal]]:
        """The fewest regions of accepted nodes, around those already taken.

        Also the accepted nodes that their ties hold back, with the reasons.
        """
        accepted = set(accepted)
        held: dict[Node, Refusal] = {}
        fixed = {node: group[0] for group in taken for node in group}
        groups: list[Group] = []
        while ties:
            ties = _hold_back(ties, accepted, held)
            groups = [tie.nodes for tie in ties]
            leader = leaders(groups) | fixed
            # A path that leaves tied nodes and comes back must join them, or they cannot go.
            loops = [
                c
                for c in nx.strongly_connected_components(contract(self.dag, leader))
                if len(c) > 1
            ]
            stuck = {node for loop in loops if not loop <= accepted for node in loop}
            if not stuck:
                groups += map(in_order, loops)
                break
            ties = [Tie(t.nodes, t.reason, leader[t.nodes[0]] in stuck) for t in ties]
        leader = leaders(groups)
        followers = defaultdict(list)
        for node, head in leader.items():
            followers[head].append(node)
        breaks = {(leader.get(a, a), leader.get(b, b)) for a, b in self._breaks}
        dag = contract(self.dag, leader | fixed)
        found = cut(dag, accepted, self._grows, breaks, self.nodes if dag is self.dag else None)
        return [in_order(n for head in r for n in followers.get(head, [head])) for r in found], held

    def atoms(self, region: Group, ties: Sequence[Tie]) -> list[Group]:
        """A region's smallest parts that may be parted from each other, in running order."""
        inside = set(region)
        if not (ties := [tie for tie in ties if inside.issuperset(tie.nodes)]):
            return [[node] for node in in_order(region)]
        dag = nx.DiGraph(self.dag.subgraph(region))
        for tie in ties:
            nx.add_cycle(dag, tie.nodes)
        condensed = nx.condensation(dag)
        members = {part: in_order(condensed.nodes[part]["members"]) for part in condensed}
        order = nx.lexicographical_topological_sort(
            condensed, key=lambda part: members[part][0].index
        )
        return [members[part] for part in order]

    def pieces(self, taken: Sequence[Group], apart: Collection[Node] = ()) -> list[Group]:
        """In running order: the regions, these nodes by themselves, and the rest in the fewest groups."""
        heads = {node: group[0] for group in taken for node in group}
        if not nx.is_directed_acyclic_graph(contract(self.dag, heads)):
            problem = "The model's offload nodes depend on each other in a cycle"
            raise OnnxifiError(f"{problem}. Partition the model again.")
        rest = set(self.nodes).difference(apart, *taken)
        units = ([node for node in unit if not node.constant] for unit in self.units)
        ties = [Tie(unit) for unit in units if rest.issuperset(unit)]
        return self.in_running_order([*taken, *self.regions(rest, ties, taken)[0]])

    def in_running_order(self, groups: Iterable[Group]) -> list[Group]:
        """The groups, and every other node by itself, as near to the file's order as can be."""
        by_head = {group[0]: group for group in groups}
        dag = contract(self.dag, {n: head for head, group in by_head.items() for n in group})
        order = nx.lexicographical_topological_sort(dag, key=lambda node: node.index)
        return [by_head.get(head, [head]) for head in order]


def _grows(model: Model, costs: Costs, node: Node) -> bool:
    live = [name for name in node.reads if name not in model.constants]
    return sum(map(costs.bytes, node.writes)) > sum(map(costs.bytes, live))


def _hold_back(ties: Sequence[Tie], accepted: set[Node], held: dict[Node, Refusal]) -> list[Tie]:
    """Move every node that is tied, at any remove, to one that stays. Returns the other ties."""
    leader = leaders(tie.nodes for tie in ties)
    staying = {
        leader[t.nodes[0]] for t in ties if t.must_fall_back or not accepted.issuperset(t.nodes)
    }
    for tie in ties:
        if leader[tie.nodes[0]] in staying:
            held |= dict.fromkeys(accepted.intersection(tie.nodes), Refusal(tie.reason, Code.TIED))
            accepted.difference_update(tie.nodes)
    return [tie for tie in ties if leader[tie.nodes[0]] not in staying]


def _is_ordinary(type_: onnx.TypeProto) -> bool:
    tensor = type_.tensor_type
    return tensor.HasField("shape") and tensor.elem_type not in (0, onnx.TensorProto.STRING)
