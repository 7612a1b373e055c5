"""What Session costs beside the engines' own calls.

python scripts/bench_runtime.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxruntime
import openvino

import corpus
from onnxifi_py import Session, transform
from onnxifi_py.measure.bench import warm_up
from onnxifi_py.measure.timing import race
from synthetic import chain, small_cnn


def show(label: str, ours: partial[object], theirs: Callable[[], object], target: float) -> None:
    warm_up(ours.func.__self__, [ours.args[1]])
    times = race({"ours": ours, "theirs": theirs}, seconds=12)
    a, b = (timing.median * 1e3 for timing in times.values())
    print(f"{label}: {a:.3f} ms against {b:.3f} ms, {a / b:.2f}x (target {target}x)", flush=True)


def direct(model: str | bytes, feed: corpus.Feed) -> Callable[[], object]:
    """OpenVINO at its quickest: shared inputs, and results left in its own buffers."""
    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    request = compiled.create_infer_request()

    def call() -> object:
        for name, array in feed.items():
            request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
        return request.infer(share_outputs=True)

    return call


def real_models() -> None:
    for name in ("resnet50", "minilm", "light_squeezenet"):
        path, feed = corpus.path(name), corpus.sample(name)
        ours = partial(Session(transform(path, strict=True)).run, None, feed)
        show(f"{name}, one region, against OpenVINO", ours, direct(str(path), feed), 1.05)
    for name, op, target in (("vit", "LayerNormalization", 1.1), ("resnet50", "Add", 1.4)):
        path, feed = corpus.path(name), corpus.sample(name)
        session = Session(transform(path, deny=[op], strict=True))
        plain = partial(onnxruntime.InferenceSession(path).run, None, feed)
        label = f"{name} without {op}, {len(session.regions)} regions, against onnxruntime"
        show(label, partial(session.run, None, feed), plain, target)


def small_model() -> None:
    model, feed = small_cnn(), {"v0": np.random.default_rng(0).random((1, 3, 96, 96), np.float32)}
    ours = partial(Session(transform(model, strict=True)).run, None, feed)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    show(
        "A small CNN, against OpenVINO at that batch",
        ours,
        direct(model.SerializeToString(), feed),
        1.05,
    )


def quantised() -> None:
    """ResNet-50 from onnxruntime's quantiser, with a scale for each channel of the weights."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._left = (corpus.sample("resnet50", index) for index in range(3))

        def get_next(self) -> corpus.Feed | None:
            return next(self._left, None)

    feed = corpus.sample("resnet50")
    for kind in (quantization.QuantType.QInt8, quantization.QuantType.QUInt8):
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/m.onnx"
            quantization.quantize_static(
                corpus.path("resnet50"), path, Samples(), per_channel=True, activation_type=kind
            )
            ours = partial(Session(transform(path, strict=True)).run, None, feed)
            plain = partial(onnxruntime.InferenceSession(path).run, None, feed)
            show(f"ResNet-50 in {kind}, against onnxruntime", ours, plain, 1)
            show("The same against OpenVINO's own quantisation", ours, direct(path, feed), 1)


def second_start() -> None:
    """In new processes, from the saved file until the first result. Imports and checks are not counted."""
    code = """if True:
        import sys, time, numpy, onnxifi_py
        session, feed = onnxifi_py.Session, dict(numpy.load(sys.argv[2]))
        onnxifi_py.load_backend("openvino"), onnxifi_py.load_backend("onnxruntime")
        started = time.perf_counter()
        session(sys.argv[1], strict=True, check="never").run(None, feed)
        print(time.perf_counter() - started)"""
    for name in ("resnet50", "minilm", "vit", "ppocr", "piper"):
        with tempfile.TemporaryDirectory() as folder:
            transform(corpus.path(name)).save(f"{folder}/m.onnx")
            command = [
                sys.executable,
                "-c",
                code,
                f"{folder}/m.onnx",
                corpus.CACHE / f"{name}.0.npz",
            ]
            caches = ["", f"{folder}/a", f"{folder}/a", "", f"{folder}/b", f"{folder}/b"]
            times = [
                float(subprocess.check_output(command, env=os.environ | {"ONNXIFI_CACHE": c}))
                for c in caches
            ]
        none, first, second = (min(times[i::3]) for i in range(3))
        print(
            f"{name} starts in {first:.2f} s, then {second:.2f} s: {first / second:.1f}x (target 2x); "
            f"{none:.2f} s with no cache"
        )


def tiny_pieces() -> None:
    feed = {"v0": np.ones(4, np.float32)}
    session = Session(transform(chain(100, every=2), deny=["Tanh"], strict=True))
    relu, tanh = (chain(1, every=every).SerializeToString() for every in (2, 1))
    assert onnx.load_from_string(tanh).graph.node[0].op_type == "Tanh"
    first, second = direct(relu, feed), partial(onnxruntime.InferenceSession(tanh).run, None, feed)

    def engines() -> None:
        for _ in range(50):
            first()
            second()

    show("100 tiny pieces, against 100 calls", partial(session.run, None, feed), engines, 2)


if __name__ == "__main__":
    print(openvino.Core().get_property("CPU", "FULL_DEVICE_NAME").strip(), end=", ")
    print(*openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    os.environ["ONNXIFI_CACHE"] = ""
    tiny_pieces()
    small_model()
    real_models()
    quantised()
    second_start()
