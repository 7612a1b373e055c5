"""The report as one page that works offline."""

from __future__ import annotations

import json
from importlib.resources import files
from typing import Any

import networkx as nx

from onnxifi_py.model.inference import port
from onnxifi_py.model.sizes import shape_text
from onnxifi_py.model.types import dims, type_text
from onnxifi_py.partition.result import Partition
from onnxifi_py.regions.pieces import pieces_of
from onnxifi_py.report.text import advice, summary, where
from onnxifi_py.wording import percent, scaled


def html_report(part: Partition, title: str) -> str:
    """All text from the model travels as JSON, and the page sets it only as text."""
    data = json.dumps(_page_data(part, title)).replace("<", "\\u003c")
    return files(__package__).joinpath("page.html").read_text("utf-8").replace("{{data}}", data)


def _page_data(part: Partition, title: str) -> dict[str, Any]:
    model, costs = part.source, part.costs
    pieces = pieces_of(model, part.regions)
    numbers = {region: number for number, region in enumerate(part.regions)}
    notes = {name: f"region {numbers[r]}" for r in part.regions for name in r.nodes}
    notes |= {left.node: str(left.reason) for left in part.fallback}
    flow: nx.DiGraph[int] = nx.DiGraph()
    flow.add_nodes_from(range(len(pieces)))
    giver = {name: index for index, p in enumerate(pieces) for name in p.writes}
    for index, piece in enumerate(pieces):
        for name in (name for name in piece.reads if name in giver):
            flow.add_edge(giver[name], index)
            flow.edges[giver[name], index].setdefault("tensors", []).append(name)

    def tensor(name: str) -> list[str]:
        type_ = port(model.types, name).type
        return [
            name,
            f"{type_text(type_)} {shape_text(dims(type_))}",
            scaled(costs.bytes(name), "B"),
        ]

    layers = dict(enumerate(map(sorted, nx.topological_generations(flow))))
    layout = nx.multipartite_layout(flow, subset_key=layers, align="horizontal")
    columns, rows = (
        sorted({round(float(xy[axis]), 9) for xy in layout.values()}) for axis in (0, 1)
    )
    return {
        "title": title,
        "summary": summary(part, title),
        "advice": advice(part, fixes=True),
        "blockers": [
            [
                b.op,
                b.reason,
                b.nodes,
                b.regions_saved,
                percent(b.flops_gained, part.totals.flops),
                scaled(b.bytes_removed, "B"),
            ]
            for b in part.blockers
        ],
        "pieces": [
            {
                "label": f"Region {numbers[piece.region]}" if piece.region else "Fallback",
                "backend": where(piece.region) if piece.region else "",
                "column": columns.index(round(float(layout[index][0]), 9)),
                "row": rows.index(round(float(layout[index][1]), 9)),
                "flops": percent(sum(map(costs.flops_within, piece.members)), part.totals.flops),
                "nodes": [
                    [n.name, n.op, notes[n.name]]
                    for top in piece.members
                    for n in top.walk()
                    if n.name in notes
                ],
                "inputs": [*map(tensor, piece.reads)],
                "outputs": [*map(tensor, piece.writes)],
            }
            for index, piece in enumerate(pieces)
        ],
        "edges": [
            {
                "from": a,
                "to": b,
                "tensors": names,
                "size": scaled(sum(map(costs.bytes, names)), "B"),
            }
            for a, b in flow.edges
            for names in [flow.edges[a, b]["tensors"]]
        ],
    }
