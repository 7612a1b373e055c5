"""partition bench MODEL"""

from typing import Annotated

from typer import Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples


@with_cut_options
def bench(
    model: options.Model,
    cut_options: CutOptions,
    inputs: options.Samples = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time.")] = 5,
    check_runs: options.CheckRuns = None,
    tolerance: options.Tolerance = None,
    as_json: options.Json = False,
) -> None:
    """Time a model beside plain onnxruntime: latency, start-up and each piece."""
    from onnxifi_py.measure import bench as timer
    from onnxifi_py.report.commands import bench_report

    samples = read_samples(inputs)
    result = timer.bench(
        cut_options.partitioned(model_path(model)),
        samples,
        seconds=seconds,
        strict=cut_options.strict,
        check=check_runs or "first",
        tolerance=tolerance,
    )
    if as_json:
        options.print_json(result.to_dict())
    else:
        print(bench_report(result))
