"""A float model to int8 or int16 units, such that one backend's regions close."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.export.compile import repaired
from onnxifi_py.export.quantize.codes import Range, Scheme, is_float, with_codes
from onnxifi_py.export.quantize.probing import AsIntegers, has_codes, scheme_for
from onnxifi_py.export.quantize.ranges import beyond_codes, calibrated, needed
from onnxifi_py.export.quantize.result import Placement, Quantized, weight_bytes
from onnxifi_py.export.quantize.sensitivity import FLOAT, Widths, widened
from onnxifi_py.measure.reference import Reference, largest, seeded
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.opset import at_opset
from onnxifi_py.partition.fusing import FUSED, fused, spellings
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import Partition, partition
from onnxifi_py.progress import announce
from onnxifi_py.regions.partitioned import PartitionedModel
from onnxifi_py.rewrite.dequantizers import with_own_dequantizers
from onnxifi_py.runtime.checks.difference import Difference, least_tolerance, worst
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

_MOST_TRIES = 5  # on more samples, without what the backend is inexact on, or with a tighter aim
_MOST_BISECTED = 4  # samples


def to_integers(job: Job, samples: Sequence[Feed], bits: int, tolerance: float | None) -> Quantized:
    """Rewrite, calibrate, quantise what the job's one backend then takes, and measure that on it."""
    (backend,) = job.backends
    for name, array in (item for feed in samples for item in feed.items()):
        if np.asarray(array).dtype.kind == "f" and np.isnan(array).any():
            raise OnnxifiError(f"A sample has NaN in {name!r}, so no scale can be set from it.")
    model = _prepared(job, opset=21 if bits == 16 or tolerance is not None else 13)
    announce(f"Asking {backend.name} about codes")
    scheme = scheme_for(model, backend, bits) or Scheme()
    as_integers = Handle(AsIntegers(backend, bits, scheme))
    floats = partition(replace(job, model=model, backends=[as_integers]))
    if not floats.regions:
        raise OnnxifiError(_why_nothing(floats, bits))
    quantizer = _Quantizer(job, floats, samples, bits, scheme)
    if not quantizer.widths:
        causes = (f"Of {name!r}, {why}" for name, why in quantizer.unsuited.items())
        cause = next(causes, "Its main graph has no float32 arithmetic that the backend takes")
        raise OnnxifiError(f"Nothing of the model can be quantised. {cause}.")
    widest = 16 if bits == 16 or (tolerance is not None and scheme_for(model, backend, 16)) else 8
    if widest > bits and tolerance is not None:
        raised = dict.fromkeys(quantizer.widths, widest)
        if quantizer.error(raised, on_all=True) > tolerance:  # its ranges are made for 8 bits
            return to_integers(job, samples, widest, tolerance)
    aim = floor = tolerance  # the simulated errors at which parts get more bits, and stay in float
    for _ in range(_MOST_TRIES):
        widths = quantizer.within(aim, floor, widest)
        widths, part, differences = quantizer.measured(widths)
        if tolerance is None or aim is None or (error := largest(differences)) <= tolerance:
            break
        if not quantizer.judges_all and quantizer.error(widths, on_all=True) > tolerance:
            quantizer.judges_all = True
            continue
        is_widest = min(widths.values()) >= widest
        is_backends = is_widest and quantizer.error(widths) <= tolerance
        if is_backends and quantizer.spare_inexact(part, tolerance):
            continue
        aim = min(aim, quantizer.error(widths)) * min(0.8, tolerance / error)
        floor = aim if is_widest else floor
    source = with_codes(floats.source, _quantized(widths), quantizer.ranges[-1], scheme)
    quantizers = [node for node in source.graph.nodes if node.op in QUANTIZE | DEQUANTIZE]
    placement = Placement(
        backend=backend.label,
        regions=len(part.regions),
        share=part.totals.share,
        rewrites=floats.rewrites,
        left=[each for each in part.fallback if each.op not in QUANTIZE | DEQUANTIZE],
        raised=[name for name, width in widths.items() if bits < width < FLOAT],
        in_float=[name for name, width in widths.items() if width == FLOAT],
        held_out=len(quantizer.tests) if len(samples) > 1 else 0,
        tolerance=tolerance,
    )
    reasons = {each.node: each.reason for each in floats.fallback} | quantizer.unsuited
    reasons |= (
        dict.fromkeys(placement.in_float, "it is too sensitive for the tolerance")
        | quantizer.refused
    )
    left = [replace(each, reason=reasons.get(each.node, each.reason)) for each in placement.left]
    return Quantized(
        source,
        f"int{bits}",
        sum(node.constant for node in quantizers),
        sum(node.op in QUANTIZE for node in quantizers),
        weight_bytes(job.model),
        weight_bytes(source),
        {name: least_tolerance(each) for name, each in differences.items()},
        replace(placement, left=left),
    )


def _prepared(job: Job, opset: int) -> Model:
    """With spelt-out ops fused, since each value inside one would be rounded."""
    if has_codes(job.model):
        raise OnnxifiError("The model is quantised already. Give the float model.")
    model, ops = (
        at_opset(job.model, max(opset, job.model.opsets[""])),
        job.backends[0].supported_ops(),
    )
    found = spellings(model, {kind for kind in FUSED if not ops.isdisjoint(FUSED[kind])})
    chosen = [each for each in found if all(map(job.steering.leaves_free, each.nodes))]
    return (
        fused(model, chosen, ops) if chosen and "fuse" not in job.steering.switched_off else model
    )


def _why_nothing(part: Partition, bits: int) -> str:
    problem = f"Backend {part.backends[0].name!r} takes none of the model as int{bits}"
    left = max(
        part.fallback, key=lambda each: part.costs.flops(part.source.nodes[each.node]), default=None
    )
    hint = " Fix the inputs' sizes with --shape." if left and left.code == "open-shape" else ""
    return (
        f"{problem}. Of {left.node!r} ({left.op}) it says: {left.reason}.{hint}"
        if left
        else f"{problem}."
    )


def _quantized(widths: Widths) -> Widths:
    return {name: width for name, width in widths.items() if width < FLOAT}


class _Quantizer:
    """Quantises one cut of a float model at any widths, and measures the error.

    Of several samples the last quarter is held out: errors are measured on those with ranges from
    the others. The result has the ranges of all.
    """

    def __init__(
        self, job: Job, floats: Partition, samples: Sequence[Feed], bits: int, scheme: Scheme
    ) -> None:
        self._job, self._model, self._scheme = job, floats.source, scheme
        model, held = floats.source, -(-len(samples) // 4)
        self.tests = samples[-held:]
        batches = [samples[:-held], self.tests] if len(samples) > 1 else [samples]
        self.ranges = [
            needed(model, seen, len(batches[0]), bits) for seen in calibrated(model, batches)
        ]
        members = (
            n
            for r in floats.regions
            if r.graph(model) is model.graph
            for n in model.named(r.members)
        )
        nodes = [n for n in members if any(is_float(model, v) for v in (*n.reads, *n.writes))]
        self.unsuited = beyond_codes(model, nodes, self.ranges[-1])
        self.refused: dict[str, str] = {}  # with their real scales or at their new width
        self.widths: Widths = {node.name: bits for node in nodes if node.name not in self.unsuited}
        self._references = [
            Reference(seeded(job.model), each, None) for each in (self.tests, samples)
        ]
        self.judges_all = False  # or else `error` has only the held-out samples, which is quicker
        self._error = cache(
            lambda widths, is_final: largest(self._simulated(dict(widths), is_final=is_final))
        )

    def _with(self, widths: Widths, ranges: Mapping[str, Range]) -> Model:
        return with_codes(self._model, _quantized(widths), ranges, self._scheme)

    def _simulated(self, widths: Widths, *, is_final: bool = False) -> dict[str, Difference]:
        """On the fallback: for the held-out samples, or the final model's for all."""
        with Session(seeded(self._with(widths, self.ranges[-is_final]))) as session:
            return self._references[is_final].differences_of(session)

    def error(self, widths: Widths, *, on_all: bool = False) -> float:
        """As simulated."""
        return max(
            self._error(tuple(widths.items()), each) for each in {False, on_all or self.judges_all}
        )

    def within(self, aim: float | None, floor: float | None, widest: int) -> Widths:
        """The narrowest widths for the aim. Parts stay in float only if the widest codes miss the floor."""
        if aim is None or floor is None:
            return self.widths
        kept = widened(
            {n: max(w, widest) for n, w in self.widths.items()}, FLOAT, self.error, floor
        )
        widths = {
            name: FLOAT if kept[name] == FLOAT else bits for name, bits in self.widths.items()
        }
        return widened(widths, widest, self.error, aim)

    def spare_inexact(self, part: Partition, tolerance: float) -> bool:
        """Keep in float the nodes that the backend computes far from the simulation. Whether any is."""
        moved = repaired(part, part.backends, self.tests[:_MOST_BISECTED], tolerance)[1]
        found = {
            e["node"]: f"the backend is off: {e['reason']}"
            for e in moved
            if e["node"] in self.widths
        }
        self.refused |= found
        self.widths = {**self.widths, **dict.fromkeys(found, FLOAT)}
        return bool(found)

    def measured(self, widths: Widths) -> tuple[Widths, Partition, dict[str, Difference]]:
        """Those widths less what the backend then refuses, the cut, and the largest errors."""
        job = replace(self._job, done=())
        while True:
            model = with_own_dequantizers(self._with(widths, self.ranges[-1]))
            part = partition(replace(job, model=model))
            left = {
                e.node: str(e.reason) for e in part.fallback if widths.get(e.node, FLOAT) < FLOAT
            }
            if not left:
                break
            self.refused |= left
            widths = {**widths, **dict.fromkeys(left, FLOAT)}
        announce("Measuring the error")
        runnable = PartitionedModel(
            seeded(part.source), part.regions, part.backends, strict=job.strict
        )
        with Session(runnable, cache=False, check="never") as session:
            found = [self._references[0].differences_of(session)]
        found += [self._simulated(widths), self._simulated(widths, is_final=True)]
        return widths, part, {name: worst(each[name] for each in found) for name in found[0]}
