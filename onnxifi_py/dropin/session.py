"""onnxruntime's InferenceSession, which switches to a faster engine once it has found one."""

from __future__ import annotations

import os
import sys
import weakref
from abc import ABCMeta
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import onnxruntime

from onnxifi_py.dropin import exact
from onnxifi_py.dropin.plain import Plain, Stock, stamp
from onnxifi_py.dropin.switch import Switch
from onnxifi_py.dropin.wishes import wishes_of
from onnxifi_py.memory import return_free_memory

_ON_THE_PROCESSOR = {"CPUExecutionProvider", "AzureExecutionProvider"}
_ENGINES = ("_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices")
_PORTS = ("_inputs_meta", "_outputs_meta", "_overridable_initializers")


class _StandsIn(ABCMeta):
    """While a class has the place of onnxruntime's, the sessions from before the patch count as its own."""

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(
            Stock if cls is onnxruntime.InferenceSession else cls, instance
        )

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(
            Stock if cls is onnxruntime.InferenceSession else cls, subclass
        )


class _Lease:
    """Copies of a session share it. When the last is gone, so are the engines and any trial."""

    def __init__(self, switch: Switch) -> None:
        weakref.finalize(self, switch.close).atexit = False


class InferenceSession(Stock, metaclass=_StandsIn):  # type: ignore[misc]
    """It answers from onnxruntime at once, and from another engine once that has proved right and faster.

    Args:
        path_or_bytes, sess_options, providers, provider_options, kwargs: As onnxruntime takes them.
        backend: The candidates: a spec or an instance, or a list. Default: those that are installed.
        tolerance: The largest relative error of any output. Default: full precision.
        score, min_score: As for `tune`.
    """

    _switch: Switch | None = None

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        backend: Any = None,
        tolerance: float | None = None,
        score: Any = None,
        min_score: float | None = None,
        **kwargs: Any,
    ) -> None:
        if InferenceSession not in type(self).__mro__:  # a subclass from before the patch
            Stock.__init__(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
            return
        wishes = wishes_of(backend, tolerance, score, min_score)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        source = os.path.abspath(path_or_bytes) if is_path else path_or_bytes
        name = source if is_path else "A model given as bytes"
        stamps = {source: stamp(source)} if is_path else {}
        exacting = exact.prepared(sess_options)
        arguments = {"providers": providers, "provider_options": provider_options, **kwargs}
        arguments["sess_options"] = exacting or sess_options
        super().__init__(path_or_bytes, **arguments)
        if exacting and self._is_on_processor() and (model := exact.repaired(self, source)):
            path = self._model_path  # type: ignore[has-type]
            super().__init__(model, **arguments)
            self._model_path, source, stamps = path, model, {}
        return_free_memory()  # of reading the model
        self._why_plain = self._why_not_switch(source)
        if not self._why_plain:
            arguments["sess_options"] = self.get_session_options()  # a copy, which stays as it is
            self._switch = Switch(name, Plain(self._moved_out(), source, stamps, arguments), wishes)
            self._lease: _Lease | None = _Lease(self._switch)

    def _is_on_processor(self) -> bool:
        return _ON_THE_PROCESSOR.issuperset(self.get_providers())

    def _why_not_switch(self, source: str | bytes) -> str | None:
        options = self.get_session_options()
        is_ort_format = source[4:8] == b"ORTM" or (
            isinstance(source, str) and source[-4:].lower() == ".ort"
        )
        is_python = os.path.basename(sys.executable or "").lower().startswith("python")
        reasons = {
            "its provider is not the processor": not self._is_on_processor(),
            "an .ort file is only for onnxruntime": is_ort_format,
            "its options ask for onnxruntime's own profile, model or determinism": (
                options.enable_profiling
                or options.optimized_model_filepath
                or options.use_deterministic_compute
            ),
            "no worker can be started here": (
                os.name != "posix" or not is_python or hasattr(sys, "frozen")
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _moved_out(self) -> Any:
        """A stock session with all that would keep the engine's memory alive. This one keeps copies."""
        plain, own = Stock.__new__(Stock), self.__dict__
        vars(plain).update(own)
        for key in _ENGINES:
            own.pop(key, None)
        for key in _PORTS:
            own[key] = [_copied(port, "name type shape") for port in getattr(plain, key)]
        fields = "producer_name graph_name domain description graph_description version"
        own["_model_meta"] = _copied(plain._model_meta, f"{fields} custom_metadata_map")
        return plain

    def __getattr__(self, name: str) -> Any:
        """Whatever reaches into the engine, such as a binding, gets onnxruntime's, which then stays."""
        if name not in _ENGINES or self._switch is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._switch.plain.pin(), name)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
    ) -> Any:
        """The named outputs, or all. Any error is onnxruntime's own."""
        if switch := getattr(self, "_switch", None):
            return switch.answer(output_names, input_feed, run_options)
        return Stock.run(self, output_names, input_feed, run_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As onnxruntime's. Unless they are the processor's, the session is onnxruntime's from then on."""
        if switch := getattr(self, "_switch", None):
            if providers == self.get_providers() and not provider_options:
                return
            switch.interrupt()
            self.__dict__.update(vars(switch.plain.pin()))
            self._switch, self._lease, self._why_plain = None, None, "its providers were changed"
        Stock.set_providers(self, providers, provider_options)

    def settle(self) -> None:
        """Run the trial now, on the inputs seen so far, and wait for the choice."""
        if self._switch:
            self._switch.settle()

    def stats(self) -> dict[str, Any]:
        """Its `state`, the `engine` that answers and the `reason`, the `trials`, and the `regions`."""
        switch = self._switch
        plan = switch.plan if switch else None
        return {
            "state": switch.state if switch else "settled",
            "engine": switch.engine if switch else "onnxruntime",
            "reason": switch.reason if switch else self._why_plain,
            "trials": [dict(each) for each in switch.verdict.get("trials", ())] if switch else [],
            "regions": plan.regions() if plan else [],
        }


def _copied(original: Any, fields: str) -> Any:
    """It passes for the original, which would keep the whole engine alive."""
    shown = repr(original), str(original)
    kind = {
        "__class__": type(original),
        "__repr__": lambda _: shown[0],
        "__str__": lambda _: shown[1],
    }
    copy = type(type(original).__name__, (SimpleNamespace,), kind)
    return copy(**{name: getattr(original, name) for name in fields.split()})
