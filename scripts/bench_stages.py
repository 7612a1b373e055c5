"""Pipelines: their balance, the cost of planning them, their throughput, and Ray's share.

    python scripts/bench_stages.py [balance planning throughput hop memory]

The last three start a local Ray cluster, in a network namespace of their own.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import corpus
import local_ray
import synthetic
from onnxifi_py import Backend, Session, load_backend, transform
from onnxifi_py.measure.timing import race

WAIT = 0.02  # seconds for each node
WIDTH, LAYERS = 4096, 45  # 3 GB


class Waiting(Backend):
    """A stand-in for a device, which does one run at a time."""

    shapes = "open"

    def __init__(self, seconds: float = 0) -> None:
        self.seconds = seconds

    def supported_ops(self) -> set[str]:
        return {"Relu", "Tanh"}

    def compile(self, subgraph: Any) -> Callable[..., list[np.ndarray]]:
        def run(x: np.ndarray) -> list[np.ndarray]:
            if self.seconds:
                time.sleep(self.seconds * len(subgraph.members))
            return [np.maximum(x, 0)]

        return run


def relus(count: int, size: int = 4) -> onnx.ModelProto:
    model = synthetic.chain(count, count + 1)
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = size
    return model


def balance() -> None:
    for name in ("vit", "distilgpt2"):
        work = [stage.flops for stage in transform(corpus.path(name), "openvino", stages=4).stages]
        print(f"{name}: the largest of four stages has {max(work) / np.mean(work):.3f}x the mean")


def planning() -> None:
    for name, model in (
        ("a chain", relus(100_000)),
        ("residual blocks", synthetic.mixer(10_000, 8)),
    ):
        seconds = []
        for stages in (None, 64) * 2:
            started = time.perf_counter()
            part = transform(model, "reference", stages=stages)
            seconds.append(time.perf_counter() - started)
        plain, staged = min(seconds[::2]), min(seconds[1::2])
        print(
            f"100,000 nodes, {name}: {staged:.1f} s for {len(part.regions)} regions, {staged / plain:.2f}x plain"
        )


def runs_a_second(session: Session, runs: int) -> float:
    feed, errors = {"v0": np.arange(4, dtype=np.float32)}, []
    for _ in range(3):
        session.run(None, feed)
    started = time.perf_counter()
    for _ in range(runs):
        session.run_async(None, feed, lambda _, __, error: errors.append(error))
    session.settle()
    assert errors == [""] * runs
    return runs / (time.perf_counter() - started)


def throughput() -> None:
    for remote in (None, "ray"):
        rates = []
        for stages in (1, 4):
            devices = [load_backend(Waiting(WAIT), remote=remote) for _ in range(stages)]
            with Session(transform(relus(4), devices, stages=stages)) as session:
                rates.append(runs_a_second(session, 40 * stages))
        print(
            f"Four stages {'on Ray' if remote else 'in process'}: {rates[1] / rates[0]:.2f}x one device"
        )


def hop() -> None:
    device = load_backend(Waiting(), remote="ray")
    import ray

    @ray.remote
    class Stage:
        def run(self, x: np.ndarray) -> np.ndarray:
            return np.maximum(x, 0)

    actors = [Stage.options(scheduling_strategy="SPREAD").remote() for _ in range(4)]
    for size in (4, 250_000):
        x = np.random.default_rng(0).standard_normal(size, np.float32)

        def by_hand(value: Any = x) -> object:
            for actor in actors:
                value = actor.run.remote(value)
            return ray.get(value)

        with Session(transform(relus(4, size), device, stages=4)) as session:
            calls = {"ours": lambda x=x: session.run(None, {"v0": x}), "theirs": by_hand}
            for call in [*calls.values()] * 3:
                call()
            times = race(calls, 8)
        ours, theirs = (times[side].median / 4 for side in calls)
        print(
            f"A hop with {x.nbytes:,} bytes: {ours * 1e3:.2f} ms, {ours / theirs:.2f}x one by hand"
        )


def megabytes(process: object, key: str) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def large_model(folder: Path, rows: list[np.ndarray]) -> Path:
    """Written one layer at a time. The rows go through each, which gives the right answers."""
    layers = (f"m{n} = MatMul(v{n}, w{n}) v{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, {WIDTH}] v0) => (float[1, {WIDTH}] v{LAYERS}) {{ {" ".join(layers)} }}""")
    base = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
    with (folder / "weights").open("wb") as file:
        for n in range(LAYERS):
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=base.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            (weight := np.roll(base, n, 0)).tofile(file)
            rows[:] = [np.tanh(row @ weight) for row in rows]
    onnx.save(model, path := folder / "large.onnx")
    return path


def memory() -> None:
    import psutil

    from onnxifi_py.backend import remote

    inputs = [np.random.default_rng(n).standard_normal((1, WIDTH), np.float32) for n in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        path = large_model(Path(folder), expected := [*inputs])
        for way, spec in (("shared", "openvino"), ("shared", "onnxruntime"), ("sent", "openvino")):
            if way == "sent":  # as if the nodes could not see the file
                weight = remote._Pickler.reducer_override
                remote._Pickler.reducer_override = lambda *given, real=weight: (
                    found
                    if (found := real(*given)) is NotImplemented
                    else (found[0], (*found[1][:4], None))
                )
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            started = time.perf_counter()
            part = transform(
                path, f"{spec}:remote=ray,resources.node{{i}}=1", stages=3, strict=True
            )
            with Session(part) as session:
                results = [session.run(None, {"v0": x})[0] for x in inputs]
                seconds, stats = time.perf_counter() - started, session.stats()["regions"]
                actors = [p.pid for p in psutil.process_iter() if p.name().startswith("ray::Actor")]
                largest = max(megabytes(pid, "VmRSS") for pid in actors)
            assert [(r["runs"], r["check"]) for r in stats] == [(4, "trusted")] * 3, stats
            errors = (
                np.linalg.norm(a - b) / np.linalg.norm(b)
                for a, b in zip(results, expected, strict=True)
            )
            print(
                f"3 GB on {spec}, weights {way}: error {statistics.mean(map(float, errors)):.0e}, largest actor "
                f"{largest:.0f} MB, caller's peak {megabytes('self', 'VmHWM'):.0f} MB, {seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    alone, on_ray = (
        {"balance": balance, "planning": planning},
        {"throughput": throughput, "hop": hop, "memory": memory},
    )
    wanted = sys.argv[1:] or [*alone, *on_ray]
    for name in filter(alone.get, wanted):
        alone[name]()
    if (rest := [*filter(on_ray.get, wanted)]) and not local_ray.is_inside():
        local_ray.run_inside([sys.executable, "-u", __file__, *rest], check=True)
    elif rest:
        with local_ray.cluster(3):
            for name in rest:
                on_ray[name]()
