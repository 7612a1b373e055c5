"""Write a file so that it is whole or absent, whatever ends the process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onnxifi_py.errors import OnnxifiError


def check_target(path: Path, protected: Iterable[Path]) -> None:
    """Refuse a path that cannot be written, or that is one of the input files."""
    if os.path.isdir(path):
        raise OnnxifiError(f"{path} is a folder. Name the file to write.")
    if not os.path.isdir(path.absolute().parent):
        raise OnnxifiError(f"{path} cannot be written: the folder {path.parent} does not exist.")
    if os.path.exists(path) and not path.is_file():
        raise OnnxifiError(f"{path} is not a regular file. Choose another name.")
    if is_among(path, protected):
        raise OnnxifiError(f"{path} is an input, and is never overwritten. Choose another name.")


def is_among(path: Path, others: Iterable[Path]) -> bool:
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
def drafted(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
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


def commit(file: BinaryIO, draft: Path, path: Path, durable: bool = True) -> None:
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
    with drafted(path) as (file, draft):
        yield file
        commit(file, draft, path, durable)
