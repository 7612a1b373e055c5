"""Write a tuned plan into the cache, in the form that `plan.py` loads."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.dropin.plan import LOADERS
from onnxifi_py.errors import DeclinedError
from onnxifi_py.model.types import dims, numpy_type
from onnxifi_py.partition.result import Partition
from onnxifi_py.runtime import store
from onnxifi_py.runtime.fallback import FallbackPiece
from onnxifi_py.runtime.offloaded import OffloadedPiece
from onnxifi_py.runtime.program import Step
from onnxifi_py.runtime.session import Session


def freeze(part: Partition, session: Session | None, folder: Path) -> dict[str, Any]:
    """The record of the session's steps if all can be stored, and else of the partitioned model."""
    try:
        if session is None:
            raise DeclinedError("only the user's own instance may run it")
        ports = [*_ports(session)]
        steps = [(step, [*_forms(step)]) for step in session.program.steps]
        if session.program.outputs != part.source.graph.outputs:
            raise DeclinedError("its outputs are converted")
    except DeclinedError:
        return {"model": written(part.model.SerializeToString(), folder)}
    records = [_record(step, forms, folder) for step, forms in steps]
    return {"inputs": ports, "outputs": list(session.program.outputs), "steps": records}


def written(data: bytes, folder: Path) -> str:
    """The name of a new entry with this data."""
    store.write(path := folder / f"{secrets.token_hex(16)}.step", data)
    return path.name


def files_of(record: dict[str, Any]) -> list[str]:
    """The entries that a record names."""
    steps = (name for step in record.get("steps", ()) for _, name in step["forms"])
    return [*steps, *filter(None, map(record.get, ("model", "backup")))]


def _ports(session: Session) -> Iterator[tuple[str, str, object]]:
    model = session.source
    for value in model.proto.graph.input:
        dtype = numpy_type(value.type)
        if dtype is None or dtype.kind not in "biuf" or value.name in model.initializers:
            raise DeclinedError("an input is optional, or no plain tensor")
        yield value.name, dtype.name, dims(model.types[value.name])


def _forms(step: Step) -> Iterator[tuple[object, bytes]]:
    """The shapes of each form, or None for the open one, and its bytes."""
    piece: Any = step.run
    if isinstance(piece, OffloadedPiece):
        has_loader = entry_points(group=LOADERS, name=piece.backend.name)
        if not has_loader or isinstance(piece.backend, WorkerHandle):
            raise DeclinedError("its backend has no loader")
    elif not isinstance(piece, FallbackPiece):
        raise DeclinedError("it is control flow, or reads a device")
    for shapes, run in piece.executables().items():
        try:
            yield shapes, run.dump()
        except Exception as error:
            raise DeclinedError("it cannot be stored") from error


def _record(step: Step, forms: list[tuple[object, bytes]], folder: Path) -> dict[str, Any]:
    piece, region = step.run, None
    if isinstance(piece, OffloadedPiece):
        stats = piece.stats()
        region = {key: stats[key] for key in ("backend", "first_node", "nodes", "offloaded")}
    return {
        "backend": region["backend"] if region else FALLBACK,
        "region": region,
        "inputs": list(step.inputs),
        "outputs": list(step.outputs),
        "forms": [(shapes, written(data, folder)) for shapes, data in forms],
    }
