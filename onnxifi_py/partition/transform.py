"""From a model and some backends to a Partition."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Unpack

import onnx

from onnxifi_py.backend.discovery import Spec, handles_of
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.forking import delays_fork
from onnxifi_py.gc_pause import gc_paused
from onnxifi_py.model.contexts import context_sources
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import is_denied, op_name, resolve_op
from onnxifi_py.model.protos import all_nodes
from onnxifi_py.model.read import Source, read
from onnxifi_py.partition.contrib import with_contrib_types
from onnxifi_py.partition.options import Options, Words, listed
from onnxifi_py.partition.planner import Applied, Job
from onnxifi_py.partition.result import Partition, partition
from onnxifi_py.partition.stages import Device, devices_of
from onnxifi_py.partition.steering import Steering, steer
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.regions.region import MOST_STAGES
from onnxifi_py.rewrite.cleanup import changes_nothing, without_copies
from onnxifi_py.rewrite.columns import by_columns
from onnxifi_py.rewrite.dequantizers import with_own_dequantizers
from onnxifi_py.rewrite.library import bundled
from onnxifi_py.rewrite.shapes import with_shapes, with_static_shapes
from onnxifi_py.rewrite.trt import lower_trt
from onnxifi_py.rewrite.values import with_values
from onnxifi_py.rewrite.zero_points import without_fp8_zero_points
from onnxifi_py.wording import count


@delays_fork
@gc_paused()
def transform(
    graph: Source, backend: Spec | Iterable[Spec] = "openvino", **options: Unpack[Options]
) -> Partition:
    """Cut a model into the fewest regions that the backends can run.

    Args:
        graph: A path, ModelProto, GraphProto or onnx_ir.Model. It is never changed.
        backend: A Backend or a spec, or a list of them in order of preference.
        options: `deny`, `strict`, `shapes`, `pin` and the others that `Options` lists.
    """
    return partition(job_of(graph, handles_of(backend, copies=_stages(options)), options))


def _stages(options: Options) -> int | None:
    stages = options.get("stages")
    if stages is not None and not (isinstance(stages, int) and 1 <= stages <= MOST_STAGES):
        raise OnnxifiError(
            f"stages must be a whole number from 1 to {MOST_STAGES}, not {stages!r}."
        )
    return stages


def job_of(graph: Source, backends: Sequence[Handle], options: Options) -> Job:
    """Read the model, and check the options against it."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option {name!r}.{suggest(name, Options.__annotations__)}")
    if not backends:
        raise OnnxifiError("No backend was given. Name at least one, such as 'openvino'.")
    stages, given, devices = _stages(options), backends, list[Device]()
    if stages:
        if stages != len(backends):
            problem = f"There are {count(stages, 'stage')}, but {count(len(backends), 'backend')}"
            raise OnnxifiError(f"{problem}. Give one for each stage, or a single one for all.")
        backends, devices = devices_of(given)
    own = (rewrite for backend in backends for rewrite in backend.rewrites())
    offered = [*options.get("rewrites", ()), *own, *bundled()]
    names = {"columns", "fuse", "opset", "simplify", *(rewrite.name for rewrite in offered)}
    allowed = _allowed(names, _split(options.get("no_rewrite")))
    model, denied = _prepare(graph, backends, _split(options.get("deny")))
    values = options.get("values") or {}
    model = with_shapes(
        with_values(model, values), options.get("shapes") or {}, always=bool(values)
    )
    steering = steer(model, given, options)
    steering = replace(
        steering, deny=denied, switched_off=names - allowed if allowed else {*names, "all"}
    )
    simple = _simplified(model, steering) if "simplify" in allowed else model
    gone = (
        node
        for node in (model.nodes.values() if simple is not model else ())
        if not node.constant and (node.name not in simple.nodes or simple.nodes[node.name].constant)
    )
    done = Applied.grouped(("simplify", node) for node in gone)
    if stages and "columns" in allowed:
        room = (
            max(math.inf if (c := each.settings.capacity) is None else c for each in given)
            or math.inf
        )
        simple, divided = by_columns(simple, stages, room, steering.leaves_free)
        done += Applied.grouped(("columns", node) for node in divided)
    return Job(
        simple,
        backends,
        steering,
        [rewrite for rewrite in offered if rewrite.name in allowed],
        options.get("strict", False),
        done,
        devices,
    )


def _simplified(model: Model, steering: Steering) -> Model:
    """Fold shape arithmetic, and drop the nodes that change nothing and that the user has not named."""
    folded = with_static_shapes(model)
    return without_copies(
        folded, lambda n: changes_nothing(folded, n) and steering.leaves_free(n), steering.cuts
    )


def _prepare(graph: Source, backends: Sequence[Handle], deny: list[str]) -> tuple[Model, set[str]]:
    """The model in the form that is cut, and the denied ops in their proper spelling."""
    claimed = {op for each in backends for op in each.supported_ops()}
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

    model = read(graph, stays_whole).model
    if context_sources(model):
        raise OnnxifiError(
            "The model is precompiled, and cannot be cut again or verified. Use the original: "
            "'partition compile --inputs' checks the file that it writes."
        )
    known = claimed | functions | {node.op for node in model.nodes.values()}
    denied = {resolve_op(op, known) for op in deny}
    model = lower_trt(model, {op for op in claimed if not is_denied(op, denied)})
    model = with_contrib_types(model)
    return with_own_dequantizers(without_fp8_zero_points(model, evaluate)), denied


def _allowed(names: set[str], switched_off: list[str]) -> set[str]:
    for name in switched_off:
        if name not in {*names, "all"}:
            raise OnnxifiError(
                f"There is no rewrite {name!r}.{suggest(name, names)} "
                f"Choose from: {', '.join(sorted(names))}, all."
            )
    return set() if "all" in switched_off else names.difference(switched_off)


def _split(words: Words) -> list[str]:
    return [word for item in listed(words) for word in re.split(r"[,;\s]+", item) if word]
