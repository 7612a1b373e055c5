"""Arguments that several commands share, and the one way to print a result."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An .onnx file, or hf://OWNER/REPO/FILE.", show_default=False),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Inputs = Annotated[
    Path | None, Option("--inputs", metavar="FILE.npz", help="The inputs. Default: generated.")
]
Samples = Annotated[
    list[Path] | None,
    Option("--inputs", metavar="FILE.npz", help="Real sample inputs. Repeat it for several."),
]
Tolerance = Annotated[
    float | None, Option(help="The largest relative error. Default: full precision.")
]
CustomOps = Annotated[
    list[Path] | None,
    Option("--custom-ops", metavar="LIBRARY", help="A custom-op library for the fallback."),
]


def print_json(result: dict[str, Any]) -> None:
    # JSON has no infinity, so that is written as null.
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=1))
