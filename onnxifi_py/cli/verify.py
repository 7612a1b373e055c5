"""partition verify MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples
from onnxifi_py.errors import OnnxifiError


@with_cut_options
def verify(
    model: options.Model,
    cut_options: CutOptions,
    inputs: options.Samples = None,
    tolerance: options.Tolerance = None,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="Write a small model for each fault.")
    ] = None,
    captured: Annotated[
        Path | None,
        Option(metavar="PATH", help="A device's outputs, to check against MODEL, a split folder."),
    ] = None,
    custom_ops: options.CustomOps = None,
    as_json: options.Json = False,
) -> None:
    """Check each region and the whole model against onnxruntime, and name the nodes at fault."""
    from onnxifi_py.export.captured import verify_captured
    from onnxifi_py.measure import verify as checker
    from onnxifi_py.report.commands import verify_report

    path = model_path(model)
    if captured:
        verdict = verify_captured(path, captured, tolerance=tolerance)
    elif (path / "manifest.json").exists():
        raise OnnxifiError(f"{path} is a split folder. Give the device's outputs with --captured.")
    else:
        samples = read_samples(inputs)
        verdict = checker.verify(
            cut_options.partitioned(path, isolate=True),
            samples,
            tolerance=tolerance,
            custom_ops=custom_ops or (),
        )
    written = verdict.save_repro(repro) if repro else []
    if as_json:
        options.print_json(verdict.to_dict() | {"repro": [*map(str, written)]})
    else:
        print(
            "\n".join(
                [verify_report(verdict), *(f"Wrote {file}, with its inputs" for file in written)]
            )
        )
    if not verdict.ok:
        raise Exit(1)
