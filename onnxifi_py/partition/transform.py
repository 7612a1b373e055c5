"""From a model and some backends to a Partition."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict, Unpack

import onnx

from onnxifi_py.backend.contract import Backend
from onnxifi_py.backend.discovery import Spec, load_backends
from onnxifi_py.collector import paused_collector
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.forking import delays_fork
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import op_name, resolve_op
from onnxifi_py.model.protos import all_nodes
from onnxifi_py.model.read import Source, read
from onnxifi_py.model.trt import lower_trt
from onnxifi_py.model.zero_points import without_fp8_zero_points
from onnxifi_py.partition.claims import is_denied, supported_ops
from onnxifi_py.partition.contrib import with_contrib_types
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.placement import Placer
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.steering import Bounds, Steering, steer
from onnxifi_py.partition.units import with_own_dequantizers
from onnxifi_py.rewrite.library import bundled
from onnxifi_py.rewrite.rule import Rewrite
from onnxifi_py.rewrite.shapes import Shapes, with_shapes

Words = str | Iterable[str] | None


class Options(TypedDict, total=False):
    deny: Words
    strict: bool
    shapes: Shapes | None
    rewrites: Iterable[Rewrite]
    no_rewrite: Words
    pin: Mapping[str, str] | None
    cut_at: Words
    start_at: Words
    stop_after: Words
    min_nodes: int | None
    min_flops: float | None
    max_nodes: int | None
    max_weight_bytes: float | None
    keep_regions: int | None


@delays_fork
@paused_collector()
def transform(
    graph: Source, backend: Spec | Iterable[Spec] = "openvino", **options: Unpack[Options]
) -> Partition:
    """Cut a model into the fewest regions that the backends can run.

    Wherever a node or tensor is named, a shell pattern will do. One that matches nothing is an error.

    Args:
        graph: A path, ModelProto, GraphProto or onnx_ir.Model. It is never changed.
        backend: A Backend or a spec, or a list of them in order of preference.
        deny: Op types that no backend may take.
        strict: Make a backend's failure an error, here and in a Session, instead of a warning.
        shapes: Fix the shapes of these inputs or inner tensors.
        rewrites: Your own, tried before the backends' and the bundled ones.
        no_rewrite: The names of rewrites to switch off, or "all".
        pin: For some nodes, the name of their backend, or "fallback".
        cut_at: Tensors that must lie between two pieces.
        start_at, stop_after: Ops, nodes or tensors. What comes before or after stays behind.
        min_nodes, min_flops: A smaller region stays behind.
        max_nodes, max_weight_bytes: A larger region is divided.
        keep_regions: Only so many regions, those with the most FLOPs, are offloaded.
    """
    return Partition(*prepared(graph, backend, **options))


def prepared(
    graph: Source,
    backend: Spec | Iterable[Spec],
    *,
    deny: Words = (),
    strict: bool = False,
    shapes: Shapes | None = None,
    rewrites: Iterable[Rewrite] = (),
    no_rewrite: Words = (),
    pin: Mapping[str, str] | None = None,
    cut_at: Words = (),
    start_at: Words = (),
    stop_after: Words = (),
    min_nodes: int | None = None,
    min_flops: float | None = None,
    max_nodes: int | None = None,
    max_weight_bytes: float | None = None,
    keep_regions: int | None = None,
) -> tuple[Placer, list[Rewrite]]:
    backends = load_backends(backend)
    if not backends:
        raise OnnxifiError("No backend was given. Name at least one, such as 'openvino'.")
    bounds = Bounds(min_nodes, min_flops, max_nodes, max_weight_bytes, keep_regions)
    offered = [*rewrites, *backends[0].rewrites(), *bundled()]
    allowed = _allowed({"opset", *(rewrite.name for rewrite in offered)}, _split(no_rewrite))
    model, denied = _prepare(graph, backends, _split(deny))
    model = with_shapes(model, shapes or {})
    steering = steer(
        model,
        [each.name for each in backends],
        Steering(denied, bounds=bounds, converts_opset="opset" in allowed),
        pin=pin or {},
        cut_at=_listed(cut_at),
        start_at=_listed(start_at),
        stop_after=_listed(stop_after),
    )
    placer = Placer(model, backends, steering, strict)
    return placer, [rewrite for rewrite in offered if rewrite.name in allowed]


def _prepare(graph: Source, backends: Sequence[Backend], deny: list[str]) -> tuple[Model, set[str]]:
    """The model in the form that is cut, and the denied ops in their proper spelling."""
    claimed = {op for each in backends for op in supported_ops(each)}
    lowered = {op.lower() for op in deny}
    functions: set[str] = set()

    def stays_whole(function: onnx.FunctionProto) -> bool:
        """A backend that claims a local function by name gets the call, not its body."""
        name = f"{function.domain}::{function.name}".removeprefix("::")
        functions.add(name)
        if function.domain == "trt" or is_denied(name.lower(), lowered):
            return True
        inside = (op_name(node).lower() for node in all_nodes(function.node))
        return name in claimed and not any(is_denied(op, lowered) for op in inside)

    model = read(graph, stays_whole)[0]
    known = claimed | functions | {node.op for node in model.nodes.values()}
    denied = {resolve_op(op, known) for op in deny}
    model = lower_trt(model, {op for op in claimed if not is_denied(op, denied)})
    model = with_contrib_types(model)
    return with_own_dequantizers(without_fp8_zero_points(model, Engines(model).fold)), denied


def _allowed(names: set[str], switched_off: list[str]) -> set[str]:
    for name in switched_off:
        if name not in {*names, "all"}:
            raise OnnxifiError(
                f"There is no rewrite {name!r}.{suggest(name, names)} "
                f"Choose from: {', '.join(sorted(names))}, all."
            )
    return set() if "all" in switched_off else names.difference(switched_off)


def _listed(words: Words) -> list[str]:
    return [words] if isinstance(words, str) else list(words or ())


def _split(words: Words) -> list[str]:
    return [word for item in _listed(words) for word in re.split(r"[,;\s]+", item) if word]
