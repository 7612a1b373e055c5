"""The options that say how to cut, shared by every command that takes a model."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from onnxifi_py.amounts import amount
from onnxifi_py.cli.files import parse_shapes, parse_values
from onnxifi_py.errors import InputError, OnnxifiError
from onnxifi_py.partition.options import FLAGS, Flag

if TYPE_CHECKING:
    from onnxifi_py.partition.result import Partition
    from onnxifi_py.regions.partitioned import PartitionedModel

_Many = list[str] | None
_TYPES = {"switch": bool, "count": int | None, "amount": str | None}  # the others repeat
_BACKEND_HELP = (
    "A backend (name, name:key=value, a profile's path, module:Class). Repeat it in order of "
    "preference. Default: openvino."
)
_STEERS = re.compile(r"[:,]\s*(profile|capacity)\s*=")
_FLAGS = {"backend": Flag("words", "SPEC", _BACKEND_HELP), **FLAGS}


@dataclass(frozen=True)
class CutOptions:
    """Those that were `given`, as they were typed, by their names in `transform`."""

    given: dict[str, Any]

    @property
    def strict(self) -> bool:
        return bool(self.given.get("strict"))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return parse_shapes(self.given.get("shapes", ()))

    def options(self) -> dict[str, Any]:
        """As `transform` takes them."""
        return {name: _parsed(name, value) for name, value in self.given.items()}

    def transform(self, path: Path, *, isolate: bool = False) -> Partition:
        """The model, cut as they say. With `isolate`, even the questions go to a worker."""
        from onnxifi_py.partition.transform import transform

        options = self.options()
        if isolate:
            from onnxifi_py.backend.discovery import handles_of
            from onnxifi_py.measure.verify import STARTING

            specs, stages = options.get("backend", "openvino"), options.get("stages")
            options["backend"] = handles_of(specs, distrust=STARTING, copies=stages)
        return transform(path, **options)

    def partitioned(
        self, path: Path, *, isolate: bool = False, ignoring: Collection[str] = ()
    ) -> PartitionedModel:
        """A file that is partitioned already keeps its cut, unless an option bears on that."""
        from onnxifi_py.measure.verify import STARTING
        from onnxifi_py.model.read import is_partitioned
        from onnxifi_py.regions.partitioned import load
        from onnxifi_py.report.text import where
        from onnxifi_py.runtime.assignment import handles_for, on_its_own
        from onnxifi_py.wording import printable

        if not is_partitioned(path):
            return self.transform(path, isolate=isolate)
        specs, others = self.given.get("backend", ()), self.given.keys() - {"strict", *ignoring}
        part = load(path, has_custom_ops=True)
        if not others:
            return part
        if others == {"backend"} and not any(map(_STEERS.search, specs)):
            given = handles_for(part, specs, STARTING if isolate else 0)
            if kept := on_its_own(part, given):
                return kept
            for backend in given:
                backend.close()
        old = ", ".join(dict.fromkeys(map(where, part.regions))) or "no backend"
        new = ", ".join(specs) or "openvino"
        note = f"The file's cut for {old} is set aside, and made anew for {new}, with no other of its options."
        print(printable(note), file=sys.stderr)
        return self.transform(path, isolate=isolate)


def _parsed(name: str, value: Any) -> Any:
    match _FLAGS[name].kind:
        case "amount":
            return amount(value, _spellings(name)[0])
        case "shapes":
            return parse_shapes(value)
        case "values":
            return parse_values(value)
        case "pins":
            pins = [_pin(text) for text in value]
            if not all(pattern and target for pattern, _, target in pins):
                raise OnnxifiError("Write --pin as NODE=BACKEND, such as '/head/*=fallback'.")
            return {pattern: target for pattern, _, target in pins}
    return value


def _pin(text: str) -> tuple[str, str, str]:
    """A backend may be written as its spec, which has signs of its own."""
    with_options = re.fullmatch(r"(.+?)(=)(\w+:[\w.]+=.*)", text)
    return with_options.group(1, 2, 3) if with_options else text.rpartition("=")  # type: ignore[return-value]


def _spellings(name: str) -> list[str]:
    long = "--" + (_FLAGS[name].name or name.replace("_", "-"))
    return [long, "-b"] if name == "backend" else [long]


def with_cut_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options in place of its parameter `cutting`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _FLAGS}
        given = {k: v for k, v in values.items() if v is not None and v is not False}
        try:
            command(cut_options=CutOptions(given), **arguments)
        except InputError as error:
            if arguments.get("inputs"):
                raise
            advice = "Give real ones with --inputs, or their sizes with --shape."
            raise OnnxifiError(f"The inputs were generated. {advice} {error}") from None

    own = inspect.signature(command).parameters
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY) for name, p in own.items() if name != "cut_options"
    ]
    parameters[1:1] = (
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if flag.kind == "switch" else None,
            annotation=Annotated[
                _TYPES.get(flag.kind, _Many),
                Option(*_spellings(name), metavar=flag.placeholder or None, help=flag.help),
            ],
        )
        for name, flag in _FLAGS.items()
    )
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
