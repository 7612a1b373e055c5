"""Find a LayerNorm, RMSNorm or Gelu that is spelt out, and write it as one op."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxifi_py.backend.patterns import bindings
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.types import UNKNOWN, dims, numpy_type
from onnxifi_py.rewrite.cleanup import without_dead_code

# For each kind, the ops that compute it, with the opset that each needs.
FUSED = {
    "LayerNormalization": {"LayerNormalization": 17},
    "RMSNormalization": {"RMSNormalization": 23, "SimplifiedLayerNormalization": 1},
    "Gelu": {"Gelu": 20, "com.microsoft::Gelu": 1},
    "FastGelu": {"Gelu": 20, "com.microsoft::FastGelu": 1},
}
PARTS = frozenset("Add Div Erf Mul Pow Reciprocal ReduceMean Sqrt Sub Tanh".split())
_NORMS = [
    scaling.format(f"Add(mean := ReduceMean({square}, ...), epsilon)")
    for square in ("Pow(d, two)", "Mul(d, d)")
    for scaling in (
        "Div(d, Sqrt({}))",
        "Mul(d, Reciprocal(Sqrt({})))",
        "Mul(d, Div(one, Sqrt({})))",
        "Mul(d, Pow({}, minus_half))",
    )
]
_NUMBERS = {"one": 1, "two": 2, "minus_half": -0.5}
_erf = np.vectorize(math.erf)
_SMOOTH: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Pow": np.power,
    "Tanh": np.tanh,
}
_X = np.linspace(-6, 6, 48)
_CURVES = {
    "Gelu": _X / 2 * (1 + _erf(_X / math.sqrt(2))),
    "FastGelu": _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
}


@dataclass(frozen=True)
class Spelling:
    """Some nodes that compute one of the FUSED kinds."""

    kind: str
    nodes: Sequence[Node]  # the last gives the result
    inputs: Sequence[Any]  # names and arrays
    attributes: dict[str, Any]


def spellings(model: Model, kinds: Collection[str]) -> Iterator[Spelling]:
    """All of these kinds that the model has. Other nodes may read their inner values."""
    ops = {node.op for node in model.nodes.values()}
    roots = {"Erf": _gelu, "Tanh": _gelu} | (
        {"Div": _norm, "Mul": _norm} if "ReduceMean" in ops else {}
    )
    for node in model.nodes.values() if kinds else ():
        found = roots[node.op](model, node) if node.op in roots and not node.constant else None
        if found and found.kind in kinds:
            yield found


def fused(model: Model, chosen: Sequence[Spelling], ops: Collection[str]) -> Model:
    """With one node for each spelling, of these `ops` if possible. The opset rises as they need."""
    own = model.opsets[""]

    def op_for(kind: str) -> str:
        """onnxruntime keeps its Simplified one in ONNX's domain, where the checker refuses it."""
        return min(
            FUSED[kind], key=lambda op: (op not in ops, "Simplified" in op, FUSED[kind][op] > own)
        )

    needed = max(own, *(FUSED[each.kind][op_for(each.kind)] for each in chosen))
    with contextlib.suppress(OnnxifiError):  # it stays as it is
        model = at_opset(model, needed)
    names, replacements = fresh_names(model), dict[Node, Sequence[onnx.NodeProto]]()
    for each in chosen:
        last, op = model.nodes[each.nodes[-1].name], op_for(each.kind)
        if FUSED[each.kind][op] <= model.opsets[""]:
            tape, (domain, _, op_type) = Tape(names, last.name), op.rpartition("::")
            settings = each.attributes if not domain else {"domain": domain}
            tape(op_type, *each.inputs, gives=last.writes[0], **settings)
            tape.nodes[-1].name = last.name
            replacements[last] = tape.nodes

    def declare(proto: onnx.ModelProto) -> None:
        for domain in {nodes[-1].domain for nodes in replacements.values()} - {*model.opsets}:
            proto.opset_import.add(domain=domain, version=1)

    return without_dead_code(edited(model, replacements, declare), model)


def _scalar(model: Model, name: str, like: str) -> float | None:
    """The value of a constant of one element that does not raise the rank of `like`."""
    tensor, shape = model.small_constant(name), dims(model.types.get(like, UNKNOWN))
    if tensor is None or math.prod(tensor.dims) != 1 or len(tensor.dims) > len(shape or ()):
        return None
    return float(onnx.numpy_helper.to_array(tensor).item())


def _mean_axis(model: Model, mean: Node) -> int | None:
    """The first of the trailing axes that a ReduceMean reduces and keeps, counted from the end."""
    settings, rank = (
        attributes(mean.proto),
        len(dims(model.types.get(mean.reads[0], UNKNOWN)) or ()),
    )
    given = model.small_constant(mean.reads[-1]) if len(mean.reads) > 1 else None
    axes = settings.get("axes", []) if given is None else onnx.numpy_helper.to_array(given).tolist()
    last = sorted(axis - rank if axis >= 0 else axis for axis in axes)
    is_trailing = rank and last and last == [*range(-len(last), 0)]
    return last[0] if is_trailing and settings.get("keepdims", 1) else None


def _norm(model: Model, root: Node) -> Spelling | None:
    for bound, group in (found for text in _NORMS for found in bindings(text, root, model)):
        x, axis = bound["d"], _mean_axis(model, model.producer[bound["mean"]])
        epsilon, type_ = _scalar(model, bound["epsilon"], x), model.types.get(x, UNKNOWN)
        numbers = (_scalar(model, bound[n], x) == v for n, v in _NUMBERS.items() if n in bound)
        shape = [size for size in (dims(type_) or ())[axis:] if isinstance(size, int)]
        if axis is None or epsilon is None or len(shape) != -axis or not all(numbers):
            continue
        if numpy_type(type_) not in (np.float32, np.float16):
            continue
        kind, nodes = "RMSNormalization", sorted(group, key=lambda node: node.index)
        for centring, more in bindings(
            "Sub(x, mean := ReduceMean(x, ...))", model.producer.get(x), model
        ):
            if _mean_axis(model, model.producer[centring["mean"]]) == axis:
                kind, x, nodes = "LayerNormalization", centring["x"], [*more, *nodes]
        weights: list[Any] = [np.ones(shape, numpy_type(type_))]
        for place, op in enumerate(("Mul", "Add") if kind == "LayerNormalization" else ("Mul",)):
            after = root.graph.only_reader(nodes[-1].writes[0])
            others = {*after.reads} - {*nodes[-1].writes} if after and after.op == op else ()
            for name in (name for name in others if name in model.constants):
                if after and dims(model.types.get(name, UNKNOWN)) == tuple(shape):
                    weights[place:], nodes = [name], [*nodes, after]
        return Spelling(kind, nodes, [x, *weights], {"axis": axis, "epsilon": epsilon})
    return None


def _gelu(model: Model, curve: Node) -> Spelling | None:
    """There are too many spellings to list, so the nodes around the curve are computed on a grid."""
    roots = [curve]
    while (
        len(roots) < 5
        and (after := curve.graph.only_reader(roots[-1].writes[0]))
        and after.op in _SMOOTH
    ):
        roots.append(after)
    sources = [*curve.reads]
    for name in sources:  # which grows
        if len(sources) < 16 and (giver := model.producer.get(name)) and giver.op in _SMOOTH:
            sources += (each for each in giver.reads if each not in model.constants)
    kind = "Gelu" if curve.op == "Erf" else "FastGelu"
    for root, x in ((root, x) for root in roots[2:] for x in dict.fromkeys(sources)):
        nodes: dict[Node, None] = {}
        with contextlib.suppress(LookupError), np.errstate(all="ignore"):
            rounding = 1e-3 if model.element_type(x) == onnx.TensorProto.FLOAT16 else 3e-7
            found = _on_grid(model, root.writes[0], x, nodes, 12)
            if np.allclose(found, _CURVES[kind], rounding, rounding):
                approximate = "none" if kind == "Gelu" else "tanh"
                is_double = model.element_type(x) == onnx.TensorProto.DOUBLE
                return (
                    None
                    if is_double
                    else Spelling(kind, [*nodes], [x], {"approximate": approximate})
                )
    return None


def _on_grid(model: Model, name: str, x: str, nodes: dict[Node, None], depth: int) -> Any:
    """Raises LookupError unless the value is a smooth function of `x` alone."""
    if name == x:
        return _X
    if (number := _scalar(model, name, x)) is not None:
        return number
    node = model.producer[name if depth else ""]
    value = _SMOOTH[node.op](*(_on_grid(model, n, x, nodes, depth - 1) for n in node.proto.input))
    nodes[node] = None
    return value
