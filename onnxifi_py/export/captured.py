"""Check what a real device computed for the pieces of a split folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.export.manifest import read_manifest
from onnxifi_py.export.samples import captured_tensors, read_tensor
from onnxifi_py.measure.verdict import Verdict
from onnxifi_py.model.arrays import read_arrays, typed_as
from onnxifi_py.runtime.checks.difference import Measure, difference
from onnxifi_py.runtime.checks.tolerance import checked_tolerance


def verify_captured(
    folder: str | os.PathLike[str],
    captured: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    measure: Measure | None = None,
) -> Verdict:
    """`captured` is a folder of files named like the split's outputs, or one .npz file.

    A file of any other name is taken for the first sample, and may hold tensors of several pieces.
    """
    folder, captured = Path(folder), Path(captured)
    pieces = read_manifest(folder)["pieces"]
    files = {sample["outputs"]: piece for piece in pieces for sample in piece["samples"]}
    if not files:
        raise OnnxifiError(
            f"{folder} holds no sample tensors. Split the model again with --inputs."
        )
    paths = (
        [captured / name for name in files if (captured / name).exists()]
        if captured.is_dir()
        else [captured]
    )
    errors, unchecked = {}, {piece["file"]: None for piece in pieces if piece["offloaded"]}

    def compare(file: str, name: str, kind: str, read: Callable[[np.ndarray], np.ndarray]) -> None:
        unchecked.pop(files[file]["file"], None)
        if (expected := read_arrays(folder / file).get(name)) is None:
            raise OnnxifiError(f"{folder / file} has lost {name!r}. Split the model again.")
        expected = typed_as(expected, kind)
        ours = typed_as(read(expected), kind)
        ours = ours.astype(expected.dtype) if ours.dtype.kind == expected.dtype.kind else ours
        errors[f"{file.removesuffix('.outputs.npz')}: {name}"] = difference(
            ours, expected, None, measure
        )

    for piece in pieces:
        for (file, index), path in captured_tensors(piece, captured).items():
            port = piece["outputs"][index]
            compare(file, port["name"], port["type"], partial(read_tensor, path, port=port))
    for path in paths:
        names = (
            [path.name]
            if path.name in files
            else [sample["outputs"] for piece in pieces for sample in piece["samples"][:1]]
        )
        homes = {
            port["name"]: (file, port["type"]) for file in names for port in files[file]["outputs"]
        }
        for name, array in read_arrays(path).items():
            if name not in homes:
                raise OnnxifiError(
                    f"{path} holds {name!r}, which no piece gives.{suggest(name, homes)}"
                )
            file, kind = homes[name]
            compare(file, name, kind, lambda _, array=array: array)  # type: ignore[misc]
    if not errors:
        raise OnnxifiError(
            f"{captured} holds no outputs. Name its files like the split's, such as {next(iter(files))}."
        )
    return Verdict(checked_tolerance(tolerance), [], [], errors, unchecked=list(unchecked))
