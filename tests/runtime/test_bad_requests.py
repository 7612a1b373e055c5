"""A bad request raises, gets nobody else's answer, and spoils no later one."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

import corpus
from helpers import (
    Toy,
    assert_same,
    calling,
    chain,
    counts,
    normal,
    parse,
    python,
    relative_error,
    stock,
)
from onnxifi_backends.onnxruntime import OnnxRuntime
from onnxifi_backends.openvino import OpenVino
from onnxifi_py import InputError, OnnxifiWarning, Session, transform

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
    assert counts(session) == [(4, 0)]


@pytest.mark.parametrize("threads", [0, 1, 2])
def test_lengths_that_do_not_fit_raise_on_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr("onnxifi_py.runtime.cache.WORTH_STORING", 0)
    for _ in range(2):  # the second start is from the cache
        mix_good_and_bad(threads, cache="cache")


@pytest.mark.heavy
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_they_raise_on_a_machine_with_one_processor():
    one = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    done = python(f"{one}; {calling(mix_good_and_bad)}")
    assert done.status == 0, done.err


def test_an_error_that_the_engine_swallows_is_still_noticed(monkeypatch):
    swallowing = {"INFERENCE_NUM_THREADS": 1}
    monkeypatch.setattr("onnxifi_backends.openvino.engine.thread_settings", lambda _: swallowing)
    mix_good_and_bad()


@pytest.mark.heavy
@pytest.mark.parametrize("threads", [1, 2])
def test_minilm_refuses_each_bad_request_and_answers_each_good_one(threads):
    path, random = corpus.path("minilm"), np.random.default_rng(threads)
    session, plain = Session(transform(path, strict=True), limited(threads)), stock(path)
    good = 0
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
            good += bool(ids.size)
    assert counts(session)[0][0] == good > 20


@pytest.mark.parametrize("backend", ["openvino", "torch"])
@pytest.mark.parametrize(
    ("body", "bad"),
    [
        ("y = MatMul(x, w)", (2, 3, 7)),
        ("y = Conv(x, filters)", (2, 5, 4)),
        ("y = LayerNormalization(x, row)", (2, 3, 1)),
        ("a = Gather(x, first) b = Squeeze(x, first) y = Add(a, b)", (2, 3, 4)),
        ("q = QuantizeLinear<axis=2>(x, row) y = DequantizeLinear<axis=2>(q, row)", (2, 3, 1)),
        ("y = ScatterND(x, place, update)", (2, 2, 2)),
    ],
)
def test_sizes_that_a_kernel_would_trust_are_checked(body, bad, backend):
    model = parse(f"""g (float[A,B,C] x) => (float[?,?,?] y)
        <float[4] row = {{1,2,3,4}}, int64[1] first = {{0}}, int64[1,1] place = {{0}}> {{ {body} }}""")
    for name, shape in {"w": (4, 3), "filters": (2, 3, 1), "update": (1, 3, 4)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape), name))
    session, good = Session(transform(model, backend, strict=True)), {"x": normal(1, 3, 4)}
    for _ in range(2):
        assert_same(session.run(None, good), stock(model).run(None, good))
        with pytest.raises(InputError):
            session.run(None, {"x": normal(*bad)})


def compiles_of(engine, monkeypatch, name):
    made, real = [], getattr(engine, name)
    monkeypatch.setattr(engine, name, lambda *a: made.append(a[1]) or real(*a))
    return made


def test_only_the_first_bad_request_costs_a_compile(monkeypatch):
    made = [
        compiles_of(OpenVino, monkeypatch, "_compile"),
        compiles_of(OnnxRuntime, monkeypatch, "compile"),
    ]
    session = Session(transform(parse(TWO_LENGTHS), strict=True))
    for length in range(2, 20):
        with pytest.raises(InputError):
            session.run(None, {"a": normal(length), "b": normal(length + 1)})
        session.run(None, {"a": normal(length), "b": normal(length)})
    assert ([*map(len, made)], counts(session)) == ([2, 1], [(18, 0)])


def test_the_fallback_keeps_no_second_session_for_bad_requests(monkeypatch):
    session, made = Session(parse(TWO_LENGTHS)), compiles_of(OnnxRuntime, monkeypatch, "compile")
    for length in range(2, 20):
        with pytest.raises(InputError):
            session.run(None, {"a": normal(length), "b": normal(length + 1)})
    assert len(made) == 1
    assert session.program.steps[0].run._standby is None


class Fussy(Toy):
    """It fails on one length, in the forms that `fails_in` picks."""

    def __init__(self, length, fails_in=lambda subgraph: True):
        super().__init__("Neg")
        self.length, self.fails_in = length, fails_in

    def compile(self, subgraph):
        run = super().compile(subgraph)
        return lambda x: 1 / 0 if len(x) == self.length and self.fails_in(subgraph) else run(x)


@pytest.mark.parametrize("lengths", [(4, 7, 7, 4), (0, 4, 0, 4)])
def test_one_odd_shape_costs_no_region(lengths):
    session = Session(transform(chain("Neg", shape="N"), Fussy(sum(set(lengths) - {4}))))
    with pytest.warns(OnnxifiWarning, match="such shapes run on the fallback") as caught:
        for length in lengths:
            assert_same(session.run(None, {"x": normal(length)}), [-normal(length)])
    assert (len(caught), counts(session), len(session.regions)) == (1, [(2, 2)], 1)


def test_a_fixed_form_that_fails_gives_way_to_the_open_one():
    backend = Fussy(4, lambda subgraph: not subgraph.has_open_shapes)
    session = Session(transform(chain("Neg", shape="N"), backend, strict=True))
    for _ in range(12):
        assert_same(session.run(None, {"x": normal(4)}), [-normal(4)])
        session.settle()
    assert (len(backend.compiled), counts(session)) == (2, [(12, 0)])
