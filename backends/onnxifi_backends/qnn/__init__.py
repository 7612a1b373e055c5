"""Qualcomm's NPU, through its plugin for onnxruntime. On x86-64 that runs an emulator."""

from __future__ import annotations

import platform
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxifi_backends.onnxruntime import OnnxRuntime
from onnxifi_backends.onnxruntime.provider import PLAIN_OPTIONS
from onnxifi_backends.qnn import faults, log
from onnxifi_backends.qnn.repairs import REPAIRS
from onnxifi_backends.qnn.special import Guarded
from onnxifi_py import (
    Backend,
    Compiled,
    OnnxifiError,
    Refusal,
    Rewrite,
    Subgraph,
    standard_ops,
    suggest,
)

try:
    import onnxruntime_qnn
except ImportError as error:
    raise ImportError("install it with: pip install 'onnxifi-py[qnn]'") from error

CHIPS = {
    "SM8350": 30,
    "SM7325": 35,
    "QCS6490": 35,
    "SM8450": 36,
    "SM8475": 42,
    "SM8550": 43,
    "SM8650": 57,
    "SC8380XP": 60,
    "SM8750": 69,
    "SM8850": 87,
    "SC8480XP": 88,
}
_INTEGER_ONLY = {30: "68", 35: "68"}  # with their htp_arch
_OTHER_WORDS = "chip model soc soc-model soc_id soc_model socmodel target".split()
_WARNINGS = 2  # a log level
_IS_EMULATED = platform.machine().lower() in ("x86_64", "amd64")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_PROBE = """<ir_version: 8, opset_import: ["": 13]> g (uint8[1, 8] x) => (uint8[1, 8] y)
<float s = {0.1}, uint8 z = {9}> { a = DequantizeLinear(x, s, z) b = Sigmoid(a) y = QuantizeLinear(b, s, z) }"""


class Qnn(OnnxRuntime):
    """`soc_model` is a chip's name or Qualcomm's number. Other options go to the provider."""

    name = "qnn"
    shapes = "fixed"
    takes_idle_regions = False
    saturates = True
    saved_options = PLAIN_OPTIONS

    @classmethod
    def candidates(cls) -> list[Backend]:
        return []

    def __init__(self, soc_model: str | int | None = None, **provider_options: Any) -> None:
        for key, value in provider_options.items():  # it would ignore them, and take another chip
            if str(value).upper() in CHIPS or key.lower() in _OTHER_WORDS:
                raise OnnxifiError(f"Name the chip as soc_model={value}, not {key}={value}.")
        # A device knows its own chip. Without one the emulator computes in float32, as none does.
        number = _number(soc_model or ("SM8650" if _IS_EMULATED else 0))
        settings: dict[str, Any] = {"soc_model": number, "offload_graph_io_quantization": 0}
        if number in _INTEGER_ONLY:
            settings["htp_arch"] = _INTEGER_ONLY[number]
        settings |= provider_options
        self._is_integer_only = str(settings.get("htp_arch")) == "68"
        if not self._is_integer_only:
            settings.setdefault("enable_htp_fp16_precision", 1)
        paths = onnxruntime_qnn.get_library_path(), onnxruntime_qnn.get_qnn_htp_path()
        with log.without_banner():
            super().__init__(provider="QNN", library=paths[0], backend_path=paths[1], **settings)
        is_known = number in CHIPS.values() and not provider_options
        if self._provider and not (
            is_known or self._provider.takes(onnx.parser.parse_model(_PROBE))
        ):
            raise OnnxifiError(
                f"Qualcomm's compiler does not start for soc_model={number}. Check its options."
            )

    @property
    def options(self) -> dict[str, str]:
        implied = {"provider": "QNNExecutionProvider", "enable_htp_fp16_precision": "1"}
        return {key: value for key, value in super().options.items() if implied.get(key) != value}

    def supported_ops(self) -> Collection[str]:
        """All that might be: the provider fuses ops that it lacks alone."""
        ours = super().supported_ops()
        return standard_ops() | {op for op in ours if op.startswith("com.microsoft::")}

    def why_unsupported(self, node: ir.Node) -> str | None:
        """What is known ahead. The provider is asked about the rest, region by region."""
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            return Refusal("QNN has no control flow", "limit")
        for value in (value for value in (*node.inputs, *node.outputs) if value and value.name):
            if value.shape is None or not value.shape.is_static():
                return Refusal("QNN needs fixed shapes", "open-shape")
        return faults.why_wrong(node)

    def why_not_at_cut(self, value: ir.Value) -> str | None:
        """A chip without float arithmetic cannot quantise its inputs."""
        if self._is_integer_only and value.dtype in _FLOATS:
            return "a float tensor (the chip has only integers)"
        return super().why_not_at_cut(value)

    def why_not_region(self, subgraph: Subgraph) -> str | Mapping[str, str] | None:
        """With the reasons that the provider logs."""
        with log.captured() as lines:
            answer = super().why_not_region(subgraph)
        if not isinstance(answer, Mapping):
            return answer and log.without_names(answer)
        said = log.vendor_reasons(lines)
        return {name: said.get(name, reason) for name, reason in answer.items()}

    def rewrites(self) -> Sequence[Rewrite]:
        return REPAIRS

    def compile(self, subgraph: Subgraph) -> Compiled:
        """A precompiled file has no fallback that could take a run."""
        run = super().compile(subgraph)
        return run if "com.microsoft::EPContext" in subgraph.ops else Guarded(run, subgraph)

    def describe(self) -> Mapping[str, str]:
        number = self.options["soc_model"]
        return {
            "version": onnxruntime_qnn.__version__,
            "chip": ", ".join(name for name in CHIPS if str(CHIPS[name]) == number) or number,
            "runs on": "Qualcomm's emulator" if _IS_EMULATED else "the device",
        }

    def _options(self, subgraph: Subgraph, optimise: bool) -> Any:
        options = super()._options(subgraph, optimise)
        if log.is_wanted.get():
            options.logid, options.log_severity_level = log.LOG_ID, _WARNINGS
        return options


def _number(chip: str | int) -> int:
    written = str(chip).strip().upper()
    if not (written.isdecimal() or written in CHIPS):
        raise OnnxifiError(
            f"There is no chip {chip!r}.{suggest(written, CHIPS)} "
            f"Give Qualcomm's number for it, or one of: {', '.join(CHIPS)}."
        )
    return CHIPS.get(written) or int(written)
