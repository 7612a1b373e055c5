"""partition MODEL"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxifi_py.amounts import amount
from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.wording import printable


@with_cut_options
def cut(
    model: options.Model,
    cut_options: CutOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.partitioned.onnx, here.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and write no model.")] = False,
    explain: Annotated[bool, Option("--explain", help="Rank what would join the regions.")] = False,
    why: Annotated[
        list[str] | None,
        Option(
            metavar="NODE",
            help="Say where matching nodes run, and why. Writes no model without -o.",
        ),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as a page.")] = None,
    max_regions: Annotated[
        int | None, Option(min=0, metavar="N", help="Exit with 1 if there are more.")
    ] = None,
    require_offload: Annotated[
        str | None, Option(metavar="PERCENT", help="Exit with 1 if less of the FLOPs is offloaded.")
    ] = None,
    link_speed: Annotated[
        str, Option(metavar="BITS", help="A second, between stages. It serves only the report.")
    ] = "10G",
    device_speed: Annotated[str, Option(metavar="FLOPS", help="A second, likewise.")] = "10T",
    as_json: options.Json = False,
) -> None:
    """Partition a model, print the report and save the result."""
    from onnxifi_py.model.atomic import check_target, replacing
    from onnxifi_py.report.html import html_report
    from onnxifi_py.report.text import partition_report, why_report

    path, share = model_path(model), _percentage(require_offload)
    in_bytes = 8 if link_speed.removesuffix("/s").endswith("B") else 1
    speeds = in_bytes * amount(link_speed, "--link-speed"), amount(device_speed, "--device-speed")
    output = (
        None if dry_run or (why and not output) else output or Path(f"{path.stem}.partitioned.onnx")
    )
    if output and html and output.resolve() == html.resolve():
        raise OnnxifiError(f"The model and the page cannot both be written to {html}.")
    for target in filter(None, (output, html)):
        check_target(target, [path])
    part = cut_options.transform(path)
    throughput = part.throughput(*speeds) if part.stages else None
    answers = [answer for pattern in why or () for answer in part.why(pattern)]
    violations = part.violations(max_regions, share)
    output = None if violations else output
    if html:
        with replacing(html, part.source.files) as file:
            file.write(html_report(part, path.name).encode())
    if output:
        part.save(output)
    if as_json:
        extra = {
            "why": [*map(asdict, answers)],
            "throughput": throughput,
            "violations": violations,
            "output": output and str(output),
        }
        options.print_json(part.to_dict() | extra)
    else:
        print(
            why_report(answers)
            if why
            else partition_report(part, path.name, explain=explain, speeds=speeds)
        )
        if written := [str(target) for target in (output, html) if target]:
            print(f"Wrote {' and '.join(written)}")
    for violation in violations:
        print(f"failed: {printable(violation)}", file=sys.stderr)
    if violations:
        raise Exit(1)


def _percentage(text: str | None) -> float | None:
    try:
        share = None if text is None else float(text.removesuffix("%"))
    except ValueError:
        share = -1
    if share is not None and not 0 <= share <= 100:
        raise OnnxifiError(f"--require-offload takes a percentage from 0 to 100, not {text!r}.")
    return share
