"""Where an inferred shape may not be the one that a run has.

A backend that is told a wrong shape only fails. A rewrite or a fold would build it into the model.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from onnxifi_py.model.dataflow import reach
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.types import UNKNOWN, dims

_RESIZES = ("Resize", "Upsample")
_WINDOWS = ("AveragePool", "ConvTranspose", "LpPool", "MaxPool")


def doubtful(model: Model, folded: Mapping[str, onnx.TensorProto] = {}) -> set[Node]:
    """The nodes that give such a shape, and all that follow them. `folded` adds to its constants."""
    givers = (
        model.producer[n] for n in model.only_declared & model.producer.keys() if _sizes(model, n)
    )
    roots = {node for node in givers if "::" not in node.op}  # for others, the file is all we have
    roots.update(n for n in model.nodes.values() if n.op in _WINDOWS and _is_disputed(model, n))
    roots.update(
        n for n in model.nodes.values() if n.op in _RESIZES and _is_rounded(model, n, folded)
    )
    if not roots:
        return set()
    found = reach(model.graph.nodes, roots=lambda n: not roots.isdisjoint(n.walk()), forward=True)
    return {inner for node in found for inner in node.walk()}


def _sizes(model: Model, name: str) -> dict[int, int]:
    shape = dims(model.types.get(name, UNKNOWN)) or ()
    return {axis: size for axis, size in enumerate(shape) if isinstance(size, int)}


def _is_disputed(model: Model, node: Node) -> bool:
    """onnx counts a window that starts beyond the input, and pads a ConvTranspose in its own way."""
    settings = attributes(node.proto)
    is_same = settings.get("auto_pad", b"").startswith(b"SAME")
    if node.op == "ConvTranspose" or is_same:
        return is_same and (node.op == "ConvTranspose" or bool(settings.get("ceil_mode")))
    before, after = _sizes(model, node.reads[0]), _sizes(model, node.writes[0])
    strides, pads = (dict(enumerate(settings.get(name, ()), 2)) for name in ("strides", "pads"))
    return bool(settings.get("ceil_mode")) and any(
        (after[axis] - 1) * strides.get(axis, 1) >= before[axis] + pads.get(axis, 0)
        for axis in before.keys() & after.keys() - {0, 1}
    )


def _is_rounded(model: Model, node: Node, folded: Mapping[str, onnx.TensorProto]) -> bool:
    """Sizes times scales are doubles to onnx, and float32 to onnxruntime: 10 * 0.7 is 6, or 7."""
    settings, last = attributes(node.proto), node.proto.input[-1]
    given = folded.get(last) or model.small_constant(last)
    scales = onnx.numpy_helper.to_array(given) if given else np.array(settings.get("scales", []))
    before, after = _sizes(model, node.reads[0]), _sizes(model, node.writes[0])
    rank = len(dims(model.types.get(node.reads[0], UNKNOWN)) or ()) or 1
    axes = (axis % rank for axis in settings.get("axes", range(len(scales))))
    return scales.dtype.kind == "f" and any(
        int(np.float32(before[axis]) * np.float32(scale)) != after[axis]
        for axis, scale in zip(axes, scales, strict=False)
        if axis in before.keys() & after.keys()
    )
