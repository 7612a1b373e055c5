"""Tuned models beside onnxruntime, its OpenVINO provider, and every single engine.

    python3.13 -m venv peer && peer/bin/pip install onnxruntime-openvino
    python scripts/bench_tune.py peer/bin/python [MODEL ...]

Each model is tuned on three samples, and then checked and timed on three others.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import corpus
from onnxifi_py import Session, load_backend, transform, tune
from onnxifi_py.measure.bench import warm_up
from onnxifi_py.runtime.checks.difference import error

MODELS = (
    "resnet50",
    "vit",
    "distilgpt2",
    "minilm",
    "ppocr",
    "minilm_int8",
    "piper",
    "kokoro",
    "silero",
)
TOLERANCES = {"2e-2": 2e-2, "full": 1e-4}
PEER_SETTINGS = ("default", "f32", "f32 fixed", "bf16", "bf16 fixed")
UNSEEN, BLOCK, ROUNDS = (3, 4, 5), 0.15, 4
PAUSE = 0.15  # seconds in which the threads that the previous engine left spinning go to sleep
Block = Callable[[], list[float]]


def local(
    session: Session | onnxruntime.InferenceSession, feeds: list[corpus.Feed]
) -> tuple[Block, list[np.ndarray]]:
    turns = itertools.cycle(feeds)

    def block() -> list[float]:
        times, end = [], time.perf_counter() + BLOCK
        while (start := time.perf_counter()) < end or len(times) < 2 * len(feeds):
            session.run(None, next(turns))
            times.append(time.perf_counter() - start)
        return times

    if isinstance(session, Session):
        warm_up(session, feeds)
    return block, [array for feed in feeds for array in session.run(None, feed)]


def remote(
    python: str, name: str, setting: str, folder: Path, running: list[subprocess.Popen[str]]
) -> tuple[Block, list[np.ndarray]] | None:
    """None if the peer cannot run the model."""
    outputs, files = folder / "peer.npz", [corpus.CACHE / f"{name}.{i}.npz" for i in UNSEEN]
    command = [
        python,
        Path(__file__).with_name("peer.py"),
        corpus.path(name),
        setting,
        outputs,
        *files,
    ]
    peer = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    running.append(peer)

    def block() -> list[float]:
        print(BLOCK, file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    return (block, list(np.load(outputs).values())) if peer.stdout.readline() == "ready\n" else None


def one_model(python: str, name: str, folder: Path) -> dict[str, float]:
    path, feeds = corpus.path(name), [corpus.sample(name, i) for i in UNSEEN]
    runners = {"onnxruntime": local(onnxruntime.InferenceSession(path), feeds)}
    notes = {}
    for label in TOLERANCES:
        started = time.perf_counter()
        part = tune(
            path,
            [corpus.sample(name, i) for i in range(3)],
            tolerance=None if label == "full" else 2e-2,
        )
        notes[label] = (
            f"{next(t.plan for t in part.trials if t.chosen)}, in {time.perf_counter() - started:.0f} s"
        )
        runners[label] = local(Session(part, strict=True), feeds)
    for precision in ("f32", "bf16"):
        if (backend := load_backend(f"openvino:precision={precision}")).precision == precision:
            runners[f"single {precision}"] = local(Session(transform(path, backend)), feeds)
    running: list[subprocess.Popen[str]] = []
    try:
        peers = {f"peer {s}": remote(python, name, s, folder, running) for s in PEER_SETTINGS}
        runners |= {label: runner for label, runner in peers.items() if runner}
        times: dict[str, list[float]] = {label: [] for label in runners}
        for _, (label, (block, _)) in itertools.product(range(ROUNDS), runners.items()):
            time.sleep(PAUSE)
            found = block()
            times[label] += found[len(found) // 3 :]  # the first third warms up
    finally:
        for peer in running:
            peer.kill()
            peer.wait()
    median = {label: statistics.median(found) for label, found in times.items()}
    errors = {
        label: max(map(error, results, runners["onnxruntime"][1]))
        for label, (_, results) in runners.items()
    }
    print(
        f"{name}: " + "; ".join(f"{k} {median[k] * 1e3:.3g} ms, {errors[k]:.0e}" for k in runners)
    )
    ratios = {}
    for label, tolerance in TOLERANCES.items():
        within = {k: t for k, t in median.items() if errors[k] <= tolerance}
        rivals = {
            "onnxruntime": median["onnxruntime"],
            "the peer": median.get("peer default", math.nan),
            "its best": min(
                (t for k, t in within.items() if k.startswith("peer")), default=math.nan
            ),
            "the best single": min(
                t for k, t in within.items() if k.startswith(("single", "onnx"))
            ),
        }
        ratios |= {
            f"{label}, {rival}": seconds / median[label] for rival, seconds in rivals.items()
        }
        speeds = ", ".join(
            f"{seconds / median[label]:.2f}x {rival}" for rival, seconds in rivals.items()
        )
        print(f"  {label}: {speeds}; error {errors[label]:.1e}; {notes[label]}", flush=True)
    return ratios


if __name__ == "__main__":
    os.environ["ONNXIFI_CACHE"] = ""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        rows = [one_model(sys.argv[1], name, Path(scratch)) for name in sys.argv[2:] or MODELS]
    for key in rows[0]:
        if known := [row[key] for row in rows if not math.isnan(row[key])]:
            print(f"{key}: {statistics.geometric_mean(known):.2f}x over {len(known)} models")
