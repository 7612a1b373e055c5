"""Which integer nodes OpenVINO computes exactly.

It holds int64 in 32 bits, saturates 8- and 16-bit arithmetic, and takes some ops through float32.
Sizes and indices are too small to notice, so each value gets a bound on its magnitude, and a node
is taken if its numbers stay within what its kernel holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

_DIMENSION = 2.0**20  # the bound on a dimension that the model leaves open
_FLOAT32, _INT32 = 2.0**24, 2.0**31 - 1

# Inputs that say where or how many. A valid one is small, and clipping an end changes nothing.
_INDEX_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys(
        "AffineGrid CenterCropPad CumSum Expand Gather GatherElements GatherND MaxUnpool Range "
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare Reshape ReverseSequence ScatterElements ScatterND Split Squeeze "
        "Tile TopK Trilu Unsqueeze".split(),
        (1,),
    ),
    **dict.fromkeys(("Shape", "Size"), (0,)),  # these read no number at all
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4,)),
    "Col2Im": (1, 2),
    "DFT": (1, 2),
    "NonMaxSuppression": (2,),
    "Pad": (1, 3),
    "Resize": (3,),
    "RoiAlign": (2,),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
}
_MOVES = frozenset(
    "CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND "
    "Identity Pad Reshape ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu "
    "Unsqueeze Where".split()
)
_PICKS = frozenset("Clip Max MaxPool Min ReduceMax ReduceMin Relu Sign TopK".split())
_COMPARES = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())
_BITWISE = frozenset("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor".split())
_IN_32_BITS = (
    (_MOVES - {"Where"})  # which is fused with a comparison of floats
    | _COMPARES
    | _BITWISE
    | {"Abs", "Add", "Cast", "Max", "Min", "Mul", "Neg", "Range", "Sub"}
)
_POSITIONS = frozenset("ArgMax ArgMin NonMaxSuppression NonZero".split())
_QUANTISED = ("Quantize", "QLinear", "Dequantize", "MatMulInteger", "ConvInteger", "MatMulNBits")


def _largest(bounds: list[float]) -> float:
    return max(bounds, default=0)


_BOUND: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys((*_MOVES, *_PICKS, "Abs", "Cast", "Div", "Mod", "Neg"), _largest),
    **dict.fromkeys(("Add", "Sub"), sum),
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sqrt"), lambda bounds: bounds[0] + 1),
    **dict.fromkeys(("CumSum", "ReduceSum"), lambda bounds: bounds[0] * _DIMENSION),
    "Mul": lambda bounds: math.prod(max(bound, 1) for bound in bounds),
    "Range": lambda bounds: bounds[0] + bounds[1] * _DIMENSION,
    "ReduceProd": lambda bounds: min(max(bounds[0], 1), 1e30) ** 8,
}


@dataclass
class _Facts:
    bound: dict[ir.Value, float] = field(default_factory=dict)
    counted: set[ir.Value] = field(default_factory=set)  # used as numbers, not only as sizes

    def of(self, value: ir.Value) -> float:
        if value not in self.bound:
            self.bound[value] = _leaf_bound(value)
        return self.bound[value]


def why_inexact(node: ir.Node) -> str | None:
    """The reason, if the node's integers may be too large for the engine to compute exactly."""
    integers = [v for v in (*_data_inputs(node), *node.outputs) if v.name and _is_integer(v)]
    if not integers or any(word in node.op_type for word in _QUANTISED):
        return None
    facts, op = _facts(node), node.op_type
    limit = _INT32 if op in _IN_32_BITS else _FLOAT32
    for value in integers:
        assert value.dtype is not None
        bound, name = facts.of(value), value.dtype.numpy().name
        if value.dtype.bitwidth < 32:
            widened = op == "Cast" and np.can_cast(_numpy(node.inputs[0]), value.dtype.numpy())
            moved = op in _MOVES | _PICKS | _COMPARES | _BITWISE | _POSITIONS
            if value.producer() is node and not (widened or moved):
                return f"{name} would saturate, not wrap"
        elif value.dtype == ir.DataType.INT32 and op in _IN_32_BITS:
            continue
        elif bound > limit and (bound == math.inf or value in facts.counted or _is_leaf(value)):
            bits = "float32" if value.dtype == ir.DataType.INT32 else "32 bits"
            return f"{name} data would be computed in {bits}"
    return None


def _numpy(value: ir.Value | None) -> np.dtype[np.generic]:
    return value.dtype.numpy() if value is not None and value.dtype else np.dtype(object)


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _is_leaf(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is None or producer.op_type == "Constant"


def _data_inputs(node: ir.Node) -> Iterator[ir.Value]:
    skipped = (1,) if node.op_type == "CastLike" else _INDEX_INPUTS.get(node.op_type, ())
    return (v for i, v in enumerate(node.inputs) if v is not None and i not in skipped)


def _facts(node: ir.Node) -> _Facts:
    """Worked out once for each graph, in two passes. Values from outer graphs are unbounded."""
    graph = node.graph
    assert graph is not None
    if "openvino.integers" not in graph.meta:
        facts = graph.meta["openvino.integers"] = _Facts()
        for each in graph:
            if each.op_type != "Constant":
                for position, value in enumerate(each.outputs):
                    facts.bound[value] = _result_bound(each, position, facts)
        for each in reversed(graph):
            for value in each.outputs:
                if value.is_graph_output() or any(u.graph is not graph for u in value.consumers()):
                    facts.counted.add(value)
            if any(v in facts.counted for v in each.outputs) or each.op_type not in {
                *_BOUND,
                "Equal",
            }:
                facts.counted.update(_data_inputs(each))
    found: _Facts = graph.meta["openvino.integers"]
    return found


def _leaf_bound(value: ir.Value) -> float:
    tensor = value.const_value
    if tensor is not None and _is_leaf(value) and (_is_integer(value) or tensor.size <= 8):
        array = tensor.numpy()
        if array.dtype.kind in "biuf":
            bound = float(np.abs(array.astype(np.float64)).max(initial=0))
            return math.inf if math.isnan(bound) else bound
    return _type_bound(value)


def _type_bound(value: ir.Value) -> float:
    if value.dtype == ir.DataType.BOOL:
        return 1
    narrow = value.dtype is not None and _is_integer(value) and value.dtype.bitwidth < 32
    return 2.0**value.dtype.bitwidth if narrow and value.dtype else math.inf


def _result_bound(node: ir.Node, position: int, facts: _Facts) -> float:
    op, value = node.op_type, node.outputs[position]
    if op in ("Shape", "Size"):
        shape = node.inputs[0].shape if node.inputs[0] is not None else None
        sizes = [d if isinstance(d, int) else _DIMENSION for d in (shape or [None])]
        return float(max(sizes) if op == "Shape" else min(math.prod(sizes), _INT32))
    if op in _POSITIONS or (op in ("TopK", "MaxPool") and position == 1):
        return _DIMENSION
    if op == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return (
            0
            if fill is None
            else _leaf_bound(ir.Value(const_value=fill, type=ir.TensorType(fill.dtype)))
        )
    if op not in _BOUND or _type_bound(value) < math.inf:
        return _type_bound(value)
    bounds = [facts.of(source) for source in _data_inputs(node)]
    if op == "Div" and not _is_integer(value):
        divisor = node.inputs[1].const_value if node.inputs[1] is not None else None
        if divisor is None or max(bounds) == math.inf:
            return math.inf
        return bounds[0] / max(float(np.abs(divisor.numpy()).min(initial=1)), 1e-30)
    # No size is computed from a huge constant: that is hashing, or the end of a slice.
    huge = any(_is_leaf(v) and facts.of(v) > _FLOAT32 for v in _data_inputs(node))
    return math.inf if huge and op not in _MOVES else _BOUND[op](bounds)
