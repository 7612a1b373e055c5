"""A piece's sample tensors, in the forms that vendors' tools read and write."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.arrays import write_arrays

SampleFormat = Literal["npz", "npy", "raw"]
_SIDES = ("inputs", "outputs")


def write_sample(
    entry: dict[str, Any], sides: Mapping[str, Mapping[str, Any]], folder: Path, kind: SampleFormat
) -> None:
    """Add one sample to the folder, and to a piece's entry in the manifest.

    Other kinds than npz come as well as that: a file for each tensor, and a line in a list.
    """
    stem = Path(entry["file"]).stem
    sample = {side: f"{stem}.{len(entry['samples'])}.{side}.npz" for side in _SIDES}
    entry["samples"].append(sample)
    for side, arrays in sides.items():
        write_arrays(folder / sample[side], arrays, ())
        if kind == "npz":
            continue
        files = [tensor_file(sample[side], index, kind) for index in range(len(arrays))]
        for file, (name, array) in zip(files, arrays.items(), strict=True):
            if array.dtype.kind == "O":
                raise OnnxifiError(f"{name!r} is text, which only npz samples can hold.")
            np.save(folder / file, array) if kind == "npy" else array.tofile(folder / file)
        entry.setdefault("tensors", []).extend(files)
        listed = entry.setdefault("lists", {}).setdefault(side, f"{stem}.{side}.txt")
        with (folder / listed).open("a") as lines:
            print(*files, file=lines)


def tensor_file(sample: str, index: int, kind: str) -> str:
    """The name of the file for one tensor of a sample."""
    return f"{sample.removesuffix('.npz')}.{index}.{kind}"


def read_tensor(path: Path, like: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    """One output as a device's tool saved it. Raw floats are taken for codes that were dequantised."""
    try:
        if path.suffix.lower() == ".npy":
            array: np.ndarray = np.load(path)
        else:
            data = path.read_bytes()
            dtype = np.dtype(np.float32) if len(data) != like.nbytes else like.dtype
            if len(data) != dtype.itemsize * like.size:
                wanted = f"{like.size:,} elements of {like.dtype} take {like.nbytes:,}"
                raise OnnxifiError(f"{path} holds {len(data):,} bytes, but {wanted}.")
            array = np.frombuffer(data, dtype).reshape(like.shape)
    except (OSError, ValueError, EOFError) as error:
        raise OnnxifiError(f"{path} cannot be read: {gist(error)}.") from None
    if (
        array.dtype.kind == "f"
        and like.dtype.kind in "iu"
        and "scale" in port
        and "axis" not in port
    ):
        codes = np.rint(array / port["scale"]) + port["zero_point"]
        return np.asarray(
            codes.clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max), like.dtype
        )
    return array


def captured_tensors(piece: Mapping[str, Any], captured: Path) -> dict[tuple[str, int], Path]:
    """The files of single tensors in a folder, by the sample's file and the output's position.

    They are named as `write_sample` names them, or else in a list that has its name.
    """
    found = {}
    listed = captured / f"{Path(piece['file']).stem}.outputs.txt"
    try:
        lines = listed.read_text("utf-8-sig").splitlines() if listed.is_file() else []
    except UnicodeDecodeError:
        raise OnnxifiError(f"{listed} is not UTF-8 text.") from None
    rows = [row for line in lines if (row := re.findall(r"[^\s,;]+", line.partition("#")[0]))]
    for number, sample in enumerate(piece["samples"]):
        for index in range(len(piece["outputs"])):
            if number < len(rows) and index < len(rows[number]):
                found[sample["outputs"], index] = captured / rows[number][index].rpartition(":=")[2]
                continue
            paths = (captured / tensor_file(sample["outputs"], index, k) for k in ("npy", "raw"))
            if path := next(filter(Path.is_file, paths), None):
                found[sample["outputs"], index] = path
    return found
