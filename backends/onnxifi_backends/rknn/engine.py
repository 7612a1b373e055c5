"""The half that runs in the toolkit's own Python, which may be as old as 3.8."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rknn.api import RKNN

_ON_CPU = re.compile(r"\] \d+ +(?!InputOperator|OutputOperator)\w+ +\w+ +CPU .*? (\w+:\S.*)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_turn = threading.Lock()


@contextlib.contextmanager
def _quietly() -> Iterator[Callable[[], str]]:
    """The toolkit prints hundreds of lines, and leaves files in the working folder."""
    with _turn, tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:

        def printed() -> str:
            sys.stdout.flush()
            sys.stderr.flush()
            ctypes.CDLL(None).fflush(None)
            return _COLOUR.sub("", Path(log.name).read_text(errors="replace"))

        home, saved = os.getcwd(), {number: os.dup(number) for number in (1, 2)}
        os.chdir(folder)
        for number in saved:
            os.dup2(log.fileno(), number)
        try:
            yield printed
        finally:
            printed()
            os.chdir(home)
            for number, real in saved.items():
                os.dup2(real, number)
                os.close(real)


def _call(printed: Callable[[], str], step: Callable[..., Any], *args: Any, **more: Any) -> None:
    """A step fails by its result or by raising, and prints the cause."""
    try:
        cause = "it gives no cause" if step(*args, **more) else None
    except Exception as error:
        cause = str(error)
    if cause is not None:
        raise RuntimeError(
            next(iter(re.findall(r"^E (?!.*Traceback)(.*)", printed(), re.M)), cause)
        )


@functools.lru_cache(4)  # since a region is asked about, then run, then exported
def _built(model: bytes, target: str) -> tuple[Any, list[str]]:
    with _quietly() as printed:
        Path("region.onnx").write_bytes(model)
        toolkit = RKNN(verbose=True)
        _call(printed, toolkit.config, target_platform=target)
        _call(printed, toolkit.load_onnx, "region.onnx")
        _call(printed, toolkit.build, do_quantization=False)
        return toolkit, _ON_CPU.findall(printed())


def version() -> str:
    return importlib.metadata.version("rknn-toolkit2")


@functools.lru_cache
def check_target(target: str) -> None:
    with _quietly() as printed:
        try:
            _call(printed, RKNN().config, target_platform=target)
        except RuntimeError:
            raise RuntimeError(
                f"the toolkit has no target {target!r}, such as rk3588 or rk3576"
            ) from None


def layers_on_cpu(model: bytes, options: dict[str, str]) -> list[str]:
    """Their full names, from the compiler's table of layers."""
    return _built(bytes(model), options["target"])[1]


def export(model: bytes, options: dict[str, str]) -> bytes:
    toolkit, _ = _built(bytes(model), options["target"])
    with _quietly() as printed:
        _call(printed, toolkit.export_rknn, "region.rknn")
        return Path("region.rknn").read_bytes()


def compile(model: bytes, options: dict[str, str]) -> Callable[..., Any]:
    toolkit, _ = _built(bytes(model), options["target"])
    with _quietly() as printed:
        _call(printed, toolkit.init_runtime)

    def run(*inputs: Any) -> Any:
        with _quietly():  # or it would take tensors of rank 4 for NHWC
            return toolkit.inference(list(inputs), data_format=["nchw"] * len(inputs))

    return run
