"""Estimates of work and of bytes, good enough to compare parts of one model."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping
from functools import cache

import onnx_ir as ir
from onnx import TypeProto

from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.inference import types_at
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.types import UNKNOWN, dims, is_static, nominal, numpy_type

_MOVES_ONLY = frozenset(
    "Cast CastLike Concat ConstantOfShape Dropout Expand Flatten Gather GatherElements GatherND "
    "Identity If Loop Pad Reshape Scan Shape Size Slice Split Squeeze Tile Transpose "
    "Unsqueeze".split()
)
_MOST_FOLDED = 1 << 30  # bytes
_GROWTH = 32  # more than any dequantisation gives
_WEIGHT_AT = {"Conv": 1, "ConvInteger": 1, "FusedConv": 1, "QLinearConv": 3}
_PRODUCTS = frozenset(
    "MatMul MatMulInteger QLinearMatMul FusedMatMul MatMulNBits MatMulIntegerToFloat "
    "DynamicQuantizeMatMul".split()
)
_OTHER_PRODUCTS = frozenset("ConvTranspose Einsum FusedGemm Gemm GRU LSTM RNN".split())
_known: weakref.WeakKeyDictionary[Model, Costs] = weakref.WeakKeyDictionary()


class Costs:
    """Open dimensions get nominal sizes. Each branch and loop body counts once."""

    def __init__(self, types: Mapping[str, TypeProto]) -> None:
        self._types = types
        self.shape = cache(self._shape)
        self.flops_within = cache(self._flops_within)

    @classmethod
    def of(cls, model: Model) -> Costs:
        """Costs with nominal input sizes carried through the model, at the price of inference."""
        if model not in _known:
            shapes = {name: dims(model.types[name]) for name in model.graph.inputs}
            open_ = {
                n: nominal(s) for n, s in shapes.items() if s and not is_static(model.types[n])
            }
            _known[model] = cls(types_at(model, open_, ranks_suffice=True))
        return _known[model]

    def _flops_within(self, node: Node) -> int:
        return sum(map(self.flops, node.walk()))

    def _shape(self, name: str) -> tuple[int, ...]:
        return nominal(dims(self._types.get(name, UNKNOWN)) or ())

    def bytes(self, name: str) -> int:
        """The size of a value."""
        dtype = numpy_type(self._types.get(name, UNKNOWN))
        plain = dtype is not None and dtype.kind != "O"
        bits = ir.DataType.from_numpy(dtype).bitwidth if plain and dtype else 32
        return math.ceil(math.prod(self.shape(name)) * bits / 8)

    def flops(self, node: Node) -> int:
        """The node's own operations, without those in its bodies."""
        op = node.op.rpartition(":")[2]
        if op in _MOVES_ONLY or not node.writes or node.constant:
            return 0
        result = math.prod(self.shape(node.writes[0]))
        shapes = [self.shape(name) for name in node.proto.input] + [()] * 4
        first = shapes[0] or (1,)
        if op in _WEIGHT_AT:
            return 2 * result * math.prod(shapes[_WEIGHT_AT[op]][1:])
        if op == "ConvTranspose":
            return 2 * math.prod(first) * math.prod(shapes[1][1:])
        if op in _PRODUCTS:
            return 2 * result * first[-1]
        if op in ("Gemm", "FusedGemm"):
            return 2 * result * first[0 if attributes(node.proto).get("transA") else -1]
        if op in ("LSTM", "GRU", "RNN"):
            return 2 * math.prod(first[:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
        if op == "Einsum":
            terms = attributes(node.proto)["equation"].replace(b" ", b"").partition(b"->")[0]
            letters = (term.replace(b"...", b"")[::-1] for term in terms.split(b","))
            pairs = (zip(t, s[::-1], strict=False) for t, s in zip(letters, shapes, strict=False))
            return max(result, 2 * math.prod(dict(itertools.chain(*pairs)).values()))
        if op.startswith("TreeEnsemble"):  # a comparison at each level of each tree, for each row
            settings = attributes(node.proto)
            trees = len({*settings.get("nodes_treeids", settings.get("tree_roots", ()))}) or 1
            depth = math.log2(len(settings.get("nodes_featureids", ())) / trees + 1)
            return math.prod(first[:-1]) * trees * math.ceil(depth + 1)
        if op.endswith("Attention"):
            return 4 * result * (shapes[1][-2] if len(shapes[1]) > 1 else 1)
        return max(result, math.prod(first))


def is_product(node: Node) -> bool:
    """Whether it is one of the convolutions and products that a model's work is in."""
    op = node.op.rpartition(":")[2]
    return op in _WEIGHT_AT or op in _PRODUCTS or op in _OTHER_PRODUCTS or op.endswith("Attention")


def is_idle(nodes: Iterable[Node]) -> bool:
    """Whether the nodes only move data, or change how it is stored."""
    inside = (inner for node in nodes for inner in node.walk() if not inner.constant)
    return all(node.op in _MOVES_ONLY or node.op in QUANTIZE | DEQUANTIZE for node in inside)


def too_large_to_fold(model: Model) -> set[str]:
    """The constants that take generating over 1 GB from next to nothing, as an Expand can.

    onnxruntime does not fold those either: it computes them in the runs that need them.
    """
    size, found = Costs(model.types).bytes, set[str]()
    for node in (node for node in model.nodes.values() if node.constant and node.reads):
        made = sum(map(size, node.writes))
        huge = made > _MOST_FOLDED and made > _GROWTH * sum(map(size, node.reads))
        if huge or not found.isdisjoint(node.reads):
            found.update(node.writes)
    return found
