"""Names as users give them: in full, or as shell patterns."""

import fnmatch
from collections.abc import Collection

from onnxifi_py.errors import OnnxifiError, suggest


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name itself, or else those that fit it as a shell pattern."""
    return [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]


def required(pattern: str, names: Collection[str], kind: str) -> list[str]:
    """`matching`, or an error that says which `kind` of thing was sought."""
    if found := matching(pattern, names):
        return found
    nearest = suggest(pattern, names) if len(names) < 20_000 else ""
    raise OnnxifiError(f"{pattern!r} matches no {kind}.{nearest}")
