"""What checking and isolating cost, and whether real models raise false alarms.

python scripts/bench_checks.py [cost] [workers] [alarms]
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from typing import Any

import numpy as np

import corpus
from onnxifi_py import Session, transform, tune
from onnxifi_py.measure.bench import warm_up
from onnxifi_py.measure.timing import race
from synthetic import chain

START = """if True:
    import sys, time, numpy, onnxifi_py
    from onnxifi_py.measure.bench import warm_up
    file, check, feed = sys.argv[1], sys.argv[2], dict(numpy.load(sys.argv[3]))
    started = time.perf_counter()
    session = onnxifi_py.Session(file, check=check)
    session.run(None, feed)
    seconds = time.perf_counter() - started
    warm_up(session, [feed])
    checked = sum(region["checked_runs"] for region in session.stats()["regions"])
    print(seconds, int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6, checked)"""


def ratio(ours: Any, theirs: Any, seconds: float = 10) -> tuple[float, float]:
    first, second = race({"ours": ours, "theirs": theirs}, seconds).values()
    return first.median / second.median, second.median


def warm(model: Any, feed: corpus.Feed, spec: str = "openvino", **options: Any) -> Any:
    warm_up(session := Session(transform(model, spec, strict=True), **options), [feed])
    assert all(region["runs"] for region in session.stats()["regions"])
    return partial(session.run, None, feed)


def start(file: object, check: str, name: str, cache: str = "") -> list[float]:
    command = [sys.executable, "-c", START, str(file), check, corpus.CACHE / f"{name}.0.npz"]
    printed = subprocess.check_output(command, env=os.environ | {"ONNXIFI_CACHE": cache})
    return [*map(float, printed.split())]


def cost() -> None:
    tiny = chain(1, every=2), {"v0": np.float32([1, -2, 3, 4])}
    print(
        f"One Relu, trusted: {ratio(warm(*tiny), warm(*tiny, check='never'), 5)[0]:.3f}x the time"
    )
    for name in ("resnet50", "minilm", "vit", "ppocr"):
        path, feed = corpus.path(name), corpus.sample(name)
        slower = ratio(warm(path, feed), warm(path, feed, check="never"))[0]
        with tempfile.TemporaryDirectory() as folder:
            transform(path).save(file := f"{folder}/m.onnx")
            cases = (file, "first"), (file, "never"), (path, "never")
            rounds = [[start(*case, name) for case in cases] for _ in range(3)]
            checked, never, plain = np.min(rounds, axis=0)
            second = [start(file, "first", name, folder) for _ in range(2)][1]
        print(
            f"{name}, trusted: {slower:.3f}x the time, {checked[1] / never[1]:.2f}x of {never[1]:.0f} MB. "
            f"First result in {checked[0]:.2f} s, against {never[0]:.2f} + {plain[0]:.2f} s. "
            f"A second start takes {second[0]:.2f} s, and checks {second[2]:.0f} runs",
            flush=True,
        )


def echo(pipe: Any, as_bytes: bool) -> None:
    while True:
        pipe.send_bytes(pipe.recv_bytes()) if as_bytes else pipe.send(pipe.recv())


def workers() -> None:
    model, feed = chain(1, every=2), {"v0": np.float32([1, -2, 3, 4])}
    isolated = warm(model, feed, "openvino:isolate=true")
    for what, as_bytes in (("the same array", False), ("16 bytes", True)):
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        (child := context.Process(target=echo, args=(theirs, as_bytes), daemon=True)).start()
        send, receive = (ours.send_bytes, ours.recv_bytes) if as_bytes else (ours.send, ours.recv)
        sent = feed["v0"].tobytes() if as_bytes else feed["v0"]
        times, bare = ratio(isolated, lambda s=send, r=receive, x=sent: (s(x), r()), 6)
        print(f"One Relu in a worker: {times:.2f}x a round trip of {what}, of {bare * 1e6:.0f} µs")
        child.kill()
    for name in ("resnet50", "minilm"):
        path, feed = corpus.path(name), corpus.sample(name)
        times = ratio(warm(path, feed, "openvino:isolate=true"), warm(path, feed), 15)[0]
        print(f"{name} in a worker: {times:.3f}x the time", flush=True)


def alarms() -> None:
    """Each model in float32, in bfloat16, and tuned at 2e-2 on other samples than it is run on."""
    for name in corpus.MODELS:
        path, samples = corpus.path(name), [corpus.sample(name, index) for index in range(6)]
        cuts = {
            "f32": partial(transform, path),
            "bf16": partial(transform, path, "openvino:precision=bf16"),
        }
        if not name.startswith("light_"):
            cuts["tuned"] = partial(
                tune, path, samples[:3], tolerance=2e-2, backends=TUNED, budget=45
            )
        for label, cut in cuts.items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                session, started = Session(cut()), time.perf_counter()
                del caught[:]
                for feed in samples[3:]:
                    session.run(None, feed)
                    session.settle()
            stats = session.stats()
            errors = [region["error"] or 0 for region in stats["regions"]]
            print(
                f"{name}, {label}: {len(errors)} regions, error {max(errors, default=0):.1e}, "
                f"{len(stats['moved'])} nodes moved, {time.perf_counter() - started:.1f} s",
                *(f"\n    {each.message}" for each in caught),
                flush=True,
            )


TUNED = [f"openvino:precision={precision}" for precision in ("f32", "bf16")]

if __name__ == "__main__":
    os.environ["ONNXIFI_CACHE"] = ""
    for part in (cost, workers, alarms):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
