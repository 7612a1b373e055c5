"""Save a model so that a kill or a full disk leaves the earlier one whole."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from onnxifi_py.model.atomic import check_target, commit, drafted, is_among, replacing
from onnxifi_py.model.weights import Span, Weight, attach

_ALIGNMENT = 4096  # lets engines map each tensor straight from the file


def companions(path: Path, suffix: str) -> set[Path]:
    """The files that were written beside a model, and named for it and for their contents."""
    return set(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.{suffix}"))


def write_model(
    skeleton: onnx.ModelProto, weights: Mapping[str, Weight], path: Path, protected: Sequence[Path]
) -> Path | None:
    """Write one file, or two if the weights came from external data or do not fit in one.

    Returns the second, which is named for its contents. It therefore never replaces the data of the earlier
    model at `path`, which stays usable until the new model takes its place in one rename.
    """
    check_target(path, protected)
    size = skeleton.ByteSize() + sum(weight.nbytes + 16 for weight in weights.values())
    apart = size > onnx.checker.MAXIMUM_PROTOBUF or any(
        isinstance(weight.source, Span) for weight in weights.values()
    )
    earlier, data = companions(path, "data") if apart or os.path.exists(path) else set(), None
    if apart:
        model = attach(skeleton, {})
        data = _write_data(model, weights, path, protected)
    else:
        model = attach(skeleton, weights)
    try:
        with replacing(path) as file:
            file.write(model.SerializeToString(deterministic=True))
    except BaseException:
        if data and data not in earlier:
            data.unlink()
        raise
    for stale in earlier - {data}:
        if not is_among(stale, protected):
            stale.unlink(missing_ok=True)
    return data


def _write_data(
    model: onnx.ModelProto, weights: Mapping[str, Weight], path: Path, protected: Sequence[Path]
) -> Path:
    digest = hashlib.sha256()
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in weights]
    with drafted(path) as (file, draft):
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(weights[tensor.name].nbytes))
            digest.update(b"%d:" % file.tell())
            for chunk in weights[tensor.name].chunks():
                digest.update(chunk)
                file.write(chunk)
        data = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
        if not is_among(data, protected):
            commit(file, draft, data)
    for tensor in tensors:
        tensor.external_data.add(key="location", value=data.name)
    return data
