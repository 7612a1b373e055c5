"""partition tune MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples


@with_cut_options
def tune(
    model: options.Model,
    cut_options: CutOptions,
    inputs: options.Samples = None,
    tolerance: options.Tolerance = None,
    score: Annotated[
        str | None,
        Option(metavar="NAME", help="Judge by top1 (the same top class or token) or cosine."),
    ] = None,
    min_score: Annotated[float | None, Option(help="The least mean score, such as 0.97.")] = None,
    budget: Annotated[float, Option(metavar="SECONDS", help="When to stop trying plans.")] = 60,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.tuned.onnx, here.")
    ] = None,
    custom_ops: options.CustomOps = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest engines, precisions and shapes within a tolerance or a score, and save the result."""
    from onnxifi_py.measure import tune as tuner
    from onnxifi_py.model.atomic import check_target
    from onnxifi_py.report.commands import tune_report

    path, settings = model_path(model), cut_options.options()
    output = output or Path(f"{path.stem}.tuned.onnx")
    check_target(output, [path, *(inputs or ())])
    backends = settings.pop("backend", ())
    part = tuner.tune(
        path,
        read_samples(inputs),
        tolerance=tolerance,
        score=score,
        min_score=min_score,
        backends=backends,
        budget=budget,
        custom_ops=custom_ops or (),
        **settings,
    )
    part.save(output)
    if as_json:
        options.print_json(part.to_dict() | {"output": str(output)})
    else:
        print(f"{tune_report(part, path.name)}\nWrote {output}")
