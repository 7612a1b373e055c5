"""Liveness and reachability, each in one pass over nodes in topological order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from onnxifi_py.model.index import Node


class Operation(Protocol):
    """A node, or anything else that reads values and writes others."""

    @property
    def reads(self) -> Sequence[str]: ...
    @property
    def writes(self) -> Sequence[str]: ...


def reach[T: Operation](
    nodes: Sequence[T],
    values: Iterable[str] = (),
    *,
    roots: Callable[[T], bool] | None = None,
    forward: bool = False,
) -> list[T]:
    """The nodes that lead to these values or roots or, going `forward`, depend on them.

    The roots are included, and the order is kept. Going back from a graph's outputs, this is dead
    code elimination. O(nodes + edges).
    """
    reached, found = set(values), []
    for node in nodes if forward else reversed(nodes):
        near, far = (node.reads, node.writes) if forward else (node.writes, node.reads)
        if not reached.isdisjoint(near) or (roots and roots(node)):
            reached.update(far)
            found.append(node)
    return found if forward else found[::-1]


def reads_of(nodes: Collection[Operation]) -> list[str]:
    """What the nodes read and do not give themselves, in order of first use."""
    given = {name for node in nodes for name in node.writes}
    return list({name: None for node in nodes for name in node.reads if name not in given})


def outputs_of(nodes: Collection[Node]) -> list[str]:
    """What the nodes give that the rest of their graph needs; failing that, the last result."""
    inside, graph = set(nodes), next(iter(nodes)).graph
    results = set(graph.outputs)
    written = [name for node in nodes for name in node.writes]
    needed = [
        name
        for name in written
        if name in results or not inside.issuperset(graph.readers.get(name, ()))
    ]
    return needed or written[-1:]
