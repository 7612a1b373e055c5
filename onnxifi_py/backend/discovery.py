"""From a spec to a backend."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import itertools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points, packages_distributions
from pathlib import Path
from typing import Any

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.external import ExternalBackend
from onnxifi_py.backend.handle import LAYOUT, Handle
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.backend.remote import RemoteHandle
from onnxifi_py.backend.settings import NAMES, Settings
from onnxifi_py.errors import OnnxifiError, gist, suggest
from onnxifi_py.worker import cluster

Spec = Backend | Handle | str | os.PathLike[str]
FALLBACK = "onnxruntime"
LAST_RESORT = "reference"
PROFILE = "profile"
REMOTE = "remote"
_SETTINGS = (PROFILE, REMOTE, *NAMES)
_NUMBER = "{i}"
_RECORDED = "\0recorded"  # which travels with the settings, to where the class is imported


@cache
def installed() -> dict[str, EntryPoint]:
    """The entry point of each backend, by name."""
    points = entry_points(group="onnxifi_py.backends")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def load_backend(
    spec: Spec,
    profile: Spec | None = None,
    *,
    isolate: bool | None = None,
    python: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    capacity: float | str | None = None,
    remote: str | None = None,
    **resources: Any,
) -> Backend | Handle:
    """The backend for `name`, `name:key=value,...`, a profile's path or `package.module:Class`.

    With any of these settings, which a spec gives as options, the result is a handle on the backend.
    That serves wherever a backend is asked for.

    Args:
        spec: The spec, or an instance.
        profile: It then takes only what the profile takes too.
        isolate: Run it in a worker process.
        python: The worker's interpreter.
        timeout: The seconds after which a call into the worker counts as hung.
        capacity: The bytes of weights that the device has room for.
        remote: "ray" puts it in an actor of the running Ray cluster.
        resources: That actor's `num_cpus`, `num_gpus`, `memory`, `resources` and `accelerator_type`.
    """
    given = {PROFILE: profile, "isolate": isolate, "python": python, "timeout": timeout}
    for key in (key for key in resources if not (remote and cluster.is_option(key))):
        raise TypeError(
            f"load_backend has no argument {key!r}{'' if remote else ' without remote'}."
        )
    given |= {"capacity": capacity, REMOTE: remote, **resources}
    handle = handle_of(spec, {key: value for key, value in given.items() if value is not None})
    is_plain = not isinstance(handle, WorkerHandle) and handle.settings == Settings()
    return handle.plugin if is_plain and not handle.profile else handle


def handle_of(spec: Spec, given: Mapping[str, Any] = {}, *, distrust: float = 0) -> Handle:
    """A new handle on the backend that a spec names or is, with the `given` settings.

    With `distrust`, a backend that a spec named goes into a worker unless the spec forbids it,
    and that has so many seconds to start.
    """
    if isinstance(spec, WorkerHandle) and not given:
        return spec.another()
    if isinstance(spec, Backend | Handle) and (REMOTE in given or isinstance(spec, RemoteHandle)):
        make = spec.make if isinstance(spec, WorkerHandle) else partial(_as_handle, spec)
        resources = _for_ray(given) if REMOTE in given else vars(spec)["resources"]
        return RemoteHandle(partial(_reconfigured, make, _not_for_ray(given)), resources)
    if isinstance(spec, WorkerHandle):
        spec = spec.make()
    if isinstance(spec, Backend | Handle):
        handle = _configured(_as_handle(spec), given)
        is_named = handle.recipe and handle.settings.isolate is None
        if handle.wants_worker or (distrust and is_named and not _is_profile(type(handle.plugin))):
            return in_worker(handle, distrust)
        return handle
    return _from_class(*_parsed(spec), given, distrust)


def _as_handle(backend: Backend | Handle) -> Handle:
    return Handle(backend) if isinstance(backend, Backend) else backend


def _reconfigured(make: Callable[[], Handle], given: Mapping[str, Any]) -> Handle:
    return _configured(make(), given)


def _for_ray(said: Mapping[str, Any]) -> dict[str, Any]:
    if str(said[REMOTE]).lower() != "ray":
        raise OnnxifiError(f"The option remote can only be 'ray', not {said[REMOTE]!r}.")
    return cluster.actor_options(said)


def _not_for_ray(said: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in said.items() if k != REMOTE and not cluster.is_option(k)}


def in_worker(handle: Handle, start_timeout: float = 0) -> WorkerHandle:
    """The same backend in a worker, unless it is in one already."""
    if isinstance(handle, WorkerHandle):
        return handle
    python = handle.settings.python if handle.wants_worker else None
    return WorkerHandle(partial(_configured, handle, {}), python, start_timeout)


def handles_of(
    specs: Spec | Iterable[Spec],
    *,
    distrust: float = 0,
    copies: int | None = None,
    recorded: Mapping[str, Mapping[str, str]] = {},
) -> list[Handle]:
    """`handle_of`, for one spec or for each of several. A single one is loaded `copies` times.

    In a spec, "{i}" stands for its place in the result. One that gives only what no file holds, such as
    `python`, gets the options that are `recorded` under its backend's name.
    """
    several = not isinstance(specs, str) and isinstance(specs, Iterable)
    every: list[Any] = [*specs] if several else [specs]  # type: ignore[misc]
    is_repeated = len(every) == 1 and isinstance(copies, int) and copies > 1
    found: list[Handle] = []
    for number, spec in enumerate(every * (copies or 1) if is_repeated else every):
        if isinstance(spec, str):
            spec = spec.replace(_NUMBER, str(number))
        elif is_repeated and number and isinstance(spec, Handle):
            spec = copy.copy(spec)  # which makes it anew, where it knows how
        given = {_RECORDED: recorded} if isinstance(spec, str) and "=" in spec else {}
        found.append(handle_of(spec, given, distrust=distrust))
        earlier = getattr(spec, "origin", None)
        found[-1].origin = found[0].origin if is_repeated and number else earlier or object()
    return found


def device_names(backends: Sequence[Handle]) -> list[str]:
    """Their names, with a number where several have one: "torch#0", "torch#1"."""
    names = [backend.name for backend in backends]
    counts, seen = Counter(names), defaultdict[str, Iterator[int]](itertools.count)
    return [f"{name}#{next(seen[name])}" if counts[name] > 1 else name for name in names]


def _parsed(spec: object) -> tuple[Callable[[], type[Backend]], str, dict[str, str]]:
    """A function that imports the backend's class, a label for errors, and the options."""
    if not isinstance(spec, str | os.PathLike):
        raise OnnxifiError(f"A backend must be a Backend instance or a spec, not {spec!r}.")
    text = os.fspath(spec).strip()
    name, _, rest = text.partition(":")
    if isinstance(spec, str) and name.lower() in installed():
        return partial(backend_class, name.lower()), name.lower(), _options(name, rest)
    if not os.path.isfile(text) and (match := re.fullmatch(r"([\w.]+):(\w+)(?::(.*))?", text)):
        return partial(_import, match[1], match[2]), text, _options(text, match[3] or "")
    if text.endswith(".py"):
        raise OnnxifiError(f"Name the module and its class, such as {Path(text).stem}:MyBackend.")
    if os.path.isfile(text) or ("=" not in text and (Path(text).suffix or os.sep in text)):
        return partial(backend_class, PROFILE), PROFILE, {"path": text}
    raise _unknown(name)


def _from_class(
    find: Callable[[], type[Backend]],
    label: str,
    options: Mapping[str, str],
    given: Mapping[str, Any],
    distrust: float,
) -> Handle:
    """Where it is plain that a worker is wanted, only that imports the class."""
    make, said = partial(_create, find, label, options, given), {**options, **given}
    if REMOTE in said:  # this machine may lack the device, and even the class
        make = partial(_create, find, label, _not_for_ray(options), _not_for_ray(given))
        return RemoteHandle(make, _for_ray(said))
    isolate = (
        Settings().updated({"isolate": said["isolate"]}).isolate if "isolate" in said else None
    )
    is_profile = label in installed() and installed()[label].module == installed()[PROFILE].module
    if "python" not in said and (isolate or (distrust and isolate is None and not is_profile)):
        return WorkerHandle(make, None, distrust)
    cls = _checked(find(), label)
    settings = Settings().updated(_split(cls, options)[1] | dict(given))
    return WorkerHandle(make, settings.python, distrust) if settings.need_worker(cls) else make()


def _is_profile(cls: type[Backend]) -> bool:
    return issubclass(cls, backend_class(PROFILE))


def _configured(handle: Handle, given: Mapping[str, Any]) -> Handle:
    """A handle in this process, with these settings over its own."""
    profile = handle_of(given[PROFILE]) if PROFILE in given else handle.profile
    handle = Handle(handle.plugin, profile, handle.recipe, handle.settings.updated(given))
    if isinstance(handle.plugin, ExternalBackend):
        handle.plugin.worker.call(None)  # or a missing SDK would pass for a fault of each node
    return handle


def candidates(without: Collection[str] = ()) -> list[Handle]:
    """What the installed backends offer to `tune`. The fallback's variants come last."""
    offered = []
    for name in sorted(installed().keys() - without, key=lambda name: (name == FALLBACK, name)):
        with contextlib.suppress(Exception):  # `partition backends` says why
            offered += [*map(Handle, backend_class(name).candidates())]
    return offered


def from_file(name: str, options: Mapping[str, str], *, distrust: float = 0) -> Handle:
    """The backend that a model file names. The file chooses no code and no unlisted option."""
    cls, options = backend_class(name), {k: v for k, v in options.items() if k != LAYOUT}
    if unknown := sorted(options.keys() - _for_files(cls, options).keys()):
        raise OnnxifiError(f"A model file may not set option {unknown[0]!r} of backend {name!r}.")
    return _from_class(partial(backend_class, name), name, options, {}, distrust)


def _for_files(cls: type[Backend], options: Mapping[str, str]) -> dict[str, str]:
    """Those that a model file may set."""
    plain = {*cls.saved_options} - {REMOTE}
    return {key: value for key, value in _split(cls, options)[0].items() if key in plain}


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


def _checked(cls: type[Backend], label: str) -> type[Backend]:
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise OnnxifiError(f"{label} is not a subclass of onnxifi_py.Backend.")
    return cls


def _split(cls: type[Backend], options: Mapping[str, str]) -> tuple[dict[str, str], dict[str, Any]]:
    """The backend's own options, and the settings. A name that its class takes is its own."""
    ours = set(_SETTINGS).difference(inspect.signature(cls).parameters)
    own = {key: value for key, value in options.items() if key not in ours}
    return own, {key: value for key, value in options.items() if key in ours}


def _instance(cls: type[Backend], options: Mapping[str, str], settings: Settings) -> Backend:
    """An ExternalBackend gets its interpreter first, since `__init__` may call the engine's half."""
    if not issubclass(cls, ExternalBackend):
        return cls(**options)
    plugin = cls.__new__(cls)
    plugin.python, plugin.timeout = settings.python or cls.python, settings.timeout or cls.timeout
    cls.__init__(plugin, **options)
    return plugin


def _create(
    find: Callable[[], type[Backend]],
    label: str,
    written: Mapping[str, str],
    given: Mapping[str, Any],
) -> Handle:
    cls = _checked(find(), label)
    known = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    options, settings = _split(cls, written)
    if options.keys().isdisjoint(cls.saved_options):
        recorded = given.get(_RECORDED, {}).get(cls.name or cls.__name__.lower(), {})
        options |= _for_files(cls, recorded)
    for key in options:
        if key not in known and not takes_any:
            raise OnnxifiError(
                f"Backend {label!r} has no option {key!r}.{suggest(key, [*known, *_SETTINGS])} "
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
        settings |= given
        make = partial(_instance, cls, options, Settings().updated(settings))
        # A profile is data, and pickles as that, in case its file is gone.
        return _configured(Handle(make(), None, None if label == PROFILE else make), settings)
    except OnnxifiError:
        raise
    except Exception as error:
        raise OnnxifiError(f"Backend {label!r} could not start: {gist(error)}.") from error
