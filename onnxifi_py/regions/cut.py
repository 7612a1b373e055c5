"""The cut itself: graph theory that knows nothing of ONNX."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

import networkx as nx


def cut[N: Hashable](
    dag: nx.DiGraph[N],
    supported: Container[N],
    prefers_late: Callable[[N], bool] = lambda _: False,
    breaks: Container[tuple[N, N]] = (),
    order: Sequence[N] | None = None,
) -> list[list[N]]:
    """Group the supported nodes into the fewest regions that leave the graph acyclic.

    A node's level is the largest number of supported-to-unsupported edges on a path that ends at
    it, and the supported nodes of one level form a region. Levels never fall along an edge and
    rise on leaving a region for an unsupported node, so contracting the regions makes no cycle.
    No cut has fewer: the path to the highest level has a supported stretch at every level, and to
    merge two stretches would enclose the unsupported node between them.

    An edge among `breaks` counts as if it led through an unsupported node.
    Nodes that prefer it then move to the latest region that their successors allow.
    The cost is O(nodes + edges). Regions come in running order. A topological `order`, if
    one is known, saves half the time.

    >>> cut(nx.DiGraph([("a", "U"), ("U", "b"), ("a", "b"), ("b", "c")]), {"a", "b", "c"})
    [['a'], ['b', 'c']]
    """
    order = order or list(nx.topological_sort(dag))
    successors = dict(dag.adjacency())
    level = dict.fromkeys(order, 0)
    for node in order:
        here, inside = level[node], node in supported
        for after in successors[node]:
            reached = here + (inside and (after not in supported or (node, after) in breaks))
            if reached > level[after]:
                level[after] = reached
    members = [node for node in order if node in supported]
    highest = max((level[node] for node in members), default=0)
    for node in reversed(members):
        if level[node] == highest:
            continue
        limits = [level[n] - (n not in supported or (node, n) in breaks) for n in successors[node]]
        latest = min(*limits, highest) if limits else 0
        if latest > level[node] and prefers_late(node):
            level[node] = latest
    regions = defaultdict(list)
    for node in members:
        regions[level[node]].append(node)
    return [regions[number] for number in sorted(regions)]


def contract[N: Hashable](dag: nx.DiGraph[N], leader: Mapping[N, N]) -> nx.DiGraph[N]:
    """The graph with each node merged into its leader, if it has one. O(nodes + edges)."""
    if not leader:
        return dag
    merged: nx.DiGraph[N] = nx.DiGraph()
    merged.add_nodes_from(dict.fromkeys(leader.get(node, node) for node in dag))
    edges = dict.fromkeys((leader.get(a, a), leader.get(b, b)) for a, b in dag.edges)
    merged.add_edges_from(edge for edge in edges if edge[0] != edge[1])
    return merged


def leaders[N: Hashable](groups: Iterable[Iterable[N]]) -> dict[N, N]:
    """For each member of a group, one node that stands for all groups overlapping it."""
    overlaps: nx.Graph[N] = nx.Graph()
    for group in groups:
        nx.add_star(overlaps, group)
    first = {node: index for index, node in enumerate(overlaps)}
    leader: dict[N, N] = {}
    for component in nx.connected_components(overlaps):
        leader |= dict.fromkeys(component, min(component, key=first.__getitem__))
    return leader
