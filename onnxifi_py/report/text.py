"""Reports for the terminal. Names from the model are printed as text, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.export.quantize import Quantized
from onnxifi_py.model.types import shape_text
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.result import Partition
from onnxifi_py.wording import count, printable

_ROWS = 6  # of each table, so that the report fits one screen


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """Lines of columns, each aligned by its "<" or ">" in `align`."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        space = " " * (width - cell_len(cell))
        return cell + space if side == "<" else space + cell

    return ["  " + "  ".join(map(padded, row, widths, align)).rstrip() for row in cells]


def percent(part: float, whole: float) -> str:
    """Never rounds to all or to nothing."""
    share = 100 * part / whole if whole else 0
    return f"{share:.0f}%" if share in (0, 100) else f"{min(max(share, 0.1), 99.9):.1f}%"


def scaled(number: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(number) < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}"


def where(region: Region) -> str:
    return " ".join((region.backend, *region.options.values()))


def partition_report(part: Partition, title: str) -> str:
    totals = part.totals
    lines = [
        f"{printable(title)}: {count(len(part.regions), 'region')} for "
        + printable(", ".join(backend.name for backend in part.backends)),
        f"  Offloaded: {totals.nodes_offloaded:,} of {count(totals.nodes, 'node')} "
        f"({percent(totals.nodes_offloaded, totals.nodes)}), "
        f"{percent(totals.flops_offloaded, totals.flops)} of an estimated "
        f"{scaled(totals.flops, 'FLOPs')}",
        f"  Crossing the cuts: about {scaled(totals.bytes_crossing, 'B')} in each run",
    ]
    if any(region.simulated for region in part.regions):
        lines.append("  A profile's regions are simulated: they run on onnxruntime.")
    for section in (_regions(part), _left_behind(part)):
        lines += ["", *section] if section else []
    return "\n".join(lines)


def _regions(part: Partition) -> list[str]:
    if not part.regions:
        return []
    flops = [part.flops(region) for region in part.regions]
    largest = sorted(sorted(range(len(flops)), key=lambda number: -flops[number])[: _ROWS - 1])
    rows = [
        (
            number,
            printable(where(region), 22),
            f"{len(region.nodes):,}",
            percent(flops[number], part.totals.flops),
            printable(region.members[0].name, 30),
        )
        for number in largest
        for region in [part.regions[number]]
    ]
    lines = table(("Region", "Backend", "Nodes", "FLOPs", "First node"), rows, "><>><")
    return lines + _more(len(flops) - len(rows), "smaller region")


def _left_behind(part: Partition) -> list[str]:
    if not part.fallback:
        return []
    groups = Counter((left.op, left.reason, left.backend) for left in part.fallback)
    rows = [
        (
            printable(op, 32),
            f"{number:,}",
            printable(reason, 90) + ("" if home == FALLBACK else f" (runs on {home})"),
        )
        for (op, reason, home), number in groups.most_common(_ROWS)
    ]
    lines = table(("Left behind", "Nodes", "Reason"), rows, "<><")
    return lines + _more(len(groups) - len(rows), "more group")


def _more(number: int, noun: str) -> list[str]:
    return [f"  and {count(number, noun)}; --json lists all"] if number else []


def run_report(summary: Mapping[str, Any], *, generated: bool) -> str:
    checked = "ok" in summary
    rows = [
        (
            printable(row["name"], 40),
            row["type"],
            "" if row["shape"] is None else shape_text(row["shape"]),
            f"{row['error']:.1e}" if checked else "",
        )
        for row in summary["outputs"]
    ]
    lines = [
        f"Ran once on {'generated' if generated else 'the given'} inputs, with "
        f"{count(summary['regions'], 'region')} offloaded, in {summary['seconds'] * 1e3:.1f} ms",
        *table(("Output", "Type", "Shape", "Error" * checked), rows, "<<<>"),
    ]
    if checked:
        verdict = "OK: the same answers as" if summary["ok"] else "MISMATCH: other answers than"
        lines.append(f"{verdict} onnxruntime, at a tolerance of {summary['tolerance']:g}")
    return "\n".join(lines)


def backends_report(backends: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (b["name"], b["ops"] or "", ", ".join(b["options"]) if b["available"] else b["reason"])
        for b in backends
    ]
    return "\n".join(table(("Backend", "Ops", "Options"), rows, "<><"))


def quantize_report(result: Quantized, *, generated: bool) -> str:
    rows = [(printable(name, 50), f"{value:.1e}") for name, value in result.errors.items()]
    return "\n".join(
        [
            f"Quantised {count(result.weights, 'weight')} and "
            f"{count(result.activations, 'activation')} to {result.dtype}",
            f"  Weights: {scaled(result.bytes_before, 'B')} became {scaled(result.bytes_after, 'B')} "
            f"({percent(result.bytes_after, result.bytes_before)})",
            f"  Against the float model, on {'generated' if generated else 'the given'} inputs:",
            *table(("Output", "Error"), rows, "<>"),
        ]
    )
