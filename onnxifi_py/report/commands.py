"""What the other commands print."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxifi_py.export.quantize import Quantized
from onnxifi_py.model.types import shape_text
from onnxifi_py.wording import count, percent, printable, scaled, table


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


def split_report(manifest: Mapping[str, Any], folder: str) -> str:
    pieces = manifest["pieces"]
    rows = [
        (
            p["file"],
            printable(p["backend"], 22),
            p["nodes"],
            p["opset"],
            printable(p["first_node"] or "", 28),
        )
        for p in pieces[:12]
    ]
    lines = table(("File", "Backend", "Nodes", "Opset", "First node"), rows, "<<>><")
    lines += [f"  and {len(pieces) - len(rows)} more"] * (len(pieces) > len(rows))
    return "\n".join(
        [*lines, "", f"Wrote {count(len(pieces), 'piece')} and manifest.json to {folder}"]
    )
