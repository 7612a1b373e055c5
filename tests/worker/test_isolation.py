"""A backend in a worker cannot take the user's process with it, nor outlive it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from deadly import Deadly
from helpers import (
    Toy,
    X,
    assert_same,
    calling,
    chain,
    counts,
    normal,
    parse,
    placed,
    python,
    stock,
    with_weights,
)
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, load_backend, transform, tune, verify

pytestmark = [
    pytest.mark.checked,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
MODEL = chain("Neg", "Sin", "Abs", shape="N")
SAYS = {
    "abort": "SIGABRT",
    "segfault": "SIGSEGV",
    "exit": "exit status 3",
    "hang": "no answer in 1 s",
}


def process_of(backend):
    return int(backend.describe()["process"])


def is_alive(process):
    status = Path(f"/proc/{process}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def answers_rightly(session, runs=40):
    def one(seed):
        x = normal(4, seed=seed)
        assert_same(session.run(None, {"x": x}), [np.abs(np.sin(-x))])

    with ThreadPoolExecutor(4) as pool:
        return len(list(pool.map(one, range(runs)))) == runs


# Each way to end is tried at each step by the slow tests, and each of both by the heavy ones.
_SOME = {
    ("abort", "run"),
    ("segfault", "node"),
    ("exit", "region"),
    ("hang", "compile"),
    ("hang", "run"),
}


@pytest.mark.parametrize(
    ("end", "step"),
    [
        pytest.param(
            end, step, marks=pytest.mark.heavy if (end, step) in _SOME else pytest.mark.slow
        )
        for end in SAYS
        for step in ("node", "region", "compile", "run")
    ],
)
def test_every_run_is_answered_and_only_the_deadly_node_moves(end, step):
    with pytest.warns(OnnxifiWarning, match=f"{SAYS[end]}.*out of tiles at n1") as caught:
        session = Session(transform(MODEL, f"deadly:Deadly:end={end},step={step},timeout=1"))
        assert answers_rightly(session)
    assert (len(caught), placed(session)) == (1, [["n0"], ["n2"]])
    assert answers_rightly(session, 4)
    assert all(runs >= 4 for runs, _ in counts(session))


@pytest.mark.heavy
def test_a_death_in_an_optional_compile_costs_only_that_form():
    session = Session(transform(MODEL, load_backend(Deadly(step="form"), isolate=True)))
    with pytest.warns(OnnxifiWarning, match="as compiled for 4: the worker died of SIGABRT"):
        assert answers_rightly(session, 200)
        session.settle()
    assert counts(session) == [(200, 0)]


@pytest.mark.heavy
def test_a_worker_that_was_killed_from_outside_comes_back(recwarn):
    backend = load_backend(Deadly(), isolate=True)
    session = Session(transform(MODEL, backend))
    assert answers_rightly(session, 3)
    os.kill(first := process_of(backend), signal.SIGKILL)
    assert answers_rightly(session, 3) and answers_rightly(session, 1)
    assert placed(session) == [["n0", "n1", "n2"]]
    assert process_of(backend) != first
    assert counts(session)[0][0] >= 4


def test_all_kinds_of_value_cross_and_closing_ends_the_worker(capfd):
    class Echo(Toy):
        def describe(self):
            return {"process": str(os.getpid())}

        def why_not_at_cut(self, value):
            return None

        def compile(self, subgraph):
            print("on stdout"), os.write(1, b"and from C")
            return lambda *inputs: inputs

    feed = {
        "a": normal(300, 700).T,
        "b": np.array(["", "näme"], object),
        "c": [X, normal(2000)],
        "d": normal(3000).astype(ml_dtypes.bfloat16),
        "e": np.array(True),
        "f": np.zeros((0, 3), np.int64),
    }
    kinds = ["float[700,300]", "string[2]", "seq(float[N])", "bfloat16[3000]", "bool", "int64[0,3]"]
    ins, outs = (
        ", ".join(f"{kind} {name}{end}" for kind, name in zip(kinds, feed, strict=True))
        for end in ("", "2")
    )
    model = parse(f"g ({ins}) => ({outs}) {{ {' '.join(f'{n}2 = Identity({n})' for n in feed)} }}")
    backend = load_backend(Echo("Identity"), isolate=True)
    with Session(transform(model, backend, strict=True), check="never") as session:
        first = session.run(None, feed)
        session.run(None, feed | {"a": 2 * feed["a"]})
        worker = process_of(backend)
    assert_same(first, [*feed.values()])
    assert (counts(session), worker != os.getpid(), is_alive(worker)) == ([(2, 0)], True, False)
    printed = capfd.readouterr()
    assert (printed.out, "on stdout" in printed.err, "from C" in printed.err) == ("", True, True)


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["memory", "file"])
def test_weights_are_mapped_and_a_partition_with_a_worker_pickles(source):
    class Mapping(Toy):
        def compile(self, subgraph):
            weights = subgraph.weights["w"].numpy()
            maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
            spans = (
                [int(end, 16) for end in each[0].split("-")]
                for each in maps
                if "/" in each[-1] or "deleted" in each[-1]
            )
            assert any(low <= weights.ctypes.data < high for low, high in spans)
            return lambda x: [x @ weights]

    w, x = normal(2100, 2100), normal(1, 2100)
    model = with_weights(
        parse("g (float[1,2100] x) => (float[1,2100] y) { y = MatMul(x, w) }"), w=w
    )
    if source == "file":
        onnx.save(model, model := "m.onnx", save_as_external_data=True)
    mapped = transform(model, load_backend(Mapping("MatMul"), isolate=True), strict=True)
    twin = pickle.loads(pickle.dumps(transform(model, "openvino:isolate=true", strict=True)))
    for part in (mapped, twin):
        with Session(part) as session:
            assert_same(session.run(None, {"x": x}), [x @ w], 1e-3)
        assert counts(session) == [(1, 0)]


def hang_in_a_worker():
    backend = load_backend(Deadly("hang", "run"), isolate=True)
    session = Session(transform(MODEL, backend))
    print(process_of(backend), flush=True)
    session.run(None, {"x": X})


@pytest.mark.heavy
def test_no_worker_outlives_a_parent_that_was_killed():
    command = [sys.executable, "-c", calling(hang_in_a_worker)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        assert b"out of tiles" in parent.stderr.readline()
        parent.kill()
    for _ in range(500):
        time.sleep(0.01 * is_alive(worker))
    assert not is_alive(worker)


def fork_with_a_worker():
    with ThreadPoolExecutor(1) as pool:  # whose thread then ends
        backend = pool.submit(load_backend, Deadly(), isolate=True).result()
    session, first = Session(transform(MODEL, backend, strict=True)), process_of(backend)
    assert answers_rightly(session, 3)
    if (child := os.fork()) == 0:
        sys.exit(not (answers_rightly(session) and process_of(backend) != first))
    assert answers_rightly(session)
    assert (os.waitpid(child, 0)[1], process_of(backend)) == (0, first)
    assert answers_rightly(session, 1) and counts(session) == [(44, 0)]


@pytest.mark.heavy
def test_a_forked_child_starts_its_own_worker():
    done = python(calling(fork_with_a_worker))
    assert (done.status, done.err) == (0, "")


class Cautious(Deadly):
    isolate = True


@pytest.mark.heavy
def test_a_backend_can_ask_for_a_worker_and_a_spec_can_refuse():
    assert process_of(load_backend("test_isolation:Cautious")) != os.getpid()
    assert process_of(transform(MODEL, Cautious()).backends[0]) != os.getpid()
    assert process_of(load_backend("test_isolation:Cautious:isolate=false")) == os.getpid()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("openvino:isolate=perhaps", "true or false, not 'perhaps'"),
        ("openvino:timeout=soon", "a number of seconds, not 'soon'"),
        ("openvino:timeout=5,isolate=false", "need a worker"),
        ("openvino:python=/no/such/python", "no program and no environment"),
        ("openvino:isolated=true", "Did you mean 'isolate'"),
        pytest.param(
            "openvino:isolate=true,precision=f12", "no precision 'f12'", marks=pytest.mark.heavy
        ),
        pytest.param(
            "deadly:Deadly:step=start,isolate=true",
            "did not start.*SIGABRT.*out of tiles",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_a_bad_setting_is_named(spec, message):
    with pytest.raises(OnnxifiError, match=message):
        load_backend(spec)


@pytest.mark.parametrize("option", ["python", "isolate", "timeout"])
def test_a_file_chooses_no_interpreter(option):
    model = transform(MODEL, "onnxruntime:provider=CPU").model
    model.graph.node[0].metadata_props[1].value = json.dumps({option: sys.executable})
    with pytest.raises(OnnxifiError, match=f"may not set option '{option}'"):
        Session(model, strict=True)


@pytest.mark.heavy
def test_verify_survives_a_backend_that_a_spec_names(partition):
    verdict = verify(transform(MODEL, "deadly:Deadly:step=run"), {"x": X})
    assert (verdict.culprits, "SIGABRT" in verdict.faults[0].problem) == (["n1"], True)
    onnx.save(MODEL, "m.onnx")
    done = partition("verify", "m.onnx", "-b", "deadly:Deadly:step=compile,end=segfault", "--json")
    assert (done.status, json.loads(done.out)["culprits"]) == (1, ["n1"])


@pytest.mark.heavy
@pytest.mark.parametrize(("end", "step"), [("hang", "run"), ("segfault", "node")])
def test_tune_outlives_a_candidate_that_hangs_or_dies(end, step):
    with pytest.warns(OnnxifiWarning, match="'deadly' is not tried"):
        part = tune(
            MODEL,
            {"x": X},
            backends=[f"deadly:Deadly:end={end},step={step}", "reference"],
            budget=4,
        )
    assert [trial.plan for trial in part.trials] == ["onnxruntime", "reference"]
    assert_same(Session(part).run(None, {"x": X}), stock(MODEL).run(None, {"x": X}))


def test_a_session_does_not_import_a_backend_that_it_isolates():
    Path("fatal.py").write_text("import os; os._exit(77)")
    with pytest.raises(OnnxifiError, match="exit status 77"):
        Session(chain("Neg"), backends="fatal:Any:isolate=true")
