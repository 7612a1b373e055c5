"""partition quantize MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples

_TYPES = "int8 or int16, for one backend. Or FP8: e4m3fn, e4m3fnuz, e5m2 or e5m2fnuz."


@with_cut_options
def quantize(
    model: options.Model,
    cut_options: CutOptions,
    inputs: options.Samples = None,
    dtype: Annotated[str, Option("--type", "--dtype", help=_TYPES)] = "e4m3fn",
    weights_only: Annotated[
        bool, Option("--weights-only", help="Leave activations in float, with FP8.")
    ] = False,
    tolerance: Annotated[
        float | None,
        Option(help="The largest error. Sensitive parts get 16 bits, or stay in float."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.int8.onnx or the like, here.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Quantise a float model to FP8, or to integers for a backend, and report its size and error."""
    from onnxifi_py.export import quantize as exporter
    from onnxifi_py.model.atomic import check_target
    from onnxifi_py.report.commands import quantize_report

    path, bits = model_path(model), exporter.integer_bits(dtype)
    output = output or Path(f"{path.stem}.{f'int{bits}' if bits else 'fp8'}.onnx")
    check_target(output, [path, *(inputs or ())])
    result = exporter.quantize(
        path,
        read_samples(inputs),
        dtype=dtype,
        activations=not weights_only,
        tolerance=tolerance,
        **cut_options.options(),
    )
    result.save(output)
    if as_json:
        options.print_json(result.to_dict() | {"output": str(output)})
    else:
        print(f"{quantize_report(result, generated=not inputs)}\n\nWrote {output}")
    if not result.ok:
        raise Exit(1)
