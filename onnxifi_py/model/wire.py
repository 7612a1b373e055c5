"""Read a model's file so that each large initializer is copied once, from disk to its own buffer.

Parsing the whole file would copy every weight three times, which takes longer than most compiles.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from onnxifi_py.model.weights import Data, Span, stamp_of

_LARGE = 1 << 14  # bytes; a shorter field is not looked into
_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def without_large_data(path: Path, file: BinaryIO) -> tuple[bytes, Data]:
    """The file less the raw data of its large initializers, and that data by their position.

    Raises ValueError if the file is not a protobuf message.
    """
    taken: dict[int, tuple[memoryview, Span]] = {}
    status, real_path = os.fstat(file.fileno()), path.resolve()
    position = -1

    def message(end: int, fields: Sequence[int]) -> bytes:
        nonlocal position
        parts: list[bytes] = []
        while file.tell() < end:
            key = _read_varint(file)
            if key & 7 == _VARINT:
                parts += _varint(key), _varint(_read_varint(file))
                continue
            length = _read_varint(file) if key & 7 == _DELIMITED else _FIXED_SIZES.get(key & 7, -1)
            if not 0 <= length <= end - file.tell():
                raise ValueError("a field runs past its message")
            on_path = key == fields[0] << 3 | _DELIMITED
            position += on_path and len(fields) == 2
            if not on_path or (length < _LARGE and len(fields) < 3):
                data = file.read(length)
            elif len(fields) > 1:
                data = message(file.tell() + length, fields[1:])
            else:
                origin = Span(real_path, stamp_of(status), file.tell(), length)
                taken[position] = np.fromfile(file, np.uint8, length).data.toreadonly(), origin
                continue
            parts += _varint(key), _varint(len(data)) if key & 7 == _DELIMITED else b"", data
        return b"".join(parts)

    return message(status.st_size, _PATH), taken


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number has no end")


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
