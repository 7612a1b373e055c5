"""How far a backend's results may be from the fallback's."""

from __future__ import annotations

import onnx

from onnxifi_py.backend.handle import Handle
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import QUANTIZE
from onnxifi_py.runtime.checks.difference import valid_tolerance

FULL_PRECISION = 1e-4  # what two float32 engines may differ by
QUANTISED = 5e-2  # what a device may differ by in codes, or in floats of seven bits
_TEN_BITS = ("f16", "fp16", "float16", "half", "tf32")  # any other reduced precision has seven
_HALF_TYPES = {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}


def checked_tolerance(tolerance: float | None, model: Model | None = None) -> float:
    """By default, what engines may differ by in the narrowest floats that the model computes in."""
    if tolerance is None:
        has_halves = model and not _HALF_TYPES.isdisjoint(map(model.element_type, model.producer))
        return 1e-2 if has_halves else FULL_PRECISION
    return valid_tolerance(tolerance)


def usual_tolerance(backend: Handle, model: Model) -> float:
    """What suits its declared precision. An NPU's integer kernels round operands to 8 bits."""
    if not backend.is_reduced_precision:
        return FULL_PRECISION
    has_codes = any(node.op in QUANTIZE for node in model.nodes.values())
    return 1e-2 if backend.precision in _TEN_BITS and not has_codes else QUANTISED


def rounding_size(backend: Handle) -> float:
    """The largest relative error of one op in its declared precision.

    In float32 that is a few last bits, from sums in another order and approximate functions.
    """
    if not backend.is_reduced_precision:
        return 2.0**-21
    return 2.0**-10 if backend.precision in _TEN_BITS else 2.0**-7


def default_tolerance(backend: Handle, model: Model, tuned_for: float | None) -> float:
    """The one that the file was tuned for, or else what suits the backend and the model's types."""
    usual = max(checked_tolerance(None, model), usual_tolerance(backend, model))
    return usual if tuned_for is None else tuned_for
