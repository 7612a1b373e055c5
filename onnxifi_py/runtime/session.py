"""A stand-in for onnxruntime.InferenceSession that runs offload nodes on their backends."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import get_ident
from typing import Any, NoReturn, Self, get_args

import onnx

from onnxifi_py.backend.discovery import FALLBACK, Spec
from onnxifi_py.backend.handle import Handle
from onnxifi_py.cache_folder import CacheChoice
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.forking import delays_fork
from onnxifi_py.gc_pause import gc_paused
from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import port
from onnxifi_py.model.read import Source
from onnxifi_py.model.types import dims, is_known, type_text
from onnxifi_py.names import required
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.assignment import assign, handles_for
from onnxifi_py.runtime.builder import Builder, Schedule
from onnxifi_py.runtime.cache import Cache
from onnxifi_py.runtime.checks.probation import Check
from onnxifi_py.runtime.checks.tolerance import checked_tolerance
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.flights import Flights
from onnxifi_py.runtime.notices import Notices
from onnxifi_py.runtime.offloaded import OffloadedPiece
from onnxifi_py.runtime.policy import Policy
from onnxifi_py.runtime.program import Program
from onnxifi_py.runtime.remote import RemotePiece

Libraries = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """As onnxruntime's class of that name."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Session:
    """Runs a model, partitioned or not. `run` is safe from several threads.

    Args:
        model: A Partition, a path, a ModelProto or its bytes.
        sess_options, providers, provider_options: The fallback's, as onnxruntime takes them.
        backends: Backends to use for the regions that name them, before the installed ones.
        strict: Make a backend's failure an error, instead of a warning and a move to the fallback.
        custom_ops: Paths of custom-op libraries for the fallback.
        cache: A folder for compiled regions, False for none, or True for the user's own.
        device_outputs: Outputs, by name or pattern, to return on the device that computes them.
        check: Which runs of a region are compared with the fallback: the "first" ones, until it
            has earned trust, "always" or "never".
        tolerance: The largest error that they may show. Default: the tuned file's, or else what
            suits the backend's precision.
        max_in_flight: The most runs under way at once. Default: twice the stages, and without
            stages no bound on `run`.
    """

    @delays_fork
    @gc_paused()
    def __init__(
        self,
        model: PartitionedModel | Source | Model,
        sess_options: object = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        backends: Spec | Iterable[Spec] = (),
        strict: bool = False,
        custom_ops: Libraries = (),
        cache: CacheChoice | Cache = True,
        device_outputs: str | Iterable[str] = (),
        check: Check = "first",
        tolerance: float | None = None,
        max_in_flight: int | None = None,
    ) -> None:
        if check not in get_args(Check):
            raise OnnxifiError(f"check is 'first', 'always' or 'never', not {check!r}.")
        tolerance = None if tolerance is None else checked_tolerance(tolerance)
        part = load(model, has_custom_ops=bool(custom_ops or sess_options))
        source, regions, strict = part.source, part.regions, strict or part.strict
        self.source = source
        if providers and provider_options:
            providers = list(zip(providers, provider_options, strict=False))
        if providers and not isinstance(providers, str):  # as `get_providers` gave them
            ours = {FALLBACK, *(region.backend for region in regions)}
            providers = [each for each in providers if not (isinstance(each, str) and each in ours)]
        engines = Engines(sess_options=sess_options, providers=providers, custom_ops=custom_ops)
        assigned = assign(part, handles_for(part, backends), engines, strict)
        patterns = [device_outputs] if isinstance(device_outputs, str) else device_outputs
        wanted = {
            name for each in patterns for name in required(each, source.graph.outputs, "output")
        }
        context = Context(source, engines, cache if isinstance(cache, Cache) else Cache(cache))
        least_usual = checked_tolerance(None, source if regions and check != "never" else None)
        stages = {region.stage for region in regions} - {None}
        usual = 2 * max(len(stages), len({backend for _, backend in assigned}), 1)
        self._flights = Flights(usual if max_in_flight is None else max_in_flight)
        bound = self._flights if stages or max_in_flight else None
        self._policy = Policy(check, tolerance, part.tolerance, least_usual, Notices(strict), bound)
        self._notices = self._policy.notices.pending
        self._owned: list[Handle | Engines] = [*{backend: None for _, backend in assigned}, engines]
        self._running = self._policy.running
        self._repairing = threading.RLock()
        self._closed_stats: dict[str, Any] | None = None
        self._builder = Builder(context, self._policy, wanted)
        self._schedule = self._builder.build(assigned)
        self._positions = {name: index for index, name in enumerate(source.graph.outputs)}

    @property
    def regions(self) -> list[Region]:
        """What is really offloaded now, after any failure."""
        return [piece.region for piece in self.pieces if piece.offloaded]

    @property
    def pieces(self) -> list[OffloadedPiece]:
        """Its regions at run time, and then those that have moved as a whole."""
        return [*self._builder.pieces.values(), *self._builder.retired]

    @property
    def program(self) -> Program:
        """The steps of the main graph."""
        return self._schedule.program

    def stats(self) -> dict[str, Any]:
        """For each region: its `backend`, the `runs` that this computed, and its `fallback_runs`."""
        if self._closed_stats:
            return self._closed_stats
        moved = [
            {"node": name, "op": self.source.nodes[name].op, "reason": reason}
            for name, reason in self._builder.moved.items()
        ]
        regions = [entry for piece in self.pieces for entry in piece.all_stats()]
        moved += [each for p in self.pieces if isinstance(p, RemotePiece) for each in p.moved]
        return {"regions": regions, "moved": moved}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cut as it stands now, without the nodes that have moved, as a partitioned file."""
        if self._closed_stats:
            _refuse_run({})
        PartitionedModel(self.source, self.regions, tolerance=self._policy.tuned_for).save(path)

    def settle(self) -> None:
        """Wait for what `run_async` has begun, and for the compiles and checks beside the runs."""
        self._flights.wait()
        self._policy.background.wait()
        self._attend_to_notices()

    @delays_fork
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or all of them. They belong to the caller."""
        if run_options is not None and getattr(run_options, "terminate", False):
            raise OnnxifiError("The run did not start, since its RunOptions say terminate.")
        if output_names:
            self._check_names(output_names)
        self._running[thread := get_ident()] = ()  # first, so that `close` waits for it
        try:
            feeds, run, _ = self._schedule
            self._running[thread] = inputs = feeds(input_feed)
            outputs = run(*inputs)
            if self._notices:
                self._attend_to_notices()
        finally:
            self._running.pop(thread, None)
        return [outputs[self._positions[n]] for n in output_names] if output_names else outputs

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any = None,
        run_options: object = None,
    ) -> None:
        """Begin a run, as soon as fewer than `max_in_flight` are under way.

        Another thread then calls `callback(outputs, user_data, error)`, where the error is "" or its
        message. Leave the input arrays unchanged until then.
        """
        feed = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

        def job() -> None:
            try:
                outputs, error = self.run(output_names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure) or type(failure).__name__
            callback(outputs, user_data, error)

        self._flights.start(job)

    def _attend_to_notices(self) -> None:
        """Move the nodes at fault, and then say so. Until they have, other runs end here too."""
        with self._repairing:
            notices = [*self._notices.copy()]
            moves = {each.region: each.moves for each in notices if each.region}
            if moves and self._schedule.feeds is not _refuse_run:
                self._schedule = self._builder.without(moves)
            for _ in notices:
                self._notices.popleft()
        self._policy.notices.tell(notices)

    def _check_names(self, output_names: Sequence[str]) -> None:
        if isinstance(output_names, str):
            raise OnnxifiError(f"Give the output names as a list: [{output_names!r}].")
        for name in output_names:
            if name not in self._positions:
                raise OnnxifiError(
                    f"The model has no output {name!r}.{suggest(str(name), self._positions)} "
                    f"Its outputs: {', '.join(self._positions)}."
                )

    def close(self) -> None:
        """Wait for the runs under way, and release all that is compiled and all the weights."""
        self._flights.wait()
        with self._repairing:
            self._schedule = Schedule(_refuse_run, list, Program([], [], []))
        while self._running:
            time.sleep(0.001)
        self._policy.background.close()
        self._closed_stats = self.stats()
        for each in self._owned:
            each.close()
        self.source, self._owned = replace(self.source, weights={}), []
        self._builder = Builder(Context(self.source, Engines()), self._policy, ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run must give."""
        source = self.source
        return [
            _arg(source, v) for v in source.proto.graph.input if v.name not in source.initializers
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        source = self.source
        return [_arg(source, v) for v in source.proto.graph.input if v.name in source.initializers]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return [_arg(self.source, value) for value in self.source.proto.graph.output]

    def get_providers(self) -> list[str]:
        """The names of the backends that hold regions, and then the fallback's."""
        return list(dict.fromkeys([*(region.backend for region in self.regions), FALLBACK]))

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says of itself."""
        proto = self.source.proto
        return ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.domain,
            proto.doc_string,
            proto.graph.doc_string,
            proto.model_version if proto.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in proto.metadata_props},
        )


def _refuse_run(feed: Feed) -> NoReturn:
    raise OnnxifiError("The session is closed.")


def _arg(model: Model, value: onnx.ValueInfoProto) -> NodeArg:
    """What the file declares, with the sizes that inference adds."""
    inferred = port(model.types, value.name).type
    shape, found = dims(value.type), dims(inferred)
    if shape is None:
        shape = found
    elif found is not None and len(found) == len(shape):
        shape = tuple(
            b if isinstance(b, int) or a is None else a for a, b in zip(shape, found, strict=True)
        )
    type_ = value.type if is_known(value.type) else inferred
    return NodeArg(value.name, type_text(type_), list(shape or ()))
