"""The ONNXIFI 1.0 C interface, laid out as in onnx/onnxifi.h of onnx 1.12."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
import onnx

from onnxifi_py import OnnxifiError

FALLBACK = 1  # no failure: the buffer was too small, or the graph runs through emulation
TENSOR_TAG, FENCE_TAG = 0x43DFBF69, 0x23E08AAB
SYMBOLIC_SIZES = 0x04  # a capability: any dimension may be a name
# Those of ONNX's element types that the interface has. It numbers them alike.
TYPES = frozenset({1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16})
TEXTS = {
    "name": 1,
    "vendor": 2,
    "version": 3,
    "extensions": 4,
    "device": 5,
    "IR versions": 7,
    "opsets": 8,
}
NUMBERS = {"interface": 0, "device type": 6, "capabilities": 10, "memory": 20}
DEVICE_TYPES = {1: "NPU", 2: "DSP", 4: "GPU", 8: "CPU", 16: "FPGA", 32: "heterogeneous"}
_STATUS_GROUPS = {
    0x100: (
        "invalid",
        "ID, size, pointer, protobuf, model, backend, graph, event, state, name, shape, data type, "
        "memory type, memory location, fence type, property",
    ),
    0x200: (
        "unsupported",
        "tag, version, operator, attribute, shape, data type, memory type, fence type, property",
    ),
    0x300: ("", "unidentified name, mismatching shape, mismatching data type"),
    0x400: (
        "",
        "no system memory, no device memory, no system resources, no device resources, "
        "backend unavailable, internal error",
    ),
}
STATUSES = {
    base + number: f"{kind} {word}".strip()
    for base, (kind, words) in _STATUS_GROUPS.items()
    for number, word in enumerate(words.split(", "), 1)
}


class TensorDescriptor(ctypes.Structure):
    """onnxTensorDescriptorV1."""

    _fields_ = (
        ("tag", c_int32),
        ("name", c_char_p),
        ("dataType", c_uint64),
        ("memoryType", c_uint64),  # 0 is the processor's memory
        ("dimensions", c_uint32),
        ("shape", POINTER(c_uint64)),
        ("buffer", c_uint64),
    )


class MemoryFence(ctypes.Structure):
    """onnxMemoryFenceV1."""

    _fields_ = (("tag", c_int32), ("type", c_uint64), ("event", c_void_p))  # type 0 is an event


_OUT, _TENSORS, _FENCE = POINTER(c_void_p), POINTER(TensorDescriptor), POINTER(MemoryFence)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "onnxGetBackendIDs": (_OUT, POINTER(c_size_t)),
    "onnxReleaseBackendID": (c_void_p,),
    "onnxGetBackendInfo": (c_void_p, c_int32, c_void_p, POINTER(c_size_t)),
    "onnxGetBackendCompatibility": (c_void_p, c_size_t, c_char_p),
    "onnxInitBackend": (c_void_p, POINTER(c_uint64), _OUT),
    "onnxReleaseBackend": (c_void_p,),
    "onnxInitEvent": (c_void_p, _OUT),
    "onnxSignalEvent": (c_void_p,),
    "onnxWaitEvent": (c_void_p,),
    "onnxReleaseEvent": (c_void_p,),
    "onnxInitGraph": (c_void_p, POINTER(c_uint64), c_size_t, c_char_p, c_uint32, _TENSORS, _OUT),
    "onnxSetGraphIO": (c_void_p, c_uint32, _TENSORS, c_uint32, _TENSORS),
    "onnxRunGraph": (c_void_p, _FENCE, _FENCE),
    "onnxReleaseGraph": (c_void_p,),
}


class StatusError(RuntimeError):
    """A function of the library returned this status."""

    def __init__(self, function: str, status: int) -> None:
        self.is_about_shapes = status in (0x10B, 0x205, 0x302)
        self.meaning = STATUSES.get(status, "an unknown status")
        super().__init__(f"{function} returned {self.meaning} (0x{status:04X})")


def load(path: str) -> ctypes.CDLL:
    """The library, with functions that raise StatusError when they fail."""

    def checked(status: Any, function: Any, _: object) -> Any:
        if status not in (0, FALLBACK):
            raise StatusError(function.__name__, status)
        return status

    try:
        library = ctypes.CDLL(os.path.abspath(path) if os.path.exists(path) else path)
    except OSError as error:
        raise OnnxifiError(f"The ONNXIFI library cannot be loaded: {error}.") from None
    for name, arguments in _FUNCTIONS.items():
        if not hasattr(library, name):
            raise OnnxifiError(f"{path} is not an ONNXIFI library: it lacks {name}.")
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = arguments, c_int32, checked
    return library


def descriptors(arrays: Mapping[str, np.ndarray]) -> tuple[int, Any]:
    """Their count and the descriptors, or NULL for none. The arrays must be contiguous, and outlive them."""
    items = [
        TensorDescriptor(
            TENSOR_TAG,
            name.encode(),
            onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            0,
            array.ndim,
            (c_uint64 * array.ndim)(*array.shape),
            array.ctypes.data,
        )
        for name, array in arrays.items()
    ]
    return len(items), (TensorDescriptor * len(items))(*items) if items else None
