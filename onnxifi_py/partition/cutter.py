"""Cut ONNX nodes, keeping together those that may not be parted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import networkx as nx
import onnx
import onnx_ir as ir

from onnxifi_py import fp8
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.ops import QUANTIZE
from onnxifi_py.model.types import UNKNOWN, is_known, type_text
from onnxifi_py.partition.cut import contract, cut, leaders
from onnxifi_py.partition.units import quantized_units

Group = Sequence[Node]


@dataclass(frozen=True)
class Tie:
    """Nodes that go into one region or stay behind together. An open tie can only stay behind."""

    nodes: Group
    reason: str
    open: bool = False


class Cutter:
    """Some nodes of one graph, such that no path leaves them and comes back."""

    def __init__(self, model: Model, nodes: Group, cuts: Iterable[str] = ()) -> None:
        self.model = model
        self.nodes = nodes
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self.dag.add_nodes_from(nodes)
        giver = {name: node for node in nodes for name in node.writes}
        self.dag.add_edges_from(
            (giver[name], node) for node in nodes for name in node.reads if name in giver
        )
        self._breaks = [
            (giver[n], r) for n in cuts if n in giver for r in giver[n].graph.readers.get(n, ())
        ]
        self._grows = cache(partial(_grows, model, Costs(model.types)))
        self.units = [unit for unit in quantized_units(model, nodes) if unit[0] in self.dag]

    @cached_property
    def _awkward(self) -> dict[str, list[Node]]:
        """Values that are not numeric tensors of known rank, with the nodes that touch them."""
        touching = defaultdict(list)
        for node in self.nodes:
            for name in (*node.reads, *node.writes):
                touching[name].append(node)
        types, constants = self.model.types, self.model.constants
        return {
            name: nodes
            for name, nodes in touching.items()
            if name not in constants and not _is_ordinary(types.get(name, UNKNOWN))
        }

    def ties(
        self,
        why_not_at_cut: Callable[[ir.Value], str | None],
        why_not: Callable[[Node], str | None],
    ) -> list[Tie]:
        ties = []
        for whole in self.units:
            # No engine fuses the rounding to FP8 into the op, so the op need not wait for it.
            unit = [n for n in whole if not (self._rounds_to_fp8(n) and why_not(n))]
            live = [node for node in unit if not node.constant]
            broken = any(why_not(node) if node.constant else node not in self.dag for node in unit)
            inside = [node for node in live if node in self.dag]
            refused = next((f"its {node.op}" for node in unit if why_not(node)), "another part")
            ties.append(
                Tie(inside, f"part of a quantised unit, and {refused} is not taken", broken)
            )
        for name, nodes in self._awkward.items():
            graph = nodes[0].graph
            is_port = self.model.producer.get(name) not in self.dag or name in graph.outputs
            if len(nodes) == 1 and not is_port and not graph.readers.get(name):
                continue
            if reason := why_not_at_cut(_value(name, self.model.types.get(name, UNKNOWN))):
                leaves = any(reader not in self.dag for reader in graph.readers.get(name, ()))
                ties.append(Tie(nodes, f"would put {reason} at a cut", is_port or leaves))
        return ties

    def _rounds_to_fp8(self, node: Node) -> bool:
        return node.op in QUANTIZE and self.model.element_type(node.writes[0]) in fp8.TYPES

    def regions(
        self, accepted: Iterable[Node], ties: Sequence[Tie] = (), taken: Sequence[Group] = ()
    ) -> tuple[list[list[Node]], dict[Node, str]]:
        """The fewest regions of accepted nodes, around those already taken.

        Also the accepted nodes that their ties hold back, with the reasons.
        """
        accepted = set(accepted)
        held: dict[Node, str] = {}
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
        dag = nx.DiGraph(self.dag.subgraph(region))
        for tie in (tie for tie in ties if inside.issuperset(tie.nodes)):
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
        ties = [Tie(unit, "") for unit in units if rest.issuperset(unit)]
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


def _hold_back(ties: Sequence[Tie], accepted: set[Node], held: dict[Node, str]) -> list[Tie]:
    """Move every node that is tied, at any remove, to one that stays. Returns the other ties."""
    leader = leaders(tie.nodes for tie in ties)
    staying = {leader[t.nodes[0]] for t in ties if t.open or not accepted.issuperset(t.nodes)}
    for tie in ties:
        if leader[tie.nodes[0]] in staying:
            held |= dict.fromkeys(accepted.intersection(tie.nodes), tie.reason)
            accepted.difference_update(tie.nodes)
    return [tie for tie in ties if leader[tie.nodes[0]] not in staying]


def _is_ordinary(type_: onnx.TypeProto) -> bool:
    tensor = type_.tensor_type
    return tensor.HasField("shape") and tensor.elem_type not in (0, onnx.TensorProto.STRING)


def _value(name: str, type_: onnx.TypeProto) -> ir.Value:
    if not is_known(type_) or "map(" in type_text(type_):  # onnx-ir has no maps
        return ir.Value(name=name)
    return ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(name=name, type=type_), None)
