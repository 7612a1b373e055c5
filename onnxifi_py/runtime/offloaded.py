"""A region at run time: on its backend for as long as that behaves, and then on the fallback."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.outputs import mismatch
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import DeclinedError, InputError, complain, gist
from onnxifi_py.model.index import Model
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import dims, shape_text
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.region import Region, Signature
from onnxifi_py.runtime.cache import Cache
from onnxifi_py.runtime.fallback import FallbackPiece, loosen
from onnxifi_py.runtime.float16 import with_wide_ports
from onnxifi_py.runtime.history import ShapeHistory, signature_of
from onnxifi_py.runtime.specializations import ShapeSpecializations, compile_for_any_shape


@dataclass(frozen=True)
class Context:
    """What all the pieces of one session share."""

    model: Model
    engines: Engines
    cache: Cache
    strict: bool

    @cached_property
    def model_bytes(self) -> int:
        """The size of the model's weights."""
        return sum(weight.nbytes for weight in self.model.weights.values())


class OffloadedPiece:
    """`runs` are those that the backend computed, and `fallback_runs` the others that were answered."""

    def __init__(
        self, context: Context, region: Region, backend: Handle, subgraph: Subgraph
    ) -> None:
        self.region = region
        self.subgraph = subgraph
        self.backend = backend
        self.offloaded = True
        self.runs = self.fallback_runs = 0
        self.reason: str | None = None  # for the latest run on the fallback
        self.specializations: ShapeSpecializations | None = None  # if they are optional
        self._context, self._strict = context, context.strict
        self._run: Compiled | None = self._compile(region.specializations)
        self._fallback = self._on_the_fallback(standby=True)
        self._lock = threading.Lock()
        self._checked: object = None  # the types and shapes of the last call that passed
        self._history = ShapeHistory()
        self._met_bad_inputs = False

    def _compile(self, wanted: Sequence[Signature] | None) -> Compiled:
        model, backend, subgraph = self._context.model, self.backend, self.subgraph
        narrows = subgraph.wide and not backend.widens_float16
        run = compile_for_any_shape(
            backend,
            replace(subgraph, wide=frozenset()) if narrows else subgraph,
            self._context.cache,
            wanted,
            self._context.model_bytes,
        )
        if isinstance(run, ShapeSpecializations) and backend.shapes == "either":
            self.specializations = run
        return with_wide_ports(run, subgraph, model) if narrows else run

    def _on_the_fallback(self, *, standby: bool) -> FallbackPiece:
        subgraph = replace(self.subgraph, opset=None, standby=standby)
        return FallbackPiece(self._context.engines, subgraph, lazy=True)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        run = self._run
        if run is None or ((self._met_bad_inputs or self._history.failed) and self._skips(inputs)):
            return self._fall_back(inputs, self.reason)
        try:
            outputs = run(*inputs)
            try:
                seen = [(value.dtype, value.shape) for value in (*inputs, *outputs)]
            except (AttributeError, TypeError):
                seen = None
            if seen is None or seen != self._checked:
                if problem := mismatch(self.subgraph, inputs, outputs):
                    raise ValueError(problem)
                self._checked = seen
                self._history.record(signature_of(inputs), passed=True)
        except DeclinedError as declined:
            return self._fall_back(inputs, gist(declined))
        except Exception as error:
            outputs = self._fall_back(inputs, gist(error))  # raises if the inputs are at fault
            with self._lock:
                if self._run is run:
                    self._blame([*map(on_host, inputs)], outputs, error)
            return outputs
        self.runs += 1
        return outputs

    def _skips(self, inputs: Sequence[Any]) -> bool:
        """Whether the backend has failed on these shapes. Raises if they are bad.

        Bad shapes can cost an engine a new compile. So once a caller has sent some, the fallback
        is the first to see any that are unfamiliar.
        """
        signature = signature_of(inputs)
        if signature in self._history.failed:
            return True
        if self._met_bad_inputs and not self._history.is_familiar(signature):
            self._fallback(*map(on_host, inputs))
        return False

    def _fall_back(self, inputs: Sequence[Any], reason: str | None) -> Sequence[Any]:
        try:
            outputs = self._fallback(*map(on_host, inputs))
        except InputError:
            self._met_bad_inputs = True
            raise
        self.fallback_runs += 1
        self.reason = reason
        return outputs

    def _blame(self, inputs: Sequence[Any], outputs: Sequence[Any], error: Exception) -> None:
        """The backend failed where the fallback did not. Decide what it gets from now on."""
        if mismatch(self.subgraph, inputs, outputs) and not self.subgraph.port_types:
            # The shapes that we inferred were wrong, which is not the backend's fault.
            self.subgraph = loosen(self.subgraph, inputs, keep_rank=True)
            try:
                self._run = self._compile(())
                return
            except Exception as again:
                error = again
        first, signature = self.region.members[0], signature_of(inputs)
        problem = f"Backend {self.region.backend!r} failed in the region that starts at {first!r}"
        if self._is_unusual(signature):
            if not self._history.failed:
                shapes = ", ".join(map(shape_text, signature))
                problem = f"{problem}, on inputs of {shapes}: {gist(error)}"
                complain(problem, "such shapes run on the fallback", strict=self._strict)
            self._history.record(signature, passed=False)
        else:
            complain(f"{problem}: {gist(error)}", "it runs on the fallback", strict=self._strict)
            self._fallback = self._on_the_fallback(standby=False)
            self._run, self.specializations, self.offloaded = None, None, False

    def _is_unusual(self, signature: Signature) -> bool:
        """Whether the shapes may be to blame: the backend has passed only on others, or before any
        pass, an open size is 0, or is 1 past the batch axis."""
        if self._history.passed:
            return signature not in self._history.passed
        declared = (dims(self.subgraph.port_type(name)) or () for name in self.subgraph.inputs)
        return any(
            size <= min(axis, 1) and not isinstance(dim, int)
            for shape, dimensions in zip(signature, declared, strict=True)
            for axis, (size, dim) in enumerate(zip(shape, dimensions, strict=False))
        )

    def stats(self) -> dict[str, Any]:
        """Its entry in `Session.stats`."""
        return {
            "backend": self.region.backend,
            "first_node": self.region.members[0],
            "nodes": len(self.region.nodes),
            "offloaded": self.offloaded,
            "runs": self.runs,
            "fallback_runs": self.fallback_runs,
            "reason": self.reason,
        }
