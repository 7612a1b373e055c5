"""PyTorch, on a GPU or the processor."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir

from onnxifi_py import (
    Backend,
    Compiled,
    DeviceTensor,
    OnnxifiError,
    OnnxifiWarning,
    Refusal,
    Subgraph,
    in_forked_child,
    suggest,
)

try:
    import torch
except ImportError as error:
    raise ImportError(f"{error}. Install onnxifi-py with its extra 'torch'") from error

from onnxifi_backends.torch import ops
from onnxifi_backends.torch.calls import calls_of
from onnxifi_backends.torch.plan import Plan
from onnxifi_backends.torch.runner import Runner
from onnxifi_backends.torch.transfer import upload, wrapped

_NARROW = {"f32": None, "tf32": None, "f16": torch.float16, "bf16": torch.bfloat16}
_T = ir.DataType
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


# OpenMP would wait for the parent's threads.
in_forked_child(partial(torch.set_num_threads, 1))


class Torch(Backend):
    """One of PyTorch's devices, at one precision."""

    name = "torch"
    saved_options = ("device", "precision", "compile")
    reentrant = True

    def __init__(
        self, device: str = "", precision: str = "f32", compile: str | bool = False
    ) -> None:
        self._device = _found(device.lower())
        self.device, self.precision = device.lower() or self._device.type, precision.lower()
        if self.precision not in _NARROW:
            raise OnnxifiError(
                f"PyTorch has no precision {precision!r}.{suggest(precision, _NARROW)} "
                f"Choose from: {', '.join(_NARROW)}."
            )
        if str(compile).lower() not in _SWITCH:
            raise OnnxifiError(f"The option compile is true or false, not {compile!r}.")
        self._compiles = _SWITCH[str(compile).lower()]
        on_cuda = self._device.type == "cuda"
        generation = torch.cuda.get_device_capability(self._device) if on_cuda else (0, 0)
        if self.precision == "tf32" and generation < (8, 0):
            warnings.warn(
                f"{self.device} has no tf32, so it uses f32.", OnnxifiWarning, stacklevel=2
            )
            self.precision = "f32"
        self.fp8_products = generation >= (8, 9)
        if (
            on_cuda and torch.version.hip
        ):  # whose generations mean nothing. Older cards have FNUZ, or none
            architecture = torch.cuda.get_device_properties(self._device).gcnArchName
            self.fp8_products = architecture.startswith(("gfx95", "gfx12"))
        self.memory = f"torch {self._device}"
        # For each model and precision, the constants that any of its compiled regions still holds.
        self._constants: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"fp8_products": self.fp8_products, "opset": self.opset}
        return type(self), (self.device, self.precision, self._compiles), state

    @property
    def options(self) -> dict[str, str]:
        compiles = {"compile": "true"} if self._compiles else {}
        return {"device": self.device, "precision": self.precision} | compiles

    def describe(self) -> Mapping[str, str]:
        named = self._device.type == "cuda"
        hardware = {"hardware": torch.cuda.get_device_name(self._device)} if named else {}
        return {"version": torch.__version__, "FP8 products": str(self.fp8_products)} | hardware

    def supported_ops(self) -> Collection[str]:
        return {*ops.OPS, "Constant"}

    def why_unsupported(self, node: ir.Node) -> str | None:
        types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
        if self._device.type == "mps" and types & {_T.DOUBLE, *ops.FP8}:
            return "this device has no float64 or FP8"
        return Refusal.of(ops.why_not(node), "limit")

    def compile(self, subgraph: Subgraph) -> Compiled:
        """Turn the nodes into calls, fuse them, and put the constants on the device."""
        # Where the model has 16-bit values of its own, they could not be told from narrowed ones.
        has_own = subgraph.element_types & {_T.FLOAT16, _T.BFLOAT16}
        narrow = None if has_own else _NARROW[self.precision]
        calls = calls_of(subgraph, self._device, narrow, fp8_products=self.fp8_products)
        return Runner(
            subgraph,
            Plan(subgraph, calls, self._device, narrow),
            self._constants.setdefault((subgraph.origin, narrow), weakref.WeakValueDictionary()),
            tf32=self.precision == "tf32",
            compiles=self._compiles,
        )

    def adopt(self, tensor: Any) -> DeviceTensor:
        return wrapped(upload(tensor, self._device))

    @classmethod
    def candidates(cls) -> list[Backend]:
        """The best device that is here, in each precision that it gains from."""
        kind = _found("").type
        precisions = {"cuda": ("f32", "f16", "bf16"), "mps": ("f32", "f16")}.get(kind, ("f32",))
        return [cls(kind, precision) for precision in precisions]


def _found(written: str) -> torch.device:
    """The device, by default the best that is here."""
    # Devices are counted even where the driver is too old for CUDA to start.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    counts = {"cuda": gpus, "mps": int(torch.mps.is_available()), "cpu": 1}
    here = [f"{kind}:{index}" for kind, count in counts.items() for index in range(count)]
    name = written if ":" in written else f"{written}:0" if written else here[0]
    if name not in here:
        build = ""
        if "cuda" in name and not torch.version.cuda:
            build = " This build of PyTorch has no CUDA."
        if "cuda" in name and torch.cuda.device_count() > gpus:
            build = " CUDA cannot start. The driver may be too old for this build of PyTorch."
        raise OnnxifiError(
            f"PyTorch has no device {written!r} here, only {', '.join(here)}.{build}"
        )
    return torch.device(name.replace("cpu:0", "cpu"))
