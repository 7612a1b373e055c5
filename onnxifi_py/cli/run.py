"""partition run MODEL"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from onnxifi_py.cli import options
from onnxifi_py.cli.cut_options import CutOptions, with_cut_options
from onnxifi_py.cli.files import model_path, read_samples
from onnxifi_py.errors import OnnxifiError

_SLOWER = 0.95  # a speed that a short timing can tell from onnxruntime's


@with_cut_options
def run(
    model: options.Model,
    cut_options: CutOptions,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Then verify and time it on the same inputs.")
    ] = False,
    check_runs: options.CheckRuns = None,
    tolerance: options.Tolerance = None,
    custom_ops: options.CustomOps = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="Save the cut, less the nodes found wrong.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once. One that is not partitioned yet is cut first."""
    from onnxifi_py.measure.bench import speed_over_plain
    from onnxifi_py.measure.verify import verify
    from onnxifi_py.model.arrays import write_arrays
    from onnxifi_py.model.atomic import check_target
    from onnxifi_py.model.read import is_compiled
    from onnxifi_py.partition.result import Partition
    from onnxifi_py.report.commands import run_report, slower_report, verify_report
    from onnxifi_py.report.text import partition_report
    from onnxifi_py.runtime.feeds import generate, samples_of
    from onnxifi_py.runtime.session import Session

    path = model_path(model)
    protected = [path, *filter(None, [inputs])]
    for target in filter(None, (output, save)):
        check_target(target, protected)
    given = read_samples([inputs] if inputs else None)
    backends = cut_options.given.get("backend", ()) if is_compiled(path) else None
    if backends is not None and check:
        raise OnnxifiError(
            "The fallback cannot run a compiled file. Give --inputs when you compile it."
        )
    # For a partitioned file, --shape only says what to generate.
    part = cut_options.partitioned(path, ignoring=["shapes"]) if backends is None else None
    cut = part if isinstance(part, Partition) else None
    feeds = [generate(cut.source, {})] if cut and given is None else given  # refuses a huge shape
    # Under --strict the session's own check would end the command before --check could report.
    mode = check_runs or ("never" if check and cut_options.strict else "first")
    shared: dict[str, Any] = {"custom_ops": custom_ops or (), "tolerance": tolerance}
    session = Session(
        part or path, strict=cut_options.strict, check=mode, backends=backends or (), **shared
    )
    samples = samples_of(session.source, feeds or generate(session.source, cut_options.shapes))
    started = time.perf_counter()
    every = [session.run(None, feed) for feed in samples]
    seconds = (time.perf_counter() - started) / len(samples)
    results = every[0] if len(every) == 1 else [*map(_stacked, zip(*every, strict=True))]
    rows: list[dict[str, Any]] = [
        {"name": port.name, "type": port.type, "shape": getattr(result, "shape", None)}
        for port, result in zip(session.get_outputs(), results, strict=True)
    ]
    summary = {
        "regions": len(session.regions),
        "seconds": seconds,
        "outputs": rows,
        "stats": session.stats(),
    }
    verdict, speed = verify(part or path, samples, **shared) if check else None, None
    if verdict and verdict.ok and any(not region.simulated for region in session.regions):
        speed = speed_over_plain(session, samples[0], custom_ops or ())
    if save:
        session.save(save)
    if output:
        arrays = {row["name"]: result for row, result in zip(rows, results, strict=True)}
        write_arrays(output, arrays, [*protected, *session.source.files])
    if as_json:
        options.print_json(
            summary | ({"check": verdict.to_dict(), "speedup": speed} if verdict else {})
        )
    else:
        print(f"{partition_report(cut, path.name)}\n\n" if cut else "", end="")
        print(run_report(summary, generated=given is None))
        for written in filter(None, (output, save)):
            print(f"Wrote {written}")
    if verdict and not as_json:
        print(f"\n{verify_report(verdict)}")
        if speed and speed < _SLOWER:
            print(slower_report(speed))
    if verdict and not verdict.ok:
        raise Exit(1)


def _stacked(results: Sequence[Any]) -> Any:
    """One output of several samples: along a new axis, as their inputs may have been, or else a list."""
    import numpy as np

    is_alike = len({getattr(each, "shape", id(each)) for each in results}) == 1
    return np.stack(results) if is_alike else [*results]
