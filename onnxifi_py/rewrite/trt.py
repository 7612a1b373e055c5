"""TransformerEngine's and ModelOpt's `trt` ops, in standard ONNX.

They hold E4M3FN codes in uint8. Where those pass straight from a quantizer to dequantizers, the
pair becomes QuantizeLinear and DequantizeLinear. Elsewhere the codes must stay uint8, so they are
computed with arithmetic and read with a table.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

from onnxifi_py import fp8
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.protos import Names, all_graphs, attributes, refill
from onnxifi_py.model.sizes import Shape, shape_text
from onnxifi_py.model.types import UNKNOWN, dims
from onnxifi_py.rewrite.nvfp4 import FP4_OPSET, with_int8_codes, with_standard_dequantizers

QUANTIZE, DEQUANTIZE = "trt::TRT_FP8QuantizeLinear", "trt::TRT_FP8DequantizeLinear"
_FP4 = "trt::TRT_FP4DynamicQuantize"
_FLOAT, _INT, _BYTE = TensorProto.FLOAT, TensorProto.INT32, TensorProto.UINT8
_E4M3FN, _LARGEST, _BLOCK = TensorProto.FLOAT8E4M3FN, 448.0, 32
_FLOATS = (_FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_OPSET = 21  # the first whose QuantizeLinear gives FP8 without a zero point


def lower_trt(model: Model, claimed: Collection[str] = (), *, allow_unknown: bool = False) -> Model:
    """Replace the `trt` nodes whose op is not claimed. The rest get a definition, as a function.

    With `allow_unknown`, other ops of that domain are left for a custom-op library.
    """
    if all(node.proto.domain != "trt" for node in model.nodes.values()):
        return model
    rounded = {node.name for node in model.nodes.values() if node.op == _FP4}
    model = _lowered(with_standard_dequantizers(model, claimed), claimed, allow_unknown)
    return model if _FP4 in claimed else with_int8_codes(model, rounded)


def _lowered(model: Model, claimed: Collection[str], allow_unknown: bool) -> Model:
    nodes = [node for node in model.nodes.values() if node.proto.domain == "trt"]
    for node in nodes:
        if node.op in _SPELT_OUT:
            _check(model, node)
        elif node.op not in claimed and not allow_unknown:
            raise OnnxifiError(
                f"Node {node.name!r} is {node.op}, which no backend claims and which has no known "
                f"definition.{suggest(node.op, _SPELT_OUT)}"
            )
    if not any(node.op in _SPELT_OUT for node in nodes):
        return model
    model = edited(
        model, {}, lambda p: refill(p.functions, (f for f in p.functions if f.domain != "trt"))
    )
    holds_fp8 = any(
        model.element_type(n) == _E4M3FN for node in nodes for n in (*node.reads, *node.writes)
    )
    oldest = FP4_OPSET if any(node.op == _FP4 for node in nodes) else 19 if holds_fp8 else 13
    if any(node.op in _SPELT_OUT.keys() - claimed for node in nodes) or model.opsets[""] < oldest:
        model = at_opset(model, max(_OPSET, oldest, model.opsets[""]))
    names = fresh_names(model)
    paired = set() if {QUANTIZE, DEQUANTIZE} & set(claimed) else _paired(model)
    functions: dict[bytes, onnx.FunctionProto] = {}
    replacements = {}
    for node in (node for node in model.nodes.values() if node.op in _SPELT_OUT):
        if node.op in claimed:
            replacements[node] = [_call(model, node, functions)]
            continue
        tape = Tape(names, node.name)
        write = _standard if node in paired else _SPELT_OUT[node.op]
        write(tape, model, node, [*node.proto.input], [*node.proto.output])
        tape.nodes[-1].name = node.name
        replacements[node] = tape.nodes
    retyped = {name for node in paired for name in node.writes}

    def finish(proto: onnx.ModelProto) -> None:
        proto.functions.extend(functions.values())
        proto.ir_version = max(proto.ir_version, 11 if oldest == FP4_OPSET else 10)
        for graph in all_graphs(proto.graph):
            refill(graph.value_info, (v for v in graph.value_info if v.name not in retyped))
        if all(node.op in _SPELT_OUT.keys() - claimed for node in nodes):
            refill(proto.opset_import, (o for o in proto.opset_import if o.domain != "trt"))

    return edited(model, replacements, finish)


def _shape(model: Model, name: str) -> Shape | None:
    return dims(model.types.get(name, UNKNOWN))


def _check(model: Model, node: Node) -> None:
    inputs, outputs = (1, 2) if _SPELT_OUT[node.op] is _mx_quantize else (2, 1)
    outputs += node.op == _FP4
    label = f"Node {node.name!r} ({node.op})"
    if (len(node.proto.input), len(node.writes)) != (inputs, outputs) or "" in node.proto.input:
        raise OnnxifiError(f"{label} must have {inputs} inputs and {outputs} outputs.")
    data, *rest = (_shape(model, name) for name in node.proto.input)
    codes = (0, _BYTE, _E4M3FN) if "MXFP8" in node.op else (0, _BYTE)
    if "Dequantize" in node.op and model.element_type(node.proto.input[0]) not in codes:
        raise OnnxifiError(f"{label} reads codes that are not uint8.")
    if node.op == _FP4:
        has_one_scale = all(size == 1 for size in rest.pop() or ())
        if not has_one_scale or attributes(node.proto).get("scale_type", _E4M3FN) != _E4M3FN:
            raise OnnxifiError(f"{label} needs one global scale, and block scales of E4M3FN.")
    elif "MXFP8" not in node.op:
        _axis(model, node)
        return
    axis, block, result = _mx_settings(node)
    if result not in (_FLOATS if "Dequantize" in node.op else codes):
        raise OnnxifiError(
            f"{label} cannot give the element type {result} that output_dtype names."
        )
    if not isinstance(block, int) or block < 1:
        raise OnnxifiError(f"{label} has a block_size of {block!r}. It must be positive.")
    if not isinstance(axis, int) or (axis != -1 and not (data and -len(data) <= axis < len(data))):
        raise OnnxifiError(f"{label} has axis {axis!r}, for data of {shape_text(data)}.")
    if data and isinstance(length := data[axis], int):
        if length % block:
            which = "a last axis" if axis == -1 else f"an axis {axis}"
            raise OnnxifiError(f"{label} needs {which} that is a multiple of {block}.")
        scales = rest[0] if rest else None
        if scales and (
            len(scales) != len(data)
            or (isinstance(scales[axis], int) and scales[axis] != length // block)
        ):
            problem = (
                f"has scales of shape {shape_text(scales)} for data of shape {shape_text(data)}"
            )
            raise OnnxifiError(f"{label} {problem}. It needs one for each {block} values.")


def _mx_settings(node: Node) -> tuple[int, int, int]:
    """The axis that the blocks lie along, their size, and the element type of the first result."""
    given = attributes(node.proto)
    usual = _FLOAT if "Dequantize" in node.op else _BYTE
    block = given.get("block_size", 16 if node.op == _FP4 else _BLOCK)
    return given.get("axis", -1), block, given.get("output_dtype", usual)


def _blocks_last(tape: Tape, model: Model, node: Node, value: str) -> str:
    """Swap the axis of the blocks with the last one, or back."""
    axis, order = _mx_settings(node)[0], [*range(len(_shape(model, node.proto.input[0]) or ()))]
    if axis in (-1, len(order) - 1):
        return value
    order[axis], order[-1] = order[-1], order[axis]
    return tape("Transpose", value, perm=order)


def _axis(model: Model, node: Node) -> int | None:
    """The axis that the scale runs along, or None for a single scale. The first that fits wins."""
    data, scale = (_shape(model, name) for name in node.proto.input)
    long = [axis for axis, size in enumerate(scale or ()) if size != 1]
    if scale is None or not long:
        return None
    if data is not None and len(long) == 1 and len(scale) <= len(data):
        given = attributes(node.proto).get("axis")
        candidates = range(len(data)) if given is None else [given % len(data)]
        for axis in candidates if len(scale) == 1 else [long[0] + len(data) - len(scale)]:
            if data[axis] == scale[long[0]] or not isinstance(scale[long[0]], int):
                return axis
    raise OnnxifiError(
        f"Node {node.name!r} ({node.op}) has a scale of shape {shape_text(scale)} for data of shape "
        f"{shape_text(data)}. It needs one number, or one for each channel."
    )


def _paired(model: Model) -> set[Node]:
    paired = set()
    for node in (node for node in model.nodes.values() if node.op == QUANTIZE):
        readers = node.graph.readers.get(node.writes[0], [])
        if node.writes[0] not in node.graph.outputs and all(r.op == DEQUANTIZE for r in readers):
            paired |= {node, *readers}
    return paired


def _standard(tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]) -> None:
    (data, scale), axis = inputs, _axis(model, node)
    shape = [] if axis is None else [-1]
    if len(_shape(model, scale) or ()) != len(shape):
        scale = tape("Reshape", scale, np.array(shape, np.int64))
    if node.op == DEQUANTIZE:
        tape("DequantizeLinear", data, scale, gives=results[0], axis=axis)
        return
    if len(set(map(model.element_type, inputs))) > 1:
        data, scale = (tape("Cast", name, to=_FLOAT) for name in (data, scale))
    tape("QuantizeLinear", data, scale, gives=results[0], axis=axis, output_dtype=_E4M3FN)


def _call(model: Model, node: Node, functions: dict[bytes, onnx.FunctionProto]) -> onnx.NodeProto:
    """The node as a call to a function that defines it, so that the fallback can run it too."""
    tape = Tape(Names(), "step")
    inputs, results = (
        ["data", "scale"][: len(node.proto.input)],
        ["result", "scales"][: len(node.writes)],
    )
    _SPELT_OUT[node.op](tape, model, node, inputs, results)
    opsets = [onnx.helper.make_opsetid("", model.opsets[""])]
    function = onnx.helper.make_function(
        "trt", node.proto.op_type, inputs, results, tape.nodes, opsets
    )
    function.attribute.extend(attributes(node.proto))
    namesakes = sum(other.name == function.name for other in functions.values())
    key = function.SerializeToString()
    function.overload = str(namesakes or "")
    call = onnx.NodeProto.FromString(node.proto.SerializeToString())
    call.overload = functions.setdefault(key, function).overload
    return call


def _broadcast_scale(tape: Tape, model: Model, node: Node, scale: str) -> str:
    axis, rank = _axis(model, node), len(_shape(model, node.proto.input[0]) or ())
    shape = [] if axis is None else [-1] + [1] * (rank - axis - 1)
    return tape("Cast", tape("Reshape", scale, np.array(shape, np.int64)), to=_FLOAT)


def _powers(first: int, count: int, step: int = 1) -> np.ndarray:
    return np.ldexp(np.float32(1), first + step * np.arange(count))


def _log2(tape: Tape, value: str, lowest: float, highest: float) -> str:
    """Only approximate. NaN gives `lowest`."""
    inside = tape("Where", tape("Greater", value, lowest), tape("Min", value, highest), lowest)
    return tape("Mul", tape("Log", inside), 1 / math.log(2))


def _encode(tape: Tape, x: str) -> str:
    """The codes of float32 values, as floats.

    The exponent may be off by one next to a power of two, where both choices give the same code.
    """
    size = tape("Min", tape("Abs", x), _LARGEST)
    exponent = tape(
        "Max", tape("Floor", tape("Add", _log2(tape, size, 2.0**-6, _LARGEST), 6.0)), 0.0
    )
    per_step = tape("Gather", _powers(9, 15, -1), tape("Cast", exponent, to=_INT))
    code = tape("Add", tape("Round", tape("Mul", size, per_step)), tape("Mul", exponent, 8.0))
    negative = tape("Less", tape("Add", x, tape("Reciprocal", x)), 0.0)  # true for -0 too
    return tape(
        "Where", tape("IsNaN", x), 127.0, tape("Where", negative, tape("Add", code, 128.0), code)
    )


def _decode(tape: Tape, codes: str) -> str:
    values = fp8.decode(np.arange(256, dtype=np.uint8).view(fp8.TYPES[_E4M3FN]))
    return tape("Gather", values, tape("Cast", codes, to=_INT))


def _quantize(tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]) -> None:
    scale = _broadcast_scale(tape, model, node, inputs[1])
    scaled = tape("Div", tape("Cast", inputs[0], to=_FLOAT), scale)
    tape("Cast", _encode(tape, scaled), to=_BYTE, gives=results[0])


def _dequantize(
    tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]
) -> None:
    values = tape("Mul", _decode(tape, inputs[0]), _broadcast_scale(tape, model, node, inputs[1]))
    tape("Cast", values, to=model.element_type(node.proto.input[1]) or _FLOAT, gives=results[0])


def _mx_quantize(
    tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]
) -> None:
    _, block, result = _mx_settings(node)
    turned = partial(_blocks_last, tape, model, node)
    data = turned(tape("Cast", inputs[0], to=_FLOAT))
    shape, blocks = tape("Shape", data), tape("Reshape", data, [-1, block])
    sizes = tape("Abs", blocks)
    newer = model.opsets[""] >= 18
    largest = tape("ReduceMax", sizes, [1]) if newer else tape("ReduceMax", sizes, axes=[1])
    needed = tape("Div", largest, _LARGEST)
    nearest = tape("Round", tape("Add", _log2(tape, needed, 2.0**-126, 2.0**126), 127.0))
    nearest = tape("Cast", tape("Where", tape("Greater", needed, 2.0**-126), nearest, 0.0), to=_INT)
    short = tape("Greater", needed, tape("Gather", _powers(-127, 255), nearest))
    exponent = tape("Add", nearest, tape("Cast", short, to=_INT))
    scaled = tape("Mul", blocks, tape("Gather", _powers(127, 255, -1), exponent))
    per_row = tape("Concat", tape("Slice", shape, [0], [-1]), [-1], axis=0)
    tape("Cast", turned(tape("Reshape", exponent, per_row)), to=_BYTE, gives=results[1])
    codes = _encode(tape, scaled) if result == _BYTE else scaled
    tape("Cast", turned(tape("Reshape", codes, shape)), to=result, gives=results[0])


def _mx_dequantize(
    tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]
) -> None:
    powers = np.append(_powers(-127, 255), np.float32("nan"))
    _, block, result = _mx_settings(node)
    turned = partial(_blocks_last, tape, model, node)
    exponents = tape("Reshape", turned(inputs[1]), [-1, 1])
    scales = tape("Gather", powers, tape("Cast", exponents, to=_INT))
    if model.element_type(node.proto.input[0]) == _E4M3FN:
        values = turned(tape("Cast", inputs[0], to=_FLOAT))
    else:
        values = turned(_decode(tape, inputs[0]))
    blocks = tape("Mul", tape("Reshape", values, [-1, block]), scales)
    tape(
        "Cast", turned(tape("Reshape", blocks, tape("Shape", values))), to=result, gives=results[0]
    )


def _fp4_quantize(
    tape: Tape, model: Model, node: Node, inputs: list[str], results: list[str]
) -> None:
    """A block's scale is rounded first, and its values are divided by what that gives back."""
    turned = partial(_blocks_last, tape, model, node)
    data = turned(tape("Cast", inputs[0], to=_FLOAT))
    overall = tape("Reshape", tape("Cast", inputs[1], to=_FLOAT), np.array([], np.int64))
    shape, blocks = tape("Shape", data), tape("Reshape", data, [-1, _mx_settings(node)[1]])
    needed = tape("Div", tape("ReduceMax", tape("Abs", blocks), [1]), tape("Mul", overall, 6.0))
    rounded = tape("Cast", tape("Cast", needed, to=_E4M3FN), to=_FLOAT)
    per_row = tape("Concat", tape("Slice", shape, [0], [-1]), [-1], axis=0)
    tape("Cast", turned(tape("Reshape", rounded, per_row)), to=_E4M3FN, gives=results[1])
    scale = tape("Mul", rounded, overall)
    scaled = tape("Div", blocks, tape("Where", tape("Greater", scale, 0.0), scale, 1.0))
    size = tape("Abs", scaled := tape("Clip", scaled, -6.0, 6.0))
    step = tape(
        "Where", tape("Less", size, 2.0), 0.5, tape("Where", tape("Less", size, 4.0), 1.0, 2.0)
    )
    values = tape("Mul", tape("Round", tape("Div", scaled, step)), step)
    tape(
        "Cast", turned(tape("Reshape", values, shape)), to=TensorProto.FLOAT4E2M1, gives=results[0]
    )


_SPELT_OUT: dict[str, Callable[[Tape, Model, Node, list[str], list[str]], None]] = {
    _FP4: _fp4_quantize,
    QUANTIZE: _quantize,
    DEQUANTIZE: _dequantize,
    "trt::TRT_MXFP8DynamicQuantize": _mx_quantize,
    "trt::TRT_MXFP8QuantizeLinear": _mx_quantize,
    "trt::TRT_MXFP8DequantizeLinear": _mx_dequantize,
}
