"""Every feature through the API and the command line, on models of two sizes, ten times apart.

    python scripts/bench_features.py [real | generated] [FEATURE ...]

A command's time includes starting Python.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import corpus
import onnxifi_py as api
from onnxifi_py.report.html import html_report
from synthetic import mixer

PROGRAM = Path(sys.executable).with_name("partition")
OPS = "Add Cast CastLike Conv Div Erf MatMul Mul ReduceMean Reshape Shape Sqrt Sub Sum Transpose"
FRAMES = 200  # two seconds of sound
FEED: dict[str, np.ndarray] = {}
INTEGER_CHIP = "qnn:soc_model=QCS6490"


def export_whisper(size: str, target: Path) -> None:
    """The encoder, with an open batch."""
    import torch
    import transformers

    encoder = transformers.WhisperModel.from_pretrained(f"openai/whisper-{size}").encoder.eval()
    positions = encoder.embed_positions.weight[: FRAMES // 2]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    encoder.config.max_source_positions = FRAMES // 2
    torch.onnx.export(
        encoder,
        (torch.zeros(2, 80, FRAMES),),
        target,
        input_names=["v0"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        opset_version=20,
        external_data=False,
        verbose=False,
    )


def whisper(size: str) -> tuple[int, ...]:
    path = corpus.cached(corpus.CACHE / f"whisper_{size}.onnx", partial(export_whisper, size))
    shutil.copyfile(path, "m.onnx")
    return 1, 80, FRAMES


def generated(blocks: int) -> tuple[int, ...]:
    onnx.save(mixer(blocks), "m.onnx")
    return 8, 64


def fixed() -> dict[str, Any]:
    return {"shapes": {"v0": FEED["v0"].shape}}


def first_result(spec: str, **options: Any) -> None:
    with api.Session(api.transform("m.onnx", spec, **options)) as session:
        session.run(None, FEED)


def settle() -> None:
    session = api.InferenceSession("m.onnx")
    for scale in (1, 2, 3):
        session.run(None, {"v0": FEED["v0"] / scale})
    session.settle()


cut = partial(api.transform, "m.onnx", "npu.toml")
MODELS = {
    "real": [partial(whisper, size) for size in ("tiny", "small")],
    "generated": [partial(generated, blocks) for blocks in (100, 1000)],  # of ten nodes
}
FEATURES: dict[str, tuple[str, Callable[[], object]]] = {
    "cut": ("m.onnx -b npu.toml", lambda: cut().save("out.onnx")),
    "shape": ("m.onnx -b npu.toml {shape}", lambda: cut(**fixed()).save("out.onnx")),
    "explain": ("m.onnx -b npu.toml --explain --dry-run", lambda: cut().to_dict()),
    "html": ("m.onnx -b npu.toml --html out.html --dry-run", lambda: html_report(cut(), "m")),
    "stages": ("m.onnx --stages 4", lambda: api.transform("m.onnx", stages=4).save("out.onnx")),
    "split": ("split m.onnx -b npu.toml {x} -o cli", lambda: api.split(cut(), "api", FEED)),
    "run": ("run m.onnx {x}", partial(first_result, "openvino")),
    "worker": (
        "run m.onnx -b openvino:isolate=true {x}",
        partial(first_result, "openvino:isolate=true"),
    ),
    "profile": ("run m.onnx -b npu.toml {x}", partial(first_result, "npu.toml")),
    "torch": ("run m.onnx -b torch {x}", partial(first_result, "torch")),
    "verify": ("verify m.onnx {x}", lambda: api.verify("m.onnx", FEED)),
    "fp8": ("quantize m.onnx {x}", lambda: api.quantize("m.onnx", FEED).save("out.onnx")),
    "bench": (
        "bench m.onnx {x} --seconds 1",
        lambda: api.bench(api.transform("m.onnx"), FEED, seconds=1),
    ),
    "tune": ("tune m.onnx {x} --budget 10", lambda: api.tune("m.onnx", FEED, budget=10)),
    "settle": ("", settle),
    "qnn": (
        "m.onnx -b qnn {shape}",
        lambda: api.transform("m.onnx", "qnn", **fixed()).save("out.onnx"),
    ),
    "compile": (
        "compile m.onnx -b qnn {shape} {x}",
        lambda: api.compile_model(api.transform("m.onnx", "qnn", **fixed()), "out.onnx", FEED),
    ),
    "int16": (
        f"quantize m.onnx -b {INTEGER_CHIP} --type int16 {{shape}} {{x}}",
        lambda: api.quantize("m.onnx", FEED, dtype="int16", backend=INTEGER_CHIP, **fixed()).save(
            "out.onnx"
        ),
    ),
}


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _run(words: str) -> None:
    """A check that fails has taken its time too."""
    done = subprocess.run([PROGRAM, *words.split()], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr


def timed(name: str, shape: tuple[int, ...]) -> str:
    words, call = FEATURES[name]
    words = words.format(x="--inputs x.npz", shape=f"--shape v0={'x'.join(map(str, shape))}")
    command = partial(_run, words)
    return f"{seconds(call):.1f}" + (f" / {seconds(command):.1f}" if words else "")


def main(kind: str = "real", *names: str) -> None:
    os.environ["ONNXIFI_CACHE"] = ""
    Path("npu.toml").write_text(f'ops = "{OPS}"\nmax_rank = 4')
    for name in names or FEATURES:
        cells = []
        for write in MODELS[kind]:
            shape = write()
            FEED["v0"] = np.random.default_rng(0).standard_normal(shape, np.float32)
            np.savez("x.npz", v0=FEED["v0"])
            cells.append(timed(name, shape))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    import torch  # noqa: F401  (so that no call's time includes its import)

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
