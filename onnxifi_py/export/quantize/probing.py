"""Ask a backend about float nodes as they would be once quantised."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import onnx_ir as ir

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.export.quantize.codes import (
    PRODUCTS,
    Range,
    Scheme,
    WeightForm,
    data_of,
    with_codes,
)
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.partition.pipeline import search
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.steering import Steering
from onnxifi_py.regions.engines import subgraph_of
from onnxifi_py.rewrite.dequantizers import with_own_dequantizers
from onnxifi_py.rewrite.rule import Rewrite

_ANY_RANGE = -3.0, 5.0
_MOST_PROBES = 6  # ops


def refusals(model: Model, backend: Handle) -> dict[str, Refusal]:
    """Why each node of a quantised model, as it stands, would stay behind."""
    job = Job(with_own_dequantizers(model), [backend], Steering(switched_off={"fuse"}), [], False)
    left = search(job).planner.draft.refusals
    return {node.name: why for node, (why,) in left.items() if why.code is not Code.BOUNDS}


def _refused(subgraph: Subgraph, backend: Handle, bits: int, scheme: Scheme) -> dict[str, Refusal]:
    model = subgraph.index
    every = {node.name: bits for node in model.graph.live if not node.bodies}
    ranges = defaultdict[str, Range](lambda: _ANY_RANGE)
    quantized = with_codes(model, every, ranges, scheme)
    quantized = replace(quantized, types={**quantized.types, **model.types})
    return {name: why for name, why in refusals(quantized, backend).items() if name in model.nodes}


def scheme_for(model: Model, backend: Handle, bits: int) -> Scheme | None:
    """The codes with which it takes the most of a few of the model's nodes. None if it takes none."""
    listed, probes = backend.supported_ops(), dict[str, Node]()
    products = [n for n in model.graph.live if n.op in PRODUCTS and n.reads[-1] in model.constants]
    for node in (*products, *model.graph.live):
        if node.op in listed and data_of(model, node) and node.op != "BatchNormalization":
            probes.setdefault(node.op, node)
    best, most = None, 0
    for is_signed in (False, True):
        weights, taken = dict[str, WeightForm](), 0
        for op, node in [*probes.items()][:_MOST_PROBES]:
            subgraph = subgraph_of(model, [node], outputs=node.writes)
            for form in get_args(WeightForm) if op in PRODUCTS else [None]:
                trial = {op: form} if form else {}
                if not _refused(subgraph, backend, bits, Scheme(is_signed, trial)):
                    weights, taken = weights | trial, taken + 1
                    break
        if taken > most:
            best, most = Scheme(is_signed, weights), taken
        if taken == min(len(probes), _MOST_PROBES):
            break
    return best


class AsIntegers(Backend):
    """Takes the float nodes that another backend would take as quantised units.

    Cutting for it rewrites a float model until the regions of the quantised one would close.
    """

    shapes = "open"

    def __init__(self, backend: Handle, bits: int, scheme: Scheme) -> None:
        self._backend, self._bits, self._scheme = backend, bits, scheme
        self.name, self.takes_idle_regions = backend.name, backend.takes_idle_regions

    def supported_ops(self) -> Collection[str]:
        """A rounding can do the work of a Relu or Clip, and leaves no NaN to look for.

        A variance does not bear rounding, so BatchNormalization must be folded.
        """
        return (self._backend.supported_ops() | {"Clip", "Relu"}) - {
            "BatchNormalization",
            "IsInf",
            "IsNaN",
        }

    def why_unsupported(self, node: ir.Node) -> str | None:
        if any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values()):
            return Refusal("what is inside a body is not quantised", "limit")
        return None

    def why_not_region(self, subgraph: Subgraph) -> Mapping[str, str]:
        return _refused(subgraph, self._backend, self._bits, self._scheme)

    def rewrites(self) -> Sequence[Rewrite]:
        return self._backend.rewrites()

    def compile(self, subgraph: Subgraph) -> Compiled:
        raise NotImplementedError("it only answers questions")


def has_codes(model: Model) -> bool:
    """Whether any of its activations are quantised already."""
    return any(node.op in QUANTIZE | DEQUANTIZE for node in model.graph.live)
