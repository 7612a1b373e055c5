"""ONNX's FP8 formats and cast table, from the specification, in exact arithmetic."""

import bisect
import math
from fractions import Fraction
from functools import cache

import numpy as np

# name: ONNX element type, mantissa bits, bias
FORMATS = {
    "e4m3fn": (17, 3, 7),
    "e4m3fnuz": (18, 3, 8),
    "e5m2": (19, 2, 15),
    "e5m2fnuz": (20, 2, 16),
}


def magnitude(name, code):
    """The number that these seven bits stand for, were none of the codes special."""
    _, bits, bias = FORMATS[name]
    exponent, mantissa = code >> bits, Fraction(code % 2**bits, 2**bits)
    return (mantissa + (exponent > 0)) * Fraction(2) ** (max(exponent, 1) - bias)


def largest_code(name):
    return {"e4m3fn": 0x7E, "e5m2": 0x7B}.get(name, 0x7F)


def value(name, code):
    sign, rest = -1 if code & 0x80 else 1, code & 0x7F
    if name == "e5m2" and rest == 0x7C:
        return sign * math.inf
    if rest > largest_code(name) or (name.endswith("uz") and code == 0x80):
        return math.nan
    return math.copysign(magnitude(name, rest), sign)


@cache
def ties(name):
    """The midpoint above each finite code. The last is where overflow starts."""
    return [
        (magnitude(name, c) + magnitude(name, c + 1)) / 2 for c in range(largest_code(name) + 1)
    ]


@cache
def nearest_code(name, size):
    code = bisect.bisect_left(ties(name), Fraction(size))
    return code + (code < len(ties(name)) and ties(name)[code] == size and code % 2)


def rounded(name, x, saturate=True, opset=24):
    if math.isnan(x) or (math.isinf(x) and name.endswith("uz") and opset < 24):
        return math.nan
    code = 0xFF if math.isinf(x) else nearest_code(name, abs(x))
    if code > largest_code(name) and not saturate:
        return math.copysign(math.inf, x) if name == "e5m2" else math.nan
    size = float(magnitude(name, min(code, largest_code(name))))
    return 0.0 if size == 0 and name.endswith("uz") else math.copysign(size, x)


def round_all(name, array, **rule):
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.float64).ravel().tolist()
    return np.float32([rounded(name, x, **rule) for x in numbers]).reshape(array.shape)


def hard_cases(name, dtype=np.float32):
    """Every tie with its two neighbours, and the special values, in both signs."""
    middle = np.array([float(tie) for tie in ties(name)], dtype)
    special = np.array([0, 1e-30, 470, 480, 490, 65000, 1e30, np.inf, np.nan], dtype)
    sizes = np.concatenate([middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf), special])
    return np.concatenate([sizes, -sizes])


def assert_identical(result, expected):
    """Equal, with the sign of zero. Any NaN matches any other."""
    result = result.astype(np.float32)
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()
