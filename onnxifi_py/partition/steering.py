"""The user's say in where nodes go."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxifi_py.backend.discovery import FALLBACK, device_names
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
    units: Mapping[str, Handle] = field(default_factory=dict)  # pinned to one of several of a name
    stages: Mapping[str, int] = field(default_factory=dict)  # that nodes are pinned to

    def why_not(self, name: str, backend: Handle) -> Refusal | None:
        """The reason that the user, or `tune`, keeps this node from the backend."""
        if name in self.pinned:
            home = self.pinned[name]
            is_home = home == backend.name and self.units.get(name, backend) is backend
            return None if is_home else Refusal(f"pinned to {home}", Code.STEERED)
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
        tables: dict[str, Any] = {
            k: getattr(self, k) for k in ("pinned", "assigned", "units", "stages")
        }
        for key, table in tables.items():
            tables[key] = {
                **table,
                **{new: table[old] for new, old in origins.items() if old in table},
            }
        return replace(self, **tables)


def steer(model: Model, backends: Sequence[Handle], options: Options) -> Steering:
    """What the options say of single nodes and tensors, and their bounds on regions."""
    live = {name: node for name, node in model.nodes.items() if not node.constant}
    kept = {name: "checks a fixed shape or value" for name in live if is_shape_check(name)}
    if starts := _marked(model, live, listed(options.get("start_at")), readers=True):
        outside = _reached(model, starts, forward=False) - _reached(model, starts, forward=True)
        kept |= {node.name: "before the start" for node in outside}
    if stops := _marked(model, live, listed(options.get("stop_after")), readers=False):
        outside = _reached(model, stops, forward=True) - _reached(model, stops, forward=False)
        kept |= {node.name: "after the stop" for node in outside}
    pinned, places = {}, dict[str, int | None]()
    for pattern, target in (options.get("pin") or {}).items():
        home, place = _backend(target, backends)
        for name in required(pattern, live, "node"):
            for inner in (node.name for node in live[name].walk()):
                pinned[inner], places[inner] = home, place
                kept.pop(inner, None)
    kept |= {name: "pinned to the fallback" for name, home in pinned.items() if not home}
    tensors = {name: None for node in live.values() for name in node.writes}
    patterns = listed(options.get("cut_at"))
    cuts = {name for pattern in patterns for name in required(pattern, tensors, "inner tensor")}
    pinned = {name: home for name, home in pinned.items() if home}
    steering = Steering(kept=kept, pinned=pinned, cuts=cuts, bounds=_bounds(options))
    exact = {name: place for name, place in places.items() if place is not None}
    if options.get("stages"):
        return replace(steering, stages=exact)
    return replace(steering, units={name: backends[place] for name, place in exact.items()})


def _bounds(options: Mapping[str, object]) -> Bounds:
    """Every option that is a number is one."""
    bounds = {}
    for name, value in options.items():
        if (
            value is not None
            and name in FLAGS.keys() - {"stages"}
            and FLAGS[name].kind in ("count", "amount")
        ):
            if not (isinstance(value, int | float) and value >= 0):
                raise OnnxifiError(f"{name} must be a number that is not negative, not {value!r}.")
            bounds[name] = value
    return bounds


def _backend(target: Any, backends: Sequence[Handle]) -> tuple[str, int | None]:
    """The backend's name, or nothing for the fallback. And its place, if the target is one of several."""
    own, devices = [backend.name for backend in backends], device_names(backends)
    names = {"fallback": "", FALLBACK: ""} | {n.removeprefix("profile:"): n for n in own}
    names |= {name: name for name in own}
    text = str(target)
    for written in (text, text.lower()):
        if written in names:
            return names[written], None
    places = [n for n, each in enumerate(backends) if _is_meant(target, each, devices[n])]
    if len(places) == 1:
        return own[places[0]], places[0]
    if not places and (stem := text.rpartition(".")[0]) in names:
        return names[stem], None
    raise OnnxifiError(
        f"Nothing can be pinned to {target!r}. Choose from: {', '.join([*devices, 'fallback'])}."
    )


def _is_meant(target: Any, backend: Handle, device: str) -> bool:
    """By "torch#1", by its label, by a spec with some of its options, or by itself."""
    if not isinstance(target, str):
        return target is backend or getattr(target, "plugin", target) is vars(backend).get("plugin")
    name, _, rest = target.partition(":")
    options = (item.partition("=") for item in rest.split(","))
    has_options = all(
        backend.options.get(key.strip()) == value.strip() for key, _, value in options
    )
    spellings = device.lower(), device.lower().removeprefix("profile:"), backend.label.lower()
    return target.lower() in spellings or (name.lower() == backend.name and has_options)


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
