"""The one way in which the core calls a plugin."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.external import ExternalBackend
from onnxifi_py.backend.patterns import parse_pattern
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.backend.settings import Settings
from onnxifi_py.backend.tensor import DeviceTensor
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.inference import Types
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.view import View, lone_values
from onnxifi_py.rewrite.rule import Rewrite
from onnxifi_py.wording import option_words

LAYOUT = "port_layout"  # the option by which a region records that
_FULL_PRECISION = ("f32", "fp32", "float32", "float", "f64", "float64")
_QUESTIONS = ("why_unsupported", "why_not_at_cut", "why_not_region", "precompile")
# One lock for each plugin, by its id, since its regions may share buffers.
_locks: dict[int, threading.RLock] = {}


class Handle:
    """A backend as the core sees it. It guards every hook, and asks about nodes in batches.

    Args:
        plugin: The backend itself.
        profile: Laid over it, so that it takes only what both take.
        recipe: Makes the plugin anew. If there is one, it is pickled in the plugin's place.
        settings: Where the user wants it to run.
    """

    origin: object = None  # the same for the copies of one spec

    def __init__(
        self,
        plugin: Backend,
        profile: Handle | None = None,
        recipe: Callable[[], Backend] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.wants_worker = settings.need_worker(plugin)
        if isinstance(plugin, ExternalBackend):
            wanted = settings.python or plugin.python, settings.timeout or plugin.timeout
            if wanted != (plugin.python, plugin.timeout):
                plugin = copy(plugin)
                plugin.python, plugin.timeout = wanted
        self.plugin, self.profile, self.recipe = plugin, profile, recipe
        self.name = plugin.name or type(plugin).__name__.lower()
        if isinstance(plugin.saved_options, str):
            raise OnnxifiError(f"The saved_options of backend {self.name!r} must be a tuple.")
        self.options = dict(plugin.options)
        self.precision = str(plugin.precision or "f32").lower()
        self.shapes, self.memory = plugin.shapes, plugin.memory
        self.reentrant, self.widens_float16 = plugin.reentrant, plugin.widens_float16
        self.takes_idle_regions, self.saturates = plugin.takes_idle_regions, plugin.saturates
        self.context_sources = frozenset(plugin.context_sources)
        if "NHWC" in (plugin.port_layout, profile and profile.options.get(LAYOUT)):
            self.options[LAYOUT] = "NHWC"
        if self.shapes not in ("open", "either", "fixed"):
            problem = f"The shapes of backend {self.name!r} are {self.shapes!r}"
            raise OnnxifiError(f"{problem}. Choose from: open, either, fixed.")
        self.opset = self._opset()
        # The questions that it answers otherwise than by default.
        self.answers = frozenset(hook for hook in _QUESTIONS if _overrides(plugin, hook))
        if profile:
            self.answers |= profile.answers - {"why_not_region", "precompile"}
        self._executables: weakref.WeakSet[Executable] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe:
            return _made_anew, (self.recipe, self.profile, self.settings)
        return Handle, (self.plugin, self.profile, None, self.settings)

    def __repr__(self) -> str:
        return f"<Backend {self.label}>"

    def another(self) -> Handle:
        """A handle on the same plugin, whose `close` leaves this one's executables alone."""
        return Handle(self.plugin, self.profile, self.recipe, self.settings)

    def close(self) -> None:
        """Close all that it has compiled."""
        for executable in [*self._executables]:
            executable.close()
        if isinstance(self.plugin, ExternalBackend) and "worker" in vars(self.plugin):
            self.plugin.worker.rest()

    @property
    def label(self) -> str:
        """Its name and options, for people."""
        return " ".join((self.name, *option_words(self.options)))

    @property
    def is_reduced_precision(self) -> bool:
        """Whether it computes float32 models in fewer bits."""
        return self.precision not in _FULL_PRECISION

    def _opset(self) -> tuple[int, int] | None:
        own: object = self.plugin.opset
        others = self.profile.opset if self.profile else None
        match own:
            case None:
                return others
            case int(lowest):
                highest = lowest
            case [int(lowest), int(highest)] if 0 < lowest <= highest:
                pass
            case _:
                problem = f"The opset of backend {self.name!r} is {own!r}"
                raise OnnxifiError(
                    f"{problem}. It must be the lowest and highest, such as (13, 21)."
                )
        if others:
            lowest, highest = max(lowest, others[0]), min(highest, others[1])
        if lowest > highest:
            raise OnnxifiError(f"Backend {self.name!r} and its profile have no opset in common.")
        return lowest, highest

    def _must_answer[T](self, hook: str, read: Callable[[Any], T]) -> T:
        try:
            return read(getattr(self.plugin, hook)())
        except OnnxifiError:
            raise
        except Exception as error:
            problem = f"{hook}() of backend {self.name!r} failed: {gist(error)}"
            raise OnnxifiError(f"{problem}.") from error

    @cached_property
    def _own_ops(self) -> frozenset[str]:
        return self._must_answer("supported_ops", _op_names)

    def supported_ops(self) -> frozenset[str]:
        """The ops that it lists."""
        return self._own_ops & self.profile.supported_ops() if self.profile else self._own_ops

    def patterns(self) -> list[str]:
        """With a profile, those of either side that the other has too, or has all the ops of."""
        texts = self._must_answer(
            "patterns", lambda t: [t] if isinstance(t, str) else [*map(str, t)]
        )
        if self.profile is None:
            return texts
        sides = (texts, self._own_ops), (self.profile.patterns(), self.profile.supported_ops())
        found = {}
        for (own, _), (others, ops) in (sides, sides[::-1]):
            forms = {parse_pattern(text).form() for text in others}
            for text, pattern in zip(own, map(parse_pattern, own), strict=True):
                if pattern.form() in forms or ops.issuperset(pattern.ops):
                    found[pattern.form()] = text
        return list(found.values())

    def rewrites(self) -> list[Rewrite]:
        """Its own rewrites."""
        return self._must_answer("rewrites", list)

    def describe(self) -> dict[str, str]:
        """Facts about it, for people."""
        return self._must_answer("describe", dict)

    def ask_about_nodes(self, view: View, names: Sequence[str]) -> dict[str, Refusal]:
        """Those of the named nodes that it declines."""
        refused = {}
        if self.profile and "why_unsupported" in self.profile.answers:
            refused = self.profile.ask_about_nodes(view, names)
        if _overrides(self.plugin, "why_unsupported"):
            nodes = ((name, view.nodes[name]) for name in names if name not in refused)
            refused |= _refusals(self.plugin.why_unsupported, nodes)
        return refused

    def ask_about_values(self, types: Types) -> dict[str, Refusal]:
        """Those of the values that may not enter or leave its regions."""
        values = ((str(value.name), value) for value in lone_values(types))
        refused = _refusals(self.plugin.why_not_at_cut, values)
        return refused | self.profile.ask_about_values(types) if self.profile else refused

    def ask_about_region(self, subgraph: Subgraph) -> dict[str, Refusal]:
        """Nothing if it takes the region. Else the nodes that it names, or a reason under ""."""
        subgraph = subgraph.fixed() if self.shapes == "fixed" else subgraph
        answer = _guarded(self.plugin.why_not_region, subgraph)
        named = answer if isinstance(answer, Mapping) else {"": answer}
        return {name: refusal for name, said in named.items() if (refusal := Refusal.of(said))}

    def may_speed_up(self, subgraph: Subgraph) -> bool:
        """Whether it is worth a trial on this whole model."""
        return bool(_guarded(self.plugin.may_speed_up, subgraph))

    def compile(self, subgraph: Subgraph) -> Executable:
        """Raises whatever the plugin raises."""
        return self._executable(self.plugin.compile(subgraph))

    def restore(self, data: memoryview) -> Executable:
        """The executable whose `dump` gave the data."""
        return self._executable(self.plugin.restore(data))

    def precompile(self, subgraph: Subgraph) -> dict[str, bytes]:
        """The device's files for the region, by suffix. Raises whatever the plugin raises."""
        files: object = self.plugin.precompile(subgraph)
        if not isinstance(files, Mapping) or any(isinstance(data, str) for data in files.values()):
            raise TypeError("precompile() must return a dict from suffix to bytes")
        for suffix in files:
            if not re.fullmatch(r"(\.[\w-]+)+", suffix) or suffix.lower().startswith(".onnx"):
                raise ValueError(f"{suffix!r} cannot be a file's suffix. Give one such as '.bin'")
        return {suffix: bytes(data) for suffix, data in files.items()}

    def fingerprint(self) -> str | None:
        """All that an executable depends on beside its subgraph. None if it cannot be cached."""
        if (own := self.plugin.fingerprint()) is None:
            return None
        code = [_code_digest(cls.__module__) for cls in type(self.plugin).__mro__]
        if isinstance(self.plugin, ExternalBackend):
            beside = self.plugin.engine_path.parent.glob("*.py")  # which it may import
            code += _digest({self.plugin.engine_path, *beside}), str(self.plugin.python).encode()
        return repr((code, self.name, self.options, own))

    def adopt(self, tensor: Any) -> DeviceTensor:
        """A caller's DLPack tensor, in its `memory`."""
        return self.plugin.adopt(tensor)

    def _executable(self, compiled: Compiled) -> Executable:
        if not callable(compiled):
            raise TypeError(f"compile() returned {type(compiled).__name__}, not a function")
        run = compiled if self.reentrant else _in_turn(self.plugin, compiled)
        release = getattr(compiled, "close", None)
        executable = Executable(run, partial(self.plugin.dump, compiled), release, compiled)
        self._executables.add(executable)
        return executable


def _made_anew(recipe: Callable[[], Backend], profile: Handle | None, settings: Settings) -> Handle:
    return Handle(recipe(), profile, recipe, settings)


def _overrides(plugin: Backend, hook: str) -> bool:
    return getattr(getattr(plugin, hook), "__func__", None) is not getattr(Backend, hook)


def _op_names(ops: Any) -> frozenset[str]:
    if isinstance(ops, str):
        raise TypeError("it returned one string, not a collection of them")
    return frozenset(op.removeprefix("ai.onnx::").removeprefix("::") for op in ops)


def _guarded[T](hook: Callable[[Any], T], argument: object) -> T | Refusal:
    try:
        return hook(argument)
    except Exception as error:
        return Refusal(f"failed when asked: {gist(error)}", Code.FAILED)


def _refusals(hook: Callable[[Any], object], named: Any) -> dict[str, Refusal]:
    answers = ((name, _guarded(hook, item)) for name, item in named)
    return {name: refusal for name, said in answers if said and (refusal := Refusal.of(said))}


def _in_turn(plugin: Backend, run: Compiled) -> Compiled:
    """For a plugin that is not reentrant: calls take turns, and arrays are copied both ways."""
    new = threading.RLock()
    if (lock := _locks.setdefault(id(plugin), new)) is new:
        weakref.finalize(plugin, _locks.pop, id(plugin))

    def in_turn(*inputs: Any) -> Sequence[Any]:
        with lock:
            outputs = run(*map(_copied, inputs))
            return [*map(_copied, outputs)] if isinstance(outputs, list | tuple) else outputs

    return in_turn


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value, order="C")
    return deepcopy(value)


@cache
def _code_digest(module: str) -> bytes:
    """Of a module's source, with that of its package. A fix often comes with no new version."""
    found = sys.modules.get(module)
    if not (file := getattr(found, "__file__", None)):
        return b""
    in_package = bool(getattr(found, "__package__", None))
    return _digest(Path(file).parent.rglob("*.py") if in_package else [Path(file)])


def _digest(files: Iterable[Path]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(path.read_bytes() for path in sorted(files)))
