"""From a model and some backends to a Partition."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx

from onnxifi_py.backend.discovery import Spec, load_backends
from onnxifi_py.collector import paused_collector
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.ops import op_name, resolve_op
from onnxifi_py.model.protos import all_nodes
from onnxifi_py.model.read import Source, read
from onnxifi_py.model.trt import lower_trt
from onnxifi_py.model.zero_points import without_fp8_zero_points
from onnxifi_py.partition.claims import is_denied, supported_ops
from onnxifi_py.partition.engines import Engines
from onnxifi_py.partition.placement import Placer
from onnxifi_py.partition.result import Partition
from onnxifi_py.partition.units import with_own_dequantizers


@paused_collector()
def transform(
    graph: Source,
    backend: Spec | Iterable[Spec] = "openvino",
    *,
    deny: str | Iterable[str] = (),
    strict: bool = False,
) -> Partition:
    """Cut a model into the fewest regions that the backends can run.

    Args:
        graph: A path, ModelProto, GraphProto or onnx_ir.Model. It is never changed.
        backend: A Backend or a spec, or a list of them in order of preference.
        deny: Op types that no backend may take.
        strict: Make a backend's failure an error, here and in a Session, instead of a warning.
    """
    backends = load_backends(backend)
    if not backends:
        raise OnnxifiError("No backend was given. Name at least one, such as 'openvino'.")
    claimed = {op for each in backends for op in supported_ops(each)}
    written = [op for item in _listed(deny) for op in re.split(r"[,;\s]+", item) if op]
    lowered = {op.lower() for op in written}
    functions: set[str] = set()

    def stays_whole(function: onnx.FunctionProto) -> bool:
        """A backend that claims a local function by name gets the call, not its body."""
        name = f"{function.domain}::{function.name}".removeprefix("::")
        functions.add(name)
        holds_denied = any(is_denied(op_name(n).lower(), lowered) for n in all_nodes(function.node))
        return (
            function.domain == "trt"
            or is_denied(name.lower(), lowered)
            or (name in claimed and not holds_denied)
        )

    model = read(graph, stays_whole)[0]
    known = claimed | functions | {node.op for node in model.nodes.values()}
    denied = {resolve_op(op, known) for op in written}
    model = lower_trt(model, {op for op in claimed if not is_denied(op, denied)})
    model = with_own_dequantizers(without_fp8_zero_points(model, Engines(model).fold))
    placer = Placer(model, backends, denied, strict)
    return Partition(placer, *placer.place(), strict)


def _listed(items: str | Iterable[str]) -> Iterable[str]:
    return [items] if isinstance(items, str) else items or ()
