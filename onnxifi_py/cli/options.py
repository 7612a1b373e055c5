"""Arguments that several commands share, and the one way to print a result."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(metavar="MODEL", help="An .onnx file, or hf://OWNER/REPO/FILE.", show_default=False),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Inputs = Annotated[
    Path | None,
    Option(
        "--inputs",
        metavar="FILE",
        help="The inputs: .npz, .npy or ONNX test data. Default: generated.",
    ),
]
Samples = Annotated[
    list[Path] | None,
    Option(
        "--inputs",
        metavar="FILE",
        help="Real samples: .npz, .npy or ONNX test data. Repeat it for several.",
    ),
]
Tolerance = Annotated[
    float | None, Option(help="The largest relative error. Default: what suits the precision.")
]
CheckRuns = Annotated[
    Literal["first", "always", "never"] | None,
    Option(
        "--check-runs", help="Which runs of a region to compare with the fallback. Default: first."
    ),
]
CustomOps = Annotated[
    list[Path] | None,
    Option("--custom-ops", metavar="LIBRARY", help="A custom-op library for the fallback."),
]


_json_stream: ContextVar[TextIO | None] = ContextVar("json_stream", default=None)


@contextlib.contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Send all else that is printed, by a plugin's C code too, to stderr."""
    stdout = sys.stdout
    stdout.flush()
    with open(os.dup(1), "w") as real, contextlib.redirect_stdout(sys.stderr):
        token = _json_stream.set(real if stdout is sys.__stdout__ else stdout)
        os.dup2(2, 1)
        try:
            yield
        finally:
            stdout.flush()
            if os.name == "posix":
                ctypes.CDLL(None).fflush(None)
            os.dup2(real.fileno(), 1)
            _json_stream.reset(token)


def print_json(result: dict[str, Any]) -> None:
    """Print to the real stdout."""
    # JSON has no infinity, so that is written as null.
    plain = json.loads(json.dumps(result), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=1), file=_json_stream.get())
