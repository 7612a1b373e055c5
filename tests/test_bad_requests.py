"""A bad request raises, gets nobody else's answer, and spoils no later one."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import corpus
from helpers import assert_same, normal, parse, python, relative_error, stock
from onnxifi_py import InputError, Session, transform

TWO_LENGTHS = """g (float[N] a, float[M] b) => (float[K] y) {
    t = Add(a, b) u = Softmax(t) y = Mul(u, t) }"""


def limited(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def mix_good_and_bad(threads=0, cache=False):
    model = parse(TWO_LENGTHS)
    session = Session(transform(model, strict=True), limited(threads), cache=cache)
    for seed, (n, m) in enumerate([(2, 2), (3, 2), (2, 2), (4, 4), (4, 3), (0, 2), (4, 4)]):
        feed = {"a": normal(n, seed=seed), "b": normal(m)}
        if n == m:
            assert_same(session.run(None, feed), stock(model).run(None, feed))
        else:
            with pytest.raises(InputError):
                session.run(None, feed)


@pytest.mark.parametrize("threads", [0, 1, 2])
def test_lengths_that_do_not_fit_raise_on_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr("onnxifi_py.runtime.cache.WORTH_STORING", 0)
    for _ in range(2):  # the second start is from the cache
        mix_good_and_bad(threads, cache="cache")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_they_raise_on_a_machine_with_one_processor():
    code = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import test_bad_requests
        test_bad_requests.mix_good_and_bad()"""
    here = Path(__file__).parent
    done = python(code, PYTHONPATH=os.pathsep.join(map(str, [here, here.parent / "scripts"])))
    assert done.status == 0, done.err


def test_an_error_that_the_engine_swallows_is_still_noticed(monkeypatch):
    swallowing = {"INFERENCE_NUM_THREADS": 1}
    monkeypatch.setattr("onnxifi_backends.openvino.thread_settings", lambda _: swallowing)
    mix_good_and_bad()


@pytest.mark.parametrize("threads", [1, 2])
def test_minilm_refuses_each_bad_request_and_answers_each_good_one(threads):
    path, random = corpus.path("minilm"), np.random.default_rng(threads)
    session, plain = Session(transform(path, strict=True), limited(threads)), stock(path)
    for _ in range(60):
        batch, length = random.choice([0, 1, 1, 1, 2]), random.choice([0, 7, 7, 7, 12, 30, 513])
        ids = random.integers(1000, 30000 + 5000 * (random.random() < 0.1), (batch, length))
        mask = np.ones((batch, length + (random.random() < 0.1)), np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        try:
            (expected,) = plain.run(None, feed)
        except Exception:
            with pytest.raises(InputError):
                session.run(None, feed)
        else:
            assert relative_error(session.run(None, feed)[0], expected) < 1e-4
