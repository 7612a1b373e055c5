"""partition backends"""

from typing import Any

from onnxifi_py.cli import options
from onnxifi_py.errors import OnnxifiError


def backends(as_json: options.Json = False) -> None:
    """List the installed backends, and why any is unavailable."""
    import inspect

    from onnxifi_py.backend.discovery import backend_class, installed, load_backend
    from onnxifi_py.report.commands import backends_report

    rows: list[dict[str, Any]] = []
    for name in installed():
        row: dict[str, Any] = {"name": name, "available": True, "ops": None, "options": []}
        try:
            parameters = inspect.signature(backend_class(name)).parameters
            row["options"] = list(parameters)
            if all(
                p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters.values()
            ):
                row["ops"] = len(load_backend(name).supported_ops())
        except OnnxifiError as error:
            row |= {"available": False, "reason": str(error)}
        rows.append(row)
    if as_json:
        options.print_json({"backends": rows})
    else:
        print(backends_report(rows))
