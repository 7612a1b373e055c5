"""The range that each value's codes must cover."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from onnxifi_py.backend.discovery import FALLBACK, backend_class
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.export.quantize.codes import SELECTS, Range, data_of, is_float
from onnxifi_py.export.quantize.masks import Masks
from onnxifi_py.model.costs import Costs, is_product
from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.inference import port
from onnxifi_py.model.protos import refill
from onnxifi_py.model.subgraph import fold
from onnxifi_py.model.write import write_model
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.runtime.feeds import Feed

Ranges = dict[str, Range]
_FEW = 64  # values, whose common sign may be chance
_LARGEST = 1e12  # beyond which a value is a marker, which no scale could share with the others
_WHOLE = onnx.TensorProto.INT32, onnx.TensorProto.INT64
# Beyond these inputs the results no longer change, by more than 16 bits would show.
_SATURATION = {
    "Erf": (-3.3, 3.3),
    "Gelu": (-4.8, math.inf),
    "HardSwish": (-3, math.inf),
    "Relu": (0, math.inf),
    "Sigmoid": (-12, 12),
    "Tanh": (-6.5, 6.5),
}


def calibrated(model: Model, batches: Iterable[Sequence[Feed]]) -> list[Ranges]:
    """The least and the largest of each float, after each batch of samples, by onnxruntime's calibrator."""
    announce("Calibrating")
    inner = {name for node in model.graph.live for name in node.writes} - {*model.graph.outputs}

    def declare(proto: onnx.ModelProto) -> None:
        refill(proto.graph.value_info, (port(model.types, name) for name in sorted(inner)))

    declared, fallback = edited(model, {}, declare), backend_class(FALLBACK)
    with tempfile.TemporaryDirectory() as folder:
        write_model(declared.proto, declared.weights, path := Path(folder, "model.onnx"), ())
        try:
            found: list[Ranges] = fallback.ranges(path, batches)  # type: ignore[attr-defined]
        except Exception as error:
            raise OnnxifiError(f"The model cannot be calibrated: {gist(error)}") from error
    return [{n: span for n, span in each.items() if n not in model.constants} for each in found]


def needed(model: Model, seen: Mapping[str, Range], samples: int, bits: int) -> Ranges:
    """The ranges that were `seen` in so many samples, with room for others.

    Less the values that make no difference to what reads them.
    """
    costs, narrow = Costs.of(model), _multiplied_as_bytes(model)
    seen = {
        name: _with_room(
            span, samples * math.prod(costs.shape(name)), bits > 8 and name not in narrow
        )
        for name, span in seen.items()
    }
    ranges = dict(seen)
    for name, (low, high) in seen.items():
        if (reader := model.graph.only_reader(name)) and reader.op in _SATURATION:
            least, most = _SATURATION[reader.op]
            ranges[name] = max(low, least), min(high, most)
    return ranges | Masks(model, seen).ranges(margin=bits * math.log(2) + 2)


def _with_room(span: Range, values: int, has_spare_bits: bool) -> Range:
    """The fewer values a range comes from, the further the next may lie beyond it."""
    low, high = span
    if not (math.isfinite(high - low) and (low % 1 or high % 1)):  # whole ends are limits
        return span
    room = (high - low) * (4 / (values or 1) ** 0.75 + 0.25 * has_spare_bits)
    may_cross = values < _FEW
    return low - room * (low < 0 or (low > 0 and may_cross)), high + room * (
        high > 0 or (high < 0 and may_cross)
    )


def _multiplied_as_bytes(model: Model) -> set[str]:
    """The second factor of a product of activations, which NPUs round to 8 bits, and what it is moved from."""
    found: set[str] = set()
    for node in reversed(model.graph.live):
        if node.op == "MatMul":
            found.add(node.proto.input[1])
        elif node.op in SELECTS and not found.isdisjoint(node.writes):
            found.add(node.proto.input[0])
    return found


def beyond_codes(
    model: Model, nodes: Iterable[Node], ranges: Mapping[str, Range]
) -> dict[str, str]:
    """The nodes that touch a value which no scale suits, with the reason."""

    def is_wild(name: str) -> bool:
        if name in model.constants and name not in ranges:
            return not abs(fold(model, [name], evaluate)[0]).max(initial=0) < _LARGEST
        return not all(abs(end) < _LARGEST for end in ranges.get(name, (math.nan,)))

    found = dict.fromkeys((node.name for node in _exact(model)), "its result must be exact")
    for node in nodes:
        if node.op == "Pow" and node.reads[-1] in model.constants:
            exponents = fold(model, node.reads[-1:], evaluate)[0]
            if exponents.size > 1 and (exponents % 1).any():
                found[node.name] = "its exponents must be exact"
        floats = [*data_of(model, node).values(), *(n for n in node.writes if is_float(model, n))]
        if name := next(filter(is_wild, floats), None):
            found[node.name] = f"{name!r} is huge, infinite or NaN, so it has no scale"
    return found


def _exact(model: Model) -> set[Node]:
    """The nodes that turn floats into sizes or indices, or look for NaN, and those since a product."""
    found, wanted = set[Node](), set[str]()
    for node in reversed(model.graph.live):
        is_whole = node.op == "Cast" and model.element_type(node.writes[0]) in _WHOLE
        if node.op in ("IsInf", "IsNaN"):
            found.update(model.graph.readers[node.reads[0]])
        if is_whole or node.op in ("IsInf", "IsNaN", "Range") or not wanted.isdisjoint(node.writes):
            if not is_product(node):
                found.add(node)
                wanted.update(name for name in node.reads if is_float(model, name))
        elif node.op == "Resize":
            wanted.update(name for name in node.reads[1:] if is_float(model, name))
    return found
