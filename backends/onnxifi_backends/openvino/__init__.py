"""The backend is imported on first use, since `runner` must load without onnx."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxifi_backends.openvino.backend import OpenVino as OpenVino


def __getattr__(name: str) -> Any:
    if name != "OpenVino":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend").OpenVino
