"""Shield everything else from a backend that shares arrays, or returns the wrong ones."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.tensor import DeviceTensor
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import dims, fits, numpy_type, shape_text
from onnxifi_py.runtime.cache import Cache
from onnxifi_py.runtime.float16 import for_float16_backend, with_wide_ports
from onnxifi_py.runtime.forms import Forms

# One lock for each backend, by its id, since its regions may share buffers.
_turns: dict[int, threading.RLock] = {}


def compile_guarded(backend: Backend, subgraph: Subgraph, cache: Cache | None = None) -> Compiled:
    if subgraph.wide and not backend.widens_float16:
        run = compile_guarded(backend, for_float16_backend(subgraph), cache)
        return with_wide_ports(run, subgraph)
    if backend.shapes == "fixed" and subgraph.has_open_shapes:
        return Forms(partial(compile_guarded, backend, cache=cache), subgraph, True, None)
    run = cache.compile(backend, subgraph) if cache else backend.compile(subgraph)
    if not callable(run):
        raise TypeError(f"compile() returned {type(run).__name__}, not a function")
    return guarded(backend, run)


def guarded(backend: Backend, run: Compiled) -> Compiled:
    """Unless the backend is reentrant, its calls take turns and arrays are copied both ways."""
    if backend.reentrant:
        return run
    new = threading.RLock()
    if (turn := _turns.setdefault(id(backend), new)) is new:
        weakref.finalize(backend, _turns.pop, id(backend))

    def in_turn(*inputs: Any) -> Sequence[Any]:
        with turn:
            outputs = run(*map(_own, inputs))
            return [*map(_own, outputs)] if isinstance(outputs, list | tuple) else outputs

    return in_turn


def _own(value: Any) -> Any:
    return (
        np.array(value, order="C")
        if isinstance(value, np.ndarray | np.generic)
        else deepcopy(value)
    )


def mismatch(subgraph: Subgraph, inputs: Sequence[Any], outputs: Any) -> str | None:
    """How these values differ from what the subgraph declares, if they do."""
    if not isinstance(outputs, list | tuple):
        return f"{type(outputs).__name__}, not a list of arrays"
    if len(outputs) != len(subgraph.outputs):
        return f"{len(outputs)} outputs, not {len(subgraph.outputs)}"
    sizes: dict[object, set[int]] = {}
    names = (*subgraph.inputs, *subgraph.outputs)
    for index, (name, value) in enumerate(zip(names, (*inputs, *outputs), strict=True)):
        type_ = subgraph.port_type(name)
        dtype, shape = numpy_type(type_), dims(type_)
        if dtype is None:
            continue
        may_stay = index < len(inputs) or name in subgraph.resident
        if not isinstance(value, (np.ndarray, DeviceTensor) if may_stay else np.ndarray):
            return f"{type(value).__name__} for {name!r}, not an array"
        if value.dtype != dtype and not (dtype.kind == "O" and value.dtype.kind in "US"):
            return f"{value.dtype} for {name!r}, not {dtype}"
        wrong = not fits(value.shape, shape)
        for dim, size in zip(shape or (), value.shape, strict=False):
            if isinstance(dim, str) and index < len(inputs):
                sizes.setdefault(dim, set()).add(size)
            wrong = wrong or size not in sizes.get(dim, {size})
        if wrong:
            return f"shape {shape_text(value.shape)} for {name!r}, not {shape_text(shape)}"
    return None
