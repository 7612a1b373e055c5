"""The backend is imported on first use, since `runner` must load without onnx."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxifi_backends.onnxruntime.backend import OnnxRuntime as OnnxRuntime


def __getattr__(name: str) -> Any:
    if name != "OnnxRuntime":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend").OnnxRuntime
