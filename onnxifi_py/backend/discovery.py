"""From a spec to a backend."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points, packages_distributions
from pathlib import Path

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, gist, suggest

Spec = Backend | Handle | str | os.PathLike[str]
FALLBACK = "onnxruntime"
LAST_RESORT = "reference"
PROFILE = "profile"


@cache
def installed() -> dict[str, EntryPoint]:
    """The entry point of each backend, by name."""
    points = entry_points(group="onnxifi_py.backends")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def load_backend(spec: Spec, profile: Spec | None = None) -> Backend | Handle:
    """The backend for `name`, `name:key=value,...`, a profile's path or `package.module:Class`.

    With a `profile`, which a spec gives as that option, it takes only what the profile takes too.
    The result is then a handle on it, which serves wherever a backend is asked for.
    """
    handle = handle_of(spec)
    if profile is not None:
        handle = Handle(handle.plugin, handle_of(profile), handle.recipe)
    return handle if handle.profile else handle.plugin


def handle_of(spec: Spec) -> Handle:
    """A new handle on the backend that a spec names or is."""
    if isinstance(spec, Handle):
        return spec.another()
    if isinstance(spec, Backend):
        return Handle(spec)
    if not isinstance(spec, str | os.PathLike):
        raise OnnxifiError(f"A backend must be a Backend instance or a spec, not {spec!r}.")
    text = os.fspath(spec).strip()
    name, _, rest = text.partition(":")
    if isinstance(spec, str) and name.lower() in installed():
        return _create(backend_class(name.lower()), name.lower(), _options(name, rest))
    if not os.path.isfile(text) and (match := re.fullmatch(r"([\w.]+):(\w+)(?::(.*))?", text)):
        return _create(_import(match[1], match[2]), text, _options(text, match[3] or ""))
    if text.endswith(".py"):
        raise OnnxifiError(f"Name the module and its class, such as {Path(text).stem}:MyBackend.")
    if os.path.isfile(text) or ("=" not in text and (Path(text).suffix or os.sep in text)):
        return _create(backend_class(PROFILE), PROFILE, {"path": text})
    raise _unknown(name)


def handles_of(specs: Spec | Iterable[Spec]) -> list[Handle]:
    """A new handle for one spec, or for each of several."""
    if isinstance(specs, str) or not isinstance(specs, Iterable):
        return [handle_of(specs)]
    return [handle_of(spec) for spec in specs]


def candidates() -> list[Handle]:
    """What the installed backends offer to `tune`."""
    offered = []
    for name in installed():
        with contextlib.suppress(Exception):  # `partition backends` says why
            offered += [*map(Handle, backend_class(name).candidates())]
    return offered


def from_file(name: str, options: Mapping[str, str]) -> Handle:
    """The backend that a model file names. The file chooses no code and no unlisted option."""
    cls = backend_class(name)
    if unknown := sorted(options.keys() - cls.saved_options):
        raise OnnxifiError(f"A model file may not set option {unknown[0]!r} of backend {name!r}.")
    return _create(cls, name, options)


def backend_class(name: str) -> type[Backend]:
    """The class of an installed backend. Only now is its module imported."""
    if name not in installed():
        raise _unknown(name)
    try:
        cls: type[Backend] = installed()[name].load()
    except Exception as error:
        others = ", ".join(other for other in installed() if other not in (name, PROFILE))
        raise OnnxifiError(
            f"Backend {name!r} is unavailable: {gist(error)}. "
            f"Choose another: {others}, or the path of a profile."
        ) from error
    return cls


def clash_of_builds() -> str | None:
    """Every build of onnxruntime installs into one folder, so that the last overwrites the rest."""
    builds = sorted({name.replace("_", "-") for name in packages_distributions().get(FALLBACK, ())})
    if len(builds) < 2:
        return None
    return (
        f"{' and '.join(builds)} are installed over each other. To keep {builds[-1]}, run: "
        f"pip uninstall -y {' '.join(builds)} && pip install {builds[-1]}"
    )


def _unknown(name: str) -> OnnxifiError:
    return OnnxifiError(
        f"There is no backend {name!r}.{suggest(name, installed())} "
        f"Installed: {', '.join(installed())}."
    )


def _import(module: str, name: str) -> type[Backend]:
    here = os.getcwd()
    sys.path.append(here)  # an author's own file, which a console script would not see
    try:
        cls: type[Backend] = getattr(importlib.import_module(module), name)
    except Exception as error:
        hint = suggest(module, installed())
        raise OnnxifiError(f"Cannot load backend {module}:{name}: {gist(error)}.{hint}") from error
    finally:
        sys.path[:] = [entry for entry in sys.path if entry is not here]  # the module's own stay
    return cls


def _options(name: str, text: str) -> dict[str, str]:
    options = {}
    for item in filter(None, re.split(r",\s*(?=[\w.]+\s*=)", text)):  # values may hold commas
        key, equals, value = item.partition("=")
        if not equals:
            raise OnnxifiError(f"Write the options of backend {name!r} as key=value, not {item!r}.")
        options[key.strip()] = value.strip()
    return options


def _create(cls: type[Backend], label: str, options: Mapping[str, str]) -> Handle:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise OnnxifiError(f"{label} is not a subclass of onnxifi_py.Backend.")
    known = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    options = dict(options)
    profile = None if PROFILE in known else options.pop(PROFILE, None)
    for key in options:
        if key not in known and not takes_any:
            raise OnnxifiError(
                f"Backend {label!r} has no option {key!r}.{suggest(key, known)} "
                f"Its options: {', '.join(known) or 'none'}."
            )
    for key, parameter in known.items():
        if (
            key not in options
            and parameter.default is parameter.empty
            and parameter.kind < parameter.VAR_POSITIONAL
        ):
            raise OnnxifiError(f"Backend {label!r} needs its option {key!r}: {label}:{key}=...")
    try:
        # A profile is data, and pickles as that, in case its file is gone.
        recipe = None if label == PROFILE else partial(cls, **options)
        return Handle(cls(**options), None if profile is None else handle_of(profile), recipe)
    except OnnxifiError:
        raise
    except Exception as error:
        raise OnnxifiError(f"Backend {label!r} could not start: {gist(error)}.") from error
