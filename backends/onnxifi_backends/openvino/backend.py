"""OpenVINO, in process."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from functools import partial

import onnx_ir as ir

from onnxifi_backends.openvino import rules
from onnxifi_backends.openvino.checks import add_checks
from onnxifi_backends.openvino.convert import convert
from onnxifi_backends.openvino.fusions import prevent_wrong_fusions
from onnxifi_backends.openvino.repairs import repair
from onnxifi_backends.openvino.runner import Ports, Renewing, Runner, compile_model, dump, load
from onnxifi_backends.openvino.sizes import pin_sizes
from onnxifi_backends.openvino.special import special_figures
from onnxifi_backends.openvino.speedups import upsample_by_convolution
from onnxifi_py import (
    Backend,
    Compiled,
    OnnxifiError,
    OnnxifiWarning,
    Refusal,
    Subgraph,
    suggest,
)

# isort: split
import openvino as ov  # after onnxifi_py, which switches its telemetry off

from onnxifi_backends.openvino.engine import cause, core, has_exact_integer_kernels, with_threads

_CAPABILITY = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}


class OpenVino(Backend):
    """One of OpenVINO's devices, at one precision."""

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
        present = ["CPU"] if self.device == "CPU" else core().available_devices
        if self.device not in present and f"{self.device}.0" not in present:
            raise OnnxifiError(
                f"OpenVINO has no device {device!r} here, only {', '.join(present)}."
            )
        capabilities = core().get_property(self.device, "OPTIMIZATION_CAPABILITIES")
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
            # Its generator of fused kernels gains a few percent, crashes on some graphs, and takes
            # quadratic time on chains.
            self._config["SNIPPETS_MODE"] = "DISABLE"

    def supported_ops(self) -> Collection[str]:
        return rules.OPS

    def why_unsupported(self, node: ir.Node) -> str | None:
        return Refusal.of(rules.why_not(node), "limit")

    def why_not_region(self, subgraph: Subgraph) -> str | None:
        """Convert it without its weights, and query the device."""
        try:
            model = convert(core(), subgraph, with_weights=False).model
            taken = core().query_model(model, self.device, self._config)
        except Exception as error:
            return f"OpenVINO refuses it: {cause(error)}"
        lacking = [op for op in model.get_ordered_ops() if op.get_friendly_name() not in taken]
        if kinds := {op.get_type_name() for op in lacking} - {"Parameter", "Constant", "Result"}:
            return f"OpenVINO's {self.device} has no kernel for {min(kinds)}"
        return None

    def compile(self, subgraph: Subgraph) -> Compiled:
        """Convert it, repair it, add the run-time checks, and compile that."""
        return Renewing(partial(self._compile, subgraph))

    def _compile(self, subgraph: Subgraph) -> Runner:
        settings = with_threads(self.device, self._config, subgraph.threads)
        try:
            integer_kernels = has_exact_integer_kernels if self.device == "CPU" else lambda: True
            converted = convert(
                core(), subgraph, with_weights=True, integer_kernels=integer_kernels
            )
            pin_sizes(converted.model)
            repair(converted.model)
            upsample_by_convolution(converted.model)
            prevent_wrong_fusions(
                converted.model, [n in subgraph.rounded_later for n in subgraph.outputs]
            )
            # Last, since the nodes that are added above lose a NaN too.
            special = special_figures(converted.model, narrow=self.precision == "f16")
            limits = add_checks(converted.model, special)
            compiled, passed_on = compile_model(converted.model, self.device, settings)
        except RuntimeError as error:
            raise RuntimeError(cause(error)) from error
        exportable = not any(
            node.op_type in ("GRU", "LSTM", "RNN") for node in subgraph.skeleton.graph.node
        )
        return Runner(
            compiled,
            Ports(converted.positions, passed_on, limits, exportable, subgraph.threads),
            converted.memory,
        )

    def fingerprint(self) -> str:
        device = [
            core().get_property(self.device, key)
            for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        return repr((ov.get_version(), device, self._config, os.cpu_count()))

    def dump(self, compiled: Compiled) -> bytes:
        assert isinstance(compiled, Renewing)
        return dump(compiled.runner, self.device, self._config)

    def restore(self, data: memoryview) -> Compiled:
        return load(data)

    @classmethod
    def candidates(cls) -> list[Backend]:
        """The processor in float32, and in its best narrower type."""
        capabilities = core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        precisions = [
            name for name, capability in _CAPABILITY.items() if capability in capabilities
        ]
        return [cls(precision=precision) for precision in precisions[:2]]
