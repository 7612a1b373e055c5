"""Before any trial, and for all that no plan does, it is onnxruntime's session."""

import copy
import gc
import os
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxifi_py
from helpers import X, assert_same, chain, normal, parse, python, stock, with_weights
from onnxifi_py import InferenceSession, OnnxifiError, OnnxifiWarning, patch
from onnxifi_py.dropin import exact
from onnxifi_py.dropin.probe import probe_for, replaces_weights
from onnxifi_py.dropin.traffic import Traffic
from parity import assert_whole_interface, error_of

Stock = onnxruntime.InferenceSession
MODEL = chain("Neg", "Abs", shape="N")
DATA = MODEL.SerializeToString()


def test_it_has_onnxruntimes_interface_and_errors():
    session = InferenceSession(
        path_or_bytes=DATA, providers=["CPUExecutionProvider"], enable_fallback=0
    )
    assert isinstance(session, Stock)
    assert_whole_interface(session, stock(MODEL))
    assert session.stats()["engine"] == "onnxruntime"


@pytest.mark.parametrize("source", ["absent.onnx", b"no model", 3], ids=str)
def test_it_fails_to_load_as_onnxruntime_does(source):
    assert error_of(InferenceSession, source) == error_of(Stock, source)


def test_run_async_calls_back():
    options, done, found = onnxruntime.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    session, feed = InferenceSession(DATA, options), {"x": X}
    session.run_async(None, feed, lambda ys, *_: (found.extend(ys), done.set()), None)
    assert done.wait(30)
    assert_same(found, [abs(X)])


def test_what_only_onnxruntime_can_do_goes_straight_there():
    writing = onnxruntime.SessionOptions()
    writing.optimized_model_filepath = "model.ort"
    reasons = [InferenceSession(DATA, writing).stats()["reason"]]
    for source in ("model.ort", Path("model.ort").read_bytes()):
        assert_same((session := InferenceSession(source)).run(None, {"x": X}), [abs(X)])
        session.settle()
        reasons.append(session.stats()["reason"])
    assert ["own profile, model" in reasons[0], *(".ort" in r for r in reasons[1:])] == [True] * 3


def test_a_session_on_another_provider_is_left_alone(monkeypatch):
    monkeypatch.setattr(InferenceSession, "get_providers", lambda _: ["CUDAExecutionProvider"])
    stats = InferenceSession(DATA).stats()
    assert (stats["state"], stats["reason"]) == ("settled", "its provider is not the processor")


def test_providers_can_be_set_again():
    session = InferenceSession(DATA)
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert_whole_interface(session, stock(MODEL))


def test_a_deleted_session_frees_its_engine_without_the_collector():
    gc.disable()
    try:
        session = InferenceSession(DATA)
        session.run(None, {"x": X})
        ports, engine = session.get_inputs(), weakref.ref(session._switch.plain.session._sess)
        del session
        assert (engine(), ports[0].name) == (None, "x")
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"backend": "openvin"}, "Did you mean 'openvino'"),
        ({"tolerance": -1}, "No result can meet"),
        ({"score": "top1"}, "together with its least value"),
        ({"score": "cosin", "min_score": 0.9}, "Did you mean 'cosine'"),
    ],
)
def test_a_bad_wish_is_refused_at_once(wishes, message):
    for make in (lambda: InferenceSession(DATA, **wishes), lambda: patch(**wishes)):
        with pytest.raises(OnnxifiError, match=message):
            make()
    assert onnxruntime.InferenceSession is Stock


def test_a_short_script_starts_nothing_and_imports_nothing_large():
    onnx.save(MODEL, "m.onnx")
    done = python(
        """if True:
        import sys, threading, numpy, onnxifi_py
        session = onnxifi_py.InferenceSession("m.onnx")
        for _ in range(200):
            session.run(None, {"x": numpy.ones(4, "f")})
        print(threading.active_count(), *{"onnx", "networkx", "openvino", "subprocess"} & {*sys.modules})""",
        ONNXIFI_CACHE="cache",
    )
    assert (done.out, done.err, os.path.exists("cache")) == ("1\n", "", False)


def test_the_patch_reaches_modules_that_imported_the_class_and_is_undone(monkeypatch):
    early, late = types.ModuleType("early"), types.ModuleType("late")
    early.Renamed = Stock
    monkeypatch.setitem(sys.modules, "early", early)
    with patch():
        monkeypatch.setitem(sys.modules, "late", late)
        late.InferenceSession = onnxruntime.InferenceSession
        assert early.Renamed is late.InferenceSession is InferenceSession
        with patch(tolerance=0.5):
            assert early.Renamed(DATA)._switch.wishes.tolerance == 0.5
            assert_same(onnxifi_py.Session(MODEL).run(None, {"x": X}), [abs(X)])
        assert early.Renamed is InferenceSession
    assert early.Renamed is late.InferenceSession is onnxruntime.InferenceSession is Stock


def test_samples_are_copies_and_include_a_decoders_rare_prompts():
    traffic, buffer = Traffic(), np.zeros((1, 30))
    for step in range(3000):
        buffer[:] = step
        traffic.look({"ids": buffer[:, : 1 if step % 1000 else 30]}, [], 1)
    lengths = [feed["ids"].shape[1] for feed in traffic.samples()]
    steps = {int(feed["ids"][0, 0]) for feed in traffic.samples()}
    assert (lengths.count(30), lengths.count(1), len(steps)) == (2, 12, 14)
    assert sorted(steps)[7] > 300
    assert traffic.workload().novelty == 0


@pytest.mark.parametrize("is_constant", [True, False])
def test_where_int8_products_would_saturate_they_are_exact_and_it_says_so_once(
    monkeypatch, is_constant
):
    monkeypatch.setattr(exact, "saturates", lambda: True)
    exact._say_what_it_costs.cache_clear()
    a, b = np.full((2, 2), 255, np.uint8), np.full((2, 2), 127, np.int8)
    ports = "uint8[2, 2] a" if is_constant else "uint8[2, 2] a, int8[2, 2] b"
    model = parse(f"g ({ports}) => (int32[2, 2] y) {{ y = MatMulInteger(a, b) }}")
    data = (with_weights(model, b=b) if is_constant else model).SerializeToString()
    with pytest.warns(OnnxifiWarning, match="1.4 times as long"):
        InferenceSession(data)
    session = InferenceSession(data)
    assert b"unsigned" in session._model_bytes
    assert_same(
        session.run(None, {"a": a} if is_constant else {"a": a, "b": b}), [a.astype("i") @ b]
    )
    assert_same(InferenceSession(DATA).run(None, {"x": (x := normal(3))}), [abs(x)])


def test_classes_and_sessions_from_before_the_patch_keep_working():
    class Logged(onnxruntime.InferenceSession):
        def __init__(self):
            onnxruntime.InferenceSession.__init__(self, DATA)

        def run(self, feed):
            return onnxruntime.InferenceSession.run(self, None, feed)

    earlier = Stock(DATA)
    for wishes in ({}, {"tolerance": 0.1}):
        with patch(**wishes):
            assert_same(Logged().run({"x": X}), [abs(X)])
            assert all(
                isinstance(s, onnxruntime.InferenceSession)
                for s in (earlier, InferenceSession(DATA))
            )
    assert not isinstance(earlier, InferenceSession)


def test_a_copy_outlives_its_original():
    assert_same(copy.copy(InferenceSession(DATA)).run(None, {"x": X}), [abs(X)])


@pytest.mark.parametrize(
    "other", [np.float32([7]), np.ones((3, 2), np.float32), np.int64([1])], ids=str
)
def test_the_probe_finds_a_replaced_weight(other):
    options, probe = onnxruntime.SessionOptions(), probe_for(["a", "w", "z"])
    assert not replaces_weights(options, probe)
    options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(other))
    assert replaces_weights(Stock(DATA, options).get_session_options(), probe)
    del value


def test_shapes_from_before_a_review_are_not_new_after_it():
    def see(traffic, sizes):
        for size in sizes:
            traffic.look({"x": np.zeros(size)}, [], 1)
        return traffic

    first = see(Traffic(), [*range(100, 150)] * 3)
    same, other = (see(first.continued(), range(at, at + 40)) for at in (100, 150))
    assert same.workload().change_from(first.workload()) is None
    assert other.workload().change_from(first.workload()) == "more requests have new shapes"


def test_patches_may_be_undone_in_any_order():
    stock_class = onnxruntime.InferenceSession
    first, second = patch(), patch(tolerance=1e-2)
    first.undo()
    assert onnxruntime.InferenceSession is not stock_class
    second.undo()
    assert onnxruntime.InferenceSession is stock_class
