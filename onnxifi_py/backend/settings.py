"""The options that every spec takes, beside the backend's own."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from onnxifi_py.amounts import amount
from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.external import ExternalBackend
from onnxifi_py.errors import OnnxifiError

_SWITCH = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Settings:
    """Where a backend runs, and its room. None is for what the user has not said."""

    isolate: bool | None = None
    python: str | None = None
    timeout: float | None = None
    capacity: float | None = None  # bytes of weights

    def updated(self, given: Mapping[str, Any]) -> Settings:
        """With those of these values that are its own, checked."""
        read: dict[str, Callable[[Any], Any]] = {
            "isolate": _switch,
            "python": _interpreter,
            "timeout": _seconds,
            "capacity": lambda value: amount(value, "capacity"),
        }
        new: dict[str, Any] = {key: read[key](given[key]) for key in given.keys() & read}
        return replace(self, **new)

    def need_worker(self, backend: type[Backend] | Backend) -> bool:
        """Whether all of the backend belongs in a worker."""
        if issubclass(backend if isinstance(backend, type) else type(backend), ExternalBackend):
            return False  # its engine's half is in one anyway
        implied = self.python is not None or self.timeout is not None
        if implied and self.isolate is False:
            raise OnnxifiError("The options python and timeout need a worker. Drop isolate=false.")
        return implied or (backend.isolate is True if self.isolate is None else self.isolate)


NAMES = tuple(each.name for each in fields(Settings))


def _switch(value: object) -> bool:
    if str(value).lower() not in _SWITCH:
        raise OnnxifiError(f"The option isolate is true or false, not {value!r}.")
    return _SWITCH[str(value).lower()]


def _interpreter(value: Any) -> str:
    path = os.path.expanduser(value)
    if found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path):
        return os.path.abspath(found)  # not resolved, or a venv's would be the system's
    raise OnnxifiError(f"The option python names {path!r}, which is no program and no environment.")


def _seconds(value: Any) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise OnnxifiError(f"The timeout must be a number of seconds, not {value!r}.")
    return seconds
