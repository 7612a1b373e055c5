"""What the other commands print."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from onnxifi_py.export.compile import Compilation
from onnxifi_py.export.quantize.result import Placement, Quantized
from onnxifi_py.measure.bench import Benchmark
from onnxifi_py.measure.verdict import Verdict
from onnxifi_py.model.sizes import shape_text
from onnxifi_py.partition.result import Partition
from onnxifi_py.regions.enclosed import Enclosed
from onnxifi_py.report.text import left_behind, rewritten, where
from onnxifi_py.runtime.checks.difference import Difference, least_tolerance, worst
from onnxifi_py.wording import count, percent, printable, scaled, table

_ROWS = 12
_LARGE = 0.15  # an error at which a quantised model is seldom of use
_USELESS = 1  # an error that no one would tolerate
_NOTHING = "Nothing is offloaded. 'partition MODEL --explain', with the same options, says why."


def run_report(summary: Mapping[str, Any], *, generated: bool) -> str:
    """What `partition run` prints."""
    rows = [
        (
            printable(row["name"], 40),
            row["type"],
            "" if row["shape"] is None else shape_text(row["shape"]),
        )
        for row in summary["outputs"]
    ]
    first = (
        f"Ran once on {'generated' if generated else 'the given'} inputs, with "
        f"{count(summary['regions'], 'region')} offloaded, in {_ms(summary['seconds'])}"
    )
    if any(region["checked_runs"] for region in summary["stats"]["regions"]):
        first += ", with the comparison to the fallback"
    notes = [
        printable(f"  Region {number} ran on the fallback: {region['reason']}")
        for number, region in enumerate(summary["stats"]["regions"])
        if region["fallback_runs"]
    ]
    return "\n".join([first, *notes[:_ROWS], *table(("Output", "Type", "Shape"), rows, "<<<")])


def backends_report(backends: Sequence[Mapping[str, Any]]) -> str:
    """What `partition backends` prints."""
    rows = [
        (b["name"], b["ops"] or "", ", ".join(b["options"]) if b["available"] else b["reason"])
        for b in backends
    ]
    return "\n".join(table(("Backend", "Ops", "Options"), rows, "<><"))


def backend_report(backend: Mapping[str, Any]) -> str:
    """What `partition backends SPEC` prints."""
    facts = {**backend["options"], **backend["information"]}
    lines = [backend["name"], *(f"  {key}: {value}" for key, value in facts.items())]
    lines += [f"  pattern: {pattern}" for pattern in backend["patterns"]]
    ops = printable(f"{count(len(backend['ops']), 'op')}: {' '.join(backend['ops'])}")
    wrapped = textwrap.wrap(ops, 100, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([*map(printable, lines), *wrapped])


def quantize_report(result: Quantized, *, generated: bool) -> str:
    """What `partition quantize` prints."""
    rows = [(printable(name, 50), f"{value:.1e}") for name, value in result.errors.items()]
    fit, samples = result.placement, "generated inputs" if generated else "the given inputs"
    if fit and fit.held_out:
        samples += f", of which {fit.held_out} {'was' if fit.held_out == 1 else 'were'} held out"
    return "\n".join(
        [
            f"Quantised {count(result.weights, 'weight')} and "
            f"{count(result.activations, 'activation')} to {result.dtype}",
            f"  Weights: {scaled(result.bytes_before, 'B')} became {scaled(result.bytes_after, 'B')} "
            f"({percent(result.bytes_after, result.bytes_before)})",
            *(_fit(fit) if fit else ()),
            f"  Against the float model, on {samples}:",
            *table(("Output", "Error"), rows, "<>"),
            *(_judgement(result, fit) if fit else ()),
        ]
    )


def _judgement(result: Quantized, fit: Placement) -> list[str]:
    if not result.ok:
        return [f"  That is beyond the tolerance of {fit.tolerance:g}."]
    if fit.tolerance is not None or max(result.errors.values()) < _LARGE:
        return []
    wider = "--type int16, or " if result.dtype == "int8" else ""
    return [f"  That is large. Try {wider}a --tolerance."]


def _fit(fit: Placement) -> list[str]:
    lines = [
        f"  {count(fit.regions, 'region')} for {printable(fit.backend)}, with {percent(fit.share, 1)} of the FLOPs"
    ]
    lines += rewritten(fit.rewrites)
    if fit.raised:
        lines.append(
            printable(
                f"  Raised to 16 bits: {count(len(fit.raised), 'node')}, from {fit.raised[0]}"
            )
        )
    return lines + left_behind(fit.left)


def split_report(manifest: Mapping[str, Any], folder: str) -> str:
    """What `partition split` prints."""
    pieces = manifest["pieces"]
    rows = [
        (
            p["file"],
            printable(p["device"], 22),
            p["nodes"],
            p["opset"],
            printable(p["first_node"] or "", 28),
        )
        for p in pieces[:_ROWS]
    ]
    lines = table(("File", "Backend", "Nodes", "Opset", "First node"), rows, "<<>><")
    if len(pieces) > len(rows):
        lines.append(f"  and {len(pieces) - len(rows)} more, listed in manifest.json")
    lines += [
        printable(f"Some work lies {Enclosed(**each)}") for each in manifest["not_shipped"][:_ROWS]
    ]
    if not (any(piece["offloaded"] for piece in pieces) or manifest["not_shipped"]):
        lines.append(_NOTHING)
    if compiled := [name for piece in pieces for name in piece.get("compiled", ())]:
        more = f" and {len(compiled) - _ROWS} more" if compiled[_ROWS:] else ""
        lines.append(f"Compiled: {', '.join(compiled[:_ROWS])}{more}")
    return "\n".join(
        [*lines, "", f"Wrote {count(len(pieces), 'piece')} and manifest.json to {folder}"]
    )


def compile_report(result: Compilation) -> str:
    """What `partition compile` prints."""
    share = percent(result.flops_precompiled, result.flops)
    lines = [
        f"Precompiled {count(result.regions, 'region')} for {result.backend}, with {share} of the FLOPs"
    ]
    lines += [
        f"  Left on the host: {m['node']} ({m['op']}), {m['reason']}" for m in result.moved[:_ROWS]
    ]
    lines += [f"  Some work lies {each}" for each in result.not_shipped[:_ROWS]]
    lines = [*map(printable, lines)]
    if result.differences is None:
        return "\n".join(
            [*lines, "The file was not run. That takes --inputs, and a model without random ops."]
        )
    rows = [
        (printable(n, 60), str(d).removeprefix("error ")) for n, d in result.differences.items()
    ]
    said = f"OK: the file gives this model's answers, at a tolerance of {result.tolerance:g}"
    if not result.ok:
        said = _mismatch(result.tolerance, worst(result.differences.values()))
    return "\n".join([*lines, *table(("Output", "Error"), rows[:_ROWS], "<<"), said])


def _ms(seconds: float) -> str:
    return (
        ""
        if seconds == math.inf
        else f"{seconds * 1e3:,.3g} ms"
        if seconds < 0.1
        else f"{seconds * 1e3:,.0f} ms"
    )


def verify_report(verdict: Verdict) -> str:
    """What `partition verify` prints."""
    errors = [check.error for check in verdict.regions if check.error is not None]
    lines = []
    if verdict.regions and verdict.unchecked is None:
        unreached = len(verdict.regions) - len(errors)
        lines.append(
            f"{count(len(errors), 'region')} checked alone; the largest error is {max(errors, default=0):.1e}"
        )
        if unreached:
            lines[-1] += f" ({unreached} more were not reached by these inputs)"
    elif verdict.unchecked is None:
        lines.append(_NOTHING)
    elif verdict.unchecked:
        lines.append(
            f"Not checked, since nothing was captured for them: {', '.join(verdict.unchecked)}"
        )
    blamed = {fault.region for fault in verdict.faults}
    others = [check for check in verdict.regions if not check.ok and check.region not in blamed]
    for check in others[:_ROWS]:
        part = "Region" if verdict.unchecked is None else "Piece"
        lines.append(f"  {part} {check.region}: {check.difference}")
        if check.rounding:
            lines.append(
                f"    No node is at fault: rounding alone moves the fallback as far ({check.rounding})"
            )
    for fault in verdict.faults[:_ROWS]:
        nodes = [f"{name} ({op})" for name, op in zip(fault.nodes, fault.ops, strict=True)]
        named = (
            " + ".join(nodes)
            if len(nodes) <= 4
            else f"{len(nodes)} nodes from {nodes[0]} to {nodes[-1]}"
        )
        result = f"fails: {fault.problem}" if fault.problem else fault.difference
        lines += [
            f"  Region {fault.region}: {named}, {result}",
            f"    Avoid it with {fault.flag}, or --deny {fault.ops[fault.blamed]}",
        ]
    if verdict.note:
        lines.append(f"The whole model: {verdict.note}")
    lines = [*map(printable, lines)]
    ranked = sorted(verdict.differences.items(), key=lambda item: -least_tolerance(item[1]))
    if rows := [(printable(n, 60), str(d).removeprefix("error ")) for n, d in ranked[:_ROWS]]:
        lines += table(("Output", "Error"), rows, "<<")
    return "\n".join([*lines, _conclusion(verdict)])


def _conclusion(verdict: Verdict) -> str:
    if verdict.ok:
        part = ", as far as they were captured" if verdict.unchecked else ""
        return f"OK: the same answers as onnxruntime{part}, at a tolerance of {verdict.tolerance:g}"
    if not verdict.faults and any(check.is_idle for check in verdict.regions):
        return "FAILED: only the fallback ran. Give ordinary data with --inputs."
    missed = (check.tolerance for check in verdict.regions if not check.ok)
    return _mismatch(min(missed, default=verdict.tolerance), verdict.largest)


def _mismatch(tolerance: float, largest: Difference) -> str:
    least = least_tolerance(largest)
    advice = f"; --tolerance {least * 1.05:.2g} would pass" if least < _USELESS else ""
    return f"MISMATCH at a tolerance of {tolerance:g}{advice}"


def slower_report(speed: float) -> str:
    """What `partition run --check` adds for a cut that loses time."""
    return (
        f"It is slower than onnxruntime alone: {speed:.2f} times its speed on this machine.\n"
        "If speed is the aim, use onnxifi_py.InferenceSession or 'partition tune', which measure."
    )


def tune_report(part: Partition, title: str) -> str:
    """What `partition tune` prints."""
    plain = part.trials[0].seconds
    rows = [
        (
            t.plan,
            t.regions,
            _ms(t.seconds),
            f"{plain / t.seconds:.2f}x",
            f"{t.error:.1e}",
            "" if t.score is None else f"{t.score:.4g}",
            "chosen" if t.chosen else printable(t.reason[:60]),
        )
        for t in part.trials
    ]
    shares = Counter[str]()
    for region in part.regions:
        label = f"{where(region)}, fixed shapes" if region.specializations else where(region)
        shares[label] += part.flops(region)
    placed = [
        f"  {percent(flops, part.totals.flops)} of the FLOPs on {printable(label)}"
        for label, flops in shares.items()
    ]
    score = "" if part.trials[0].score is None else "Score"
    plans = table(("Plan", "Regions", "Time", "Speed", "Error", score, ""), rows, "<>>>>><")
    return "\n".join(
        [
            f"{printable(title)}: {count(len(part.regions), 'region')}, within a tolerance of {part.tolerance:g}",
            *placed,
            "",
            *plans,
            "",
        ]
    )


def bench_report(result: Benchmark) -> str:
    """What `partition bench` prints."""
    sides = [
        ("partitioned", result.latency, result.startup),
        ("onnxruntime", result.onnxruntime_latency, result.onnxruntime_startup),
    ]
    rows = [
        (name, _ms(t.median), f"{_ms(t.low)} to {_ms(t.high)}", t.runs, _ms(start))
        for name, t, start in sides
    ]
    total = sum(piece.seconds for piece in result.pieces)
    slowest = sorted(result.pieces, key=lambda piece: -piece.seconds)[:_ROWS]
    pieces = [
        (p.piece, _ms(p.seconds), percent(p.seconds, total), printable(p.label, 52))
        for p in slowest
    ]
    return "\n".join(
        [
            f"{result.speedup:.2f}x the speed of onnxruntime",
            *_fallback_notes(result.regions),
            *table(("", "Median", "Quartiles", "Runs", "Start-up"), rows, "<>>>>"),
            "",
            *table(
                ("Piece", "Time", "Share", f"(the slowest of {len(result.pieces)})"), pieces, ">>><"
            ),
        ]
    )


def _fallback_notes(regions: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each region whose runs were not all its backend's."""
    notes = []
    for number, region in enumerate(regions):
        if missed := region["fallback_runs"]:
            what = f"made {missed:,} of its {missed + region['runs']:,} runs on the fallback"
            if not region["runs"]:
                what = f"never computed on {region['backend']}, so the fallback was timed"
            notes.append(printable(f"  Region {number} {what}: {region['reason']}"))
    return notes[:_ROWS]
