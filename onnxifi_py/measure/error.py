"""How far a result is from the reference's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def error(result: Any, reference: Any) -> float:
    """The relative error ‖result - reference‖ / ‖reference‖.

    It is infinite for another shape, for NaN or infinity in other places, and for any difference
    in integers, booleans or strings.
    """
    if isinstance(reference, dict):
        same_keys = isinstance(result, dict) and result.keys() == reference.keys()
        return (
            error([result[key] for key in reference], [*reference.values()])
            if same_keys
            else math.inf
        )
    if isinstance(reference, list):
        if not isinstance(result, list) or len(result) != len(reference):
            return math.inf
        return max(map(error, result, reference), default=0.0)
    result, reference = np.asarray(result), np.asarray(reference)
    if result.shape != reference.shape:
        return math.inf
    if "float" not in reference.dtype.name:
        return 0.0 if np.array_equal(result, reference) else math.inf
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(reference)
    if not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        return math.inf
    distance = float(np.linalg.norm(result[finite] - reference[finite]))
    if not math.isfinite(distance):
        return math.inf
    return distance / (float(np.linalg.norm(reference[finite])) or 1.0)
