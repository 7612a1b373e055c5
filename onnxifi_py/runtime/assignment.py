"""Find the backend of each region."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnxifi_py.backend.discovery import Spec, from_file, handle_of, handles_of
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.remote import RemoteHandle
from onnxifi_py.errors import OnnxifiError, complain
from onnxifi_py.model.contexts import context_sources
from onnxifi_py.model.index import Model
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.fallback import simulator


def assign(
    part: PartitionedModel,
    given: Sequence[Handle],
    engines: Engines,
    strict: bool,
    distrust: float = 0,
) -> list[tuple[Region, Handle]]:
    """Each region with a handle that is the caller's to close. Those without one are left out.

    A backend is looked for among those given, then the model's own, and then the installed ones.
    `distrust` is as for `handle_of`.
    """
    if sources := context_sources(part.source):
        return [_precompiled(part.source, sources, given)]
    found: dict[object, Handle | None] = {}
    assigned = []
    for region in part.regions:
        if (key := (region.device_name, region.device, *region.options.items())) not in found:
            named = [backend for backend in given if backend.name == region.backend]
            if named:
                found[key] = _the_one(named, region)
            elif region.simulated and not _is_remote(part, region):
                found[key] = simulator(engines)
            elif region.device is not None:
                found[key] = handle_of(part.backends[region.device], distrust=distrust)
            else:
                found[key] = _installed(region, strict, distrust)
        if backend := found[key]:
            assigned.append((region, backend))
    return assigned


def placed(part: PartitionedModel, assigned: Sequence[tuple[Region, Handle]]) -> PartitionedModel:
    """The model with its regions on these very backends."""
    devices = {backend: number for number, backend in enumerate({b: None for _, b in assigned})}
    regions = [replace(r, backend=b.name, device=devices[b]) for r, b in assigned]
    return PartitionedModel(part.source, regions, [*devices], part.tolerance)


def on_its_own(part: PartitionedModel, given: Sequence[Handle]) -> PartitionedModel | None:
    """The model on these backends, if they are just those that it names, with the same options."""
    if {region.backend for region in part.regions} != {backend.name for backend in given}:
        return None
    pairs = [(r, _the_one([b for b in given if b.name == r.backend], r)) for r in part.regions]
    is_same = all(b.options == r.options and not r.simulated for r, b in pairs)
    return placed(part, pairs) if is_same else None


def _the_one(named: Sequence[Handle], region: Region) -> Handle:
    """Of the backends of its name: the one with its options, or else the one in its place."""
    alike = [backend for backend in named if backend.options == region.options] or named
    placed = named[(region.unit or 0) % len(named)]
    return placed if placed in alike else alike[0]


def _is_remote(part: PartitionedModel, region: Region) -> bool:
    return region.device is not None and isinstance(part.backends[region.device], RemoteHandle)


def handles_for(
    part: PartitionedModel, specs: Spec | Iterable[Spec], distrust: float = 0
) -> list[Handle]:
    """The backends that a caller names for a model which is cut already."""
    recorded: dict[str, Mapping[str, str]] = {}
    for region in part.regions:
        shared = recorded.get(region.backend, region.options).items() & region.options.items()
        recorded[region.backend] = dict(shared)
    return handles_of(specs, distrust=distrust, copies=_copies_wanted(part), recorded=recorded)


def _copies_wanted(part: PartitionedModel) -> int | None:
    """How often a single spec is loaded: once for each stage, if those are all of one kind."""
    stages = [region.stage for region in part.regions if region.stage is not None]
    return max(stages) + 1 if stages and len({r.backend for r in part.regions}) == 1 else None


def _precompiled(model: Model, sources: set[str], given: Sequence[Handle]) -> tuple[Region, Handle]:
    """The whole model is one region, since its EPContext nodes may share their code."""
    for backend in given:
        if {source.lower() for source in sources} <= {s.lower() for s in backend.context_sources}:
            copies = frozenset(node.name for node in model.graph.nodes if node.constant)
            region = Region(backend.name, backend.options, copies=copies)
            return region.with_members(model, model.graph.live), backend
    short = min(sources).lower().removesuffix("executionprovider")
    spec = short if short == "qnn" else f"onnxruntime:provider={short}"
    raise OnnxifiError(
        f"The model holds code that was precompiled for {', '.join(sorted(sources))}, which is loaded "
        f"only for a backend that you name: -b {spec}, or Session(model, backends={spec!r})."
    )


def _installed(region: Region, strict: bool, distrust: float) -> Handle | None:
    try:
        return from_file(region.backend, region.options, distrust=distrust)
    except OnnxifiError as error:
        problem = f"The model's regions for {region.backend!r} cannot be offloaded: {error}"
    complain(problem, "they run on the fallback", strict=strict)
    return None
