"""Which integers are measured as the floats that they stand for."""

from __future__ import annotations

from typing import Any

from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import QUANTIZE

_FINE, _BYTES = ("int16", "uint16"), ("int8", "uint8")


def zero_point(model: Model, name: str, reference: Any, *, is_inexact: bool) -> Any:
    """That of such codes, and otherwise None.

    Those of 16 bits are, since they are so fine. Bytes are if a backend `is_inexact`, since an NPU's
    kernels do not round as ONNX does.
    """
    kind, giver = str(getattr(reference, "dtype", "")), model.producer.get(name)
    if not (giver and (kind in _FINE or (is_inexact and kind in _BYTES)) and reference.size):
        return None
    if giver.op not in QUANTIZE:
        return reference.mean() if giver.proto.op_type.startswith(("QLinear", "QGemm")) else None
    point = "".join(giver.proto.input[2:3])
    if point in model.constants and (point in model.initializers or model.small_constant(point)):
        stored = model.stored(point)
        return stored.mean() if kind in _FINE else stored
    return None if point and kind in _BYTES else 0
