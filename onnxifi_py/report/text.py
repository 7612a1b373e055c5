"""Reports for the terminal. Names from the model are printed as text, never as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.partition.load import DEVICE_SPEED, LINK_SPEED
from onnxifi_py.partition.planner import Applied
from onnxifi_py.partition.result import Partition, Placed, Why
from onnxifi_py.regions.region import Region
from onnxifi_py.wording import count, option_words, percent, printable, scaled, table

_REAL_WORK = 1e-4  # a region with a smaller share of the FLOPs is not worth its two cuts
_ROWS = 5  # of each table, so that the report fits one screen


def where(region: Region) -> str:
    """A region's backend with its options."""
    words = region.device_name, *option_words(region.options)
    return " ".join(words).replace("ExecutionProvider", "")


def summary(part: Partition, title: str) -> list[str]:
    """The lines that begin a report."""
    totals, names = part.totals, Counter(backend.name for backend in part.backends)
    lines = [
        f"{printable(title)}: {count(len(part.regions), 'region')} for "
        + printable(", ".join(n if c == 1 else f"{c} x {n}" for n, c in names.items())),
        f"  Offloaded: {totals.nodes_offloaded:,} of {count(totals.nodes, 'node')} "
        f"({percent(totals.nodes_offloaded, totals.nodes)}), "
        f"{percent(totals.flops_offloaded, totals.flops)} of an estimated "
        f"{scaled(totals.flops, 'FLOPs')}",
        *_not_shipped(part),
        f"  Crossing the cuts: about {scaled(totals.bytes_crossing, 'B')} in each run",
    ]
    if any(region.simulated for region in part.regions):
        lines.append("  A profile's regions are simulated: they run on onnxruntime.")
    return lines + rewritten(part.rewrites)


def rewritten(rewrites: Sequence[Applied]) -> list[str]:
    """A line on what was rewritten, if anything was. What was only simplified is one item."""
    said = [
        f"{r.op} ({r.rewrite}, {count(len(r.nodes), 'node')})"
        for r in rewrites
        if r.rewrite != "simplify"
    ]
    if gone := sum(len(r.nodes) for r in rewrites if r.rewrite == "simplify"):
        said.append(f"{count(gone, 'node')} folded or dropped (simplify)")
    return [printable(f"  Rewritten: {', '.join(said)}")] if said else []


def _not_shipped(part: Partition) -> list[str]:
    lines = []
    for each in part.not_shipped[:_ROWS]:
        share = percent(sum(part.flops(part.regions[n]) for n in each.regions), part.totals.flops)
        lines.append(printable(f"    {share} of the FLOPs lie {each}"))
    return lines


def advice(part: Partition, *, fixes: bool) -> list[str]:
    """Sentences on what would give fewer or better regions."""
    lines = []
    steps = part.fixes if fixes else []
    for fix in steps:
        ops = "this op" if len(fix.ops) == 1 else f"these {len(fix.ops)} ops"
        lines.append(
            f"Add {ops}, and {len(part.regions)} regions become {fix.regions}: {', '.join(fix.ops)}"
        )
    if hint := part.shape_hint:
        flags = " ".join(
            f"--shape {name}={'x'.join(map(str, s))}" for name, s in hint.shapes.items()
        )
        gain = f"{percent(hint.share, 1)} of the FLOPs in {count(hint.regions, 'region')}"
        lines.append(f"Fixed shapes would offload {gain}. With your own sizes, add: {flags}")
    if part.needs_integers:
        lines.append(
            "The backend takes no floats. 'partition quantize --type int8' makes a model for it"
        )
    if idle := sum(part.flops(region) < _REAL_WORK * part.totals.flops for region in part.regions):
        least = scaled(max(_REAL_WORK * part.totals.flops, 1), "").replace(" ", "")
        lines.append(
            f"{count(idle, 'region')} with no real work to do: drop with --min-flops {least}"
        )
    if fixes and any(
        min(b.regions_saved, b.flops_gained, b.bytes_removed) < 0 for b in part.blockers
    ):
        lines.append(
            "A negative figure is a cost: the nodes around these stay behind, so taking only these "
            "adds a region, or moves a cut to a larger tensor"
        )
    return [*map(printable, lines)]


def partition_report(
    part: Partition,
    title: str,
    *,
    explain: bool = False,
    speeds: tuple[float, float] = (LINK_SPEED, DEVICE_SPEED),
) -> str:
    """What `partition MODEL` prints. The `speeds` are those of a link and of a device."""
    hints = advice(part, fixes=explain)
    if not explain and len(part.regions) > max(len(part.stages), 1):
        hints.append("--explain shows what would join the regions")
    tables = (
        [_blockers(part)]
        if explain
        else [_stages(part, *speeds) or _regions(part), left_behind(part.fallback)]
    )
    sections = (summary(part, title), *tables, [f"  {hint}" for hint in hints])
    return "\n\n".join("\n".join(section) for section in sections if section)


def _blockers(part: Partition) -> list[str]:
    """Those that change nothing come last here, even after those that cost a region."""
    ranked = sorted(part.blockers, key=lambda b: not (b.regions_saved or b.flops_gained))
    rows = [
        (
            printable(b.op, 32),
            f"{b.nodes:,}",
            b.regions_saved,
            percent(b.flops_gained, part.totals.flops),
            scaled(b.bytes_removed, "B"),
            printable(b.reason, 90),
        )
        for b in ranked[: 2 * _ROWS]
    ]
    lines = table(
        ("If it took", "Nodes", "Regions saved", "FLOPs gained", "Bytes removed", "Reason"),
        rows,
        "<>>>><",
    )
    lines += _more(len(part.blockers) - len(rows), "more blocker")
    return lines if rows else []


def why_report(answers: Sequence[Why]) -> str:
    """What `--why` prints."""

    def line(placed: Placed) -> str:
        place = f"runs on the fallback ({placed.backend}): " if placed.backend else ""
        where = (
            f"{place}{placed.reason}"
            if placed.region is None
            else f"is in region {placed.region}, on {placed.device}"
        )
        return printable(f"{placed.node} ({placed.op}) {where}")

    lines = []
    for answer in answers[:_ROWS]:
        lines.append(line(answer.placed))
        if answer.path:
            first, *_, last = answer.path
            lines.append(f"  This path keeps regions {first.region} and {last.region} apart:")
            lines += [f"    {line(step)}" for step in answer.path]
    return "\n".join(lines + _more(len(answers[_ROWS:]), "more node"))


def _stages(part: Partition, link_speed: float, device_speed: float) -> list[str]:
    if not part.stages:
        return []
    rows = [
        (
            each.stage,
            printable(where(part.regions[each.regions[0]]) if each.regions else each.device, 30),
            len(each.regions),
            scaled(each.weight_bytes, "B"),
            percent(each.flops, part.totals.flops),
            scaled(each.bytes_in, "B"),
            scaled(each.bytes_out, "B"),
        )
        for each in part.stages
    ]
    slowest = max(part.stages, key=lambda each: each.seconds(link_speed, device_speed))
    is_work = slowest.seconds(link_speed, device_speed) == slowest.flops / device_speed
    return [
        *table(("Stage", "Device", "Regions", "Weights", "FLOPs", "In", "Out"), rows, "><>>>>>"),
        f"  Expect {part.throughput(link_speed, device_speed):,.4g} runs a second, with links of "
        f"{scaled(link_speed, 'bit/s')} and devices of {scaled(device_speed, 'FLOPs/s')}. "
        f"The {'work' if is_work else 'traffic'} of stage {slowest.stage} bounds that.",
    ]


def _regions(part: Partition) -> list[str]:
    if not part.regions:
        return []
    flops = [part.flops(region) for region in part.regions]
    largest = sorted(sorted(range(len(flops)), key=lambda number: -flops[number])[: _ROWS - 2])
    rows = [
        (
            number,
            printable(where(region), 30),
            f"{len(region.nodes):,}",
            percent(flops[number], part.totals.flops),
            printable(region.members[0], 30),
        )
        for number in largest
        for region in [part.regions[number]]
    ]
    lines = table(("Region", "Backend", "Nodes", "FLOPs", "First node"), rows, "><>><")
    return lines + _more(len(flops) - len(rows), "smaller region")


def left_behind(nodes: Sequence[Placed]) -> list[str]:
    """A table of the most frequent reasons."""
    if not nodes:
        return []
    groups = Counter((left.op, left.reason, left.backend) for left in nodes)
    rows = [
        (
            printable(op, 32),
            f"{number:,}",
            printable(str(reason), 90) + ("" if home == FALLBACK else f" (runs on {home})"),
        )
        for (op, reason, home), number in groups.most_common(_ROWS)
    ]
    lines = table(("Left behind", "Nodes", "Reason"), rows, "<><")
    return lines + _more(len(groups) - len(rows), "more group")


def _more(number: int, noun: str) -> list[str]:
    return [f"  and {count(number, noun)}; --json lists all"] if number else []
