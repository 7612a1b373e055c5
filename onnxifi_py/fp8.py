"""ONNX's four FP8 types: rounding to them and back, by ONNX's cast table."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from onnxifi_py.errors import OnnxifiError, suggest

__all__ = ["TYPES", "decode", "encode", "resolve"]

TYPES: dict[int, np.dtype[Any]] = {  # by ONNX element type
    17: np.dtype(ml_dtypes.float8_e4m3fn),
    18: np.dtype(ml_dtypes.float8_e4m3fnuz),
    19: np.dtype(ml_dtypes.float8_e5m2),
    20: np.dtype(ml_dtypes.float8_e5m2fnuz),
}
FIRST_OPSET = 19
SATURATES_INFINITY = 24  # before this opset, infinity into an FNUZ type gives NaN
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_CHUNK = 1 << 15  # values; the work on so many stays in the processor's cache
_LOW_HALF, _HALF = np.uint32(0xFFFF), np.uint32(16)


def resolve(dtype: Any) -> np.dtype[Any]:
    """The FP8 type that an ONNX element type, an ml_dtypes type or a name stands for.

    >>> resolve(17), resolve("E5M2"), resolve("FLOAT8E4M3FNUZ")
    (dtype(float8_e4m3fn), dtype(float8_e5m2), dtype(float8_e4m3fnuz))
    """
    if isinstance(dtype, int | np.integer) and int(dtype) in TYPES:
        return TYPES[int(dtype)]
    written = str(getattr(dtype, "__name__", dtype))
    names = {known.name.removeprefix("float8_"): known for known in TYPES.values()}
    name = written.lower().rpartition(".")[2].removeprefix("float8").removeprefix("fp8").strip("_")
    if name not in names:
        raise OnnxifiError(
            f"{written!r} is not an FP8 type.{suggest(name, names)} Choose from: {', '.join(names)}."
        )
    return names[name]


def encode(values: Any, dtype: Any, saturate: bool = True, opset: int | None = None) -> np.ndarray:
    """Round to an FP8 type: to the nearest, ties to even, and only once.

    With `saturate`, what overflows becomes the largest number; without, NaN or (E5M2) infinity.

    >>> decode(encode([1.0625, 1000], "e4m3fn"))
    array([  1., 448.], dtype=float32)
    """
    try:
        rule = _rule(dtype, bool(saturate), opset)
    except TypeError:
        raise OnnxifiError(f"{dtype!r} is not an FP8 type, or {opset!r} not an opset.") from None
    array = np.asarray(values)
    kind, flat = array.dtype, array.ravel()
    if kind == np.float32:
        codes = _look_up(_table(_BFLOAT16, *rule), flat.view(np.uint32), _keys)
    elif kind in (np.float16, _BFLOAT16):
        codes = _look_up(_table(kind, *rule), flat.view(np.uint16), None)
    elif np.can_cast(kind, np.float64):
        return _round(array.astype(np.float64), *rule)
    else:
        raise OnnxifiError(f"Only real numbers can be encoded as FP8, not {kind}.")
    return codes.view(rule[0]).reshape(array.shape)


def decode(values: np.ndarray) -> np.ndarray:
    """The float32 values of an FP8 array. They are exact."""
    array = np.asarray(values)
    if array.dtype not in TYPES.values():
        raise OnnxifiError(
            f"Only an FP8 array can be decoded, not {array.dtype}. "
            "View raw bytes as their type first, such as .view(ml_dtypes.float8_e4m3fn)."
        )
    codes = array.ravel().view(np.uint8)
    if codes.size % 2:
        return _look_up(_values(array.dtype), codes, None).reshape(array.shape)
    pairs = _look_up(_pairs(array.dtype), codes.view(np.uint16), None)
    return pairs.view(np.float32).reshape(array.shape)


@lru_cache(maxsize=256, typed=True)
def _rule(dtype: Any, saturate: bool, opset: int | None) -> tuple[np.dtype[Any], bool, bool]:
    """The type, whether overflow saturates, and whether infinity does."""
    target = resolve(dtype)
    if opset is not None and opset < FIRST_OPSET:
        raise OnnxifiError(
            f"FP8 came with opset {FIRST_OPSET}, so opset {opset} has no rule for it."
        )
    old = opset is not None and opset < SATURATES_INFINITY and target.name.endswith("uz")
    return target, saturate, saturate and not old


def _round(wide: np.ndarray, target: np.dtype[Any], finite: bool, infinite: bool) -> np.ndarray:
    """ml_dtypes rounds correctly but never saturates, so clip first."""
    largest = float(ml_dtypes.finfo(target).max)
    with np.errstate(all="ignore"):
        clips = np.where(np.isinf(wide), infinite, finite)
        return np.where(clips, np.clip(wide, -largest, largest), wide).astype(target)


@cache
def _table(
    source: np.dtype[Any], target: np.dtype[Any], finite: bool, infinite: bool
) -> np.ndarray:
    """The code for each value of a 16-bit type."""
    with np.errstate(all="ignore"):
        wide = np.arange(1 << 16, dtype=np.uint16).view(source).astype(np.float64)
    return _round(wide, target, finite, infinite).view(np.uint8)


def _keys(bits: np.ndarray) -> np.ndarray:
    """A float32's upper half, made odd if the lower holds anything: that bfloat16 rounds alike."""
    keys: np.ndarray = bits & _LOW_HALF
    keys += _LOW_HALF
    keys |= bits
    keys >>= _HALF
    return keys


@cache
def _values(dtype: np.dtype[Any]) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@cache
def _pairs(dtype: np.dtype[Any]) -> np.ndarray:
    """The values of every two codes, which halves the look-ups."""
    return _values(dtype)[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].view(np.uint64)


def _look_up(table: np.ndarray, items: np.ndarray, keys: Any) -> np.ndarray:
    found = np.empty(items.size, table.dtype)
    for start in range(0, items.size, _CHUNK):
        chunk = items[start : start + _CHUNK]
        table.take(keys(chunk) if keys else chunk, out=found[start : start + _CHUNK], mode="wrap")
    return found
