"""Shape specialisation: a region compiled for open shapes, and again for those that keep coming."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import DeclinedError
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.region import Signature
from onnxifi_py.runtime.cache import NO_CACHE, Cache

SIGHTINGS = 8  # of a shape before it gets its own form
MOST_FORMS = 4
_MOST_FORMS_IF_NEEDED = 8
_MOST_COUNTED = 256
_SPARE_BYTES = 2 << 30  # an engine holds the weights again for each form


class ShapeSpecializations:
    """Where there is an open form, fixed ones are never replaced, which bounds the compiles too.

    `wanted` are the only shapes to fix, at first sight. None leaves that to the count.
    """

    def __init__(
        self,
        backend: Handle,
        subgraph: Subgraph,
        cache: Cache,
        wanted: Sequence[Signature] | None,
        model_bytes: int,
    ) -> None:
        self.wanted = wanted
        self.seen: Counter[Signature] = Counter()
        self._compile = partial(cache.compile, backend)
        self._subgraph = subgraph
        self._open = None if backend.shapes == "fixed" else self._compile(subgraph)
        self._fixed: dict[Signature, Compiled] = {}
        self._room = min(MOST_FORMS, _SPARE_BYTES // (model_bytes or 1))
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        signature = tuple([value.shape for value in inputs])
        form = self._fixed.get(signature) or self._choose(signature)
        try:
            return form(*inputs)
        except Exception as error:
            if form is self._open and signature not in self._fixed:
                self.seen.pop(signature, None)  # bad shapes must not use up the forms
            if self._open in (None, form) or isinstance(error, DeclinedError):
                raise
        assert self._open is not None
        outputs = self._open(*inputs)
        self._fixed[signature] = self._open  # only the fixed form was at fault
        return outputs

    def _choose(self, signature: Signature) -> Compiled:
        if self._open is None:
            return self._needed(signature)
        # Other threads need not wait for a compile.
        if not self._room or not self._lock.acquire(blocking=False):
            return self._open
        try:
            if len(self.seen) >= _MOST_COUNTED:
                self.seen.clear()
            self.seen[signature] += 1
            due = (
                self.seen[signature] >= SIGHTINGS
                if self.wanted is None
                else signature in self.wanted
            )
            if due and self._room and signature not in self._fixed:
                self._room -= 1
                self._fixed[signature] = self._open  # which stays if the compile fails
                with contextlib.suppress(Exception):
                    self._fixed[signature] = self._compile(self._subgraph.fixed(signature))
        finally:
            self._lock.release()
        return self._fixed.get(signature, self._open)

    def _needed(self, signature: Signature) -> Compiled:
        with self._lock:
            if signature not in self._fixed:
                if len(self._fixed) >= _MOST_FORMS_IF_NEEDED:
                    del self._fixed[next(iter(self._fixed))]
                self._fixed[signature] = self._compile(self._subgraph.fixed(signature))
            return self._fixed[signature]


def compile_for_any_shape(
    backend: Handle,
    subgraph: Subgraph,
    cache: Cache = NO_CACHE,
    wanted: Sequence[Signature] | None = (),
    model_bytes: int = 0,
) -> Compiled:
    """The subgraph on its backend, specialised where the backend needs that or `wanted` says so."""
    if backend.shapes == "open" or not subgraph.has_open_shapes:
        return cache.compile(backend, subgraph)
    return ShapeSpecializations(backend, subgraph, cache, wanted, model_bytes)
