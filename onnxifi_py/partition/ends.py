"""Leave a model's cheap beginning or end to the host, where that saves a round trip to an NPU."""

from __future__ import annotations

from collections.abc import Callable, Container

from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.costs import Costs, is_product
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Model, Node
from onnxifi_py.regions.grouping import Group

Cut = tuple[list[list[Node]], dict[Node, Refusal]]  # as `Grouper.regions` gives it
_MOST_LOST = 0.004  # of the FLOPs, at each end
_REASON = Refusal("it does little, and taking it would cost a region", Code.BOUNDS)


def without_ends(
    model: Model,
    nodes: Group,
    cut: Cut,
    regroup: Callable[[set[Node]], Cut],
    pinned: Container[str],
) -> Cut:
    """A mask or a detector's last step often has one op that the device lacks, among cheap ones.

    An end is what comes before every product, or after every one. Of it, the part that lies
    beyond a node left behind is given up.
    """
    flops = Costs.of(model).flops_within
    allowance = _MOST_LOST * sum(map(flops, nodes))
    for forward in (True, False):
        groups, held = cut
        taken = {node for group in groups for node in group}
        middle = set(reach(nodes, roots=is_product, forward=forward))
        end = [node for node in nodes if node not in middle]
        beyond = reach(end, roots=set(end).difference(taken).__contains__, forward=not forward)
        given_up = [node for node in beyond if node in taken]
        if middle and given_up and not any(node.name in pinned for node in given_up):
            fewer, tied = regroup(taken.difference(given_up))
            lost = sum(map(flops, (*given_up, *tied)))
            if 0 < len(fewer) < len(groups) and lost <= allowance:
                cut = fewer, held | dict.fromkeys((*given_up, *tied), _REASON)
    return cut
