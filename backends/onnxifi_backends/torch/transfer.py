"""Moving values between numpy, the host and a device."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxifi_backends.torch.ops import DTYPES
from onnxifi_py import DeviceTensor

HOST = torch.device("cpu")
_NUMPY = {ours: theirs.numpy() for theirs, ours in DTYPES.items()}
_BITS = {1: torch.uint8, 2: torch.int16}  # in which the types that numpy lacks travel


def upload(value: Any, device: torch.device) -> Tensor:
    """From an array or any DLPack tensor. On one device, the memory is shared."""
    if isinstance(value, DeviceTensor):
        value = value.value
    if isinstance(value, np.ndarray):
        backwards = min(value.strides, default=0) < 0  # even along an axis of length 1
        array = value.copy() if backwards else np.require(value, requirements=["C", "A", "W"])
        if array.dtype.isbuiltin == 2:
            dtype = DTYPES[ir.DataType.from_numpy(array.dtype)]
            value = torch.from_numpy(array.view(_NUMPY[_BITS[array.itemsize]])).view(dtype)
        else:
            value = torch.from_numpy(array)
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_dlpack(value)
    if (
        device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned()
    ):  # ours, so none refills it
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: Tensor) -> np.ndarray:
    """The tensor as an array on the host."""
    if tensor.is_cuda:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True)
        tensor = pinned.copy_(tensor).clone()  # so that a caller never hoards pinned memory
    dtype = _NUMPY[tensor.dtype]
    bits = tensor.view(_BITS[dtype.itemsize]) if dtype.isbuiltin == 2 else tensor
    array: np.ndarray = bits.cpu().numpy().view(dtype)
    return array


def wrapped(tensor: Tensor) -> DeviceTensor:
    """The tensor as a DeviceTensor."""
    if tensor.dtype not in _NUMPY:
        raise TypeError(f"it is {tensor.dtype}")
    return DeviceTensor(tensor, _NUMPY[tensor.dtype], tuple(tensor.shape), download)
