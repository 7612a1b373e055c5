"""Where the compile cache is."""

import os
from pathlib import Path

CacheChoice = bool | str | os.PathLike[str]


def cache_folder(choice: CacheChoice = True) -> Path | None:
    """The user's own for True. None if the cache is switched off."""
    if choice is True:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        choice = os.environ.get("ONNXIFI_CACHE", os.path.join(home, "onnxifi"))
    return Path(choice).absolute() if choice else None
