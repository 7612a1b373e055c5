"""partition split MODEL"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples


@with_cut_options
def split(
    model: options.Model,
    cut_options: CutOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: <stem>.pieces, here.")
    ] = None,
    inputs: options.Samples = None,
    compile_: Annotated[
        bool, Option("--compile", help="Put the vendor's files beside each offloaded piece.")
    ] = False,
    sample_format: Annotated[
        Literal["npz", "npy", "raw"], Option(help="Also a file for each tensor, with a list.")
    ] = "npz",
    custom_ops: options.CustomOps = None,
    as_json: options.Json = False,
) -> None:
    """Write each piece as a standalone ONNX file, with a manifest."""
    from onnxifi_py.export import split as exporter
    from onnxifi_py.report.commands import split_report

    path, samples = model_path(model), read_samples(inputs)
    output = output or Path(f"{path.stem}.pieces")
    manifest = exporter.split(
        cut_options.partitioned(path),
        output,
        samples,
        compile=compile_,
        sample_format=sample_format,
        custom_ops=custom_ops or (),
    )
    if as_json:
        options.print_json(manifest)
    else:
        print(split_report(manifest, str(output)))
