"""Weight-only quantisation: products with constant matrices become MatMulNBits.

A decoder's step reads every weight once and does little with it, so it runs at the speed of memory.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from onnxifi_backends.onnxruntime.graph import Draft, graphs, refill

LEAST_WEIGHTS = 1 << 16  # in a matrix that is worth narrowing
_BLOCK = 32  # weights that share a scale. Activations are rounded in like blocks
_INT8_ACTIVATIONS = 4  # an accuracy_level. The others have no quick kernel for 8 bits
_COLUMNS = 1024  # rounded at a time, which bounds the temporaries


def narrow_weights(draft: Draft) -> None:
    """Round each large float32 matrix of a MatMul or Gemm to 8 bits."""
    matrices, rounded = _matrices(draft), dict[tuple[str, bool], list[str]]()
    for graph in graphs(draft.model.graph):
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            is_product = not node.domain and node.op_type in ("MatMul", "Gemm")
            is_scaled = settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1
            if (
                not is_product
                or is_scaled
                or settings.get("transA")
                or node.input[1] not in matrices
            ):
                nodes.append(node)
                continue
            key = name, is_turned = node.input[1], bool(settings.get("transB"))
            by_columns = matrices[name] if is_turned else matrices[name].T
            if key not in rounded:
                parts = zip(("codes", "scales"), _quantized(by_columns), strict=True)
                rounded[key] = [draft.add(f"{name}\1{part}{is_turned:d}", a) for part, a in parts]
            nodes += _product(node, rounded[key], *by_columns.shape)
        refill(graph, nodes)
    tensors = {value.name: value.type.tensor_type for value in draft.model.graph.input}
    caches = {name for name, tensor in tensors.items() if len(tensor.shape.dim) == 4}
    floats = {
        name for name, tensor in tensors.items() if tensor.elem_type == onnx.TensorProto.FLOAT
    }
    # Rounding would turn a NaN into a number. A decoder's cache holds only its own earlier results.
    draft.guards |= dict.fromkeys(sorted(floats - caches if len(caches) > 3 else floats), "finite")
    draft.import_contrib_ops()
    draft.remove_dead_code()


def _matrices(draft: Draft) -> dict[str, np.ndarray]:
    """With the transposed ones, which is how an output layer shares the embeddings."""
    found = {
        tensor.name: draft.weights[tensor.name].view(np.float32).reshape(tensor.dims)
        for tensor in draft.model.graph.initializer
        if tensor.name in draft.weights
        and (tensor.data_type, len(tensor.dims)) == (onnx.TensorProto.FLOAT, 2)
        and tensor.dims[0] * tensor.dims[1] >= LEAST_WEIGHTS
    }
    found = {name: m for name, m in found.items() if np.isfinite([m.min(), m.max()]).all()}
    for node in (node for graph in graphs(draft.model.graph) for node in graph.node):
        is_swap = node.op_type == "Transpose" and all(a.ints == [1, 0] for a in node.attribute)
        if is_swap and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]].T
    return found


def _quantized(by_columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric codes around 128, and a scale for each block."""
    columns, depth = by_columns.shape
    codes = np.empty((columns, -(-depth // _BLOCK), _BLOCK), np.uint8)
    scales = np.empty(codes.shape[:2], np.float32)
    for start in range(0, columns, _COLUMNS):
        some = slice(start, start + _COLUMNS)
        blocks = np.pad(by_columns[some], [(0, 0), (0, -depth % _BLOCK)]).reshape(codes[some].shape)
        scales[some] = np.maximum(np.abs(blocks).max(-1) / 127, np.finfo(np.float32).tiny)
        codes[some] = np.rint(blocks / scales[some, :, None]) + 128
    return codes, scales


def _product(
    node: onnx.NodeProto, operands: list[str], columns: int, depth: int
) -> Iterator[onnx.NodeProto]:
    (result,), bias = node.output, [*filter(None, node.input[2:])]
    product = f"{result}\1product" if bias else result
    yield helper.make_node(
        "MatMulNBits",
        [node.input[0], *operands],
        [product],
        node.name,
        domain="com.microsoft",
        K=depth,
        N=columns,
        bits=8,
        block_size=_BLOCK,
        accuracy_level=_INT8_ACTIVATIONS,
    )
    if bias:
        yield helper.make_node("Add", [product, *bias], [result])
