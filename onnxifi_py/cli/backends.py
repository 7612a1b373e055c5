"""partition backends"""

import re
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from onnxifi_py.cli import options
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning


def backends(
    spec: Annotated[str | None, Argument(metavar="[SPEC]", help="Show this one in full.")] = None,
    check: Annotated[
        str | None, Option(metavar="SPEC", help="Test whether this backend's claims are true.")
    ] = None,
    ops: Annotated[str, Option(metavar="OP,OP", help="Check only these ops.")] = "",
    tolerance: Annotated[float | None, Option(help="The largest error. Default: 1e-3.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="When a case counts as hung.")] = 20,
    fuzz: Annotated[int, Option(min=0, metavar="N", help="Also try so many random graphs.")] = 0,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the first of them.")] = 0,
    repro: Annotated[
        Path | None, Option(metavar="DIR", help="For a model of each fault. Default: <name>.faults")
    ] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Write a profile of what really works.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the installed backends and why any is unavailable, show one, or check one."""
    from onnxifi_py.report.commands import backend_report, backends_report

    if check is None and (ops or tolerance or fuzz or seed or repro or profile):
        raise OnnxifiError("That option belongs to a check. Add --check SPEC.")
    if check is not None:
        chosen = re.findall(r"[^\s,;]+", ops)
        result, text = _check(
            check,
            repro,
            profile,
            ops=chosen,
            tolerance=tolerance,
            timeout=timeout,
            fuzz=fuzz,
            seed=seed,
        )
    elif spec is not None:
        text = backend_report(result := _described(spec))
    else:
        result = _listed()
        text = backends_report(result["backends"])
    options.print_json(result) if as_json else print(text)
    if not result.get("ok", True):
        raise Exit(1)


def _listed() -> dict[str, Any]:
    import inspect

    from onnxifi_py.backend.discovery import backend_class, clash_of_builds, installed

    rows: list[dict[str, Any]] = []
    for name in installed():
        row: dict[str, Any] = {"name": name, "available": True, "ops": None, "options": []}
        try:
            parameters = inspect.signature(backend_class(name)).parameters.values()
            named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
            row["options"] = [p.name for p in named]
            if all(p.default is not p.empty for p in named):
                row["ops"] = len(_described(name)["ops"])
        except OnnxifiError as error:
            row |= {"available": False, "reason": str(error)}
        rows.append(row)
    if clash := clash_of_builds():
        warnings.warn(clash, OnnxifiWarning, stacklevel=1)
    return {"backends": rows, "clash": clash}


def _described(spec: str) -> dict[str, Any]:
    from onnxifi_py.backend.discovery import handle_of

    backend = handle_of(spec)
    return {
        "name": backend.name,
        "options": backend.options,
        "information": backend.describe(),
        "patterns": backend.patterns(),
        "ops": sorted(backend.supported_ops()),
    }


def _check(
    spec: str, repro: Path | None, profile: Path | None, **settings: Any
) -> tuple[dict[str, Any], str]:
    from onnxifi_py.measure.kit.check import check_backend
    from onnxifi_py.model.atomic import check_target

    if profile:
        check_target(profile, [Path(spec), *map(Path, re.findall(r"=([^,]+)", spec))])
    found = check_backend(spec, **settings)
    repro = repro or Path(re.sub(r"[^\w-]+", "_", found.backend) + ".faults")
    lines, written = [repr(found)], found.save_repro(repro)
    if written:
        lines.append(f"Wrote a model for each fault to {repro}, with its inputs and right outputs")
    if profile:
        try:
            left_out = f", without {', '.join(found.save_profile(profile))}".removesuffix(
                ", without "
            )
        except OnnxifiError as error:  # the report is still wanted
            warnings.warn(str(error), OnnxifiWarning, stacklevel=1)
        else:
            option = f"{',' if '=' in spec else ':'}profile={profile}"
            lines.append(
                f"Wrote {profile}{left_out}. Lay it over the backend with: -b {spec}{option}"
            )
    return found.to_dict() | {"repro": [*map(str, written)]}, "\n".join(lines)
