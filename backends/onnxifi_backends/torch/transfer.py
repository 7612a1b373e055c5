"""Moving values between numpy, the host and a device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxifi_backends.torch.ops import DTYPES
from onnxifi_py import DeviceTensor

HOST = torch.device("cpu")
_NUMPY = {ours: theirs.numpy() for theirs, ours in DTYPES.items()}
_GPUS = (2, 10)  # DLPack's numbers for CUDA and ROCm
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
    tensor = value.detach() if isinstance(value, Tensor) else _imported(value)
    if (
        device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned()
    ):  # ours, so none refills it
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _on_gpu_of(value: Any) -> AbstractContextManager[Any]:
    """DLPack works only on the current device."""
    kind, index = value.__dlpack_device__()
    return torch.cuda.device(index) if kind in _GPUS else nullcontext()


def _imported(value: Any) -> Tensor:
    with _on_gpu_of(value):
        return torch.from_dlpack(value)


def _exported(tensor: Tensor, **options: Any) -> Any:
    with _on_gpu_of(tensor):
        return tensor.__dlpack__(**options)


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
    return DeviceTensor(tensor, _NUMPY[tensor.dtype], tuple(tensor.shape), download, _exported)
