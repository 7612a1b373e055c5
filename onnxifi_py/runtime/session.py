"""A stand-in for onnxruntime.InferenceSession that runs offload nodes on their backends."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.discovery import FALLBACK, Spec, from_file, load_backends
from onnxifi_py.collector import paused_collector
from onnxifi_py.errors import OnnxifiError, complain, suggest
from onnxifi_py.forking import delays_fork
from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import port
from onnxifi_py.model.read import Source, read
from onnxifi_py.model.trt import lower_trt
from onnxifi_py.model.types import dims, is_known, type_text
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.offload import unwrap
from onnxifi_py.partition.region import Region
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.steering import required
from onnxifi_py.runtime.builder import Builder
from onnxifi_py.runtime.cache import Cache, CacheChoice
from onnxifi_py.runtime.fallback import Simulator
from onnxifi_py.runtime.feeds import Feeds
from onnxifi_py.runtime.residence import Residence


class Cut(NamedTuple):
    source: Model
    regions: list[Region]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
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
    """

    @delays_fork
    @paused_collector()
    def __init__(
        self,
        model: Partition | Source | Model | Cut,
        sess_options: object = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        backends: Spec | Iterable[Spec] = (),
        strict: bool = False,
        custom_ops: Iterable[str | os.PathLike[str]] = (),
        cache: CacheChoice | Cache = True,
        device_outputs: str | Iterable[str] = (),
    ) -> None:
        source, regions = load(model, has_custom_ops=bool(custom_ops or sess_options))
        strict = strict or (isinstance(model, Partition) and model.strict)
        self.source = source
        if providers and provider_options:
            providers = list(zip(providers, provider_options, strict=False))
        if providers and not isinstance(providers, str):  # as `get_providers` gave them
            ours = {FALLBACK, *(region.backend for region in regions)}
            providers = [each for each in providers if not (isinstance(each, str) and each in ours)]
        engines = Engines(
            source, sess_options=sess_options, providers=providers, custom_ops=custom_ops
        )
        assigned = assign(regions, load_backends(backends), engines, strict)
        patterns = [device_outputs] if isinstance(device_outputs, str) else device_outputs
        wanted = {
            name for each in patterns for name in required(each, source.graph.outputs, "output")
        }
        residence = Residence(source, assigned, wanted)
        builder = Builder(
            engines, strict, cache if isinstance(cache, Cache) else Cache(cache), residence
        )
        self.program = builder.build(assigned)
        self._run = residence.returning(self.program)
        self.pieces = builder.pieces
        self._feeds = Feeds(source, residence.adopters)
        self._positions = {name: index for index, name in enumerate(source.graph.outputs)}

    @property
    def regions(self) -> list[Region]:
        """What is really offloaded now, after any failure."""
        return [piece.region for piece in self.pieces if piece.offloaded]

    def stats(self) -> dict[str, Any]:
        """For each region: its `backend`, the `runs` that this computed, and its `fallback_runs`."""
        return {"regions": [piece.stats() for piece in self.pieces]}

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
        if not output_names:
            return self._run(*self._feeds(input_feed))
        if isinstance(output_names, str):
            raise OnnxifiError(f"Give the output names as a list: [{output_names!r}].")
        for name in output_names:
            if name not in self._positions:
                raise OnnxifiError(
                    f"The model has no output {name!r}.{suggest(str(name), self._positions)} "
                    f"Its outputs: {', '.join(self._positions)}."
                )
        outputs = self._run(*self._feeds(input_feed))
        return [outputs[self._positions[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        source = self.source
        return [
            _arg(source, v) for v in source.proto.graph.input if v.name not in source.initializers
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        source = self.source
        return [_arg(source, v) for v in source.proto.graph.input if v.name in source.initializers]

    def get_outputs(self) -> list[NodeArg]:
        return [_arg(self.source, value) for value in self.source.proto.graph.output]

    def get_providers(self) -> list[str]:
        """The names of the backends that hold regions, and then the fallback's."""
        return list(dict.fromkeys([*(region.backend for region in self.regions), FALLBACK]))

    def get_modelmeta(self) -> ModelMetadata:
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


def load(model: Partition | Source | Model | Cut, *, has_custom_ops: bool = False) -> Cut:
    """The flat model and its regions, if it has any."""
    if isinstance(model, Partition):
        return Cut(model.source, model.regions)
    if isinstance(model, Model):
        return Cut(model, [])
    if isinstance(model, Cut):
        return model
    source, offloaded = read(model)
    if not offloaded:
        source = lower_trt(source, allow_unknown=has_custom_ops)
    return Cut(source, unwrap(source, offloaded))


def _arg(model: Model, value: onnx.ValueInfoProto) -> NodeArg:
    """What the file declares, with the sizes that inference adds."""
    inferred = port(model, value.name).type
    shape, found = dims(value.type), dims(inferred)
    if shape is None:
        shape = found
    elif found is not None and len(found) == len(shape):
        shape = tuple(
            b if isinstance(b, int) or a is None else a for a, b in zip(shape, found, strict=True)
        )
    type_ = value.type if is_known(value.type) else inferred
    return NodeArg(value.name, type_text(type_), list(shape or ()))


def assign(
    regions: Sequence[Region], given: Sequence[Backend], engines: Engines, strict: bool
) -> list[tuple[Region, Backend]]:
    """Each region with its backend. Those whose backend is missing are left out."""
    loaded: dict[str, Backend | None] = {}
    assigned = []
    for region in regions:
        named = [backend for backend in given if backend.name == region.backend]
        named.sort(key=lambda backend: backend.options != region.options)
        own = Simulator(engines) if region.simulated else region.instance
        backend = named[0] if named else own
        if backend is None:
            key = repr((region.backend, region.options))
            if key not in loaded:
                loaded[key] = _installed(region, strict)
            backend = loaded[key]
        if backend is not None:
            assigned.append((region, backend))
    return assigned


def _installed(region: Region, strict: bool) -> Backend | None:
    try:
        return from_file(region.backend, region.options)
    except OnnxifiError as error:
        problem = f"The model's regions for {region.backend!r} cannot be offloaded: {error}"
    complain(problem, "they run on the fallback", strict=strict)
    return None
