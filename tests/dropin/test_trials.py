"""Real trials, in real workers. The gains are so large that no noise decides one."""

import os
import shutil
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from helpers import assert_same, calling, normal, parse, python, stock, with_weights
from onnxifi_py import InferenceSession, Session, transform
from onnxifi_py.dropin import duel, referee, switch
from onnxifi_py.dropin.freeze import freeze
from onnxifi_py.dropin.plan import load_plan
from parity import assert_whole_interface
from shortcut import MODEL, Shortcut, request, saved

pytestmark = pytest.mark.checked


@pytest.fixture(autouse=True)
def _cache(monkeypatch, _in_own_folder):
    monkeypatch.setenv("ONNXIFI_CACHE", os.path.abspath("cache"))


def used(session, times=3):
    for seed in range(times):
        assert_same(session.run(None, feed := request(seed)), [abs(feed["x"])], 1e-2)
    return session


def settled(source, **wishes):
    used(session := InferenceSession(source, **wishes)).settle()
    return used(session)


def until(condition, session):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, session.stats()
        used(session)


def later_start():
    referee.Referee._trial = None
    session = InferenceSession("elsewhere.onnx")
    until(lambda: session.stats()["state"] == "settled", session)
    print(used(session).stats()["regions"][0]["runs"] >= 3)


@pytest.mark.heavy
def test_the_life_of_a_session_that_switches():
    session = used(InferenceSession(saved()))
    ports, loser = session.get_inputs(), weakref.ref(session._switch.plain.session._sess)
    session.settle()
    stats = used(session).stats()
    assert (stats["state"], stats["engine"].split()[0]) == ("settled", "openvino"), stats
    assert [(r["backend"], r["runs"]) for r in stats["regions"]] == [("openvino", 3)]
    assert all(trial["reason"] for trial in stats["trials"])
    assert (loser(), ports[0].name) == (None, "x")
    secret = request()["x"][100:108].tobytes()
    assert not any(secret in file.read_bytes() for file in Path("cache").iterdir())

    shutil.copy("model.onnx", "elsewhere.onnx")
    assert python(calling(later_start)).out.startswith("True")

    Path("model.onnx").write_bytes(b"a new release")  # and the cache is cleared
    shutil.rmtree("cache")
    assert_same(session.run(None, feed := request(size=7)), [abs(feed["x"])])
    assert session.stats()["regions"][0]["runs"] == 4
    assert np.isnan(session.run(None, {"x": np.float32([np.nan])})[0]).all()
    assert_whole_interface(session, onnxruntime.InferenceSession(MODEL.SerializeToString()))


@pytest.mark.heavy
def test_a_verdict_on_bytes_serves_a_file_that_is_then_replaced(monkeypatch, caplog):
    settled(Path(saved()).read_bytes())
    monkeypatch.setattr(referee.Referee, "_trial", None)
    monkeypatch.setattr(referee, "make_private", lambda _: os.mkdir("/"))  # as if read-only
    with caplog.at_level("INFO", "onnxifi_py"):
        session = settled("model.onnx")
    assert "model.onnx: settled, on openvino" in caplog.text
    before = os.stat("model.onnx")
    Path("new.onnx").write_bytes(MODEL.SerializeToString().replace(b"Abs", b"Neg"))
    os.utime("new.onnx", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("new.onnx", "model.onnx")
    assert session.run(None, {"x": [-1.0, 2.0]})[0].tolist() == [1, 2]


@pytest.mark.heavy
def test_a_backend_that_is_wrong_slow_or_deadly_never_answers():
    session = settled(
        saved(), backend=[Shortcut(fault) for fault in ("dies", "wrong", "slow", "rounds")]
    )
    stats = session.stats()
    assert (stats["engine"], stats["regions"]) == ("onnxruntime", [])
    assert [trial["reason"] for trial in stats["trials"]][1:3] == [
        "it misses a tolerance of 0.0001",
        "slower",
    ], stats


@pytest.mark.heavy
def test_a_users_instance_wins_within_a_tolerance_and_a_binding_keeps_working(monkeypatch):
    monkeypatch.setenv("ONNXIFI_CACHE", "")
    session = InferenceSession(
        MODEL.SerializeToString(), backend=Shortcut("rounds"), tolerance=1e-2
    )
    binding = session.io_binding()
    used(session).settle()
    (y,) = session.run(None, feed := request())
    assert_same(y, abs(feed["x"]) * np.float32(1.002))
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [abs(feed["x"])], 0)


@pytest.mark.heavy
def test_options_that_replace_a_weight_keep_the_session_on_onnxruntime():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.graph.node[-1].output[0] = "last"
    model.graph.node.append(onnx.helper.make_node("Min", ["last", "cap"], ["y"]))
    data, options = (
        with_weights(model, cap=np.float32([50])).SerializeToString(),
        onnxruntime.SessionOptions(),
    )
    earlier, large = settled(data, sess_options=options), {"x": np.float32([99])}
    assert earlier.stats()["regions"]
    options.add_initializer(
        "cap", value := onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([20]))
    )
    session = settled(data, sess_options=options)  # whose samples never reach the cap
    assert "replace weights" in session.stats()["reason"]
    assert [session.run(None, large), earlier.run(None, large, onnxruntime.RunOptions())] == [
        [20],
        [50],
    ]
    del value


def forked_service():
    """As under gunicorn --preload: the children share one trial, and end without delay."""
    switch.BUSY, duel._LEAST_SECONDS, real = 0.2, 0.02, referee.Referee._trial

    def counted(*arguments):
        with open("trials", "a") as log:
            log.write("+")
        return real(*arguments)

    referee.Referee._trial = counted
    session, children = used(InferenceSession("model.onnx")), []
    for _ in range(2):
        if not (child := os.fork()):
            until(lambda: time.sleep(0.01) or session.stats()["state"] == "settled", session)
            print(used(session).stats()["reason"].endswith("on live requests"), flush=True)
            raise SystemExit
        children.append(child)
    print([os.waitpid(child, 0)[1] for child in children])


@pytest.mark.heavy
def test_busy_forked_processes_share_one_trial_and_switch_by_themselves():
    saved()
    done = python(calling(forked_service))
    assert (done.out.split("\n")[2], Path("trials").read_text()) == ("[0, 0]", "+"), done
    assert "True" in done.out


def leaves_during_a_trial():
    switch.BUSY = 0.01
    session = InferenceSession("model.onnx")
    until(lambda: getattr(session._switch._referee, "_worker", None), session)
    until(lambda: session._switch._referee._worker.is_running, session)
    print(session._switch._referee._worker._process._child.pid)


@pytest.mark.heavy
def test_the_end_of_the_program_ends_its_trial():
    saved()
    done = python(calling(leaves_during_a_trial))
    assert (done.status, done.err) == (0, "")
    assert not Path("/proc", done.out.strip(), "fd", "0").exists()


def test_without_real_requests_there_is_no_verdict():
    model = parse("g (int64[N] x) => (int64[N] y) { y = Neg(x) }")
    session = InferenceSession(model.SerializeToString())
    session.settle()
    assert "no request has been seen" in session.stats()["reason"]
    session.run(None, {"x": np.ones(4, np.int64)})
    session.settle()
    assert (session.stats()["state"], "warm-up" in session.stats()["reason"]) == ("watching", True)


@pytest.mark.parametrize("seed", range(4))
def test_a_duel_ends_only_when_its_rounds_agree(seed):
    def outcome(speed, noise):
        found, random = [], np.random.default_rng(seed)
        match = duel.Duel(lambda has_won, _: found.append(has_won))
        while not found:
            turn, seconds = match.turn, random.lognormal(0, noise)
            while match.turn == turn:
                match.note(turn, {}, seconds / (speed if turn % 2 else 1))
        return found[0]

    assert [outcome(1.2, 0.03), outcome(0.8, 0.03), outcome(1.0, 0.005)] == [True, False, False]
    assert outcome(0.7, 0.5) is not True


def test_a_stored_plan_of_several_engines_and_forms_is_right_from_many_threads():
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y, float[N, 64] m) { m = MatMul(x, w) s = Softmax(m) y = Add(s, x) }"
    )
    part = transform(with_weights(model, w=normal(64, 64)), deny="Softmax")
    session = Session(part, check="never")
    for _ in range(9):
        session.run(None, {"x": normal(2, 64)})
    session.settle()
    record = freeze(part, session, Path("cache")) | {"label": "a mix"}
    assert [len(step["forms"]) for step in record["steps"]] == [2, 1, 2]
    plan, failures = load_plan(record, Path("cache"), onnxruntime.SessionOptions(), ()), []

    def call(rows):
        feed = {"x": normal(rows, 64, seed=rows)}
        try:
            assert_same(plan(["m", "y"], feed), stock(model).run(["m", "y"], feed), 1e-4)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=call, args=[rows]) for rows in (1, 2, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, [region["runs"] for region in plan.regions()]) == ([], [4, 4])
    assert plan(None, {"x": normal(2, 63)}) is None
    damaged = Path("cache", record["steps"][1]["forms"][0][1])
    damaged.write_bytes(damaged.read_bytes()[::-1])
    plan = load_plan(record, Path("cache"), onnxruntime.SessionOptions(), ())
    assert (plan(None, {"x": normal(2, 64)}), "damaged" in plan.failure) == (None, True)


def test_a_stored_plan_loads_without_onnx():
    part = transform(MODEL, deny="Abs")
    Path("record").write_text(repr(freeze(part, Session(part, check="never"), Path("cache"))))
    done = python(
        """if True:
        import sys, pathlib, numpy, onnxifi_py.dropin.referee as r, onnxruntime
        record = eval(open("record").read()) | {"label": ""}
        plan = r.load_plan(record, pathlib.Path("cache"), onnxruntime.SessionOptions(), ())
        print(plan.run(None, {"x": -numpy.ones(1, "f")})[0], *{"onnx", "networkx", "ml_dtypes"} & {*sys.modules})"""
    )
    assert done.out == "[1.]\n", done
