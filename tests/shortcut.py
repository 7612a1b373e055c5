"""A model that is slow on onnxruntime, and a backend that knows its answer. No noise hides that gain."""

import os
import time

import numpy as np
import onnx

from helpers import parse
from onnxifi_py import Backend, DeclinedError

POWERS = " ".join(f"v{n + 1} = Pow(v{n}, one)" for n in range(12))
MODEL = parse(
    f"g (float[N] x) => (float[N] y) <float one = {{1}}> {{ v0 = Abs(x) {POWERS} y = Abs(v12) }}"
)


def saved(path="model.onnx"):
    onnx.save(MODEL, path)
    return path


def request(seed=0, size=50_000):
    return {"x": np.random.default_rng(seed).standard_normal(size, np.float32)}


class Shortcut(Backend):
    name = "shortcut"
    shapes = "open"

    def __init__(self, fault=""):
        self.fault = fault
        self.precision = "bf16" if fault == "rounds" else "f32"

    def supported_ops(self):
        return {"Abs", "Pow"}

    def compile(self, subgraph):
        def run(x):
            if np.isnan(x[:1]).any():
                raise DeclinedError("NaN")
            if self.fault == "dies":
                os.abort()
            if self.fault == "slow":
                time.sleep(0.02)
            return [abs(x) * np.float32({"wrong": 2, "rounds": 1.002}.get(self.fault, 1))]

        return run
