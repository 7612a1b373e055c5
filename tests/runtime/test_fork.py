"""The child of a process with Sessions runs, never hangs, and exits."""

import os

import numpy as np
import onnx
import pytest

from helpers import normal, parse, python, with_weights

SERVICE = """if True:
    import gc, os, signal, sys, threading, numpy as np, onnxifi_py as o
    def start():
        return o.Session(o.transform("m.onnx", {backend!r}, deny=["Tanh"], strict=True))
    def serve(session, times):
        x = np.ones((64, 256), np.float32)
        for _ in range(times):
            (y,) = session.run(None, {{"x": x}})
            assert np.allclose(y, np.load("y.npy"), atol=1e-3)
        return session
    def fork(work):
        if not (child := os.fork()):
            signal.alarm(40)
            work()
            sys.exit(0)  # through the interpreter's whole shutdown
        assert os.waitpid(child, 0)[1] == 0
    def check(session):
        stats = serve(session, 10).stats()["regions"]  # past the compile for its shape
        assert all(region["runs"] >= 10 and not region["fallback_runs"] for region in stats)
"""
STORIES = {
    "the child only exits": "held = serve(start(), 2); fork(lambda: None)",
    "it drops what it inherits": "held = [serve(start(), 2)]; fork(lambda: (held.clear(), gc.collect()))",
    "it runs an inherited Session": """held = start(); serve(start(), 1); gc.collect()
    fork(lambda: check(held)); check(held)""",
    "it makes its own": "serve(start(), 9); o.verify(o.transform('m.onnx', {backend!r})); fork(lambda: check(start()))",
    "it forks again": "held = serve(start(), 2); fork(lambda: (check(start()), fork(lambda: check(held))))",
    "threads are running": """held, stop = start(), []
    def keep_busy():
        while not stop:
            serve(held, 1)
    threads = [threading.Thread(target=keep_busy) for _ in range(3)]
    [thread.start() for thread in threads]
    [fork(lambda: check(held)) for _ in range(5)]
    stop.append(True)""",
}


@pytest.mark.heavy
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("backend", ["openvino", "torch:device=cpu"])
@pytest.mark.parametrize("story", STORIES)
def test_a_forked_child(story, backend):
    model = parse("""g (float[N,256] x) => (float[N,256] y) {
        a = MatMul(x, w) t = Tanh(a) b = MatMul(t, w) y = Relu(b) }""")
    w = normal(256, 256) / 16
    onnx.save(with_weights(model, w=w), "m.onnx")
    np.save("y.npy", np.maximum(np.tanh(np.ones((64, 256)) @ w) @ w, 0))
    done = python(f"{SERVICE}    {STORIES[story]}".format(backend=backend))
    assert done.status == 0, done.err
