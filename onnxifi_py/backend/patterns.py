"""Groups of nodes that a backend takes only as a whole, written as calls: "Mul(x, Sigmoid(x))"."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.index import Model, Node, in_order
from onnxifi_py.model.ops import resolve_op
from onnxifi_py.model.subgraph import Subgraph

_LONGEST = 1000  # characters
_COMMUTATIVE = frozenset("Add And Equal Max Min Mul Or Sum Xor".split())
_Bound = dict[str, str]  # values, by the names that the pattern gives them


@dataclass(frozen=True)
class Pattern:
    """An op with its inputs, or else any value. A name stands for one value; "_" for any."""

    name: str = "_"
    op: str = ""
    inputs: tuple[Pattern, ...] = ()
    is_variadic: bool = False  # further inputs may follow

    @property
    def ops(self) -> list[str]:
        return [self.op, *(op for inner in self.inputs for op in inner.ops)] if self.op else []

    def form(self, numbers: dict[str, int] | None = None) -> object:
        """What is equal for two patterns that differ only in their names."""
        numbers = {} if numbers is None else numbers
        number = None if self.name == "_" else numbers.setdefault(self.name, len(numbers))
        return (
            number,
            self.op,
            tuple(inner.form(numbers) for inner in self.inputs),
            self.is_variadic,
        )


@cache
def parse_pattern(text: str) -> Pattern:
    """The pattern that a text spells, with its ops resolved.

    >>> parse_pattern("mul(c := Conv(...), Sigmoid(c))").ops
    ['Mul', 'Conv', 'Sigmoid']
    """
    try:
        if len(text) > _LONGEST:
            raise SyntaxError(f"it is over {_LONGEST} characters, which is the limit")
        pattern = _read(ast.parse(text.strip().replace("::", "."), mode="eval").body)
        if len(pattern.ops) < 2:
            raise SyntaxError("it needs two ops or more")
    except (SyntaxError, ValueError) as error:
        problem = f"Pattern {text[:100]!r} is not valid: {getattr(error, 'msg', error)}"
        raise OnnxifiError(f"{problem}. Write it like 'Mul(x, Sigmoid(x))'.") from None
    return pattern


def _read(tree: ast.expr, name: str = "_") -> Pattern:
    match tree:
        case ast.Name(id=word) if name == "_":
            return Pattern(word)
        case ast.NamedExpr(target=ast.Name(id=word), value=call):
            return _read(call, word)
        case ast.Call(func=ast.Name() | ast.Attribute() as callee, args=inputs, keywords=[]):
            variadic = not inputs or ast.unparse(inputs[-1]) == "..."
            op = resolve_op("::".join(ast.unparse(callee).rsplit(".", 1)))
            return Pattern(
                name, op, tuple(map(_read, inputs[:-1] if variadic else inputs)), variadic
            )
    raise SyntaxError(f"{ast.unparse(tree)} is neither an op with its inputs nor a name")


def find(
    patterns: Iterable[str],
    listed: Collection[str],
    model: Model,
    nodes: Sequence[Node],
    allowed: Callable[[Node], bool] = lambda _: True,
) -> list[list[Node]]:
    """Matches that share no node, the larger first, less those made only of `listed` ops.

    A value inside a match has no reader outside it, since a fused kernel never gives that value.
    """
    free = {node for node in nodes if not node.constant} if patterns else set()
    found = []
    for pattern in sorted(map(parse_pattern, patterns), key=lambda each: -len(each.ops)):
        for root in (node for node in reversed(nodes) if node.op == pattern.op and node.writes):
            for _, group in _matches(pattern, root.writes[0], model, {}):
                inner = [name for node in group - {root} for name in node.writes]
                if (
                    group <= free
                    and any(node.op not in listed for node in group)
                    and all(node.graph is root.graph and allowed(node) for node in group)
                    and all(group.issuperset(root.graph.readers.get(name, ())) for name in inner)
                    and not any(name in root.graph.outputs for name in inner)
                ):
                    free -= group
                    found.append(in_order(group))
    return found


def find_pattern(subgraph: Subgraph, text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """For each place where a region computes the pattern: its result, and the values that it names.

    Other nodes may read its inner values. Names are those from before any change of opset.
    """
    op, model = parse_pattern(text).op, subgraph.index
    for root in (node for node in model.graph.nodes if node.op == op):
        for bound, _ in bindings(text, root, model):
            yield root.writes[0], bound


def bindings(text: str, root: Node | None, model: Model) -> Iterator[tuple[_Bound, set[Node]]]:
    """Each way in which the node is the pattern's root: the values that it names, and its nodes."""
    if root and root.writes:
        yield from _matches(parse_pattern(text), root.writes[0], model, {})


def _matches(
    pattern: Pattern, value: str, model: Model, bound: _Bound
) -> Iterator[tuple[_Bound, set[Node]]]:
    if pattern.name != "_":
        if bound.get(pattern.name, value) != value:
            return
        bound = bound | {pattern.name: value}
    if not pattern.op:
        yield bound, set()
    elif (node := model.producer.get(value)) and node.op == pattern.op:
        values = "\0".join(node.proto.input).rstrip("\0").split("\0")
        if len(values) == len(pattern.inputs) or (
            pattern.is_variadic and len(values) > len(pattern.inputs)
        ):
            swaps = node.op in _COMMUTATIVE and len(values) == 2
            for order in (values, values[::-1]) if swaps else (values,):
                ways = [(bound, {node})]
                for inner, name in zip(pattern.inputs, order, strict=False):
                    ways = [
                        (more, group | others)
                        for known, group in ways
                        for more, others in _matches(inner, name, model, known)
                    ]
                yield from ways
