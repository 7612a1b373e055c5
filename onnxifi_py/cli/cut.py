"""partition MODEL"""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxifi_py.cli import options
from onnxifi_py.cli.files import model_path


def cut(
    model: options.Model,
    backend: options.Backends = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: <stem>.partitioned.onnx, here.")
    ] = None,
    deny: options.Deny = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and write nothing.")] = False,
    strict: options.Strict = False,
    as_json: options.Json = False,
) -> None:
    """Partition a model, print the report and save the result."""
    from onnxifi_py.model.write import check_target
    from onnxifi_py.partition.transform import transform
    from onnxifi_py.report.text import partition_report

    path = model_path(model)
    output = output or Path(f"{path.stem}.partitioned.onnx")
    if not dry_run:
        check_target(output, [path])
    part = transform(path, backend or "openvino", deny=deny or (), strict=strict)
    report = part.to_dict() if as_json else partition_report(part, path.name)
    if not dry_run:
        part.save(output)
    if isinstance(report, dict):
        options.print_json(report | {"output": None if dry_run else str(output)})
    else:
        print(report if dry_run else f"{report}\n\nWrote {output}")
