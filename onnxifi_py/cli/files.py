"""The files and words that commands take."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.progress import announce

if TYPE_CHECKING:
    import numpy as np

_HUB = "hf://"


def model_path(argument: str) -> Path:
    """A local path, or hf://OWNER/REPO/FILE, which is fetched into the Hugging Face cache."""
    if not argument.startswith(_HUB):
        return Path(argument)
    owner, _, rest = argument.removeprefix(_HUB).partition("/")
    repo, _, file = rest.partition("/")
    if not file:
        raise OnnxifiError(f"Name the model's file too: {_HUB}OWNER/REPO/PATH.onnx.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise OnnxifiError(f"{_HUB} needs huggingface_hub. Install the 'hub' extra.") from None
    import onnx

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(f"{owner}/{repo}", name))

    announce(f"Fetching {argument}")
    disable_progress_bars()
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


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    import numpy as np

    advice = "Save them with numpy.savez(path, name=array)."
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        # numpy writes E5M2 as a type that it then cannot read. The other FP8 types it writes as V1.
        files = {n: io.BytesIO(m[:32].replace(b"<f1", b"|V1") + m[32:]) for n, m in members.items()}
        return {name: np.lib.format.read_array(file) for name, file in files.items()}
    except OSError as error:
        raise OnnxifiError(f"{path} cannot be read: {error.strerror or error}.") from None
    except Exception:
        problem = (
            "holds one array without a name"
            if path.suffix == ".npy"
            else "is not an .npz file of plain arrays"
        )
        raise OnnxifiError(f"{path} {problem}. {advice}") from None


def read_samples(paths: Iterable[Path] | None) -> list[dict[str, np.ndarray]] | None:
    return [read_arrays(path) for path in paths] if paths else None


def write_arrays(path: Path, arrays: Mapping[str, Any], protected: Iterable[Path]) -> None:
    import numpy as np

    from onnxifi_py.model.write import replacing

    # numpy.savez cannot take every name: "file" is one of its own arguments.
    with replacing(path, protected) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise OnnxifiError(f"Output {name!r} is not a tensor, so .npz cannot hold it.")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                foreign = array.dtype.isbuiltin == 2  # from ml_dtypes: stored as raw bytes
                stored = array.view(f"V{array.itemsize}") if foreign else array
                np.save(member, array.astype(str) if array.dtype == object else stored)
