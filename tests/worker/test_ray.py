"""Backends in Ray actors. All the cases share one cluster, which takes long to start."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import onnx
import pytest

import local_ray
from helpers import X, assert_same, calling, chain, normal, parse, stock, with_weights
from onnxifi_py import InputError, OnnxifiError, Session, load_backend, transform, verify

SPEC = "stand_in:Waiting:device={i},remote=ray,resources.npu=1"
MODEL = parse(
    """g (float[N, 64] x, int64[1] row) => (float[N, 64] y, float[N, 64] b) {
    [n0] a = MatMul(x, u) [n1] b = Sin(a) [n2] t = Gather(w, row) [n3] c = Add(b, t)
    [n4] d = MatMul(c, v) [n5] e = Tanh(d) [n6] y = Add(e, x) }"""
)
with_weights(MODEL, **{name: normal(64, 64, seed=ord(name)) / 8 for name in "uvw"})


def assert_right(session, rows=2):
    feed = {"x": normal(rows, 64, seed=rows), "row": np.array([rows % 64])}
    assert_same(outputs := session.run(None, feed), stock(MODEL).run(None, feed), 1e-4)
    assert all(output.flags.writeable for output in outputs)


def pids(session):
    return [int(piece.backend.describe()["pid"]) for piece in session.pieces]


def refusal(call, *arguments, **options):
    started = time.monotonic()
    with pytest.raises(OnnxifiError) as caught:
        call(*arguments, **options)
    assert time.monotonic() - started < 15
    return str(caught.value)


def without_a_cluster():
    for address in ("", "local", "127.0.0.1:9"):
        os.environ["RAY_ADDRESS"] = address
        assert "needs a running Ray cluster" in refusal(load_backend, "openvino:remote=ray")


def without_the_resources(cluster):
    assert "GPU=1 (the most is 0)" in refusal(load_backend, "openvino", remote="ray", num_gpus=1)


def weights_come_through_the_object_store_and_values_skip_the_caller(cluster):
    part = transform(MODEL, SPEC, stages=2, strict=True)
    assert b"remote" not in part.model.SerializeToString()
    with Session(part) as session:
        for rows in (2, 3, 2000):
            assert_right(session, rows)
        assert len({*pids(session), os.getpid()}) == 3
        assert "b" in session.pieces[0].subgraph.resident
        assert "cannot run on these inputs" in refusal(
            session.run, None, {"x": normal(1, 64), "row": [99]}
        )
        with pytest.raises(InputError):
            session.run(None, {"x": normal(1, 64), "row": [99]})
    assert {(r["runs"] >= 3, r["check"]) for r in session.stats()["regions"]} == {(True, "trusted")}


def a_file_runs_on_a_real_engine_with_shared_weights(cluster):
    onnx.save(
        onnx.ModelProto.FromString(MODEL.SerializeToString()), "m.onnx", save_as_external_data=True
    )
    transform("m.onnx", "openvino", stages=2).save("cut.onnx")
    with Session(
        "cut.onnx", backends="openvino:remote=ray,resources.node{i}=1", strict=True
    ) as session:
        assert_right(session)
    assert [(r["device"], r["runs"]) for r in session.stats()["regions"]] == [
        ("openvino#0", 1),
        ("openvino#1", 1),
    ]


def a_wrong_node_moves_inside_the_actor_and_the_caller_is_told(cluster):
    part = transform(chain("Neg", "Sin", "Abs"), "stand_in:Waiting:wrong=Sin,remote=ray")
    assert not verify(part, {"x": X}).ok
    with Session(part) as session, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(session.run(None, {"x": X}), [abs(np.sin(-X))])
    assert ["computes 'n1' (Sin) wrongly" in str(each.message) for each in told] == [True]
    assert [each["node"] for each in session.stats()["moved"]] == ["n1"]


def each_run_is_answered_once_through_a_kill_and_the_loss_of_a_node(cluster, runs=200):
    import psutil

    session, answers = Session(transform(chain("Neg", "Sin", "Abs"), SPEC, stages=3)), []
    began = threading.Semaphore(0)

    def harm():
        for strike in ("actor", "node"):
            for _ in range(runs // 3):
                began.acquire()
            pid = pids(session)[1]
            if strike == "actor":
                os.kill(pid, signal.SIGKILL)
                continue
            raylet = psutil.Process(pid).ppid()
            (node,) = (
                n
                for n in cluster.worker_nodes
                if n.all_processes["raylet"][0].process.pid == raylet
            )
            cluster.remove_node(node, allow_graceful=False)

    before, enemy = pids(session), threading.Thread(target=harm)
    enemy.start()
    for n in range(runs):
        session.run_async(None, {"x": X + n}, lambda *told: answers.append(told), n)
        began.release()
        if n == runs - 20:
            enemy.join()
    session.settle()
    assert sorted(n for _, n, _ in answers) == [*range(runs)]
    for outputs, n, error in answers:
        assert not error, error
        assert_same(outputs, [abs(np.sin(-(X + n)))], 1e-4)
    assert pids(session)[1] != before[1]
    session.close()


CASES = [
    without_the_resources,
    weights_come_through_the_object_store_and_values_skip_the_caller,
    a_file_runs_on_a_real_engine_with_shared_weights,
    a_wrong_node_moves_inside_the_actor_and_the_caller_is_told,
    each_run_is_answered_once_through_a_kill_and_the_loss_of_a_node,
]


def all_cases(runs):
    without_a_cluster()
    with local_ray.cluster(2) as cluster:
        for case in CASES:
            started = time.monotonic()
            try:
                case(cluster, runs) if case is CASES[-1] else case(cluster)
                print(f"passed: {case.__name__} in {time.monotonic() - started:.0f} s", flush=True)
            except BaseException:
                traceback.print_exc()


@pytest.mark.heavy
@pytest.mark.parametrize("runs", [200, pytest.param(1000, marks=pytest.mark.slow)])
def test_on_a_local_cluster(runs):
    pytest.importorskip("ray")
    if not local_ray.is_possible():
        pytest.skip("no network namespace can be made")
    command = [sys.executable, "-c", calling(all_cases, runs)]
    done = local_ray.run_inside(command, capture_output=True, timeout=240)
    print(done.stdout)
    assert (done.stdout.count("passed: "), done.returncode) == (len(CASES), 0), done.stderr[-9000:]
