"""Find the ways in which a backend could compute the nodes that it refuses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.doubts import doubtful
from onnxifi_py.model.edit import Tape, fresh_names
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.inference import inferred, port
from onnxifi_py.model.protos import Names, all_nodes
from onnxifi_py.model.types import UNKNOWN, dims
from onnxifi_py.model.units import quantized_units
from onnxifi_py.model.view import View
from onnxifi_py.rewrite.rule import Rewrite
from onnxifi_py.rewrite.units import requantized

_DEPTH = 3  # of rewrites within rewrites
_MOST_WAYS = 32
_MAY_BE_FOLDED = "Cast", "Identity", "Reshape", "Transpose"  # since drafts apply them to constants
Kind = tuple[str, Refusal]  # an op, and a reason to refuse it
Judge = Callable[[View], Callable[[Node], Refusal | None]]  # a backend's answers about a trial
RefusedParts = Mapping[Node, Mapping[object, Refusal]]  # in a node's stead, by their `signature`


@dataclass(frozen=True)
class Option:
    """One way to replace a node."""

    rewrite: str
    nodes: Sequence[onnx.NodeProto]
    needs: frozenset[Kind] = frozenset()  # what the backend still lacks to run them
    aside: frozenset[str] = frozenset()  # those that may stay on the host
    leaves_some: bool = False  # whether any of those would
    covers: Sequence[Node] = ()  # the nodes that go with it: its unit, and what it makes dead


Options = dict[Node, list[Option]]


@dataclass(frozen=True)
class _Level:
    """The model whose nodes are being rewritten: the user's, or a trial within so many others."""

    view: View
    refused: RefusedParts
    names: Names
    depth: int = 1
    barred: frozenset[str] = frozenset()  # ops being replaced that the backend lacks altogether


def signature(model: Model, node: Node) -> object:
    """What a refusal of one new node is taken to hold for: its op, and its values' types and ranks."""
    values = (*node.proto.input, *node.writes)
    kinds = ((model.element_type(n), len(dims(model.types.get(n, UNKNOWN)) or ())) for n in values)
    return node.op, *kinds


@dataclass(frozen=True)
class Finder:
    """Tries rewrites on small models of the new nodes alone.

    Drafts with an op outside `ops` are passed over, unless it can be rewritten in turn. Without
    `ops` they are kept, with what they would need.
    """

    rewrites: Sequence[Rewrite]
    judge: Judge
    ops: Collection[str] | None = None

    @cached_property
    def _rewritable(self) -> set[str]:
        return {op for rewrite in self.rewrites for op in rewrite.ops}

    def options(
        self, view: View, nodes: Collection[Node], refused: RefusedParts, names: Names | None = None
    ) -> Options:
        """For each node, its options up to the first that lacks nothing."""
        level = _Level(view, refused, names or fresh_names(view.model))
        nodes = set(nodes) - doubtful(view.model)
        options = self._find(
            level, in_order(n for n in nodes if n.op in self._rewritable), self.rewrites
        )
        for rewrite in (rewrite for rewrite in self.rewrites if rewrite.removes):
            before = (node for node in nodes if node.op in rewrite.removes)
            readers = {r for n in before for r in n.graph.readers.get(n.writes[0], ())} - nodes
            for node, found in self._find(level, in_order(readers), [rewrite]).items():
                options.setdefault(node, []).extend(found)
        return options

    def _find(self, level: _Level, nodes: list[Node], rewrites: Sequence[Rewrite]) -> Options:
        model, ops = level.view.model, {node.op for node in nodes}
        quantizers = (r for n in nodes for v in n.writes for r in n.graph.readers.get(v, ()))
        units = {unit[0]: unit[1:] for unit in quantized_units(model, quantizers)}
        options: Options = {}
        for rewrite in (each for each in rewrites if not ops.isdisjoint(each.ops)):
            pending = [
                n for n in nodes if n.op in rewrite.ops and all(o.needs for o in options.get(n, ()))
            ]
            if not (drafts := self._drafts(level, rewrite, pending)):
                continue
            trial = _trial(model, drafts, units)
            if quantized := [node for node in drafts if node in units]:
                drafts |= {n: _requantized(trial, drafts[n], level.names) for n in quantized}
                trial = _trial(model, drafts, units)
            for node, ways in self._judged(level, trial, drafts, units).items():
                covers = [*units.get(node, ()), *_made_dead(model, node, drafts[node].nodes)]
                options.setdefault(node, []).extend(replace(way, covers=covers) for way in ways)
        return options

    def _drafts(self, level: _Level, rewrite: Rewrite, nodes: list[Node]) -> dict[Node, Option]:
        view = level.view
        tapes = {
            n: rewrite.draft(view.nodes[n.name], level.names, view.model.opsets[""]) for n in nodes
        }
        return {
            node: Option(rewrite.name, tape.nodes, aside=frozenset(tape.set_aside))
            for node, tape in tapes.items()
            if tape and self._may_close(level, tape)
        }

    def _may_close(self, level: _Level, tape: Tape) -> bool:
        """From the names of its ops alone, which spares most drafts a trial."""
        if self.ops is None:
            return True
        wanted = {
            node.op_type for node in tape.nodes if node.input and node.name not in tape.set_aside
        }
        lacking = wanted.difference(self.ops, _MAY_BE_FOLDED)
        return not lacking or (level.depth < _DEPTH and lacking <= self._rewritable - level.barred)

    def _judged(
        self,
        level: _Level,
        trial: Model,
        drafts: Mapping[Node, Option],
        units: Mapping[Node, list[Node]],
    ) -> dict[Node, Iterator[Option]]:
        view = replace(level.view, model=trial)
        why_not = self.judge(view)
        parts = {node: trial.named(new.name for new in drafts[node].nodes) for node in drafts}
        origins = {new: node for node in drafts for new in parts[node] if not new.constant}
        refused = {new: level.refused.get(node, {}) for new, node in origins.items()}
        lacking = {
            new: why
            for new, node in origins.items()
            if new.op != "Identity" or node.writes[0] in node.graph.outputs  # or it is dropped
            if (why := why_not(new) or refused[new].get(signature(trial, new)))
        }
        staying = {
            n
            for n, why in lacking.items()
            if n.name in drafts[origins[n]].aside and _may_stay(n, why)
        }
        again = {
            n: origins[n].op
            for n in lacking
            if n not in staying and lacking[n].code is not Code.DENIED
        }
        nested = self._nested(replace(level, view=view, refused=refused), again)
        found = {}
        for node, draft in drafts.items():
            # Between two Reshapes that cancel, the unit's own quantizers vanish too.
            around = [] if staying.intersection(parts[node]) else units.get(node, ())
            present = trial.named(each.name for each in around if each.name in trial.nodes)
            needs = frozenset((each.op, why) for each in present if (why := why_not(each)))
            found[node] = _ways(replace(draft, needs=needs), parts[node], lacking, nested)
        return found

    def _nested(self, level: _Level, parts: Mapping[Node, str]) -> Options:
        """Options for new nodes, given the op that each is a part of."""
        found: Options = {}
        if level.depth < _DEPTH:
            for op in dict.fromkeys(parts.values()):
                barred = level.barred | (
                    {op} if self.ops is not None and op not in self.ops else set()
                )
                nodes = [node for node, whole in parts.items() if whole == op]
                found |= self._find(
                    replace(level, depth=level.depth + 1, barred=barred), nodes, self.rewrites
                )
        return found


def _may_stay(node: Node, refusal: Refusal) -> bool:
    """Whether a node that is set aside may be left to the host. Some Reshapes remain on the device."""
    lacks_reshape = node.op == "Reshape" and refusal.code is Code.NOT_LISTED
    return not (lacks_reshape or refusal.code is Code.DENIED)


def _trial(model: Model, drafts: Mapping[Node, Option], units: Mapping[Node, list[Node]]) -> Model:
    """The new nodes, with their quantizers and the constants that they read."""
    around = {each: None for node in drafts for each in units.get(node, ()) if not each.constant}
    ordered = in_order([*drafts, *around])
    nodes = [new for n in ordered for new in (drafts[n].nodes if n in drafts else [n.proto])]
    given = {name for node in all_nodes(nodes) for name in node.output}
    read = {name: None for node in all_nodes(nodes) for name in node.input if name}
    chain = model.weight_chain(name for name in read if name not in given)
    read |= {name: None for node in chain for name in node.reads}
    proto = onnx.ModelProto(
        ir_version=max(model.proto.ir_version, 4),
        opset_import=model.proto.opset_import,
        functions=model.proto.functions,
    )
    graph, outer = proto.graph, [name for name in read if name not in given]
    graph.node.extend([*(node.proto for node in chain), *nodes])
    graph.input.extend(port(model.types, name) for name in outer if name not in model.constants)
    stored = [name for name in outer if name in model.constants and name not in model.producer]
    graph.initializer.extend(model.initializers[name] for name in stored)
    own = (name for node in ordered for name in node.writes if name in given)
    graph.value_info.extend(port(model.types, name) for name in own)
    inside = {node.name for node in ordered}
    leaving = (n for node in ordered for n in node.writes if _leaves(node, n, inside))
    graph.output.extend(port(model.types, name) for name in leaving)
    trial = inferred(proto, {name: model.weights[name] for name in stored if name in model.weights})
    theirs = {name: model.types[name] for name in (*read, *given) if name in model.types}
    return replace(trial, types={**trial.types, **theirs})


def _leaves(node: Node, name: str, inside: Collection[str]) -> bool:
    readers = node.graph.readers.get(name, ())
    return name in node.graph.outputs or any(reader.name not in inside for reader in readers)


def _requantized(trial: Model, draft: Option, names: Names) -> Option:
    aside = set(draft.aside)
    nodes = requantized(trial, trial.named(new.name for new in draft.nodes), names, aside)
    return replace(draft, nodes=nodes, aside=frozenset(aside))


def _made_dead(model: Model, node: Node, draft: Sequence[onnx.NodeProto]) -> list[Node]:
    """The nodes before it that nothing would read any more."""
    read, dead = {name for new in draft for name in new.input}, {node: None}
    pending = [*node.reads]
    while pending:
        giver = model.producer.get(pending.pop())
        if giver and not giver.constant and giver not in dead and read.isdisjoint(giver.writes):
            readers = [r for name in giver.writes for r in giver.graph.readers.get(name, ())]
            if dead.keys() >= {*readers} and not {*giver.writes} & {*giver.graph.outputs}:
                dead[giver] = None
                pending += giver.reads
    return [*dead][1:]


def _ways(
    draft: Option, parts: list[Node], lacking: dict[Node, Refusal], nested: Options
) -> Iterator[Option]:
    """A draft as it stands, and with each choice of further rewrites for the ops that it lacks."""
    choices: dict[Node, list[Option]] = {}
    for node in parts:
        why = lacking.get(node)
        stays = why is not None and node.name in draft.aside and _may_stay(node, why)
        needs = frozenset([(node.op, why)] if why and not stays else ())
        every = [Option("", [node.proto], needs, leaves_some=stays), *nested.get(node, ())]
        choices[node] = [option for option in every if not option.needs][:1] or _undominated(every)
    most = {node.op: len(found) for node, found in sorted(choices.items(), key=lambda i: len(i[1]))}
    for picks in itertools.islice(itertools.product(*map(range, most.values())), _MOST_WAYS):
        pick = dict(zip(most, picks, strict=True))
        picked = [found[min(pick[node.op], len(found) - 1)] for node, found in choices.items()]
        yield Option(
            draft.rewrite,
            [new for part in picked for new in part.nodes],
            draft.needs.union(*(part.needs for part in picked)),
            draft.aside.union(*(part.aside for part in picked)),
            any(part.leaves_some for part in picked),
        )


def _undominated(options: list[Option]) -> list[Option]:
    """Those that do not need all that an earlier one needs."""
    kept: list[Option] = []
    for option in options:
        if not any(other.needs <= option.needs for other in kept):
            kept.append(option)
    return kept
