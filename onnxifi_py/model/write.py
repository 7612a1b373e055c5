"""Save files so that a kill or a full disk leaves the earlier ones whole."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.weights import Span, Weight, attach

_ALIGNMENT = 4096  # lets engines map each tensor straight from the file


def check_target(path: Path, protected: Iterable[Path]) -> None:
    """Refuse a path that cannot be written, or that is one of the input files."""
    if os.path.isdir(path):
        raise OnnxifiError(f"{path} is a folder. Name the file to write.")
    if not os.path.isdir(path.absolute().parent):
        raise OnnxifiError(f"{path} cannot be written: the folder {path.parent} does not exist.")
    if os.path.exists(path) and not path.is_file():
        raise OnnxifiError(f"{path} is not a regular file. Choose another name.")
    if _is_among(path, protected):
        raise OnnxifiError(f"{path} is an input, and is never overwritten. Choose another name.")


def _is_among(path: Path, others: Iterable[Path]) -> bool:
    return os.path.exists(path) and any(other.exists() and path.samefile(other) for other in others)


def claim(path: Path) -> BinaryIO | None:
    """A new file, locked until it is closed. None if a living process has this one.

    What a killed process left at the path is removed.
    """
    with contextlib.suppress(OSError), open(path, "rb", opener=_without_waiting) as left:
        if _locked(left, path):
            if sys.platform == "win32":  # which removes no file that anyone has open
                left.close()
            path.unlink()
    try:
        file = path.open("xb")
    except FileExistsError:
        return None
    if _locked(file, path):
        return file
    file.close()
    return None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _locked(file: BinaryIO, path: Path) -> bool:
    """Lock the file, and say whether that worked and it is still the one at the path."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # a file system without locks: trust only a file that we have just made
            return file.writable()
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.lstat())


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file beside `path`, removed afterwards unless it was renamed.

    It is named for `path`, so that the next attempt removes one that a kill left behind.
    """
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.tmp")
    try:
        while (file := claim(draft)) is None:
            draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
        ours = os.fstat(file.fileno())
        try:
            yield file, draft
        finally:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    file.close()
                if os.path.samestat(ours, draft.lstat()):
                    draft.unlink()
            file.close()
    except OSError as error:
        raise OnnxifiError(f"{path} cannot be written: {error.strerror}.") from None


def _commit(file: BinaryIO, draft: Path, path: Path, durable: bool = True) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())
    if sys.platform == "win32":  # elsewhere the lock must outlast the draft's name
        file.close()
    os.replace(draft, path)


@contextlib.contextmanager
def replacing(
    path: Path, protected: Iterable[Path] = (), *, durable: bool = True
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    check_target(path, protected)
    with _draft(path) as (file, draft):
        yield file
        _commit(file, draft, path, durable)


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
        if not _is_among(stale, protected):
            stale.unlink(missing_ok=True)
    return data


def _write_data(
    model: onnx.ModelProto, weights: Mapping[str, Weight], path: Path, protected: Sequence[Path]
) -> Path:
    digest = hashlib.sha256()
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in weights]
    with _draft(path) as (file, draft):
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor.external_data.add(key="offset", value=str(file.tell()))
            tensor.external_data.add(key="length", value=str(weights[tensor.name].nbytes))
            digest.update(b"%d:" % file.tell())
            for chunk in weights[tensor.name].chunks():
                digest.update(chunk)
                file.write(chunk)
        data = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
        if not _is_among(data, protected):
            _commit(file, draft, data)
    for tensor in tensors:
        tensor.external_data.add(key="location", value=data.name)
    return data
