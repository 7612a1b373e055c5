"""The user's say in where nodes go."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxifi_py.backend.discovery import FALLBACK
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import is_denied, is_shape_check
from onnxifi_py.model.units import quantized_units
from onnxifi_py.names import required
from onnxifi_py.partition.options import FLAGS, Options, listed

Bounds = Mapping[str, float]  # on the size and number of regions, by the name of the option


@dataclass(frozen=True)
class Steering:
    """Nodes and tensors are given by name, so that it outlives changes to the model."""

    deny: Collection[str] = ()
    kept: Mapping[str, str] = field(default_factory=dict)  # on the fallback, with the reason
    pinned: Mapping[str, str] = field(default_factory=dict)  # to a backend
    cuts: Collection[str] = ()
    bounds: Bounds = field(default_factory=dict)
    switched_off: Collection[str] = ()  # rewrites
    assigned: Mapping[str, Handle | None] = field(default_factory=dict)  # by `tune`

    def why_not(self, name: str, backend: Handle) -> Refusal | None:
        """The reason that the user, or `tune`, keeps this node from the backend."""
        if name in self.pinned:
            home = self.pinned[name]
            return None if home == backend.name else Refusal(f"pinned to {home}", Code.STEERED)
        if name in self.kept:
            return Refusal(self.kept[name], Code.STEERED)
        if self.assigned.get(name, backend) is not backend:
            return Refusal("slower or less exact there", Code.STEERED)
        return None

    def leaves_free(self, node: Node) -> bool:
        """Whether the user has said nothing of the node, so that it may vanish."""
        is_placed = node.name in self.pinned or node.name in self.kept
        is_cut = any(name in self.cuts for name in node.writes)
        return not (is_placed or is_cut or is_denied(node.op, self.deny))

    def inherited(self, origins: Mapping[str, str]) -> Steering:
        """With each new node placed like the node that it is a part of."""
        pins = {new: self.pinned[old] for new, old in origins.items() if old in self.pinned}
        homes = {new: self.assigned[old] for new, old in origins.items() if old in self.assigned}
        return replace(self, pinned={**self.pinned, **pins}, assigned={**self.assigned, **homes})


def steer(model: Model, backends: Sequence[str], options: Options) -> Steering:
    """What the options say of single nodes and tensors, and their bounds on regions."""
    live = {name: node for name, node in model.nodes.items() if not node.constant}
    kept = {name: "checks a fixed shape or value" for name in live if is_shape_check(name)}
    if starts := _marked(model, live, listed(options.get("start_at")), readers=True):
        outside = _reached(model, starts, forward=False) - _reached(model, starts, forward=True)
        kept |= {node.name: "before the start" for node in outside}
    if stops := _marked(model, live, listed(options.get("stop_after")), readers=False):
        outside = _reached(model, stops, forward=True) - _reached(model, stops, forward=False)
        kept |= {node.name: "after the stop" for node in outside}
    pinned = {}
    for pattern, target in (options.get("pin") or {}).items():
        home = _backend(target, backends)
        for name in required(pattern, live, "node"):
            for inner in (node.name for node in live[name].walk()):
                pinned[inner] = home
                kept.pop(inner, None)
    kept |= {name: "pinned to the fallback" for name, home in pinned.items() if not home}
    tensors = {name: None for node in live.values() for name in node.writes}
    patterns = listed(options.get("cut_at"))
    cuts = {name for pattern in patterns for name in required(pattern, tensors, "inner tensor")}
    pinned = {name: home for name, home in pinned.items() if home}
    return Steering(kept=kept, pinned=pinned, cuts=cuts, bounds=_bounds(options))


def _bounds(options: Mapping[str, object]) -> Bounds:
    """Every option that is a number is one."""
    bounds = {}
    for name, value in options.items():
        if value is not None and name in FLAGS and FLAGS[name].kind in ("count", "amount"):
            if not (isinstance(value, int | float) and value >= 0):
                raise OnnxifiError(f"{name} must be a number that is not negative, not {value!r}.")
            bounds[name] = value
    return bounds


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
    model: Model, live: Mapping[str, Node], patterns: Sequence[str], *, readers: bool
) -> set[Node]:
    """The nodes that these ops, nodes and tensors stand for. A tensor stands for its giver or readers."""
    if not patterns:
        return set()
    by_word: dict[str, list[Node]] = {}
    for node in live.values():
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
    units = quantized_units(model, live.values())
    return marked.union(
        *([node for node in unit if not node.constant] for unit in units if unit[0] in marked)
    )


def _reached(model: Model, marked: set[Node], *, forward: bool) -> set[Node]:
    """The nodes, and all that follow (or lead to) them, with everything in their bodies."""
    found = reach(
        model.graph.live, roots=lambda node: not marked.isdisjoint(node.walk()), forward=forward
    )
    return {inner for node in found for inner in node.walk()}
