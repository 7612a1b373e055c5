"""Check what a real device computed for the pieces of a split folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.export.manifest import read_manifest
from onnxifi_py.export.samples import captured_tensors, read_tensor
from onnxifi_py.measure.verdict import RegionCheck, Verdict
from onnxifi_py.model.arrays import read_arrays, typed_as
from onnxifi_py.runtime.checks.difference import Measure, difference, of_codes
from onnxifi_py.runtime.checks.tolerance import QUANTISED, checked_tolerance

Port = dict[str, Any]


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
    if captured.resolve() == folder.resolve():
        raise OnnxifiError(f"{captured} is the split itself. Give the device's own outputs.")
    errors, offloaded = {}, [file for file, piece in files.items() if piece["offloaded"]]
    missing = dict.fromkeys(offloaded)
    checks: list[RegionCheck] = []

    def compare(file: str, port: Port, read: Callable[[np.ndarray], np.ndarray]) -> None:
        name, kind = port["name"], port["type"]
        missing.pop(file, None)
        if (expected := read_arrays(folder / file).get(name)) is None:
            raise OnnxifiError(f"{folder / file} has lost {name!r}. Split the model again.")
        expected = typed_as(expected, kind)
        ours = typed_as(read(expected), kind)
        ours = ours.astype(expected.dtype) if ours.dtype.kind == expected.dtype.kind else ours
        usual = checked_tolerance((piece := files[file]).get("tolerance"))
        if "zero_point" in port and expected.dtype.kind in "iu" and not measure:
            # No device rounds just as ONNX does.
            usual, found = max(usual, QUANTISED), of_codes(ours, expected, port["zero_point"])
        else:
            found = difference(ours, expected, None, measure)
        errors[f"{file.removesuffix('.outputs.npz')}: {name}"] = found
        allowed = usual if tolerance is None else checked_tolerance(tolerance)
        checks.append(RegionCheck(pieces.index(piece), piece["file"], allowed, found))

    for piece in pieces:
        for (file, index), path in captured_tensors(piece, captured).items():
            port = piece["outputs"][index]
            compare(file, port, partial(read_tensor, path, port=port))
    for path in paths:
        names = (
            [path.name]
            if path.name in files
            else [sample["outputs"] for piece in pieces for sample in piece["samples"][:1]]
        )
        homes = {port["name"]: (file, port) for file in names for port in files[file]["outputs"]}
        for name, array in read_arrays(path).items():
            if name not in homes:
                raise OnnxifiError(
                    f"{path} holds {name!r}, which no piece gives.{suggest(name, homes)} "
                    f"The names are: {', '.join([*homes][:8])}."
                )
            compare(*homes[name], lambda _, array=array: array)  # type: ignore[misc]
    if not errors:
        raise OnnxifiError(
            f"{captured} holds no outputs. Name its files like the split's, such as {[*offloaded, *files][0]}."
        )
    begun = {files[file]["file"] for file in offloaded if file not in missing}
    unchecked = {f if files[f]["file"] in begun else files[f]["file"]: None for f in missing}
    allowed = max(check.tolerance for check in checks)
    return Verdict(
        allowed, [check for check in checks if not check.ok], [], errors, unchecked=list(unchecked)
    )
