"""Closing a session releases all that it holds, once, and never under a run."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import Toy, X, assert_same, chain, counts, normal, parse, with_weights
from onnxifi_py import OnnxifiError, Session, transform


class Graph:
    def __init__(self, run, log):
        self.run, self.log = run, log

    def __call__(self, *inputs):
        return self.run(*inputs)

    def close(self):
        self.log.append("closed")


class Device(Toy):
    def __init__(self):
        super().__init__("Neg")
        self.log = []

    def compile(self, subgraph):
        return Graph(super().compile(subgraph), self.log)


def test_each_executable_is_closed_once_and_other_sessions_go_on():
    part = transform(chain("Neg", "Tanh", "Neg"), device := Device(), strict=True)
    other = Session(part)
    with Session(part) as session:
        session.run(None, {"x": X})
    session.close()
    assert device.log == ["closed"] * 2
    assert counts(session) == [(1, 0)] * 2
    with pytest.raises(OnnxifiError, match="The session is closed"):
        session.run(None, {"x": X})
    other.run(None, {"x": X})
    del other, session
    gc.collect()
    assert device.log == ["closed"] * 4


def test_it_frees_weights_and_engines_without_the_collector():
    model = parse(
        "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }"
    )
    file = transform(with_weights(model, w=normal(64, 64)), deny="Tanh").model
    gc.disable()
    try:
        session = Session(file, strict=True)
        session.run(None, {"x": normal(1, 64)})
        held = [session.source.weights["w"], *(step.run for step in session.program.steps)]
        held = [*map(weakref.ref, held)]
        session.close()
        assert [each() for each in held] == [None] * 4
    finally:
        gc.enable()
    assert [port.name for port in session.get_outputs()] == ["y"]


def test_it_waits_for_a_run_that_is_under_way():
    entered, leave = threading.Event(), threading.Event()

    class Slow(Device):
        def compile(self, subgraph):
            return Graph(lambda x: entered.set() or (leave.wait() and [-x]), self.log)

    session = Session(transform(chain("Neg"), device := Slow(), strict=True))
    with ThreadPoolExecutor(2) as pool:
        run = pool.submit(session.run, None, {"x": X})
        entered.wait()
        closing = pool.submit(session.close)
        with pytest.raises(TimeoutError):
            closing.result(0.1)
        assert device.log == []
        leave.set()
    assert_same(run.result(), [-X])
    assert device.log == ["closed"]
