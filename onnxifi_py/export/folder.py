"""Replace the files of a split folder, so that an interruption loses neither the old nor the new.

The folder itself stays, since it may be someone's working directory. The new files are written to a
scratch folder inside it, the old ones move there, and the new ones move out, the manifest last.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.export.manifest import MANIFEST, files_of, read_manifest
from onnxifi_py.model.atomic import claim

_SCRATCH, _LOCK = ".split", ".split.lock"


@contextlib.contextmanager
def replacing_split(folder: Path, protected: Sequence[Path]) -> Iterator[Path]:
    """An empty folder, whose files take the place of those in `folder` once they are complete."""
    is_new = not os.path.exists(folder)
    if not (is_new or folder.is_dir()):
        raise OnnxifiError(f"{folder} is a file. Name a folder.")
    folder.mkdir(exist_ok=True)
    if (lock := claim(folder / _LOCK)) is None:
        raise OnnxifiError(f"Another process is writing a split to {folder}.")
    scratch = folder / _SCRATCH
    try:
        _undo(folder)  # what a kill left
        _check(folder, protected)
        (scratch / "new").mkdir(parents=True)
        yield scratch / "new"
        _check(folder, protected)
        _move(folder, scratch / "leaving", manifest_last=False)
        os.replace(scratch / "leaving", scratch / "old")
        _move(scratch / "new", folder, manifest_last=True)
    finally:
        with lock:
            _undo(folder)
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name not in (_SCRATCH, _LOCK))


def _check(folder: Path, protected: Sequence[Path]) -> None:
    ours = files_of(read_manifest(folder)) if (folder / MANIFEST).exists() else set()
    for path in _contents(folder):
        if path.name not in ours or path in protected:
            raise OnnxifiError(
                f"{folder} holds {path.name}, which is not from a split. Name a new folder."
            )


def _move(source: Path, target: Path, *, manifest_last: bool) -> None:
    """A folder has a manifest only while it has all the files that this names."""
    target.mkdir(exist_ok=True)
    for path in sorted(
        _contents(source), key=lambda path: (path.name == MANIFEST) == manifest_last
    ):
        os.replace(path, target / path.name)


def _undo(folder: Path) -> None:
    """Bring the old files back, unless all the new ones are in. It can itself be interrupted."""
    scratch = folder / _SCRATCH
    if (scratch / "old").is_dir() and (scratch / "new" / MANIFEST).exists():
        for name in files_of(read_manifest(scratch / "new")):
            (folder / name).unlink(missing_ok=True)
        os.replace(scratch / "old", scratch / "leaving")
    if (scratch / "leaving").is_dir():
        _move(scratch / "leaving", folder, manifest_last=True)
    shutil.rmtree(scratch, ignore_errors=True)
