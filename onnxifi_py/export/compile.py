"""One ONNX file with precompiled regions, which onnxruntime and the vendor's provider run without us."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxifi_py.backend.discovery import Spec
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning, gist
from onnxifi_py.export.ports import with_device_layouts
from onnxifi_py.measure.reference import Reference
from onnxifi_py.model.atomic import check_target
from onnxifi_py.model.contexts import SUFFIX, unembed_contexts
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.inference import port
from onnxifi_py.model.protos import Names, refill
from onnxifi_py.model.read import Source
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import is_static
from onnxifi_py.model.write import companions, write_model
from onnxifi_py.progress import announce
from onnxifi_py.regions.enclosed import Enclosed, enclosed
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.assignment import assign, handles_for
from onnxifi_py.runtime.checks.difference import Difference
from onnxifi_py.runtime.checks.tolerance import checked_tolerance, default_tolerance
from onnxifi_py.runtime.checks.trial import draws
from onnxifi_py.runtime.feeds import Feed, Samples, samples_of
from onnxifi_py.runtime.session import Session


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` wrote."""

    backend: str  # with its options
    regions: int
    flops: int
    flops_precompiled: int
    moved: list[dict[str, str]]  # as in `Session.stats`
    not_shipped: list[Enclosed]
    tolerance: float
    differences: dict[str, Difference] | None  # of the written file's outputs, if it was checked
    code_files: list[str]  # beside it, unless its code is embedded

    @property
    def ok(self) -> bool:
        """Whether the written file is within the tolerance, or was not checked."""
        return all(each.is_within(self.tolerance) for each in (self.differences or {}).values())

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self) | {"ok": self.ok}


def compile_model(
    model: PartitionedModel | Source,
    path: str | os.PathLike[str],
    inputs: Samples | None = None,
    *,
    tolerance: float | None = None,
    backends: Spec | Iterable[Spec] = (),
    embed: bool = True,
) -> Compilation:
    """Write the model with EPContext nodes in place of its regions, and the rest as plain nodes.

    With `inputs`, the nodes that the backend gets wrong on them move first, and the written file is
    then run and compared with the fallback. `backends` are as for Session. Without `embed`, each
    region's code goes into a file beside the model, from which a provider starts much sooner.
    """
    part, target = load(model), Path(path)
    source, hidden = part.source, enclosed(part.source, part.regions)
    check_target(target, source.files)
    shipped = [region for region in part.regions if region.graph(source) is source.graph]
    part = PartitionedModel(source, shipped, part.backends, part.tolerance, part.strict)
    assigned = compilers_of(part, backends)
    compilers = [*{backend: None for _, backend in assigned}]
    if len({backend.context_sources for backend in compilers}) > 1:
        raise OnnxifiError("One file can be compiled for only one provider. Name one backend.")
    usual = (default_tolerance(backend, source, part.tolerance) for backend in compilers)
    allowed = max(usual, default=0.0) if tolerance is None else checked_tolerance(tolerance)
    samples = [] if inputs is None else samples_of(source, inputs)
    is_compared = bool(samples) and not any(map(draws, source.graph.nodes))
    moved: list[dict[str, str]] = []
    if samples:
        part, moved = repaired(part, compilers, samples, tolerance, keeps_inexact=is_compared)
    if not part.regions:
        cause = f"Its regions lie {hidden[0]}" if hidden else "'partition MODEL --explain' says why"
        if moved:
            cause = "The backend gets {node!r} ({op}) wrong: {reason}".format(**moved[0])
        raise OnnxifiError(f"Nothing is offloaded, so there is nothing to compile. {cause}.")
    compiled = _with_contexts(with_device_layouts(part)[0], compilers)
    files = [] if embed else unembed_contexts(compiled.proto, target, source.files)
    write_model(compiled.proto, compiled.weights, target, source.files)
    for stale in companions(target, "bin").difference(files):
        stale.unlink()
    differences = None
    if is_compared:
        announce("Checking the compiled file")
        with Session(target, backends=compilers, strict=True) as session:
            is_inexact = compilers[0].is_reduced_precision
            reference = Reference(source, samples, None, is_inexact=is_inexact)
            differences = reference.differences_of(session)
    flops = Costs.of(source).flops_within
    inside = sum(flops(node) for region in part.regions for node in source.named(region.members))
    total = sum(map(flops, source.graph.nodes))
    return Compilation(
        compilers[0].label,
        len(part.regions),
        total,
        inside,
        moved,
        hidden,
        allowed,
        differences,
        [file.name for file in files],
    )


def compilers_of(
    part: PartitionedModel, given: Spec | Iterable[Spec]
) -> list[tuple[Region, Handle]]:
    """Each region with its backend, which must be able to precompile."""
    assigned = assign(part, handles_for(part, given), Engines(), strict=True)
    for region, backend in assigned:
        if "precompile" not in backend.answers:
            raise OnnxifiError(
                f"Backend {region.backend!r} cannot precompile. qnn, rknn and some of onnxruntime's "
                "providers can. For any other, 'partition split' writes the pieces for its compiler."
            )
    return assigned


def precompiled(backend: Handle, subgraph: Subgraph) -> dict[str, bytes]:
    """The backend's files for one region."""
    first = subgraph.members[0].name
    announce(f"Compiling the region that starts at {first}")
    try:
        if subgraph.has_open_shapes and backend.shapes == "fixed":
            raise OnnxifiError("its shapes are open. Fix them with --shape")
        return backend.precompile(subgraph)
    except Exception as error:
        problem = f"Backend {backend.name!r} cannot precompile the region that starts at {first!r}"
        raise OnnxifiError(f"{problem}: {gist(error).rstrip('.')}.") from error


def repaired(
    part: PartitionedModel,
    backends: Sequence[Handle],
    samples: Sequence[Feed],
    tolerance: float | None,
    *,
    keeps_inexact: bool = True,
) -> tuple[PartitionedModel, list[dict[str, str]]]:
    """The cut without the nodes that are wrong on the samples, and those nodes.

    With `keeps_inexact`, a region in which only small errors add up stays, for the model's own outputs to decide.
    """
    announce("Verifying")
    options = {"cache": False, "check": "always", "tolerance": tolerance}
    with Session(part, backends=backends, **options) as session, warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore", OnnxifiWarning)  # the result names the nodes
        before = None
        while before != (before := [region.members for region in session.regions]):
            for feed in samples:
                session.run(None, feed)
        regions = [
            p.region for p in session.pieces if p.offloaded or (keeps_inexact and p.is_only_inexact)
        ]
        kept = {name for region in regions for name in region.members}
        moved = [each for each in session.stats()["moved"] if each["node"] not in kept]
    return PartitionedModel(part.source, regions, part.backends, part.tolerance, part.strict), moved


def _with_contexts(part: PartitionedModel, backends: Sequence[Handle]) -> Model:
    model, names = part.source, fresh_names(part.source)
    replacements: dict[Node, list[onnx.NodeProto]] = {}
    pieces, ports = list[onnx.ModelProto](), dict[str, None]()
    for region, backend in compilers_of(part, backends):
        subgraph = region.subgraph(model)
        if (data := precompiled(backend, subgraph).get(SUFFIX)) is None:
            problem = f"Backend {backend.name!r} makes files that onnxruntime cannot load"
            raise OnnxifiError(f"{problem}. Use 'partition split --compile'.")
        pieces.append(onnx.ModelProto.FromString(data))
        _rename_inner_values(pieces[-1].graph, {*subgraph.inputs, *subgraph.outputs}, names)
        ports |= dict.fromkeys((*subgraph.inputs, *subgraph.outputs))
        members = model.named(region.members)
        replacements |= {node: [] for node in members} | {members[0]: [*pieces[-1].graph.node]}

    def declare(proto: onnx.ModelProto) -> None:
        graph, outer = proto.graph, {*model.graph.inputs, *model.graph.outputs}
        declared = {value.name: value for value in graph.value_info}
        declared |= {v.name: v for piece in pieces for v in piece.graph.value_info}
        declared |= {name: port(model.types, name) for name in ports}
        for value in graph.output:
            if value.name in ports and is_static(model.types[value.name]):
                value.type.CopyFrom(model.types[value.name])
        given = {name for node in graph.node for name in node.output} - outer
        refill(graph.value_info, (value for name, value in declared.items() if name in given))
        graph.initializer.extend(tensor for piece in pieces for tensor in piece.graph.initializer)
        if "com.microsoft" not in model.opsets:
            proto.opset_import.add(domain="com.microsoft", version=1)

    compiled = edited(model, replacements, declare)
    needed = set(reach(compiled.graph.nodes, compiled.graph.outputs))
    return edited(compiled, {node: [] for node in compiled.graph.nodes if node not in needed})


def _rename_inner_values(graph: onnx.GraphProto, ports: set[str], names: Names) -> None:
    """Those of a context's own ports stay, since its code knows them by name."""
    contexts = [node for node in graph.node if node.op_type == "EPContext"]
    kept = ports.union(*((*node.input, *node.output) for node in contexts), [""])
    inner = [*(t.name for t in graph.initializer), *(n for node in graph.node for n in node.output)]
    renamed = {name: names.claim(name) for name in inner if name not in kept}
    for node in graph.node:
        if node.op_type != "EPContext":
            node.name = names.claim(node.name, node.op_type)
        for side in (node.input, node.output):
            side[:] = [renamed.get(name, name) for name in side]
    named: list[Any] = [*graph.initializer, *graph.value_info]
    for each in named:
        each.name = renamed.get(each.name, each.name)
