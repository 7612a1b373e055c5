"""QuantizeLinear and DequantizeLinear as the arithmetic that defines them.

The engine's own rounds ties differently, and its optimiser moves scales and zero points through
pooling, normalisation and sums where that is wrong. Only a large product of 8-bit operands is
left to its integer kernels, which are several times faster, and only where they do not saturate.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxifi_py import Subgraph

_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_INTEGERS = (*_BYTES, TensorProto.INT16, TensorProto.UINT16)
_WORTH_INTEGERS = 256  # weights
_ONE = np.ones((), np.float32)
_IDLE = np.array(-np.inf, np.float32)  # the optimiser moves nothing past a Max with this


class Lowering:
    """Rewrites one graph's QuantizeLinear and DequantizeLinear nodes into forms that are exact."""

    def __init__(self, graph: onnx.GraphProto, subgraph: Subgraph, integer_kernels: bool) -> None:
        self._graph, self._subgraph = graph, subgraph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._givers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[NodeProto]] = {}
        self._constants = set(self._stored)
        for node in graph.node:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
            if self._constants.issuperset(filter(None, node.input)):
                self._constants.update(node.output)
        self._products = {
            n.output[0] for n in graph.node if integer_kernels and self._is_integer_product(n)
        }
        self._nodes: list[NodeProto] = []
        self._in_floats: dict[str, str] = {}  # codes that are at hand before their Cast
        self._for_kernels: dict[str, str] = {}  # as uint8, from the engine's own quantizer

    def apply(self) -> None:
        """Change the graph in place."""
        for node in self._graph.node:
            if node.op_type == "QuantizeLinear" and not self._ends_product(node):
                self._quantize(node)
            elif node.op_type == "QuantizeLinear":
                self._quantize_in_kernel(node)
            elif node.op_type == "DequantizeLinear" and node.output[0] not in self._constants:
                self._dequantize(node)
            elif node.op_type == "DequantizeLinear" and not self._can_stay_compressed(node):
                self._dequantize_ahead(node)
            elif node.output[0] in self._products:
                self._product(node)
            else:
                self._nodes.append(node)
        nodes = [*map(_copied, self._nodes)]
        self._graph.ClearField("node")
        self._graph.node.extend(nodes)

    def _numbers(self, node: NodeProto, position: int) -> np.ndarray | None:
        """A scale or a zero point, if it is a small constant. One that is omitted is 0."""
        name = node.input[position] if position < len(node.input) else ""
        if name in self._subgraph.weights:
            return self._subgraph.weights[name].numpy()
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        return None if name else np.zeros(())

    def _is_per_tensor(self, node: NodeProto) -> bool:
        found = (self._numbers(node, position) for position in (1, 2))
        return (
            all(each is not None and each.size == 1 for each in found) and self._scalar(node, 1) > 0
        )

    def _can_stay_compressed(self, weights: NodeProto) -> bool:
        """Its kernels take a weight's scales to run along the rows of a table or the results of a
        product, or in blocks along the sum, whatever the node says."""
        shape, scales = (self._subgraph.shape(name) for name in weights.input[:2])
        if shape is None or scales is None:
            return False
        if len(shape) < 2 or all(size == 1 for size in scales):
            return True
        axis, in_blocks = (
            _setting(weights, "axis", 1) % len(shape),
            bool(_setting(weights, "block_size", 0)),
        )

        def is_expected(reader: NodeProto) -> bool:
            position = list(reader.input).index(weights.output[0])
            if reader.op_type in ("Gemm", "MatMul") and position == 1 and len(shape) == 2:
                results = 1 - _setting(reader, "transB", 0)
                return axis == (1 - results if in_blocks else results)
            is_table = reader.op_type == "Gather" and not _setting(reader, "axis", 0)
            return (
                axis == 0
                and not in_blocks
                and (is_table or (reader.op_type == "Conv" and position == 1))
            )

        return all(map(is_expected, self._readers.get(weights.output[0], ())))

    def _dequantize_ahead(self, node: NodeProto) -> None:
        if not _setting(node, "block_size", 0) and self._subgraph.shape(node.input[0]) is not None:
            self._spell_out(node)
            return
        self._nodes.append(node := _copied(node))
        result, node.output[0] = node.output[0], f"{node.output[0]}\1unfenced"
        floats = self._add("Max", self._add("Cast", node.output[0], to=TensorProto.FLOAT), _IDLE)
        self._add("Cast", floats, to=self._subgraph.element_type(result), gives=result)

    def _is_integer_product(self, node: NodeProto) -> bool:
        sources = [self._givers.get(name) for name in node.input[:2]]
        if node.op_type not in ("Conv", "Gemm", "MatMul") or not all(
            source and source.op_type == "DequantizeLinear" for source in sources
        ):
            return False
        data, weights = sources
        assert data and weights
        stored, points = self._stored.get(weights.input[0]), self._numbers(weights, 2)
        return (
            self._subgraph.element_type(node.output[0]) == TensorProto.FLOAT
            and self._subgraph.element_type(data.input[0]) in _BYTES
            and self._is_per_tensor(data)
            and self._can_stay_compressed(weights)
            and len(self._subgraph.shape(node.input[0]) or ()) > 1
            and stored is not None
            and stored.data_type == TensorProto.INT8
            and len(stored.dims) > 1
            and math.prod(stored.dims) >= _WORTH_INTEGERS
            and (node.op_type != "Conv" or _is_usual_convolution(node, stored.dims))
            and points is not None
            and not points.any()
        )

    def _ends_product(self, node: NodeProto) -> bool:
        """Such a kernel adds the zero point before it rounds. An even one changes no tie, and only
        a scale that is a power of two makes ties that are more than noise.

        It also moves its input's zero point into the bounds of the result, which loses their digits
        unless a step of the result spans several of the sum.
        """
        if node.input[0] not in self._products or not self._is_per_tensor(node):
            return False
        scale, point = (self._scalar(node, position) for position in (1, 2))
        is_byte = self._subgraph.element_type(node.output[0]) in _BYTES
        data, weights = (self._givers[name] for name in self._givers[node.input[0]].input[:2])
        steps = self._numbers(weights, 1)
        is_coarse = steps is not None and 8 * self._scalar(data, 1) * abs(steps).max() <= scale
        return is_byte and bool(is_coarse) and (point % 2 == 0 or math.frexp(scale)[0] != 0.5)

    def _add(self, op: str, *operands: Any, gives: str = "", **attributes: Any) -> str:
        names = [
            name
            if isinstance(name, str)
            else self._add("Constant", value=numpy_helper.from_array(name))
            for name in operands
        ]
        gives = gives or f"\1quantised{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [gives], **attributes))
        return gives

    def _along_axis(self, node: NodeProto, position: int) -> str:
        """A scale or zero point in float32, shaped to broadcast. The rules saw to it that it can be."""
        value = self._add("Cast", node.input[position], to=TensorProto.FLOAT)
        axis = _setting(node, "axis", 1)
        known = self._numbers(node, position)
        if known is not None and known.size == 1:
            return self._add("Reshape", value, np.zeros(0, np.int64))
        rank = len(self._subgraph.shape(node.input[0]) or [1])
        return self._add("Reshape", value, np.array([-1] + [1] * (rank - 1 - axis % rank)))

    def _quantize(self, node: NodeProto) -> None:
        kind = self._subgraph.element_type(node.output[0])
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(kind))
        x = self._add("Cast", node.input[0], to=TensorProto.FLOAT)
        codes = self._add("Round", self._add("Div", x, self._along_axis(node, 1)))
        if any(node.input[2:]):
            codes = self._add("Add", codes, self._along_axis(node, 2))
        codes = self._add("Max", codes, np.array(limits.min, np.float32))
        codes = self._add("Min", codes, np.array(limits.max, np.float32))
        self._in_floats[node.output[0]] = codes
        self._add("Cast", codes, to=kind, gives=node.output[0])

    def _offset(self, codes: str) -> int:
        """What makes the codes unsigned, as its kernels need them."""
        return 128 * (self._subgraph.element_type(codes) == TensorProto.INT8)

    def _unsigned_grid(self, node: NodeProto, codes: str) -> tuple[np.ndarray, np.ndarray]:
        scale, point = (self._scalar(node, position) for position in (1, 2))
        return np.array(scale, np.float32), np.array(point + self._offset(codes), np.uint8)

    def _scalar(self, node: NodeProto, position: int) -> float:
        numbers = self._numbers(node, position)
        assert numbers is not None
        return float(numbers.item())

    def _quantize_in_kernel(self, node: NodeProto) -> None:
        codes = node.output[0]
        unsigned = self._add("QuantizeLinear", node.input[0], *self._unsigned_grid(node, codes))
        # With no zero point to subtract, the conversion would be a slow node of its own.
        centred = self._add("DequantizeLinear", unsigned, _ONE, np.array(128, np.uint8))
        floats = self._add("Max", centred, _IDLE)
        if not self._offset(codes):
            floats = self._add("Max", self._add("Add", floats, np.array(128, np.float32)), _IDLE)
        self._for_kernels[codes], self._in_floats[codes] = unsigned, floats
        self._add(
            "Cast", self._in_floats[codes], to=self._subgraph.element_type(codes), gives=codes
        )

    def _as_floats(self, codes: str) -> str:
        if codes not in self._in_floats:
            floats = self._add("Cast", codes, to=TensorProto.FLOAT)
            self._in_floats[codes] = self._add("Max", floats, _IDLE)
        return self._in_floats[codes]

    def _dequantize(self, node: NodeProto) -> None:
        if self._subgraph.element_type(node.input[0]) in _INTEGERS:
            self._spell_out(node)
        else:
            self._nodes.append(node)

    def _spell_out(self, node: NodeProto) -> None:
        x = self._as_floats(node.input[0])
        if any(node.input[2:]):
            x = self._add("Max", self._add("Sub", x, self._along_axis(node, 2)), _IDLE)
        x = self._add("Max", self._add("Mul", x, self._along_axis(node, 1)), _IDLE)
        kind = self._subgraph.element_type(node.output[0])
        self._add("Cast", x, to=kind, gives=node.output[0])

    def _product(self, node: NodeProto) -> None:
        node, dequantizer = _copied(node), self._givers[node.input[0]]
        codes, result = dequantizer.input[0], node.output[0]
        if codes not in self._for_kernels:  # it takes codes only from a quantizer of its own
            offset = np.array(self._offset(codes), np.uint8)
            self._for_kernels[codes] = self._add(
                "QuantizeLinear", self._as_floats(codes), _ONE, offset
            )
        grid = self._unsigned_grid(dequantizer, codes)
        node.input[0] = self._add("DequantizeLinear", self._for_kernels[codes], *grid)
        self._nodes.append(node)
        # Keep its scales from being moved on, unless the kernel applies them as it quantises.
        readers = self._readers.get(result, [])
        is_port = result in self._subgraph.outputs
        if is_port or not all(
            each.op_type == "QuantizeLinear" and self._ends_product(each) for each in readers
        ):
            node.output[0] = f"{result}\1unfenced"
            self._add("Max", node.output[0], _IDLE, gives=result)


def _is_usual_convolution(node: NodeProto, filters: Sequence[int]) -> bool:
    """Dense or depthwise, undilated and evenly padded. Its integer kernels get some others wrong."""
    lists = {item.name: list(item.ints) for item in node.attribute}
    groups, pads = _setting(node, "group", 1), lists.get("pads", [])
    is_depthwise = (filters[0], filters[1]) == (groups, 1)
    return (
        (is_depthwise or (groups == 1 and filters[1] > 1))
        and set(lists.get("dilations", ())) <= {1}
        and pads[: len(pads) // 2] == pads[len(pads) // 2 :]
    )


def _copied(node: NodeProto) -> NodeProto:
    return NodeProto.FromString(node.SerializeToString())


def _setting(node: NodeProto, name: str, default: int) -> int:
    return next((item.i for item in node.attribute if item.name == name), default)
