"""Ship models to Qualcomm's emulator, beside what its own partitioner does with them.

    python scripts/bench_npu.py [CASE ...]

The emulator shows what the compiler takes and what it computes, and nothing of a device's speed.
"""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import corpus

RECENT = {"soc_model": "57", "enable_htp_fp16_precision": "1"}
INTEGER_ONLY = {"soc_model": "35", "htp_arch": "68"}
# Stock onnxruntime, in a process that imports nothing of ours.
_STOCK = """
import json, sys, time
import numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
model, settings, inputs, outputs = sys.argv[1:]
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
options.log_severity_level = 4
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
options.add_provider_for_devices(devices[:1], json.loads(settings) | {"backend_path": qnn.get_qnn_htp_path()})
started = time.perf_counter()
session = ort.InferenceSession(model, options, enable_fallback=False)
seconds = time.perf_counter() - started
shares = session.get_provider_graph_assignment_info()
graphs = sum(share.ep_name == qnn.EP_NAME for share in shares)
left = [node.name for share in shares if share.ep_name != qnn.EP_NAME for node in share.get_nodes()]
if inputs:
    np.savez(outputs, *session.run(None, dict(np.load(inputs))))
assert "onnxifi_py" not in sys.modules
print(json.dumps({"seconds": seconds, "graphs": graphs, "left": left}), file=sys.stderr)
"""


def on_stock(
    model: Path, chip: dict[str, str], feed: corpus.Feed | None = None
) -> dict[str, Any] | None:
    """Its time to start, graphs, nodes left to the CPU and outputs. None if it does not load."""
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "in.npz"), Path(folder, "out.npz")
        arrays: dict[str, Any] = feed or {}
        np.savez(inputs, **arrays)
        arguments = model, json.dumps(chip), inputs if feed else "", outputs
        done = subprocess.run(
            [sys.executable, "-c", _STOCK, *arguments], capture_output=True, text=True
        )
        if done.returncode:
            print(*done.stderr.splitlines()[-1:], file=sys.stderr)
            return None
        found: dict[str, Any] = json.loads(done.stderr.splitlines()[-1])
        return found | {"outputs": [*np.load(outputs).values()] if feed else []}


def error_of(outputs: list[np.ndarray], model: Path, feed: corpus.Feed) -> float:
    """The largest relative error of an output, against unoptimised onnxruntime."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)
    pairs = zip(outputs, expected, strict=True)
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def with_fixed_shapes(model: Path, feed: corpus.Feed, target: Path) -> None:
    """What Qualcomm's users do first."""
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    proto = onnx.load(model)
    for name, array in feed.items():
        make_input_shape_fixed(proto.graph, name, array.shape)
    onnx.save(onnx.shape_inference.infer_shapes(proto), target)


def quantized(model: Path, feeds: list[corpus.Feed], bits: int) -> None:
    """In place, by Qualcomm's own recipe. With 0 bits, only its preprocessing."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = iter(feeds)

        def get_next(self) -> corpus.Feed | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    qnn.qnn_preprocess_model(model, model, fuse_layernorm=True)
    if not bits:
        return
    kind = quantization.QuantType.QUInt16 if bits == 16 else quantization.QuantType.QUInt8
    config = qnn.get_qnn_qdq_config(model, Reader(), activation_type=kind)
    quantization.quantize(model, model, config)


@dataclass(frozen=True)
class Case:
    name: str  # in the corpus
    chip: dict[str, str]
    bits: int | None = None
    values: dict[str, int] = field(default_factory=dict)
    cut: Callable[[np.ndarray], np.ndarray] = lambda array: array  # the emulator is slow

    @property
    def spec(self) -> str:
        return f"qnn:soc_model={self.chip['soc_model']}"

    def feed(self, index: int) -> corpus.Feed:
        return {
            k: np.array(self.cut(v), order="C") for k, v in corpus.sample(self.name, index).items()
        }

    def write(self, target: Path) -> None:
        with_fixed_shapes(corpus.path(self.name), self.feed(0), target)
        if self.bits:
            quantized(target, [self.feed(0), self.feed(1)], self.bits)


def _corner(picture: np.ndarray) -> np.ndarray:
    return picture[..., 192:320, 192:320]


CASES = {
    "PP-OCR": Case("ppocr", RECENT, cut=_corner),
    "ResNet-50": Case("resnet50", RECENT),
    "ResNet-50 int8": Case("resnet50", INTEGER_ONLY, 8),
    "MiniLM": Case("minilm", RECENT, cut=lambda ids: ids[:, :16]),
    "MiniLM 16-bit": Case("minilm", RECENT, 16, cut=lambda ids: ids[:, :16]),
    "Silero": Case("silero", RECENT, values={"sr": 16000}),
}


def measure(title: str, case: Case, folder: Path) -> None:
    from onnxifi_py import compile_model, load_backend, transform
    from onnxifi_py.model.costs import Costs
    from onnxifi_py.model.read import read

    model, compiled = folder / "model.onnx", folder / "compiled.onnx"
    case.write(model)
    theirs, backend = on_stock(model, case.chip, case.feed(2)), load_backend(case.spec)
    started = time.perf_counter()
    part = transform(model, backend, values=case.values)
    seconds = time.perf_counter() - started
    result = compile_model(part, compiled, [case.feed(0)])
    ours = on_stock(compiled, case.chip, case.feed(2))
    compile_model(part, folder / "apart.onnx", embed=False)
    apart = on_stock(folder / "apart.onnx", case.chip)
    if ours is None or apart is None:
        sys.exit(f"{title}: the compiled file does not load")
    print(
        f"{title}: {ours['graphs']} graphs with {result.flops_precompiled / result.flops:.2%} of the FLOPs, "
        f"{len(result.moved)} nodes moved, error {error_of(ours['outputs'], model, case.feed(2)):.1e}"
    )
    if theirs is None:
        print("  Qualcomm alone does not load it")
        return
    source = read(model).model  # its share is estimated as ours is
    flops = {node.name: Costs.of(source).flops_within(node) for node in source.graph.nodes}
    share = 1 - sum(flops.get(name, 0) for name in theirs["left"]) / sum(flops.values())
    error = error_of(theirs["outputs"], model, case.feed(2))
    print(
        f"  Qualcomm alone: {theirs['graphs']} graphs with {share:.2%}, error {error:.1e}, "
        f"and starts in {theirs['seconds']:.2f} s. "
        f"transform takes {seconds / theirs['seconds']:.1f}x that, and our file starts "
        f"{theirs['seconds'] / ours['seconds']:.1f}x as fast, "
        f"or {theirs['seconds'] / apart['seconds']:.1f}x with --no-embed"
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(each, CASES[each], Path(scratch))
