"""The FP8 codec beside ml_dtypes, onnxruntime's Cast and PyTorch.

python scripts/bench_fp8.py
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch

import corpus  # noqa: F401  (switches telemetry off)
from onnxifi_py import fp8
from onnxifi_py.measure.timing import Timing, race

E4M3 = ml_dtypes.float8_e4m3fn


def show(label: str, times: dict[str, Timing]) -> None:
    ours = times.pop("ours").median
    others = ", ".join(f"{timing.median / ours:.2f}x {name}" for name, timing in times.items())
    print(f"{label}: {ours * 1e3:.4g} ms; the speed is {others}")


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal(16_000_000, np.float32) * 50
    small, codes = x[:100], x.astype(E4M3)
    wide, narrow = torch.from_numpy(x), torch.from_numpy(x).to(torch.float8_e4m3fn)
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (float8e4m3fn[N] y) { y = Cast<to=17>(x) }'
    cast = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)}
    encoders = {
        "ours": lambda: fp8.encode(x, E4M3),
        "ml_dtypes": lambda: x.astype(E4M3),
        "onnxruntime": lambda: cast.run_with_ort_values(None, feed),
        "torch": lambda: wide.to(torch.float8_e4m3fn),
    }
    show("encode 16 million", race(encoders, 8))
    decoders = {
        "ours": lambda: fp8.decode(codes),
        "ml_dtypes": lambda: codes.astype(np.float32),
        "torch": narrow.float,
    }
    show("decode 16 million", race(decoders, 6))
    few = {
        "ours": lambda: fp8.encode(small, E4M3),
        "a clip and ml_dtypes": lambda: np.clip(small, -448, 448).astype(E4M3),
    }
    show("encode 100", race(few, 2))
