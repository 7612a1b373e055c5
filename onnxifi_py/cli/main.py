"""The entry point: choose the command, show progress, and turn errors into messages."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated

import typer

from onnxifi_py import __version__, progress
from onnxifi_py.cli.backends import backends
from onnxifi_py.cli.bench import bench
from onnxifi_py.cli.compile import compile_
from onnxifi_py.cli.cut import cut
from onnxifi_py.cli.options import only_json_on_stdout
from onnxifi_py.cli.quantize import quantize
from onnxifi_py.cli.run import run
from onnxifi_py.cli.split import split
from onnxifi_py.cli.tune import tune
from onnxifi_py.cli.verify import verify
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.wording import printable

_COMMANDS: dict[str, Callable[..., None]] = {
    "cut": cut,
    "run": run,
    "verify": verify,
    "tune": tune,
    "bench": bench,
    "split": split,
    "compile": compile_,
    "quantize": quantize,
    "backends": backends,
}
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _shielded(command: Callable[..., None]) -> Callable[..., None]:
    """A plugin can neither spoil the JSON by printing, nor choose the exit status."""

    @functools.wraps(command)
    def run(**arguments: object) -> None:
        try:
            with only_json_on_stdout() if arguments.get("as_json") else contextlib.nullcontext():
                command(**arguments)
        except SystemExit as error:
            raise OnnxifiError(f"A backend ended the command: {gist(error)}.") from None

    return run


for _name, _command in _COMMANDS.items():
    app.command(_name)(_shielded(_command))


def _version(asked: bool) -> None:
    if asked:
        print(f"partition {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Cut an ONNX model into what a backend supports, and run the rest on a fallback.

    \b
    partition MODEL [-b SPEC] [-o OUT] [--deny OP,OP] [--dry-run] [--strict] [--json]

    That is short for 'partition cut MODEL'; 'partition cut --help' lists all its options.
    Exit status: 0 done, 1 a check failed, 2 bad input or usage.
    """


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")
    console = Console(stderr=True, soft_wrap=True)
    with Live(spinner, console=console, transient=True, redirect_stdout=sys.stdout.isatty()):
        progress.listener.set(lambda activity: spinner.update(text=Text(activity)))
        yield


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def _make_streams_safe() -> None:
    """A stream may be closed, or unable to encode a model's names."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, open(descriptor, "w", closefd=False))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its status."""
    _make_streams_safe()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0] not in (*_COMMANDS, "-h", "--help", "--version"):
        words.insert(0, "cut")
    asks_for_text = not words or not {"-h", "--help", "--version"}.isdisjoint(words)
    try:
        with warnings.catch_warnings(), contextlib.nullcontext() if asks_for_text else _progress():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            try:
                app(words, prog_name="partition")
            finally:
                sys.stdout.flush()
    except BrokenPipeError:  # as in `partition ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
    except OnnxifiError as error:
        _tell("error", error)
        sys.exit(2)
