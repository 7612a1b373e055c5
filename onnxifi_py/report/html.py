"""The report as one page that works offline."""

from __future__ import annotations

import json
from collections import Counter
from importlib.resources import files
from typing import Any

import networkx as nx

from onnxifi_py.model.inference import port
from onnxifi_py.model.sizes import shape_text
from onnxifi_py.model.types import dims, is_static, type_text
from onnxifi_py.partition.result import Partition
from onnxifi_py.regions.pieces import Piece, pieces_of
from onnxifi_py.report.text import advice, summary, where
from onnxifi_py.wording import count, percent, scaled


def html_report(part: Partition, title: str) -> str:
    """All text from the model travels as JSON, and the page sets it only as text."""
    data = json.dumps(_Page(part).data(title)).replace("<", "\\u003c")
    return files(__package__).joinpath("page.html").read_text("utf-8").replace("{{data}}", data)


class _Page:
    def __init__(self, part: Partition) -> None:
        self._part, self._model, self._costs = part, part.source, part.costs
        self._numbers = {name: n for n, region in enumerate(part.regions) for name in region.nodes}
        self._reasons = {left.node: str(left.reason) for left in part.fallback}

    def _share(self, flops: int) -> str:
        return percent(flops, self._part.totals.flops)

    def data(self, title: str) -> dict[str, Any]:
        part, model = self._part, self._model
        pieces = pieces_of(model, part.regions)
        flow = _flow(pieces)
        places = {n.name: i for i, p in enumerate(pieces) for top in p.members for n in top.walk()}
        ranked = sorted(enumerate(part.regions), key=lambda item: -part.flops(item[1]))
        sizes = {
            edge: sum(map(self._costs.bytes, flow.edges[edge]["tensors"])) for edge in flow.edges
        }
        return {
            "title": title,
            "summary": summary(part, title),
            "assumed": self._assumed(),
            "advice": advice(part, fixes=True),
            "inputs": model.required_inputs,
            "outputs": model.graph.outputs,
            "blockers": [
                [
                    b.op,
                    b.reason,
                    b.nodes,
                    b.regions_saved,
                    self._share(b.flops_gained),
                    scaled(b.bytes_removed, "B"),
                ]
                for b in part.blockers
            ],
            "regions": [
                [
                    f"Region {n}",
                    where(r),
                    len(r.nodes),
                    self._share(part.flops(r)),
                    places[r.members[0]],
                ]
                for n, r in ranked
                if r.members[0] in places
            ],
            "pieces": [
                self._piece(p) | place for p, place in zip(pieces, _layout(flow), strict=True)
            ],
            "edges": [
                {"from": a, "to": b, "bytes": size, "size": scaled(size, "B"), **flow.edges[a, b]}
                for (a, b), size in sizes.items()
            ],
        }

    def _assumed(self) -> str:
        types = {name: self._model.types[name] for name in self._model.required_inputs}
        open_ = [name for name, type_ in types.items() if dims(type_) and not is_static(type_)]
        said = ", ".join(f"{name} is {shape_text(self._costs.shape(name))}" for name in open_[:5])
        more = f", and so on for {len(open_) - 5} more" if open_[5:] else ""
        return f"Work and bytes assume that {said}{more}. --shape gives your own." if said else ""

    def _tensor(self, name: str) -> list[str]:
        type_, size = port(self._model.types, name).type, self._costs.bytes(name)
        return [name, f"{type_text(type_)} {shape_text(dims(type_))}", scaled(size, "B")]

    def _piece(self, piece: Piece) -> dict[str, Any]:
        """One of the fallback's may hold regions, in the bodies of its nodes."""
        part, numbers, reasons = self._part, self._numbers, self._reasons
        nodes = [node for top in piece.members for node in top.walk()]
        counted = [node for node in nodes if node.name in numbers or node.name in reasons]
        own = sorted({numbers[node.name] for node in nodes if node.name in numbers})
        work = Counter[str]()
        for node in counted:
            work[node.op] += self._costs.flops(node)
        label, inside, ops = "Fallback", "", Counter(node.op for node in counted)
        if piece.region and own:
            label = f"Region {own[0]}"
        elif own:
            label = next(node.op for node in piece.members if node.bodies)
            offloaded = self._share(sum(part.flops(part.regions[number]) for number in own))
            inside = f"{offloaded} in {count(len(own), 'region')} inside it"
        names = (name for node in nodes for name in (*node.reads, *node.writes))
        return {
            "label": label,
            "inside": inside,
            "isRegion": piece.region is not None,
            "backend": where(part.regions[own[0]]) if own else "",
            "flops": self._share(work.total()),
            "share": work.total() / (part.totals.flops or 1),
            "ops": [[op, ops[op], self._share(flops)] for op, flops in work.most_common()],
            "nodes": [
                [
                    n.name,
                    n.op,
                    reasons.get(n.name) or f"region {numbers[n.name]}",
                    n.name in reasons,
                ]
                for n in counted
            ],
            "tensors": [self._tensor(name)[:2] for name in dict.fromkeys((*names, *piece.writes))],
            "inputs": [*map(self._tensor, piece.reads)],
            "outputs": [*map(self._tensor, piece.writes)],
        }


def _flow(pieces: list[Piece]) -> nx.DiGraph[int]:
    flow: nx.DiGraph[int] = nx.DiGraph()
    flow.add_nodes_from(range(len(pieces)))
    giver = {name: index for index, piece in enumerate(pieces) for name in piece.writes}
    for index, piece in enumerate(pieces):
        for name in (name for name in piece.reads if name in giver):
            flow.add_edge(giver[name], index)
            flow.edges[giver[name], index].setdefault("tensors", []).append(name)
    return flow


def _layout(flow: nx.DiGraph[int]) -> list[dict[str, int]]:
    """A row for each generation, centred. A column is half as wide as a piece."""
    rows = [*map(sorted, nx.topological_generations(flow))]
    widest = max(map(len, rows), default=0)
    places = {
        index: {"row": number, "column": widest - len(row) + 2 * column}
        for number, row in enumerate(rows)
        for column, index in enumerate(row)
    }
    return [places[index] for index in flow]
