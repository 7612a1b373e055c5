"""Cut an ONNX model into what a backend supports, and run the rest on a fallback."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Both engines send telemetry on import unless they find these. So does the hub's client.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from onnxifi_py.backend.contract import Backend as Backend
    from onnxifi_py.backend.contract import Compiled as Compiled
    from onnxifi_py.backend.discovery import load_backend as load_backend
    from onnxifi_py.backend.external import ExternalBackend as ExternalBackend
    from onnxifi_py.backend.patterns import find_pattern as find_pattern
    from onnxifi_py.backend.patterns import parse_pattern as parse_pattern
    from onnxifi_py.backend.refusal import Refusal as Refusal
    from onnxifi_py.backend.tensor import DeviceTensor as DeviceTensor
    from onnxifi_py.backend.tensor import on_host as on_host
    from onnxifi_py.dropin.patching import patch as patch
    from onnxifi_py.dropin.session import InferenceSession as InferenceSession
    from onnxifi_py.errors import DeclinedError as DeclinedError
    from onnxifi_py.errors import InputError as InputError
    from onnxifi_py.errors import OnnxifiError as OnnxifiError
    from onnxifi_py.errors import OnnxifiWarning as OnnxifiWarning
    from onnxifi_py.errors import suggest as suggest
    from onnxifi_py.export.captured import verify_captured as verify_captured
    from onnxifi_py.export.compile import compile_model as compile_model
    from onnxifi_py.export.quantize import quantize as quantize
    from onnxifi_py.export.split import split as split
    from onnxifi_py.forking import in_forked_child as in_forked_child
    from onnxifi_py.forking import keep_after_fork as keep_after_fork
    from onnxifi_py.measure.bench import bench as bench
    from onnxifi_py.measure.kit.check import check_backend as check_backend
    from onnxifi_py.measure.tune import tune as tune
    from onnxifi_py.measure.verify import verify as verify
    from onnxifi_py.model.ops import op_name as op_name
    from onnxifi_py.model.ops import resolve_op as resolve_op
    from onnxifi_py.model.ops import spell_out_defaults as spell_out_defaults
    from onnxifi_py.model.ops import standard_ops as standard_ops
    from onnxifi_py.model.subgraph import Subgraph as Subgraph
    from onnxifi_py.model.view import attribute as attribute
    from onnxifi_py.partition.result import Partition as Partition
    from onnxifi_py.partition.transform import transform as transform
    from onnxifi_py.regions.region import Region as Region
    from onnxifi_py.rewrite.rule import Rewrite as Rewrite
    from onnxifi_py.runtime.fallback import Simulator as Simulator
    from onnxifi_py.runtime.program import Program as Program
    from onnxifi_py.runtime.program import Step as Step
    from onnxifi_py.runtime.session import Session as Session

_HOMES = {
    "Backend": "backend.contract",
    "Compiled": "backend.contract",
    "DeclinedError": "errors",
    "DeviceTensor": "backend.tensor",
    "ExternalBackend": "backend.external",
    "InferenceSession": "dropin.session",
    "InputError": "errors",
    "OnnxifiError": "errors",
    "OnnxifiWarning": "errors",
    "Partition": "partition.result",
    "Program": "runtime.program",
    "Refusal": "backend.refusal",
    "Region": "regions.region",
    "Rewrite": "rewrite.rule",
    "Session": "runtime.session",
    "Simulator": "runtime.fallback",
    "Step": "runtime.program",
    "Subgraph": "model.subgraph",
    "attribute": "model.view",
    "bench": "measure.bench",
    "check_backend": "measure.kit.check",
    "compile_model": "export.compile",
    "find_pattern": "backend.patterns",
    "in_forked_child": "forking",
    "keep_after_fork": "forking",
    "load_backend": "backend.discovery",
    "on_host": "backend.tensor",
    "op_name": "model.ops",
    "parse_pattern": "backend.patterns",
    "patch": "dropin.patching",
    "quantize": "export.quantize",
    "resolve_op": "model.ops",
    "spell_out_defaults": "model.ops",
    "split": "export.split",
    "standard_ops": "model.ops",
    "suggest": "errors",
    "transform": "partition.transform",
    "tune": "measure.tune",
    "verify": "measure.verify",
    "verify_captured": "export.captured",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("fp8", "onnx_backend"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
