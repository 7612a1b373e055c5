"""The user's say in where nodes go."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import CHECK
from onnxifi_py.partition.units import quantized_units


@dataclass(frozen=True)
class Bounds:
    """On the size and number of regions. None is no bound."""

    min_nodes: int | None = None
    min_flops: float | None = None
    max_nodes: int | None = None
    max_weight_bytes: float | None = None
    keep_regions: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise OnnxifiError(f"{name} must be a number that is not negative, not {value!r}.")


@dataclass(frozen=True)
class Steering:
    """Nodes and tensors are given by name, so that it outlives changes to the model."""

    deny: Collection[str] = ()
    kept: Mapping[str, str] = field(default_factory=dict)  # on the fallback, with the reason
    pinned: Mapping[str, str] = field(default_factory=dict)  # to a backend
    cuts: Collection[str] = ()
    bounds: Bounds = field(default_factory=Bounds)
    converts_opset: bool = True
    assigned: Mapping[str, Backend | None] = field(default_factory=dict)  # by `tune`

    def why_not(self, name: str, backend: Backend) -> str | None:
        if name in self.pinned:
            return None if self.pinned[name] == backend.name else f"pinned to {self.pinned[name]}"
        elsewhere = self.assigned.get(name, backend) is not backend
        return self.kept.get(name) or ("slower or less exact there" if elsewhere else None)

    def inherited(self, origins: Mapping[str, str]) -> Steering:
        """With each new node placed like the node that it is a part of."""
        pins = {new: self.pinned[old] for new, old in origins.items() if old in self.pinned}
        homes = {new: self.assigned[old] for new, old in origins.items() if old in self.assigned}
        return replace(self, pinned={**self.pinned, **pins}, assigned={**self.assigned, **homes})


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name itself, or else those that fit it as a shell pattern."""
    return [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]


def required(pattern: str, names: Collection[str], kind: str) -> list[str]:
    if found := matching(pattern, names):
        return found
    nearest = suggest(pattern, names) if len(names) < 20_000 else ""
    raise OnnxifiError(f"{pattern!r} matches no {kind}.{nearest}")


def steer(
    model: Model,
    backends: Sequence[str],
    base: Steering,
    *,
    pin: Mapping[str, str],
    cut_at: Iterable[str],
    start_at: Iterable[str],
    stop_after: Iterable[str],
) -> Steering:
    live = {name: node for name, node in model.nodes.items() if not node.constant}
    kept = {name: "checks a fixed shape" for name in live if name.startswith(f"{CHECK}: ")}
    if starts := _marked(model, live, start_at, readers=True):
        outside = _reached(model, starts, forward=False) - _reached(model, starts, forward=True)
        kept |= {node.name: "before the start" for node in outside}
    if stops := _marked(model, live, stop_after, readers=False):
        outside = _reached(model, stops, forward=True) - _reached(model, stops, forward=False)
        kept |= {node.name: "after the stop" for node in outside}
    pinned = {}
    for pattern, target in pin.items():
        home = _backend(target, backends)
        for name in required(pattern, live, "node"):
            for inner in (node.name for node in live[name].walk()):
                pinned[inner] = home
                kept.pop(inner, None)
    kept |= {name: "pinned to the fallback" for name, home in pinned.items() if not home}
    tensors = {name: None for node in live.values() for name in node.writes}
    cuts = {name for pattern in cut_at for name in required(pattern, tensors, "inner tensor")}
    return replace(
        base, kept=kept, pinned={n: home for n, home in pinned.items() if home}, cuts=cuts
    )


def _backend(target: str, backends: Sequence[str]) -> str:
    """The backend's name, or nothing for the fallback."""
    names = {"fallback": "", FALLBACK: ""} | {n.removeprefix("profile:"): n for n in backends}
    names |= {name: name for name in backends}
    for written in (target, target.lower(), target.rpartition(".")[0]):
        if written in names:
            return names[written]
    raise OnnxifiError(
        f"Nothing can be pinned to {target!r}. Choose from: {', '.join([*backends, 'fallback'])}."
    )


def _marked(
    model: Model, live: Mapping[str, Node], patterns: Iterable[str], *, readers: bool
) -> set[Node]:
    """The nodes that these ops, nodes and tensors stand for. A tensor stands for its giver or readers."""
    by_word: dict[str, list[Node]] = {}
    for node in live.values() if patterns else ():
        for word in {
            node.name,
            node.op,
            node.proto.op_type,
            *(node.reads if readers else node.writes),
        }:
            by_word.setdefault(word, []).append(node)
    words = (
        word for pattern in patterns for word in required(pattern, by_word, "op, node or tensor")
    )
    marked = {node for word in words for node in by_word[word]}
    units = quantized_units(model, live.values()) if marked else ()
    return marked.union(
        *([node for node in unit if not node.constant] for unit in units if unit[0] in marked)
    )


def _reached(model: Model, marked: set[Node], *, forward: bool) -> set[Node]:
    """The nodes, and all that follow (or lead to) them, with everything in their bodies."""
    found: set[Node] = set()
    values: set[str] = set()
    for node in model.graph.live if forward else reversed(model.graph.live):
        entering, leaving = (node.reads, node.writes) if forward else (node.writes, node.reads)
        if not (marked.isdisjoint(node.walk()) and values.isdisjoint(entering)):
            found.update(node.walk())
            values.update(leaving)
    return found
