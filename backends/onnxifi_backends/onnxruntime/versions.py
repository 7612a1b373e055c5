"""Fit a model from a newer onnx to the installed build."""

from __future__ import annotations

from functools import cache

import onnx
import onnx_ir as ir

from onnxifi_backends.onnxruntime.stock import new_options, new_session


@cache
def _newest() -> tuple[int, int]:
    """The newest opset and IR version that this build loads. It has no call that tells."""

    def loads(opset: int, ir_version: int) -> bool:
        header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(
            header + "g (float x) => (float y) { y = Not(x) }".replace("float", "bool")
        )
        try:
            new_session(model, new_options(1))
        except Exception:
            return False
        return True

    opset = next(v for v in range(onnx.defs.onnx_opset_version(), 0, -1) if loads(v, 10))
    return opset, next(v for v in range(onnx.IR_VERSION, 0, -1) if loads(21, v))


def make_oldest(model: onnx.ModelProto) -> None:
    """Relabel a model from a newer onnx than this build knows, where no op has changed since."""
    (default,) = (opset for opset in model.opset_import if not opset.domain)
    if default.version <= 21 and model.ir_version <= 10:
        return
    opset, ir_version = _newest()
    model.ir_version = min(model.ir_version, ir_version)
    if default.version > opset and not model.functions:
        view = ir.from_proto(model)
        ops = {node.op_type for node in view.graph.all_nodes() if not node.domain}
        if all(onnx.defs.get_schema(op, default.version).since_version <= opset for op in ops):
            default.version = opset
