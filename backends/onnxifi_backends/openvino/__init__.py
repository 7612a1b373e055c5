"""OpenVINO, in process."""

from __future__ import annotations

import io
import json
import os
import re
import warnings
from collections.abc import Collection
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxifi_backends.openvino import rules
from onnxifi_backends.openvino.convert import convert
from onnxifi_backends.openvino.nans import add_nan_flag
from onnxifi_backends.openvino.repairs import (
    add_guard,
    add_receipt,
    keep_infinities,
    sharpen_softplus,
)
from onnxifi_backends.openvino.runner import Ports, Renewing, Runner
from onnxifi_backends.openvino.speedups import upsample_by_convolution
from onnxifi_py import Backend, Compiled, OnnxifiError, OnnxifiWarning, Subgraph, suggest

# isort: split
import openvino as ov  # after onnxifi_py, which switches its telemetry off

_CAPABILITY = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}


@cache
def _core() -> Any:
    return ov.Core()


@cache
def _thread_settings(limit: int) -> dict[str, object]:
    """A stream of one thread swallows a run's error, and leaves the last run's outputs in place.

    With no stream, the caller's own thread computes, and gets the error.
    """
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": limit} if limit else {}
    x = ov.opset13.parameter([1], np.float32)
    probe = _core().compile_model(
        ov.Model([x], [x]), "CPU", settings | {"ENABLE_CPU_PINNING": False}
    )
    return settings if probe.get_property("INFERENCE_NUM_THREADS") > 1 else {"NUM_STREAMS": 0}


class OpenVino(Backend):
    name = "openvino"
    saved_options = ("device", "precision")
    reentrant = True

    def __init__(self, device: str = "CPU", precision: str = "f32") -> None:
        self.device, self.precision = device.upper(), precision.lower()
        if self.precision not in _CAPABILITY:
            raise OnnxifiError(
                f"OpenVINO has no precision {precision!r}.{suggest(precision, _CAPABILITY)} "
                f"Choose from: {', '.join(_CAPABILITY)}."
            )
        present = ["CPU"] if self.device == "CPU" else _core().available_devices
        if self.device not in present and f"{self.device}.0" not in present:
            raise OnnxifiError(
                f"OpenVINO has no device {device!r} here, only {', '.join(present)}."
            )
        capabilities = _core().get_property(self.device, "OPTIMIZATION_CAPABILITIES")
        if _CAPABILITY[self.precision] not in capabilities:
            lacking = f"OpenVINO's {self.device} cannot compute in {self.precision}"
            if "FP32" not in capabilities:
                raise OnnxifiError(f"{lacking}. Ask for 'openvino:device={device},precision=f16'.")
            warnings.warn(f"{lacking}, so it uses f32.", OnnxifiWarning, stacklevel=2)
            self.precision = "f32"
        self._config: dict[str, object] = {"INFERENCE_PRECISION_HINT": self.precision}
        if self.device.startswith("NPU"):
            self.shapes = "fixed"
        self.widens_float16 = self.device == "CPU" and self.precision != "f16"
        if self.device == "CPU":
            # By default it rounds activations and attention caches to 8 bits where it can.
            self._config |= {
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
                "KV_CACHE_PRECISION": self.precision,
            }
            self._config["ENABLE_CPU_PINNING"] = False

    def supported_ops(self) -> Collection[str]:
        return rules.OPS

    def why_unsupported(self, node: ir.Node) -> str | None:
        return rules.why_not(node)

    def why_not_region(self, subgraph: Subgraph) -> str | None:
        try:
            model = convert(_core(), subgraph, with_weights=False).model
            taken = _core().query_model(model, self.device, self._config)
        except Exception as error:
            return f"OpenVINO refuses it: {_cause(error)}"
        lacking = [op for op in model.get_ordered_ops() if op.get_friendly_name() not in taken]
        if kinds := {op.get_type_name() for op in lacking} - {"Parameter", "Constant", "Result"}:
            return f"OpenVINO's {self.device} has no kernel for {min(kinds)}"
        return None

    def compile(self, subgraph: Subgraph) -> Compiled:
        return Renewing(partial(self._compile, subgraph))

    def _settings(self, threads: int) -> dict[str, object]:
        return self._config | (_thread_settings(threads) if self.device == "CPU" else {})

    def _compile(self, subgraph: Subgraph) -> Runner:
        settings = self._settings(subgraph.threads)
        try:
            converted = convert(_core(), subgraph, with_weights=True)
            flags_nan = add_nan_flag(converted.model)
            keep_infinities(converted.model)
            sharpen_softplus(converted.model)
            upsample_by_convolution(converted.model)
            guarded = add_guard(converted.model)
            add_receipt(converted.model)
            compiled = _core().compile_model(converted.model, self.device, settings)
        except RuntimeError as error:
            raise RuntimeError(_cause(error)) from error
        sources = (result.input_value(0).get_node() for result in converted.model.get_results())
        passed_on = [source.get_type_name() == "Parameter" for source in sources]
        return Runner(
            compiled,
            Ports(converted.positions, passed_on, flags_nan, guarded, subgraph.threads),
            converted.memory,
        )

    def fingerprint(self) -> str:
        device = [
            _core().get_property(self.device, key)
            for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        return repr((ov.get_version(), device, self._config, os.cpu_count()))

    def dump(self, compiled: Compiled) -> bytes:
        assert isinstance(compiled, Renewing)
        stream = compiled.runner.compiled.export_model()
        stream.seek(0, io.SEEK_END)
        ports = json.dumps(compiled.runner.ports).encode()
        stream.write(ports + len(ports).to_bytes(4))
        return bytes(stream.getvalue())

    def restore(self, data: memoryview) -> Compiled:
        end = -4 - int.from_bytes(data[-4:])
        blob = ov.Tensor(np.frombuffer(data[:end], np.uint8), shared_memory=True)
        ports = Ports(*json.loads(bytes(data[end:-4])))
        load = partial(_core().import_model, blob, self.device, self._settings(ports.threads))
        return Renewing(lambda: Runner(load(), ports, blob))

    @classmethod
    def candidates(cls) -> list[Backend]:
        capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precisions = [
            name for name, capability in _CAPABILITY.items() if capability in capabilities
        ]
        return [cls(precision=precision) for precision in precisions[:2]]


def _cause(error: Exception) -> str:
    """The engine's message, without source locations and dumps of nodes."""
    noise = "Exception from|Check '|While validating|FrontEnd API|Summary:|To facilitate|http"
    noise += "|Model wasn't|-- Conv"
    lines = [line.strip() for line in str(error).splitlines()]
    kept = [line for line in lines if line and not re.match(noise, line)]
    return re.sub(r" Operation name: .*", "", (kept or [str(error)])[-1])[:200]
