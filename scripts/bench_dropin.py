"""`InferenceSession` beside onnxruntime's own, each in a new process with an empty cache.

    python scripts/bench_dropin.py speed [--tolerance 2e-2] [MODEL ...]
    python scripts/bench_dropin.py service [--tolerance 2e-2] [--seconds 240]
    python scripts/bench_dropin.py gunicorn [--tolerance 2e-2] [--seconds 240]

`speed` settles on three samples, and then checks and times three others. `service` calls MiniLM from
four threads with varying lengths, and never calls `settle`. `gunicorn` serves it from two preloaded
workers, until both have settled.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

import corpus

MODELS = "resnet50 vit distilgpt2 minilm ppocr minilm_int8 piper kokoro silero".split()
STARTS, ROUNDS, BLOCK = 7, 8, 0.25
PAUSE = 0.1  # seconds in which the threads that the other engine left spinning go to sleep
FIRST_RESULT = """
import sys, os, numpy, {module}
{module}.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
os._exit(0)"""


def resident() -> float:
    """In MB."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def opened(name: str, side: str, tolerance: float | None) -> Any:
    if side == "onnxruntime":
        import onnxruntime

        return onnxruntime.InferenceSession(corpus.path(name))
    import onnxifi_py

    return onnxifi_py.InferenceSession(corpus.path(name), tolerance=tolerance)


def speed_over(theirs: Any, ours: Any, feeds: list[corpus.Feed]) -> float:
    """The median of the rounds. Each side makes whole passes over the feeds, after one run untimed."""

    def seconds(session: Any) -> float:
        time.sleep(PAUSE)
        session.run(None, feeds[-1])
        passes, end = [], time.perf_counter() + BLOCK
        while (start := time.perf_counter()) < end or not passes:
            for feed in feeds:
                session.run(None, feed)
            passes.append(time.perf_counter() - start)
        return statistics.median(passes)

    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(ROUNDS))


def settled(name: str, side: str, tolerance: float | None) -> dict[str, Any]:
    session, unseen = opened(name, side, tolerance), [corpus.sample(name, i) for i in (3, 4, 5)]
    for index in (0, 1, 2) * 2:
        session.run(None, corpus.sample(name, index))
    started = time.perf_counter()
    getattr(session, "settle", lambda: None)()
    found: dict[str, Any] = {"trial": time.perf_counter() - started}
    for feed in unseen * 2:
        session.run(None, feed)
    found["memory"] = resident()
    if side == "onnxruntime":
        return found
    plain, errors = opened(name, "onnxruntime", None), []
    for feed in unseen:
        for ours, theirs in zip(session.run(None, feed), plain.run(None, feed), strict=True):
            alike = ours.shape == theirs.shape
            errors.append(
                np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) if alike else np.inf
            )
    found |= {"speed": speed_over(plain, session, unseen), "error": float(max(errors))}
    return found | session.stats()


def served(name: str, side: str, tolerance: float | None, seconds: float) -> dict[str, Any]:
    session, text = opened(name, side, tolerance), corpus.sample(name)
    log: list[tuple[str, float]] = []
    end, states = time.perf_counter() + seconds, {"settled": 0.0} if side == "onnxruntime" else {}
    now = ["settled"]

    def call(seed: int) -> None:
        lengths = np.random.default_rng(seed).integers(8, 129, 1000)
        for length in itertools.cycle(lengths):
            feed = {key: value[:, :length].copy() for key, value in text.items()}
            if (start := time.perf_counter()) > end:
                return
            session.run(None, feed)
            log.append((now[0], time.perf_counter() - start))

    threads = [threading.Thread(target=call, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    while time.perf_counter() < end:
        now[0] = "settled" if side == "onnxruntime" else session.stats()["state"]
        states[now[0]] = states.get(now[0], 0) + 0.25
        time.sleep(0.25)
    for thread in threads:
        thread.join()
    by_state = {state: [t for s, t in log if s == state] for state in states}
    found = {
        state: {
            "seconds": states[state],
            "rate": 4 * len(times) / sum(times),
            "slowest": max(times),
        }
        for state, times in by_state.items()
        if times
    }
    return {"states": found, "memory": resident(), **getattr(session, "stats", dict)()}


def in_new_process(function: str, cache: str, *arguments: object) -> Any:
    command = [sys.executable, __file__, "child", json.dumps([function, *arguments])]
    environment = os.environ | {"ONNXIFI_CACHE": cache}
    return json.loads(subprocess.check_output(command, env=environment))


def start_ratio(name: str, cache: str) -> float:
    """From the start of a process to its first result."""

    def seconds(module: str) -> float:
        files = corpus.path(name), corpus.CACHE / f"{name}.0.npz"
        command, started = [sys.executable, "-c", FIRST_RESULT.format(module=module)], time.time()
        subprocess.run([*command, *files], check=True, env=os.environ | {"ONNXIFI_CACHE": cache})
        return time.time() - started

    return statistics.median(seconds("onnxifi_py") / seconds("onnxruntime") for _ in range(STARTS))


def speed(names: list[str], tolerance: float | None, verbose: bool) -> None:
    speeds = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            ours = in_new_process("settled", cache, name, "onnxifi_py", tolerance)
            theirs = in_new_process("settled", cache, name, "onnxruntime", None)
            start = "" if tolerance else f", start {start_ratio(name, cache):.2f}"
        right = [t for t in ours["trials"] if t["error"] <= (tolerance or 1e-4)]
        best = max((right[0]["seconds"] / t["seconds"] for t in right), default=1)
        speeds.append(ours["speed"])
        print(
            f"{name}: {ours['speed']:.2f}x on {ours['engine']} (best candidate {best:.2f}x), "
            f"error {ours['error']:.1e}, memory {ours['memory'] / theirs['memory']:.2f} "
            f"({theirs['memory']:.0f} MB){start}, trial {ours['trial']:.0f} s: {ours['reason']}",
            flush=True,
        )
        for t in ours["trials"] if verbose else ():
            print(f"    {t['plan']}: {t['seconds'] * 1e3:.3g} ms, {t['error']:.1e}, {t['reason']}")
    print(f"Geometric mean: {statistics.geometric_mean(speeds):.2f}x")


def service(tolerance: float | None, seconds: float) -> None:
    for side, share in (("onnxruntime", 0.25), ("onnxifi_py", 1)):
        with tempfile.TemporaryDirectory() as cache:
            found = in_new_process("served", cache, "minilm", side, tolerance, seconds * share)
        print(f"{side}: {found['memory']:.0f} MB", found.get("engine", ""), found.get("reason", ""))
        for state, row in found["states"].items():
            print(
                f"    {state} for {row['seconds']:.0f} s: {row['rate']:.0f} requests a second, "
                f"the slowest {row['slowest'] * 1e3:.0f} ms"
            )


def application(side: str, tolerance: float | None) -> Any:
    """For gunicorn. The path is a length, and the answer has the sum of the outputs' magnitudes."""
    session, text = opened("minilm", side, tolerance), corpus.sample("minilm")

    def answer(request: dict[str, Any], start: Any) -> list[bytes]:
        length = int(request["PATH_INFO"][1:])
        (states,) = session.run(None, {key: value[:, :length] for key, value in text.items()})
        stats = getattr(session, "stats", dict)()
        start("200 OK", [])
        said = float(abs(states).sum()), os.getpid(), stats.get("state"), stats.get("reason")
        return [json.dumps(said).encode()]

    return answer


def gunicorn(tolerance: float | None, seconds: float) -> None:
    import socket

    import psutil

    right: dict[int, float] = {}
    for side, limit in (("onnxruntime", 5), ("onnxifi_py", 25), ("onnxifi_py", seconds)):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                "gunicorn",
                "--preload",
                "-w2",
                f"-bunix:{folder}/socket",
            ]
            command += [
                "--log-level=error",
                "--no-control-socket",
                f"--chdir={Path(__file__).parent}",
            ]
            command += [f"bench_dropin:application({side!r}, {tolerance})"]
            server = psutil.Popen(command, env=os.environ | {"ONNXIFI_CACHE": folder})
            while not Path(folder, "socket").exists():
                time.sleep(0.1)
            states, trials, error, end = {}, set(), 0.0, time.time() + limit
            for length in itertools.cycle(range(40, 129, 8)):
                with socket.socket(socket.AF_UNIX) as line:
                    line.connect(f"{folder}/socket")
                    line.sendall(f"GET /{length} HTTP/1.0\r\n\r\n".encode())
                    reply = line.makefile("rb").read().partition(b"\r\n\r\n")[2]
                total, worker, *states[worker] = json.loads(reply)
                error = max(error, abs(total / right.setdefault(length, total) - 1))
                if length == 40:
                    trials |= {
                        each.pid for each in server.children(True) if each.ppid() != server.pid
                    }
                if time.time() > end or [state for state, _ in states.values()] == ["settled"] * 2:
                    break
            started = time.perf_counter()
            server.terminate()
            server.wait()
        print(
            f"{side}: {len(trials)} trials, error {error:.0e}, stopped in "
            f"{time.perf_counter() - started:.2f} s, after {limit - (end - time.time()):.0f} s: {[*states.values()]}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "service", "gunicorn", "child"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_intermixed_args()
    if given.what == "child":
        function, *arguments = json.loads(given.words[0])
        print(json.dumps({"settled": settled, "served": served}[function](*arguments)))
    elif given.what == "speed":
        speed(given.words or MODELS, given.tolerance, given.verbose)
    elif given.what == "gunicorn":
        gunicorn(given.tolerance, given.seconds)
    else:
        service(given.tolerance, given.seconds)
