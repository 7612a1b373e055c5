"""The torch backend on the processor, beside the publishers' own modules in eager PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
import transformers

import corpus
from onnxifi_py import Session, transform
from onnxifi_py.measure.bench import warm_up
from onnxifi_py.measure.timing import race
from onnxifi_py.runtime.checks.difference import error

REPOS = {
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def eager(name: str, feed: corpus.Feed) -> Callable[[], object]:
    tensors = {key: torch.from_numpy(array) for key, array in feed.items()}
    if name == "minilm":
        encoder = transformers.AutoModel.from_pretrained(REPOS[name], add_pooling_layer=False)
        return torch.inference_mode()(partial(encoder.eval(), **tensors))
    return torch.inference_mode()(partial(corpus.torch_module(REPOS[name]), *tensors.values()))


def measure(name: str, spec: str) -> None:
    feed, part = corpus.sample(name), transform(corpus.path(name), spec, strict=True)
    warm_up(session := Session(part), [feed])
    calls = {
        "ours": partial(session.run, None, feed),
        "onnxruntime": partial(onnxruntime.InferenceSession(corpus.path(name)).run, None, feed),
    }
    distance = error(calls["ours"](), calls["onnxruntime"]())
    calls |= {"eager": eager(name, feed)} if name in REPOS else {}  # PP-OCR is no PyTorch model
    times = {key: timing.median for key, timing in race(calls, 3 * len(calls)).items()}
    ours = times.pop("ours")
    ratios = ", ".join(f"{ours / seconds:.2f}x {key}'s time" for key, seconds in times.items())
    print(
        f"{name}: {part.totals.share:.0%} offloaded, error {distance:.0e}, {ours * 1e3:.1f} ms, {ratios}"
    )


if __name__ == "__main__":
    for model in sys.argv[2:] or (*REPOS, "ppocr"):
        measure(model, sys.argv[1] if sys.argv[1:] else "torch:device=cpu")
