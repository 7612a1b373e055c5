"""What Qualcomm's provider accepts, and then gets wrong or dies on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxifi_backends.qnn.repairs import LEAST_EXPONENT
from onnxifi_py import Refusal, attribute

Values = Sequence[ir.Value]
_KEEP_VALUES = (
    "Expand Flatten Gather Identity Reshape Slice Squeeze Tile Transpose Unsqueeze".split()
)


def why_wrong(node: ir.Node) -> Refusal | None:
    """For a node whose shapes are all fixed."""
    operands = [value for value in node.inputs if value and value.name]
    results = [value for value in node.outputs if value.name]
    if _is_shape_arithmetic(node):  # which onnxruntime folds before the provider sees it
        return None
    for find in (_of_values, _of_quantization, _of_windows, _of_other_ops):
        for reason in find(node, operands or results, results):
            return Refusal(f"QNN {reason}", "limit")
    return None


def _of_values(node: ir.Node, operands: Values, results: Values) -> Iterator[str]:
    data = operands[:1] if node.op_type == "Resize" else operands
    if any(0 in _sizes(value) for value in (*data, *results)):
        yield "dies on an empty tensor"
    if not _sizes(results[0]) and any(value.const_value is None for value in operands):
        yield "confuses a scalar with a vector of one"
    integers = [value for value in operands if value.dtype == ir.DataType.INT64]
    stored = [array for array in map(_stored, integers) if array is not None]
    is_large = node.op_type != "Slice" and any((a != a.astype(np.int32)).any() for a in stored)
    if is_large or (
        integers and node.op_type in ("Add", "Sub", "Mul") and _needs_all_bits(results[0])
    ):
        yield "computes int64 in 32 bits"
    if node.op_type == "Cast" and _is_float(operands[0]) and not _is_float(results[0]):
        yield "drops the rounding of a cast to integers"


def _of_quantization(node: ir.Node, operands: Values, results: Values) -> Iterator[str]:
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and operands[0].const_value is None:
        points = _stored(operands[2]) if operands[2:] else None
        if _has_several_scales(node):
            yield "takes only one scale for an activation"
        if operands[1].dtype == ir.DataType.FLOAT16:
            yield "gets codes with a float16 scale wrong"
        if points is not None and points.dtype == np.int16 and points.any():
            yield "gets int16 wrong unless its zero point is 0"
        if node.op_type == "QuantizeLinear" and _stands_between_floats(node):
            yield "drops a rounding that has float ops on both sides"
    weights = operands[1].producer() if node.op_type in ("Conv", "Gemm", "MatMul") else None
    while weights and weights.op_type in ("Reshape", "Unsqueeze") and node.op_type == "Conv":
        weights = weights.inputs[0].producer() if weights.inputs[0] else None
    if weights and weights.op_type == "DequantizeLinear":
        points = _stored(weights.inputs[2]) if weights.inputs[2:] and weights.inputs[2] else None
        rank, is_by_row = (
            len(_sizes(operands[1])),
            node.op_type == "Conv" or attribute(node, "transB"),
        )
        if _has_several_scales(weights) and attribute(weights, "axis") not in (
            (0, -rank) if is_by_row else (-1, rank - 1)
        ):
            yield "takes a product's scales to be those of its columns"
        if (
            node.op_type == "Conv"
            and points is not None
            and points.dtype == np.int8
            and points.any()
        ):
            yield "gets int8 filters wrong unless their zero point is 0"
    if node.op_type == "QLinearMatMul" and operands[0].dtype == ir.DataType.INT8:
        yield "gets this product of int8 wrong"
    if node.op_type in ("MaxPool", "ReduceMax", "ReduceMin") and _changes_scale(node):
        yield "keeps the input's scale where the result has another"


def _of_windows(node: ir.Node, operands: Values, results: Values) -> Iterator[str]:
    before, after = _sizes(operands[0]), _sizes(results[0])
    match node.op_type:
        case "AveragePool" | "LpPool":
            kernel, pads = attribute(node, "kernel_shape"), attribute(node, "pads") or ()
            is_square = len(kernel) == 2 and kernel[0] == kernel[1]
            is_centred = is_square and [2 * pad + 1 for pad in pads] == [*kernel] * 2
            if str(attribute(node, "auto_pad")).startswith("SAME") or attribute(node, "ceil_mode"):
                yield "gets windows wrong that it must pad itself, or dies on them"
            if any(pads) and not (is_centred and node.op_type == "AveragePool"):
                yield "gets padding wrong, or dies on it, unless it centres a square of odd size"
            if max(pads, default=0) > 1 and not attribute(node, "count_include_pad"):
                yield "counts wide padding in the average"
            if (any(pads) and tuple(kernel) == before[2:]) or np.greater(kernel, before[2:]).any():
                yield "gets a padded window wrong that is as large as the input"
            step = (attribute(node, "strides") or [1])[-1]
            if len(after) == 4 and after[3] <= 8 < after[2] and step == 1:
                yield "gets overlapping windows wrong on a tall and narrow picture"
        case "Conv" if max(attribute(node, "dilations") or [1]) > 1:
            if _sizes(operands[1])[2:] == before[2:]:
                yield "ignores the dilation of a filter that is as large as the input"
        case "ConvTranspose" if len(before) > 4 and attribute(node, "group") > 1:
            yield "gets groups wrong in three dimensions"
        case "Resize" if attribute(node, "mode") == "nearest":
            is_asymmetric = attribute(node, "coordinate_transformation_mode") in (
                None,
                "asymmetric",
            )
            if not str(attribute(node, "nearest_mode") or "floor").startswith(
                "floor" if is_asymmetric else "round"
            ):
                yield "picks the wrong nearest pixels in this mode"
            if np.remainder(after, before).any():
                yield "picks the wrong nearest pixels, unless it enlarges by a whole factor"
        case "Resize" if len(before) > 4:
            yield "interpolates volumes wrongly"
        case "Resize" if any(old > new == 1 for old, new in zip(before, after, strict=True)):
            yield "takes the wrong pixel when an axis shrinks to one"
        case "Resize":
            scales = _stored(operands[-1]) if _is_float(operands[-1]) else None
            if (
                scales is not None
                and scales.size == len(before)
                and (scales * before != after).any()
            ):
                yield "ignores a scale that gives no whole size"
        case "MaxPool" if attribute(node, "ceil_mode") and any(
            pads := attribute(node, "pads") or ()
        ):
            spans = np.add(before[2:], np.reshape(pads, (2, -1)).sum(0)) - attribute(
                node, "kernel_shape"
            )
            if np.remainder(spans, attribute(node, "strides") or 1).any():
                yield "gets the last window wrong if it has both padding and ceil_mode"
        case "GridSample" if attribute(node, "padding_mode") == "reflection" and _is_quantized(
            node
        ):
            yield "reflects quantised values wrongly"
        case "GridSample" if attribute(node, "mode") == "nearest":
            yield "picks the wrong nearest pixels"
        case "Pad" if attribute(node, "mode") == "edge":
            yield "pads with zeros in place of the edge"
        case "Pad" if before[:2] != after[:2] and len(before) == 4 and _fills(operands):
            yield "pads channels with zeros in place of the value"
        case "Pad" if len(before) == 1:
            yield "pads a vector with the wrong value"


def _of_other_ops(node: ir.Node, operands: Values, results: Values) -> Iterator[str]:
    first = operands[0]
    match node.op_type:
        case "SpaceToDepth" if attribute(node, "mode") == "CRD":
            yield "ignores the mode"
        case "Attention" if any(name.endswith("window_size") for name in node.attributes):
            yield "ignores the window"
        case "Mod" if _is_float(first) or first.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            yield "gets remainders of floats and bytes wrong"
        case "TopK" if results[-1].uses() or results[-1].is_graph_output():
            yield "orders equal values wrongly"
        case "LogSoftmax" if attribute(node, "axis") not in (-1, len(_sizes(first)) - 1):
            yield "gets it wrong on any axis but the last"
        case "LogSoftmax" if _sizes(first)[-1] == 1:
            yield "gets it wrong on an axis of size 1"
        case "Mish" | "Softplus" | "ReduceLogSumExp":
            yield "lets the exponentials inside it overflow"
        case "Pow":
            if (exponent := _stored(operands[1])) is None or (exponent <= 0).any():
                yield "takes every power of zero for zero"
            elif (
                _is_float(first)
                and not _is_quantized(node)
                and np.isin(exponent, (0.5, 2, 4)).any()
            ):
                yield "gets some powers of -0 wrong"
        case "Mul" if [len(_sizes(each)) for each in operands] == [5, 1]:
            yield "dies on five axes times a vector"
        case "Mul" if len(_sizes(results[0])) > 4 and any(map(_is_product, operands)):
            yield "dies on scaling a product with five axes"
        case "Where" if len(_sizes(results[0])) > 4 and len({*map(_sizes, operands)}) > 1:
            yield "broadcasts five axes wrongly here"
        case "Gather" if len(_sizes(results[0])) > 4:
            yield "fails when it runs a Gather with five axes"
        case "RMSNormalization" | "SimplifiedLayerNormalization" if (
            max(_sizes(first)[:-2], default=1) > 1
        ):
            yield "skips rows of a stack of matrices"
        case "GroupNormalization" if len(_sizes(first)) != 4:
            yield "gets it wrong on anything but pictures"
        case "LayerNormalization" | "ReduceMean" if len(_sizes(first)) > 4:
            yield "dies on a norm with five axes"
        case "Exp" if not _is_quantized(node) and not _is_bounded_below(first):
            yield "gives huge results for inputs below -88"
        case "GatherElements" | "GatherND" | "OneHot" | "ScatterElements" | "ScatterND":
            if not _is_never_negative(operands[node.op_type != "OneHot"]):
                yield "gets negative indices wrong"


def _sizes(value: ir.Value) -> tuple[int, ...]:
    return value.shape.numpy() if value.shape else ()


def _stored(value: ir.Value) -> np.ndarray | None:
    return None if value.const_value is None else value.const_value.numpy()


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _needs_all_bits(value: ir.Value) -> bool:
    """Whether an int64 is a result, or is brought back to a small range. An index is small anyway."""
    pending, seen = [value], {value}
    for each in pending:  # which grows
        if each.is_graph_output() or any(n.op_type in ("Div", "Mod") for n in each.consumers()):
            return True
        later = {v for node in each.consumers() for v in node.outputs if v.dtype == each.dtype}
        pending += later - seen
        seen |= later
    return False


def _is_bounded_below(value: ir.Value) -> bool:
    giver = value.producer()
    bounds = giver.inputs[1:2] if giver and giver.op_type in ("Clip", "Max") else ()
    stored = [_stored(bound) for bound in bounds if bound]
    return any(each is not None and each.min() >= LEAST_EXPONENT for each in stored)


def _is_never_negative(indices: ir.Value) -> bool:
    if (stored := _stored(indices)) is not None:
        return not (stored < 0).any()
    if (node := indices.producer()) is None:
        return False
    if node.op_type in _KEEP_VALUES and (source := node.inputs[0]):
        return _is_never_negative(source)
    return node.op_type in ("Abs", "ArgMax", "ArgMin") or (
        node.op_type == "TopK" and indices.index() == 1
    )


def _has_several_scales(node: ir.Node) -> bool:
    return any(size > 1 for scale in node.inputs[1:2] if scale for size in _sizes(scale))


def _readers(node: ir.Node) -> list[ir.Node]:
    return [use.node for value in node.outputs for use in value.uses()]


def _is_quantized(node: ir.Node) -> bool:
    givers = [
        value.producer()
        for value in node.inputs
        if value and _is_float(value) and value.const_value is None
    ]
    given = all(giver and giver.op_type == "DequantizeLinear" for giver in givers)
    return given and {each.op_type for each in _readers(node)} == {"QuantizeLinear"}


def _fills(operands: Values) -> bool:
    """Whether a Pad's value may be other than zero."""
    return any((value := _stored(each)) is None or value.any() for each in operands[2:3])


def _is_product(value: ir.Value) -> bool:
    return (giver := value.producer()) is not None and giver.op_type == "MatMul"


def _changes_scale(node: ir.Node) -> bool:
    """Whether it is quantised, with another scale or zero point after it than before."""
    source = node.inputs[0].producer() if node.inputs[0] else None
    if not (source and _is_quantized(node)):
        return False
    grids = {
        repr([_stored(value) for value in each.inputs[1:] if value])
        for each in (source, *_readers(node))
    }
    return len(grids) > 1


def _stands_between_floats(quantize: ir.Node) -> bool:
    """Whether no quantised op gave its input, and it is dequantised again for one that is not either."""
    source = quantize.inputs[0].producer() if quantize.inputs[0] else None
    ends = [node for node in _readers(quantize) if node.op_type == "DequantizeLinear"]
    return not (source and _is_quantized(source)) and any(
        end.outputs[0].is_graph_output() or not all(map(_is_quantized, _readers(end)))
        for end in ends
    )


def _is_shape_arithmetic(node: ir.Node, depth: int = 6) -> bool:
    givers = [value.producer() for value in node.inputs if value and value.const_value is None]
    return node.op_type == "Shape" or (
        depth > 0
        and bool(givers)
        and all(each and _is_shape_arithmetic(each, depth - 1) for each in givers)
    )
