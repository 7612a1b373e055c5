"""A partitioned model as a folder of standalone ONNX files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import onnx

from onnxifi_py.backend.discovery import Spec
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.export.compile import compilers_of, precompiled
from onnxifi_py.export.folder import replacing_split
from onnxifi_py.export.manifest import FORMAT_VERSION, MANIFEST
from onnxifi_py.export.ports import quantization_of, with_device_layouts
from onnxifi_py.export.samples import SampleFormat, write_sample
from onnxifi_py.measure.trace import trace
from onnxifi_py.model.index import Model
from onnxifi_py.model.inference import port, refined
from onnxifi_py.model.read import Source
from onnxifi_py.model.standalone import make_portable
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import UNKNOWN, dims, has_rank, loosened, type_of, type_text
from onnxifi_py.model.weights import attach
from onnxifi_py.model.write import write_model
from onnxifi_py.progress import announce
from onnxifi_py.regions.enclosed import enclosed
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel, load
from onnxifi_py.regions.pieces import Piece, pieces_of
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.assignment import assign, handles_for
from onnxifi_py.runtime.checks.tolerance import default_tolerance
from onnxifi_py.runtime.feeds import Samples, samples_of
from onnxifi_py.runtime.session import Libraries


def split(
    model: PartitionedModel | Source,
    folder: str | os.PathLike[str],
    inputs: Samples | None = None,
    *,
    compile: bool = False,
    backends: Spec | Iterable[Spec] = (),
    sample_format: SampleFormat = "npz",
    sess_options: object = None,
    custom_ops: Libraries = (),
) -> dict[str, Any]:
    """Write each piece as a checked ONNX file, and return the manifest.

    With `inputs`, each piece's real inputs and outputs are saved too. The folder must be new, empty
    or an earlier split, which is replaced only when the new one is complete. With `compile`,
    the vendor's files go beside each offloaded piece. `backends`, `sess_options` and `custom_ops`
    are as for Session.
    """
    if sample_format not in get_args(SampleFormat):
        raise OnnxifiError(f"Samples are written as npz, npy or raw, not {sample_format!r}.")
    part, turned = with_device_layouts(load(model, has_custom_ops=bool(custom_ops or sess_options)))
    backends = handles_for(part, backends)
    compilers = dict(compilers_of(part, backends)) if compile else {}
    tolerances = _tolerances(part, backends) if inputs is not None else {}
    fallback = {"sess_options": sess_options, "custom_ops": custom_ops}
    source, pieces = part.source, pieces_of(part.source, part.regions)
    ports = {name: None for piece in pieces for name in (*piece.reads, *piece.writes)}
    if not all(has_rank(source.types.get(name, UNKNOWN)) for name in ports):
        source = refined(source)
    gaps = [name for name in ports if not has_rank(source.types.get(name, UNKNOWN))]
    samples = samples_of(source, inputs) if inputs is not None or gaps else []
    try:
        with replacing_split(Path(folder).absolute(), source.files) as draft:
            entries = [_entry(piece, number, len(pieces)) for number, piece in enumerate(pieces)]
            seen: dict[str, list[onnx.TypeProto]] = {name: [] for name in ports}
            traces = trace(source, ports, samples, **fallback) if samples else ()
            for values in traces:
                for name in ports:
                    seen[name].append(type_of(values[name]))
                if inputs is not None:
                    for piece, entry in zip(pieces, entries, strict=True):
                        sides = {"inputs": piece.reads, "outputs": piece.writes}
                        arrays = {side: {n: values[n] for n in ns} for side, ns in sides.items()}
                        write_sample(entry, arrays, draft, sample_format)
            found = {name: loosened(seen[name][0], keep_rank=True) for name in gaps}
            for piece, entry in zip(pieces, entries, strict=True):
                announce(f"Writing {entry['file']}")
                subgraph = piece.subgraph(source, port_types=found)
                entry |= _write_piece(
                    source, subgraph, draft / entry["file"], seen if inputs else {}
                )
                for each in (*entry["inputs"], *entry["outputs"]):
                    if len(each["shape"] or ()) == 4:
                        each["layout"] = "NHWC" if each["name"] in turned else "NCHW"
                    each |= quantization_of(source, each["name"])
                if piece.region in tolerances:
                    entry["tolerance"] = tolerances[piece.region]
                if piece.region in compilers:
                    entry["compiled"] = _write_compiled(
                        compilers[piece.region], subgraph, draft / entry["file"]
                    )
            manifest = {
                "format": FORMAT_VERSION,
                "inputs": [_port(port(source.types, name)) for name in source.required_inputs],
                "outputs": [_port(port(source.types, name)) for name in source.graph.outputs],
                "pieces": entries,
                "not_shipped": [asdict(each) for each in enclosed(source, part.regions)],
            }
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    except OSError as error:
        raise OnnxifiError(f"{folder} cannot be written: {error.strerror}.") from None
    return manifest


def _tolerances(part: PartitionedModel, given: Sequence[Handle]) -> dict[Region, float]:
    """What suits each region's backend, if those can be loaded here."""
    try:
        assigned = assign(part, given, Engines(), strict=True)
    except OnnxifiError:
        return {}
    usual = {
        backend: default_tolerance(backend, part.source, part.tolerance)
        for backend in {b for _, b in assigned}
    }
    return {region: usual[backend] for region, backend in assigned}


def _entry(piece: Piece, number: int, count: int) -> dict[str, Any]:
    return {
        "file": f"piece_{number:0{len(str(count - 1))}}.onnx",
        "backend": piece.backend,
        "device": piece.region.device_name if piece.region else piece.backend,
        "stage": piece.region.stage if piece.region else None,
        "offloaded": piece.region is not None,
        "options": dict(piece.region.options) if piece.region else {},
        "nodes": len(piece.members),
        "first_node": piece.members[0].name if piece.members else None,
        "last_node": piece.members[-1].name if piece.members else None,
        "samples": [],
    }


def _write_compiled(backend: Handle, subgraph: Subgraph, path: Path) -> list[str]:
    names = []
    for suffix, data in precompiled(backend, subgraph).items():
        names.append(path.stem + suffix)
        path.with_name(names[-1]).write_bytes(data)
    return names


def _write_piece(
    source: Model, subgraph: Subgraph, path: Path, seen: Mapping[str, list[onnx.TypeProto]]
) -> dict[str, Any]:
    model = attach(subgraph.skeleton, {})
    graph = model.graph
    described = {
        side: [_port(value, seen.get(value.name, ())) for value in values]
        for side, values in (("inputs", graph.input), ("outputs", graph.output))
    }
    defaults = [name for name in subgraph.inputs if name in source.initializers]
    graph.initializer.extend(source.initializers[name] for name in defaults)
    weights = dict(subgraph.weights) | {
        name: source.weights[name] for name in defaults if name in source.weights
    }
    make_portable(model, subgraph.element_types)
    data = write_model(model, weights, path, [])
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        if "No Op registered" not in str(error):  # onnxruntime has ops of its own in ONNX's domain
            raise OnnxifiError(f"{path.name} would not be valid ONNX: {gist(error)}") from None
    opset = next(opset.version for opset in model.opset_import if not opset.domain)
    return {
        "ir_version": model.ir_version,
        "opset": opset,
        "data": [data.name] if data else [],
        **described,
    }


def _port(value: onnx.ValueInfoProto, seen: Sequence[onnx.TypeProto] = ()) -> dict[str, Any]:
    shape = dims(value.type)
    described: dict[str, Any] = {
        "name": value.name,
        "type": type_text(value.type),
        "shape": None if shape is None else list(shape),
    }
    if shapes := [sizes for type_ in seen if (sizes := dims(type_)) is not None]:
        columns = list(zip(*shapes, strict=False))
        described["seen"] = {"min": [*map(min, columns)], "max": [*map(max, columns)]}
    return described
