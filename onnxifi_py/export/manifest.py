"""Reading a split folder's manifest."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any

from onnxifi_py.errors import OnnxifiError, gist

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest, checked as far as its readers rely on it."""
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT_VERSION:
            raise OnnxifiError(f"{path} is in format {manifest['format']}. Upgrade onnxifi-py.")
        for piece in manifest["pieces"]:
            words = [(port["name"], port["type"]) for port in piece["outputs"]]
            "".join(itertools.chain(*words, (sample["outputs"] for sample in piece["samples"])))
            piece["offloaded"] = bool(piece["offloaded"])
        if any(Path(name).name != name for name in files_of(manifest)):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise OnnxifiError(f"{path} is not the manifest of a split: {gist(error)}.") from None
    return manifest


def files_of(manifest: dict[str, Any]) -> set[str]:
    """The names of all the files of a split."""
    names = {MANIFEST}
    for piece in manifest["pieces"]:
        names |= {piece["file"], *piece["data"]}
        names |= {name for sample in piece["samples"] for name in sample.values()}
        names |= {
            *piece.get("compiled", ()),
            *piece.get("tensors", ()),
            *piece.get("lists", {}).values(),
        }
    return names
