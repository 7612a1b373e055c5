"""Large tensors, kept out of the graph: in memory, or left in their files until needed."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import xxhash
from onnx import TensorProto, numpy_helper

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.protos import all_graphs, all_nodes, refill
from onnxifi_py.model.types import is_static

SMALL = 1024  # bytes; smaller tensors stay in the graph, where shape inference can read them
_CHUNK = 16 << 20
_WORTH_DEFERRING = 1 << 20  # bytes
_Stamp = tuple[int, int, int, int]
_mapped: weakref.WeakValueDictionary[_Stamp, mmap.mmap] = weakref.WeakValueDictionary()


def stamp_of(status: os.stat_result) -> _Stamp:
    """What changes when a file is rewritten or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_dev


@dataclass(frozen=True)
class Span:
    """Bytes in a file, which must still be the file that the model was read with."""

    path: Path
    stamp: _Stamp
    offset: int
    length: int

    @property
    def is_intact(self) -> bool:
        """Whether the file is still there, unchanged."""
        return self.path.is_file() and stamp_of(self.path.stat()) == self.stamp

    def _open(self) -> Any:
        if not self.is_intact:
            raise OnnxifiError(f"{self.path} changed after its model was read. Read it again.")
        return self.path.open("rb")

    def load(self) -> bytes | memoryview:
        """Its bytes, mapped if the file is large."""
        # A mapping holds a descriptor, and some models have a file for each of 1,000s of tensors.
        if self.stamp[1] < _CHUNK:
            return b"".join(self.chunks())
        if (mapping := _mapped.get(self.stamp)) is None:
            with self._open() as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _mapped[self.stamp] = mapping
        return memoryview(mapping)[self.offset : self.offset + self.length]

    def chunks(self) -> Iterator[bytes]:
        """Its bytes in parts, which keeps memory flat."""
        with self._open() as file:
            file.seek(self.offset)
            for start in range(0, self.length, _CHUNK):
                yield file.read(min(_CHUNK, self.length - start))


# Raw data that has been read, and from where, by the position of its initializer in the main graph.
Data = Mapping[int, tuple[memoryview, Span]]


@dataclass(frozen=True)
class Computed:
    """A constant that is folded when its data is first needed. Planning needs only its size."""

    compute: Callable[[], np.ndarray]
    length: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Computed, (self.compute, self.length)

    @cached_property
    def _data(self) -> bytes:
        return ir.tensor(self.compute()).tobytes()

    def load(self) -> bytes:
        return self._data

    def chunks(self) -> Iterator[bytes]:
        yield self._data


@dataclass(frozen=True, eq=False)
class Weight:
    """A large constant tensor."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    source: bytes | memoryview | Span | Computed
    origin: Span | None = None  # where in the model's own file data in memory was read from

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles by file and offset where it has them."""
        source = self.origin if self.origin and self.is_on_disk else self.source
        data = bytes(source) if isinstance(source, memoryview) else source
        return Weight, (self.dtype, self.shape, data)

    @property
    def is_on_disk(self) -> bool:
        """Whether another process could read it from a file."""
        return isinstance(self.source, Span) or bool(self.origin and self.origin.is_intact)

    @property
    def nbytes(self) -> int:
        """Its size, without loading it."""
        return self.source.length if isinstance(self.source, Span | Computed) else len(self.source)

    @cached_property
    def digest(self) -> bytes:
        """A hash of its bytes."""
        return xxhash.xxh3_128_digest(self.raw().data)

    def raw(self) -> np.ndarray:
        """Its bytes as ONNX lays them out, read-only, mapped from disk where they lie there."""
        data = self.source.load() if isinstance(self.source, Span | Computed) else self.source
        array = np.frombuffer(data, np.uint8)
        return array.copy() if array.ctypes.data % math.ceil(self.dtype.itemsize) else array

    def release_pages(self) -> None:
        """If it is mapped, stop holding that file's pages. Those that are read again come back."""
        source: Any = self.source
        mapping = (
            _mapped.get(source.stamp) if isinstance(source, Span) else getattr(source, "obj", None)
        )
        if isinstance(mapping, mmap.mmap) and hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)

    def numpy(self) -> np.ndarray:
        """As a read-only array, without a copy unless its elements are packed."""
        if self.dtype.bitwidth < 8:
            packed = TensorProto(data_type=self.dtype, dims=self.shape, raw_data=bytes(self.raw()))
            return numpy_helper.to_array(packed)
        return self.raw().view(self.dtype.numpy()).reshape(self.shape)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Its bytes in parts, for writing."""
        return (
            self.source.chunks()
            if isinstance(self.source, Span | Computed)
            else iter([self.source])
        )


def _size(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return 0
    try:
        return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
    except (ValueError, TypeError):
        problem = f"tensor {tensor.name!r} has the unknown element type {tensor.data_type}"
        raise OnnxifiError(f"{problem}. The file is damaged, or needs a newer onnx.") from None


def _cache_folders(folder: Path, real_folder: Path) -> list[Path]:
    """Hugging Face's cache links a snapshot's files into the repository's `blobs`, or into the
    `blobs/<2 hex digits>` that all repositories share."""
    repositories = [up.parent for up in (folder, *folder.parents) if up.name == "snapshots"]
    stores = [home / "blobs" for each in repositories for home in (each, each.parent)]
    return stores + [up for up in real_folder.parents[:1] if up.name == "blobs"]


def _homes(model_path: Path) -> list[Path]:
    """The folders that a model's external data may lie in."""
    folder, real_folder = model_path.parent.resolve(), model_path.resolve().parent
    if folder == real_folder:
        return [folder]
    return [folder, real_folder, *(home.resolve() for home in _cache_folders(folder, real_folder))]


def beside(model_path: Path, location: str, what: str) -> Path:
    """A file that a model names. It may not lie outside the model's folder."""
    where = f"{what} is in {location!r}, which"
    path = (model_path.parent / location.replace("\0", "")).resolve()
    homes = _homes(model_path)
    climbs = os.path.isabs(location) or ".." in Path(os.path.normpath(location)).parts
    if climbs or not any(path.is_relative_to(home) for home in homes):
        raise OnnxifiError(f"{where} is outside the model's folder. Move it beside the model.")
    if not path.is_file():
        raise OnnxifiError(f"{where} is missing from {homes[0]}. Copy it beside the model.")
    return path


def _locate(tensor: TensorProto, model_path: Path) -> Span:
    """Where a tensor's external data lies."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, what = entries.get("location", ""), f"The data of tensor {tensor.name!r}"
    path, where = beside(model_path, location, what), f"{what} is in {location!r}, which"
    offset, length, status = entries.get("offset", "0"), _size(tensor), path.stat()
    if not offset.isdecimal() or not 0 <= length <= status.st_size - int(offset):
        raise OnnxifiError(f"{where} is too short for it. Download or export the model again.")
    return Span(path, stamp_of(status), int(offset), length)


def _clear_data(tensor: TensorProto) -> None:
    if not tensor.HasField("raw_data"):  # which listing the fields would copy
        for field, _ in tensor.ListFields():
            if field.name.endswith("_data"):
                tensor.ClearField(field.name)
    tensor.ClearField("raw_data")
    tensor.ClearField("data_location")


def take(
    tensor: TensorProto,
    model_path: Path,
    *,
    leave: bool = False,
    read: tuple[memoryview, Span] | None = None,
) -> Weight | None:
    """Move a large tensor's data out, leaving a placeholder. Any other is made self-contained."""
    external, size = tensor.data_location == TensorProto.EXTERNAL, _size(tensor)
    raw, origin = read or (None, None)
    source: bytes | memoryview | Span
    if leave or size <= SMALL:
        if raw is not None:
            tensor.raw_data = bytes(raw)
        if external:
            data = bytes(_locate(tensor, model_path).load())
            _clear_data(tensor)
            tensor.raw_data = data
        return None
    if external:
        source = _locate(tensor, model_path)
    else:
        try:
            source = raw or tensor.raw_data or ir.serde.TensorProtoTensor(tensor).tobytes()
        except ValueError:
            source = b""
        if len(source) != size:
            problem = (
                f"Tensor {tensor.name!r} holds {len(source)} bytes, but its shape needs {size}"
            )
            raise OnnxifiError(f"{problem}. Download or export the model again.")
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    return Weight(ir.DataType(tensor.data_type), tuple(tensor.dims), source, origin)


def is_worth_deferring(type_: onnx.TypeProto) -> bool:
    """Whether the type is that of a large tensor of known size."""
    known = is_static(type_) and type_.tensor_type.elem_type
    return bool(known) and _size(_placeholder(type_)) > _WORTH_DEFERRING


def deferred(
    type_: onnx.TypeProto, compute: Callable[[], np.ndarray]
) -> tuple[TensorProto, Weight]:
    """A placeholder of this type, and its weight."""
    tensor = _placeholder(type_)
    source = Computed(compute, _size(tensor))
    return tensor, Weight(ir.DataType(tensor.data_type), tuple(tensor.dims), source)


def _placeholder(type_: onnx.TypeProto) -> TensorProto:
    return TensorProto(
        data_type=type_.tensor_type.elem_type,
        dims=[dim.dim_value for dim in type_.tensor_type.shape.dim],
        data_location=TensorProto.EXTERNAL,
    )


def densify(sparse: onnx.SparseTensorProto) -> TensorProto:
    """A sparse tensor with its zeros filled in."""
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def detach(
    model: onnx.ModelProto,
    model_path: Path,
    placeholders: Container[str] = (),
    data: Data | None = None,
) -> dict[str, Weight]:
    """Make each large initializer and Constant, at any depth, a placeholder in the main graph.

    Names must be unique across the whole model. Afterwards no tensor refers to a file.
    """
    weights: dict[str, Weight] = {}
    hoisted: list[TensorProto] = []
    graphs = all_graphs(model.graph)
    for graph in reversed(graphs):  # inner graphs first, since refilling copies the nodes
        outputs = {value.name for value in graph.output}
        nested = graph is not graphs[0]
        for position, tensor in enumerate(graph.initializer):
            read = data.get(position) if data and not nested else None
            if tensor.name not in placeholders and (
                weight := take(
                    tensor, model_path, leave=nested and tensor.name in outputs, read=read
                )
            ):
                weights[tensor.name] = weight
                if nested:
                    hoisted.append(tensor)
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.output[0] not in outputs:
                for item in node.attribute:
                    if item.name == "value" and (weight := take(item.t, model_path)):
                        item.t.name = node.output[0]
                        weights[item.t.name] = weight
                        hoisted.append(item.t)
        if hoisted and graph is not graphs[0]:
            refill(graph.initializer, (t for t in graph.initializer if t.name not in weights))
        if hoisted:
            refill(graph.node, (n for n in graph.node if not any(o in weights for o in n.output)))
    model.graph.initializer.extend(hoisted)
    for tensor in _other_tensors(model):
        take(tensor, model_path, leave=True)
    return weights


def _other_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor that is not a plain initializer of the main graph or its bodies."""
    sparse = list(model.graph.sparse_initializer)
    training = [g for info in model.training_info for g in (info.initialization, info.algorithm)]
    items = [item for function in model.functions for item in function.attribute_proto]
    for nodes in (*(g.node for g in (model.graph, *training)), *(f.node for f in model.functions)):
        items += [item for node in all_nodes(nodes) for item in node.attribute]
    for graph in (*training, *(item.g for item in items if item.HasField("g"))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for item in items:
        yield from (item.t,) if item.HasField("t") else item.tensors
        sparse += (item.sparse_tensor,) if item.HasField("sparse_tensor") else item.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def attach(skeleton: onnx.ModelProto, weights: Mapping[str, Weight]) -> onnx.ModelProto:
    """A copy of the model with its weights inside."""
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    for tensor in model.graph.initializer:
        if weight := weights.get(tensor.name):
            _clear_data(tensor)
            tensor.raw_data = b"".join(weight.chunks())
    return model
