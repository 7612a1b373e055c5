"""Find the nodes that make a region fail, and take them out of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.patterns import find
from onnxifi_py.model.costs import is_idle
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.types import UNKNOWN
from onnxifi_py.regions.bisection import culprits
from onnxifi_py.regions.grouping import Group, Grouper, Tie, pattern_ties
from onnxifi_py.regions.region import Region

Atom = tuple[Node, ...]


def atoms_of(model: Model, nodes: Group, backend: Handle | None) -> list[Atom]:
    """The smallest parts that the backend may be shown, in running order.

    It may take a quantised unit or a match of a pattern only whole. Without one, each node is a part.
    """
    if backend is None:
        return [(node,) for node in nodes]
    grouper = Grouper(model, nodes)
    ties = [*grouper.unit_ties(grouper.rounds_to_fp8), *map(Tie, _matches(model, nodes, backend))]
    return [*map(tuple, grouper.atoms(nodes, ties))] if ties else atoms_of(model, nodes, None)


def nodes_of(atoms: Sequence[Atom]) -> list[Node]:
    """Their nodes, in topological order."""
    return in_order(node for atom in atoms for node in atom)


def head_of(atom: Atom) -> Node:
    """The node that takes the blame for its atom: a unit's op, or the root of a match."""
    return next((n for n in reversed(atom) if n.op not in QUANTIZE | DEQUANTIZE), atom[-1])


def blame[R: str](
    model: Model,
    nodes: Group,
    backend: Handle | None,
    fails: Callable[[Group], R | None],
    reason: R,
) -> dict[Node, R]:
    """The nodes at fault, each with its reason. Together they are known to fail for `reason`.

    `fails` tries some of them. If bisection finds no culprit, all are to blame.
    """
    found = culprits(atoms_of(model, nodes, backend), lambda some: fails(nodes_of(some)))
    return {head_of(atom): why for atom, why in found.items()} or dict.fromkeys(nodes, reason)


def without(model: Model, region: Region, nodes: Collection[Node], backend: Handle) -> list[Region]:
    """The fewest regions of what is left, once these nodes and those tied to them have moved."""
    members = model.named(region.members)
    grouper, rest = Grouper(model, members), set(members).difference(nodes)
    values = grouper.values if "why_not_at_cut" in backend.answers else grouper.unusual_values
    refused = backend.ask_about_values({name: model.types.get(name, UNKNOWN) for name in values})
    ties = [
        *grouper.unit_ties(),
        *grouper.value_ties(refused),
        *pattern_ties(_matches(model, members, backend), backend.supported_ops(), rest),
    ]
    groups = grouper.regions(rest, ties)[0]
    wanted = (group for group in groups if backend.takes_idle_regions or not is_idle(group))
    return [region.with_members(model, group) for group in wanted]


def _matches(model: Model, nodes: Group, backend: Handle) -> list[list[Node]]:
    patterns = backend.patterns()
    return find(patterns, backend.supported_ops(), model, nodes) if patterns else []
