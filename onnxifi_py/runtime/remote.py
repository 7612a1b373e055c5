"""A region in a Ray actor, where a Session of its own checks it and recovers from its faults.

A run only submits each actor's task, with references to the results of those before it. Errors and
warnings travel with the values, so that the caller waits once, at the end.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxifi_py.backend.discovery import handle_of
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.remote import RemoteHandle
from onnxifi_py.backend.tensor import DeviceTensor, on_host
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning, WorkerError, gist
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.checks.probation import MOST_WARM_UPS, PASSES
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.offloaded import OffloadedPiece
from onnxifi_py.runtime.policy import Policy
from onnxifi_py.worker.cluster import joined

_MOST_ATTEMPTS = 5  # at one run, which may itself be what kills the actor
_SMALL = 1 << 16  # bytes
_UNKNOWN = np.dtype(object)
_told: ContextVar[set[str]] = ContextVar("told")  # the warnings that this run has given


class Parcel(NamedTuple):
    """A value or an error, with the warnings from all the actors that it has come through."""

    value: Any
    notes: tuple[str, ...] = ()
    error: OnnxifiError | None = None


def _packed(parcel: Parcel) -> Any:
    """Ray sends a list of plain values much quicker than anything that it must pickle."""
    value, is_plain = parcel.value, not (parcel.notes or parcel.error)
    if (
        is_plain
        and type(value) is np.ndarray
        and value.nbytes < _SMALL
        and value.dtype.isbuiltin == 1
        and value.dtype.kind != "O"
    ):
        return [value.dtype.str, [*value.shape], value.tobytes()]
    return parcel


def _unpacked(sent: Any) -> Parcel:
    if type(sent) is list:
        return Parcel(np.ndarray(sent[1], sent[0], bytearray(sent[2])))
    return sent  # type: ignore[no-any-return]


class RemotePiece(OffloadedPiece):
    """Its `resident` outputs are references, which only other actors read."""

    backend: RemoteHandle

    def __init__(
        self,
        context: Context,
        policy: Policy,
        region: Region,
        backend: RemoteHandle,
        subgraph: Subgraph,
    ) -> None:
        self.region, self.subgraph, self.backend = region, subgraph, backend
        self.offloaded, self.specializations, self.known_culprits = True, None, {}
        self.runs = self.fallback_runs = 0
        self.reason = None
        settings = {
            "strict": policy.notices.strict,
            "check": policy.check,
            "tolerance": policy.tolerance,
            "cache": context.cache.is_on,
        }
        self._stats: dict[str, Any] = {"regions": [], "moved": []}
        self.served, self._hold = backend.keep(Served, subgraph, region, policy.tuned_for, settings)
        _tell(backend.worker.call("ask", self.served, "notes"))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        given = [v.value if type(v) is DeviceTensor else _packed(Parcel(v)) for v in inputs]
        names, resident = self.subgraph.outputs, self.subgraph.resident
        references = self.backend.worker.submit(self.served, len(names), given)
        values = [DeviceTensor(reference, _UNKNOWN, (), _fetched) for reference in references]
        self.runs += 1
        return [
            v if name in resident else on_host(v) for name, v in zip(names, values, strict=True)
        ]

    def _remote_stats(self) -> dict[str, Any]:
        if self.served.is_open:
            with contextlib.suppress(WorkerError, OnnxifiError):
                self._stats = self.backend.worker.call("ask", self.served, "stats")
        return self._stats

    def all_stats(self) -> list[dict[str, Any]]:
        """Those of what the actor has made of the region, since it was last started."""
        return [
            each | {"device": self.region.device_name} for each in self._remote_stats()["regions"]
        ]

    @property
    def moved(self) -> list[dict[str, Any]]:
        """The nodes that the actor had found at fault when it was last asked."""
        return list(self._stats["moved"])


def repeating(
    run: Callable[..., list[Any]], pieces: Sequence[RemotePiece]
) -> Callable[..., list[Any]]:
    """The program, made again from the caller's inputs if an actor or a value is lost."""

    def call(*inputs: Any) -> list[Any]:
        _told.set(set())
        for _ in range(_MOST_ATTEMPTS):
            try:
                return run(*inputs)
            except WorkerError as error:
                problem = gist(error)
            for worker in {piece.backend.worker for piece in pieces}:
                worker.check()
        raise OnnxifiError(f"A Ray actor was lost in each of {_MOST_ATTEMPTS} attempts: {problem}")

    return call


def _fetched(reference: Any) -> Any:
    ray = joined()
    try:
        parcel = _unpacked(ray.get(reference))
    except ray.exceptions.RayError as error:
        raise WorkerError(gist(error)) from None
    if parcel.notes:
        _tell(parcel.notes)
    if parcel.error:
        raise parcel.error
    value = parcel.value
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


def _tell(notes: Sequence[str]) -> None:
    told = _told.get(set())
    for note in (note for note in notes if note not in told):
        told.add(note)
        warnings.warn(note, OnnxifiWarning, stacklevel=2)


class Served:
    """The actor's side: the region as a model by itself."""

    def __init__(
        self,
        backend: Handle,
        subgraph: Subgraph,
        region: Region,
        tuned_for: float | None,
        settings: dict[str, Any],
    ) -> None:
        from onnxifi_py.runtime.session import Session

        warnings.simplefilter("always", OnnxifiWarning)
        warnings.showwarning = _note
        model, self._inputs, self._count = subgraph.index, subgraph.inputs, len(subgraph.outputs)
        inside = replace(region, device=None, stage=None, copies=region.copies & model.nodes.keys())
        members = model.named(name for name in region.members if name in model.nodes)
        part = PartitionedModel(model, [inside.with_members(model, members)], tolerance=tuned_for)
        options = Engines().session_options(subgraph.threads) if subgraph.threads else None
        self._session = Session(part, options, backends=[handle_of(backend)], **settings)
        self._runs, self._weights = 0, [*subgraph.data.values()]
        self.stats, self.close = self._session.stats, self._session.close

    def notes(self) -> tuple[str, ...]:
        """The warnings since it was last asked."""
        return tuple(_pending.pop(0) for _ in range(len(_pending)))

    def __call__(self, *inputs: Any) -> list[Any]:
        parcels = [*map(_unpacked, inputs)]
        error = next((each.error for each in parcels if each.error), None)
        outputs: Sequence[Any] = [None] * self._count
        try:
            if not error:
                feed = {name: each.value for name, each in zip(self._inputs, parcels, strict=True)}
                outputs = self._session.run(None, feed)
                self._runs += 1
                if self._runs <= PASSES + MOST_WARM_UPS:  # by then the engine has its own copies
                    for weight in self._weights:
                        weight.release_pages()
        except OnnxifiError as failure:
            error = type(failure)(*failure.args)
        notes = (*{note: None for each in parcels for note in each.notes}, *self.notes())
        return [_packed(Parcel(value, notes, error)) for value in outputs]


_pending: list[str] = []


def _note(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if category is OnnxifiWarning:
        _pending.append(str(message))
