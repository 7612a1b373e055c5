"""The files and words that commands take."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.progress import announce

if TYPE_CHECKING:
    import numpy as np

_HUB = "hf://"
_LONGEST_WAIT = 10**6  # seconds. The hub's client overflows on a timeout that is set for "never"


def model_path(argument: str) -> Path:
    """A local path, or hf://OWNER/REPO/FILE, which is fetched into the Hugging Face cache."""
    if not argument.startswith(_HUB):
        return Path(argument)
    owner, _, rest = argument.removeprefix(_HUB).partition("/")
    repo, _, file = rest.partition("/")
    if not file:
        raise OnnxifiError(f"Name the model's file too: {_HUB}OWNER/REPO/PATH.onnx.")
    try:
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise OnnxifiError(f"{_HUB} needs huggingface_hub. Install the 'hub' extra.") from None
    import onnx

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(f"{owner}/{repo}", name))

    announce(f"Fetching {argument}")
    disable_progress_bars()
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    try:
        path = fetch(file)
        tensors = onnx.load(path, load_external_data=False).graph.initializer
        for name in {e.value for t in tensors for e in t.external_data if e.key == "location"}:
            fetch((Path(file).parent / name).as_posix())
    except Exception as error:
        raise OnnxifiError(f"{argument} cannot be fetched: {gist(error)}") from None
    return path


def parse_shapes(arguments: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """
    >>> parse_shapes(["x=1x3x8", "mask=[1, 8]", "rate="])
    {'x': (1, 3, 8), 'mask': (1, 8), 'rate': ()}
    """
    shapes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = [size for size in re.split(r"[xX\u00d7,\s]+", text.strip("[]() ")) if size]
        if not name or not all(size.isdecimal() for size in sizes):
            raise OnnxifiError(f"Write --shape as NAME=1x3x224x224, not {argument!r}.")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def parse_values(arguments: Iterable[str]) -> dict[str, object]:
    """
    >>> parse_values(["sr=16000", "flag=True", "scales=0.5,1", "size=[[2, 3]]"])
    {'sr': 16000, 'flag': True, 'scales': [0.5, 1], 'size': [[2, 3]]}
    """
    values = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        try:
            items = json.loads(f"[{text.lower()}]")
        except ValueError:
            items = []
        if not (name and items):
            raise OnnxifiError(f"Write --value as NAME=16000 or NAME=1,2, not {argument!r}.")
        values[name] = items if items[1:] else items[0]
    return values


def read_samples(paths: Iterable[Path] | None) -> list[dict[str, np.ndarray]] | None:
    """The feeds in these files and folders, or None if no file was named."""
    from onnxifi_py.model.arrays import read_feeds

    return [feed for path in paths for feed in read_feeds(path)] if paths else None
