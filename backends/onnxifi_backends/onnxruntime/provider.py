"""One of onnxruntime's execution providers, and what it really takes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import onnx
import onnxruntime as ort

from onnxifi_backends.onnxruntime.stock import new_options, new_session
from onnxifi_py import OnnxifiError, Subgraph, suggest

_SUFFIX = "ExecutionProvider"
# The options that a model file may hold: none is a path, a library or an address.
PLAIN_OPTIONS = tuple(
    """device_id device_type precision use_tf32 prefer_nhwc cudnn_conv_algo_search trt_fp16_enable
    trt_bf16_enable trt_builder_optimization_level trt_max_workspace_size migraphx_fp16_enable
    migraphx_bf16_enable ModelFormat MLComputeUnits RequireStaticInputShapes backend_type
    htp_performance_mode enable_htp_fp16_precision soc_model htp_arch vtcm_mb
    htp_graph_finalization_optimization_mode""".split()
)
_DEFAULTS = {
    "CUDAExecutionProvider": {"use_tf32": "0"},  # or float32 products would keep 10 bits
    "CoreMLExecutionProvider": {"ModelFormat": "MLProgram"},
}
_TENSORRT_SWITCHES = (
    *("_enable", "_fallback", "_subgraphs", "_log", "_compatible", "_model"),
    *("_native_calibration_table", "_engine_build", "_timing_cache"),
)
_PRECISION_SWITCHES = {
    "trt_bf16_enable": "bf16",
    "migraphx_bf16_enable": "bf16",
    "trt_fp16_enable": "f16",
    "migraphx_fp16_enable": "f16",
    "enable_htp_fp16_precision": "f16",
    "use_tf32": "tf32",
}
_PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_USUAL_PRECISION = {"CoreML": "f16", "OpenVINO": "f16", "QNN": "f16", "Tensorrt": "tf32"}
_IN_WORDS = {"0": "False", "1": "True"}
_OPTIMISES_ITSELF = ("OpenVINOExecutionProvider",)
# These leave shape arithmetic to the host on purpose, inside a region.
_OWN_KERNELS = tuple(f"{name}{_SUFFIX}" for name in ("CUDA", "ROCM", "Dml", "WebGpu", "CANN"))
# The name that an OrtValue has for each provider's memory.
MEMORIES = dict.fromkeys(("CUDA", "Tensorrt", "NvTensorRTRTX", "ROCM", "MIGraphX"), "cuda")
MEMORIES |= {"WebGpu": "webgpu"}
_MOVES = frozenset("Cast Concat Gather Reshape Slice Split Squeeze Transpose Unsqueeze".split())
_SHAPE_ARITHMETIC = _MOVES | {"Add", "Div", "Equal", "Mul", "Sub", "Where"}
_SIZES = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_registered: set[str] = set()


class Provider:
    """A provider with its options. Making one checks that it starts."""

    def __init__(self, written: str, options: Mapping[str, str]) -> None:
        self._options = {key: str(value) for key, value in options.items()}
        if library := self._options.pop("library", None):
            _register(os.path.abspath(library), written)
        built_in = (
            ort.get_available_providers()
        )  # which lists plugins too, once they are registered
        devices = [each for each in ort.get_ep_devices() if "library_path" in each.ep_metadata]
        # Azure is no device: it sends the inputs to an address that the model names.
        here = {*built_in, *(device.ep_name for device in devices)} - {f"Azure{_SUFFIX}"}
        if (name := _find(written, here)) is None and library:
            raise OnnxifiError(
                f"{library} was loaded, but offers no device for {written!r} on this machine. "
                f"There are devices for: {', '.join(sorted(here))}."
            )
        if name is None:
            raise OnnxifiError(
                f"This onnxruntime has no provider {written!r}.{suggest(written, here)} It has: "
                f"{', '.join(sorted(here))}. Install a build that has it, or give a plugin's library=PATH."
            )
        self.name = name
        if name == f"Tensorrt{_SUFFIX}":  # whose switches take only words
            switches = (key for key in self._options if key.endswith(_TENSORRT_SWITCHES))
            self._options |= {
                k: _IN_WORDS.get(self._options[k], self._options[k]) for k in switches
            }
        self._devices = [device for device in devices if device.ep_name == name][:1]
        self.saved = {"provider": name} | {
            k: v for k, v in self._options.items() if k in PLAIN_OPTIONS
        }
        self._check_that_it_starts()

    @property
    def device(self) -> tuple[str, int] | None:
        """Where its values can stay between runs."""
        kind = MEMORIES.get(self.name.removesuffix(_SUFFIX))
        return (kind, int(self._options.get("device_id", 0))) if kind else None

    @property
    def precision(self) -> str:
        """What it computes float32 models in, by its options and its defaults."""
        settings = _DEFAULTS.get(self.name, {}) | self._options
        for key, precision in _PRECISION_SWITCHES.items():
            if settings.get(key, "0").lower() in ("1", "true"):
                return precision
        if (written := settings.get("precision", "").lower()) in _PRECISIONS:
            return _PRECISIONS[written]
        on_cpu = (
            settings.get("MLComputeUnits") == "CPUOnly" or settings.get("backend_type") == "cpu"
        )
        if on_cpu or (
            self.name in _OPTIMISES_ITSELF and settings.get("device_type", "CPU") == "CPU"
        ):
            return "f32"
        return _USUAL_PRECISION.get(self.name.removesuffix(_SUFFIX), "f32")

    def _check_that_it_starts(self) -> None:
        """onnxruntime only logs that a provider's libraries are missing, and goes on without it."""
        text = (
            '<ir_version: 8, opset_import: ["": 13]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
        )
        options = new_options()
        session = new_session(onnx.parser.parse_model(text), options, self.choose(options))
        if self.name not in session.get_providers():
            raise OnnxifiError(
                f"{self.name} did not start. Check its options, drivers and libraries."
            )

    def takes(self, model: onnx.ModelProto) -> bool:
        """Whether it computes any of the model's nodes."""
        options = new_options()
        shares = new_session(
            model, options, self.choose(options)
        ).get_provider_graph_assignment_info()
        return any(share.ep_name == self.name for share in shares)

    def choose(self, options: Any) -> list[tuple[str, dict[str, str]]] | None:
        """Set the session's options, and return its `providers` argument."""
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.name in _OPTIMISES_ITSELF:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings = _DEFAULTS.get(self.name, {}) | self._options
        if not self._devices:
            return [(self.name, settings)]
        options.add_provider_for_devices(self._devices, settings)
        return None

    def left_to_cpu(self, session: Any, subgraph: Subgraph) -> str | dict[str, str] | None:
        """A reason for each node that it passed on, or one for all if optimising renamed those."""
        shares = session.get_provider_graph_assignment_info()
        passed = [
            node for share in shares if share.ep_name != self.name for node in share.get_nodes()
        ]
        originals = {node.name: node for node in subgraph.skeleton.graph.node}
        if self.name in _OWN_KERNELS:
            computes = any(share.ep_name == self.name for share in shares)
            excused = _size_arithmetic(subgraph, _SHAPE_ARITHMETIC if computes else _MOVES)
            made = (node for node in passed if node.name not in originals)  # by the optimiser
            excused.update(node.name for node in made if node.op_type in _MOVES)
            passed = [node for node in passed if node.name not in excused]
        reason = f"{self.name.removesuffix(_SUFFIX)} leaves it to the CPU"
        named = {node.name: reason for node in passed if node.name in originals}
        return named or (reason if passed else None)


def _size_arithmetic(subgraph: Subgraph, on_indices: frozenset[str]) -> set[str]:
    """The nodes that descend only from shapes and small constants, or are these ops on indices.

    A shape that has crossed a cut is known by its type: a few int64s.
    """
    graph, found = subgraph.skeleton.graph, set()
    sizes = {
        "",
        *(tensor.name for tensor in graph.initializer if tensor.name not in subgraph.weights),
        *(name for name in subgraph.inputs if _may_be_a_shape(subgraph, name)),
    }
    for node in graph.node:
        has_indices = all(subgraph.element_type(name) in _SIZES for name in node.output)
        if node.op_type in ("Shape", "Size") or sizes.issuperset(node.input):
            sizes.update(node.output)
            found.add(node.name)
        elif has_indices and node.op_type in on_indices:
            found.add(node.name)
    return found


def _may_be_a_shape(subgraph: Subgraph, name: str) -> bool:
    shape = subgraph.shape(name)
    is_short = shape == () or shape in [(rank,) for rank in range(1, 9)]
    return is_short and subgraph.element_type(name) == onnx.TensorProto.INT64


def _find(written: str, names: Any) -> str | None:
    short = written.lower().removesuffix(_SUFFIX.lower())
    return next((str(n) for n in names if n.removesuffix(_SUFFIX).lower() == short), None)


def _register(library: str, written: str) -> None:
    """Some plugins take the name that they are registered under, and others keep their own."""
    known = {
        device.ep_name: device.ep_metadata.get("library_path") for device in ort.get_ep_devices()
    }
    name = written if written.endswith(_SUFFIX) else written + _SUFFIX
    if known.get(_find(written, known) or "") is None and library not in _registered:
        ort.register_execution_provider_library(name, library)
        _registered.add(library)
