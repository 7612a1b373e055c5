"""partition compile MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples
from onnxifi_py.errors import OnnxifiError


@with_cut_options
def compile_(
    model: options.Model,
    cut_options: CutOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.compiled.onnx, here.")
    ] = None,
    inputs: options.Samples = None,
    tolerance: options.Tolerance = None,
    embed: Annotated[
        bool, Option(help="Keep the code in the file. From files beside it, it starts much sooner.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Write one file with precompiled regions, for onnxruntime with the vendor's provider."""
    from onnxifi_py.export.compile import compile_model
    from onnxifi_py.model.atomic import check_target
    from onnxifi_py.model.read import is_partitioned
    from onnxifi_py.partition.result import Partition
    from onnxifi_py.report.commands import compile_report
    from onnxifi_py.report.text import partition_report

    path, samples = model_path(model), read_samples(inputs)
    output = output or Path(f"{path.stem}.compiled.onnx")
    check_target(output, [path, *(inputs or ())])
    if "backend" not in cut_options.given and not is_partitioned(path):
        raise OnnxifiError("Name the backend to compile for, such as -b qnn:soc_model=SM8650.")
    part = cut_options.partitioned(path)
    if isinstance(part, Partition) and not as_json:
        print(f"{partition_report(part, path.name)}\n")
    result = compile_model(part, output, samples, tolerance=tolerance, embed=embed)
    if as_json:
        options.print_json(result.to_dict() | {"output": str(output)})
    else:
        print(f"{compile_report(result)}\nWrote {', '.join([str(output), *result.code_files])}")
    if not result.ok:
        raise Exit(1)
