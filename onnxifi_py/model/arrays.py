"""Arrays in files: .npz, .npy, and ONNX's own folders of test data."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.atomic import replacing

UNNAMED = "arr_0"  # what numpy.savez calls an array without a name
PLACE = "\0"  # before a number, it stands for the input in that place


def read_feeds(path: Path) -> list[dict[str, np.ndarray]]:
    """The samples in an .npz or .npy file, a test_data_set_N folder, or a folder of those."""
    if not path.is_dir():
        return [read_arrays(path)]
    is_onnx = any(path.glob("input_*.pb")) or any(path.glob("test_data_set_*"))
    if not is_onnx and (files := _numbered(path, "*.[nN][pP][yYzZ]")):
        return [*map(read_arrays, files)]
    folders = _numbered(path, "test_data_set_*") or [path]
    feeds = [dict(starmap(_tensor, enumerate(_numbered(f, "input_*.pb")))) for f in folders]
    if not all(feeds):
        raise OnnxifiError(
            f"{path} holds no .npz, .npy or input_N.pb files, nor test_data_set_N folders of them."
        )
    return feeds


def _numbered(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))


def _tensor(place: int, path: Path) -> tuple[str, np.ndarray]:
    try:
        tensor = onnx.load_tensor(path)
        return tensor.name or f"{PLACE}{place}", onnx.numpy_helper.to_array(tensor)
    except Exception:
        raise OnnxifiError(f"{path} is not an ONNX tensor.") from None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays in an .npz file, by name, or the one in an .npy file. Nothing is unpickled."""
    advice = "Save them with numpy.savez(path, name=array), and text as array.astype(str)."
    try:
        if zipfile.is_zipfile(path) and path.suffix.lower() != ".npy":
            with zipfile.ZipFile(path) as archive:
                members = {n.removesuffix(".npy"): archive.read(n) for n in archive.namelist()}
        else:
            members = {UNNAMED: path.read_bytes()}
        # numpy writes E5M2 as a type that it then cannot read. The other FP8 types it writes as V1.
        files = {n: io.BytesIO(m[:32].replace(b"<f1", b"|V1") + m[32:]) for n, m in members.items()}
        return {name: np.lib.format.read_array(file) for name, file in files.items()}
    except OSError as error:
        raise OnnxifiError(f"{path} cannot be read: {error.strerror or error}.") from None
    except Exception:
        raise OnnxifiError(
            f"{path} is not an .npz or .npy file of plain arrays. {advice}"
        ) from None


def typed_as(array: np.ndarray, type_text: str) -> np.ndarray:
    """Raw bytes from an .npz file as a type that numpy itself lacks, such as "tensor(bfloat16)"."""
    if array.dtype.kind != "V" or array.dtype.isbuiltin == 2:
        return array
    name = type_text.removeprefix("tensor(").removesuffix(")").upper()
    dtype = ir.DataType.__members__.get(name, ir.DataType.UINT8).numpy()
    return array.view(dtype) if dtype.isbuiltin == 2 and dtype.itemsize == array.itemsize else array


def write_arrays(path: Path, arrays: Mapping[str, Any], protected: Iterable[Path]) -> None:
    """Write an .npz file atomically, unless it is one of the protected files."""
    # numpy.savez cannot take every name: "file" is one of its own arguments.
    with replacing(path, protected) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise OnnxifiError(f"Output {name!r} is not a tensor, so .npz cannot hold it.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                foreign = array.dtype.isbuiltin == 2  # from ml_dtypes: stored as raw bytes
                stored = array.view(f"V{array.itemsize}") if foreign else array
                np.save(member, array.astype(str) if array.dtype == object else stored)
