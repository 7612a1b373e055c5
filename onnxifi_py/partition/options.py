"""The one list of the options that say how to cut. The command line is made from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from onnxifi_py.rewrite.rule import Rewrite

Words = str | Iterable[str] | None


class Flag(NamedTuple):
    """How the command line takes an option. An "amount" is a number that may have a unit."""

    kind: Literal["switch", "words", "count", "amount", "shapes", "values", "pins"]
    placeholder: str
    help: str
    name: str = ""  # if it is not the option's own


class Options(TypedDict, total=False):
    """Wherever a node or tensor is named, a shell pattern will do. It must match something."""

    deny: Annotated[Words, Flag("words", "OP,OP", "Op types that stay on the fallback.")]
    strict: Annotated[bool, Flag("switch", "", "Make a backend's failure an error.")]
    shapes: Annotated[
        Mapping[str, Sequence[int]] | None,
        Flag("shapes", "NAME=1x3x224x224", "The shape of an input or inner tensor.", "shape"),
    ]
    values: Annotated[
        Mapping[str, Any] | None,
        Flag(
            "values", "NAME=VALUE", "Fix an input, and fold the branches that it decides.", "value"
        ),
    ]
    rewrites: Iterable["Rewrite"]  # tried before the backends' and the bundled ones
    no_rewrite: Annotated[Words, Flag("words", "NAME", "Switch a rewrite off, or all.")]
    pin: Annotated[
        Mapping[str, str] | None,
        Flag("pins", "NODE=BACKEND", "Run matching nodes on a backend, or on 'fallback'."),
    ]
    cut_at: Annotated[Words, Flag("words", "TENSOR", "Put this tensor between two pieces.")]
    start_at: Annotated[
        Words, Flag("words", "NAME", "Leave behind what comes before this op, node or tensor.")
    ]
    stop_after: Annotated[
        Words, Flag("words", "NAME", "Leave behind what follows this op, node or tensor.")
    ]
    min_nodes: Annotated[int | None, Flag("count", "N", "Leave behind a region with fewer nodes.")]
    min_flops: Annotated[
        float | None, Flag("amount", "10M", "Leave behind a region with fewer FLOPs.")
    ]
    max_nodes: Annotated[int | None, Flag("count", "N", "Divide a region with more nodes.")]
    max_weight_bytes: Annotated[
        float | None, Flag("amount", "8MB", "Divide a region with more weights.")
    ]
    keep_regions: Annotated[
        int | None, Flag("count", "N", "Offload only the N regions with the most FLOPs.")
    ]
    stages: Annotated[
        int | None, Flag("count", "N", "Divide the work into a pipeline of N devices.")
    ]


FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0]
    for name, hint in Options.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


def listed(words: Words) -> list[str]:
    """One word, several or none, as a list."""
    return [words] if isinstance(words, str) else list(words or ())
