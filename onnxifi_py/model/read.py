"""Turn whatever the user has into an indexed model. The original is never changed."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxifi_py.errors import OnnxifiError, gist, suggest
from onnxifi_py.model.contexts import embed_contexts
from onnxifi_py.model.flatten import OFFLOAD_DOMAIN, Offloaded, flatten
from onnxifi_py.model.index import Model, indexed
from onnxifi_py.model.inference import with_types
from onnxifi_py.model.protos import all_graphs, bodies, refill, schema_problem
from onnxifi_py.model.validate import check_nodes, check_texts_and_types
from onnxifi_py.model.weights import Data, Span, detach
from onnxifi_py.model.wire import without_large_data
from onnxifi_py.progress import announce

Source = str | os.PathLike[str] | bytes | onnx.ModelProto | onnx.GraphProto | ir.Model
FORMAT_VERSION = 1  # of partitioned files, stored as the opset version of the offload domain
TOLERANCE = "onnxifi.tolerance"  # a key of a tuned model's metadata
_ARCHIVES = {
    b"\x1f\x8b": "compressed with gzip",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive, as a PyTorch checkpoint is",
}
_WORTH_SCANNING = 8 << 20  # bytes


class Contents(NamedTuple):
    """What a file holds."""

    model: Model
    offloaded: list[Offloaded]  # what its offload nodes held before they were inlined
    tolerance: float | None  # that it was tuned for


def read(source: Source, keep: Callable[[onnx.FunctionProto], bool] = lambda _: True) -> Contents:
    """Read and check a model, and inline the local functions other than those to `keep`."""
    announce("Reading the model")
    proto, path, data = _own_copy(source)
    for opset in proto.opset_import:
        if opset.domain == OFFLOAD_DOMAIN and opset.version > FORMAT_VERSION:
            raise OnnxifiError(
                f"The model was partitioned in format {opset.version}, and this release reads up "
                f"to format {FORMAT_VERSION}. Upgrade onnxifi-py."
            )
    check_texts_and_types(proto)
    if proto.ir_version < 4:  # weights had to be listed as inputs, yet could not be overridden
        for graph in all_graphs(proto.graph):
            weights = {tensor.name for tensor in graph.initializer}
            refill(graph.input, (value for value in graph.input if value.name not in weights))
        proto.ir_version = 4
    tolerance = _take_tolerance(proto)
    offloaded = flatten(proto, keep)
    contexts = embed_contexts(proto, path)
    detached = detach(proto, path, data=data)
    if detached:  # protobuf frees cleared fields only with the whole message
        proto = onnx.ModelProto.FromString(proto.SerializeToString())
    spans = {w.source.path: None for w in detached.values() if isinstance(w.source, Span)}
    model = indexed(proto, detached, [path, *spans, *contexts] if path.is_file() else spans)
    check_nodes(model)
    return Contents(with_types(model), offloaded, tolerance)


def is_partitioned(path: Path) -> bool:
    """Whether it has regions, or was tuned and found quickest without any."""
    proto = _own_copy(path)[0]
    has_regions = any(opset.domain == OFFLOAD_DOMAIN for opset in proto.opset_import)
    return has_regions or _take_tolerance(proto) is not None


def is_compiled(path: Path) -> bool:
    """Whether it has precompiled code."""
    return any(node.op_type == "EPContext" for node in _own_copy(path)[0].graph.node)


def _take_tolerance(proto: onnx.ModelProto) -> float | None:
    for entry in proto.metadata_props:
        if entry.key == TOLERANCE:
            proto.metadata_props.remove(entry)
            with contextlib.suppress(ValueError):
                return float(entry.value)
            break
    return None


def _own_copy(source: Source) -> tuple[onnx.ModelProto, Path, Data]:
    """A ModelProto that we may change, the path that its external data lies beside, and the data
    of those initializers that were read apart from it."""
    nowhere = Path("<memory>")
    if isinstance(source, str | os.PathLike):
        message, data = _read_file(Path(source))
        return _parse(message, str(source)), Path(source).absolute(), data
    if isinstance(source, bytes):
        return _parse(source, "The model"), nowhere, {}
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
    elif isinstance(source, onnx.GraphProto):
        proto = _wrap(source)
    elif isinstance(source, ir.Model):
        proto = ir.to_proto(source)
        for value in (v for graph in source.graphs() for v in graph.initializers.values()):
            if isinstance(value.const_value, ir.ExternalTensor):
                nowhere = Path(value.const_value.base_dir, nowhere.name)
    else:
        kinds = "a path, bytes, ModelProto, GraphProto or onnx_ir.Model"
        raise OnnxifiError(f"A model must be {kinds}, not {type(source).__name__}.")
    if not proto.graph.output:
        raise OnnxifiError("The model is empty: its graph has no outputs.")
    return proto, nowhere, {}


def _wrap(graph: onnx.GraphProto) -> onnx.ModelProto:
    """A bare graph names no opset: take the newest that its nodes' attributes and inputs fit."""
    domains = sorted({node.domain for inner in all_graphs(graph) for node in inner.node} - {""})
    newest = onnx.defs.onnx_opset_version()
    plain = [node for node in graph.node if not node.domain and not any(bodies(node))]

    def fits(version: int) -> bool:
        return not any(schema_problem(node, {"": version}) for node in plain)

    # Engines trail onnx, so the search starts at an opset that all of them have.
    version = next(filter(fits, (*range(21, 0, -1), *range(22, newest + 1))), newest)
    opsets = [onnx.helper.make_opsetid(d, 1 if d else version) for d in ("", *domains)]
    ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(ir_version, 4))


def _read_file(path: Path) -> tuple[bytes, Data]:
    if os.path.isdir(path):
        inside = next(path.glob("*.onnx"), path / "model.onnx")
        raise OnnxifiError(f"{path} is a folder. Name the model's file, such as {inside}.")
    try:
        if (size := path.stat().st_size) > onnx.checker.MAXIMUM_PROTOBUF:
            raise OnnxifiError(f"{path} is not an ONNX model: those end at 2 GB, weights aside.")
        form = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        if form not in (None, "protobuf"):
            return _from_text(path, form), {}
        if size > _WORTH_SCANNING:
            with path.open("rb") as file, contextlib.suppress(ValueError):  # _parse says why
                return without_large_data(path, file)
        return path.read_bytes(), {}
    except FileNotFoundError:
        nearest = suggest(path.name, (other.name for other in path.parent.glob("*.onnx")))
        raise OnnxifiError(f"{path} does not exist.{nearest}") from None
    except OSError as error:
        raise OnnxifiError(f"{path} cannot be read: {error.strerror}.") from None


def _from_text(path: Path, form: str) -> bytes:
    try:
        with warnings.catch_warnings(action="ignore"):  # that the text syntax is experimental
            return onnx.load_model_from_string(
                path.read_text("utf-8-sig"), form
            ).SerializeToString()
    except OSError:
        raise
    except Exception as error:
        raise OnnxifiError(f"{path} is not a model in ONNX's {form} form: {gist(error)}") from None


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise OnnxifiError(f"{label} is empty. Download or export the model again.")
    if data.startswith(b"version https://git-lfs"):
        raise OnnxifiError(f"{label} is a Git LFS pointer, not the model. Run 'git lfs pull'.")
    try:
        proto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        proto = onnx.ModelProto()
    if proto.graph.output and (proto.opset_import or proto.ir_version < 3):
        return proto
    if data[4:8] == b"ORTM":
        raise OnnxifiError(
            f"{label} is in onnxruntime's own .ort format. Use the .onnx that it was made from."
        )
    for kind in (kind for start, kind in _ARCHIVES.items() if data.startswith(start)):
        raise OnnxifiError(
            f"{label} is {kind}, not an ONNX model. Unpack it, or export the model to ONNX."
        )
    if data[0] == 8:  # the tag of ir_version, which every exporter writes first
        raise OnnxifiError(f"{label} is truncated or damaged. Download or export it again.")
    raise OnnxifiError(f"{label} is not an ONNX model. Export the model to ONNX first.")
