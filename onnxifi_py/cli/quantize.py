"""partition quantize MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxifi_py.cli import options
from onnxifi_py.cli.files import model_path, read_samples


def quantize(
    model: options.Model,
    inputs: options.Samples = None,
    dtype: Annotated[
        str, Option("--type", "--dtype", help="e4m3fn, e4m3fnuz, e5m2 or e5m2fnuz.")
    ] = "e4m3fn",
    weights_only: Annotated[
        bool, Option("--weights-only", help="Leave activations in float.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.fp8.onnx, here.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a float model to FP8, and report its size and error."""
    from onnxifi_py.export import quantize as exporter
    from onnxifi_py.model.write import check_target
    from onnxifi_py.report.commands import quantize_report

    path = model_path(model)
    output = output or Path(f"{path.stem}.fp8.onnx")
    check_target(output, [path, *(inputs or ())])
    result = exporter.quantize(
        path, read_samples(inputs), dtype=dtype, activations=not weights_only
    )
    result.save(output)
    if as_json:
        options.print_json(result.to_dict() | {"output": str(output)})
    else:
        print(f"{quantize_report(result, generated=not inputs)}\n\nWrote {output}")
