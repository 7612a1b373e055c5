"""Several devices: their names, their capacity, and pipelines."""

import itertools
import json
import math
import pickle
import random
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import corpus
from helpers import (
    X,
    assert_same,
    chain,
    normal,
    parse,
    placed,
    relative_error,
    stock,
    with_weights,
)
from onnxifi_py import OnnxifiError, Session, load_backend, split, transform
from onnxifi_py.partition import balance as balancing
from onnxifi_py.partition.balance import Task, balance
from stand_in import Waiting

SPEC = "stand_in:Waiting:device={i}"
MATRIX = 4 * 32 * 32  # bytes
FEED = {"x": normal(2, 32)}


def products(*weights, width=32):
    """A chain of MatMul with these weights, as nodes n0, n1, ..."""
    names = ["x", *(f"v{n}" for n in range(len(weights) - 1)), "y"]
    body = " ".join(
        f"[n{n}] {names[n + 1]} = MatMul({names[n]}, {w})" for n, w in enumerate(weights)
    )
    arrays = {w: normal(width, width, seed=ord(w)) / np.float32(width**0.5) for w in weights}
    return with_weights(
        parse(f"g (float[2, {width}] x) => (float[2, {width}] y) {{ {body} }}"), **arrays
    )


def homes(part):
    return [(region.device_name, region.nodes) for region in part.regions]


def assert_right(session, model, feed=FEED):
    assert_same(session.run(None, feed), stock(model).run(None, feed), 1e-4)
    assert all(
        region["runs"] and not region["fallback_runs"] for region in session.stats()["regions"]
    )


@pytest.mark.parametrize("target", ["waiting#1", "waiting:device=1", "WAITING#1"])
def test_two_devices_of_one_kind_are_distinct_everywhere(target, partition):
    onnx.save(model := chain("Neg", "Abs", "Sin"), "m.onnx")
    done = partition("m.onnx", "-b", SPEC, "-b", SPEC, "--pin", f"n2={target}", "-o", "cut.onnx")
    assert ("waiting#0 device=0" in done.out, "waiting#1 device=1" in done.out) == (True, True)
    assert [piece["device"] for piece in split("cut.onnx", "pieces")["pieces"]] == [
        "waiting#0",
        "waiting#1",
    ]
    devices = [Waiting("1"), Waiting("0")]
    assert_right(session := Session("cut.onnx", backends=devices, strict=True), model, {"x": X})
    assert [(r["device"], r["nodes"]) for r in session.stats()["regions"]] == [
        ("waiting#0", 2),
        ("waiting#1", 1),
    ]


def test_devices_with_the_same_options_are_told_apart_by_their_place():
    first, second = Waiting(), Waiting()
    transform(chain("Neg", "Abs"), [first, second], pin={"n1": second}).save("cut.onnx")
    Session("cut.onnx", backends=[first, second], strict=True).run(None, {"x": X})
    assert (first.calls, second.calls) == (1, 1)


def test_devices_fill_in_running_order_and_the_rest_falls_back_with_that_reason():
    model, devices = products(*"abacdef"), [Waiting("0"), Waiting("1")]
    rooms = [
        load_backend(d, capacity=size * MATRIX) for d, size in zip(devices, (2, 2.5), strict=True)
    ]
    part = transform(model, rooms, strict=True)
    assert homes(part) == [("waiting#0", ["n0", "n1", "n2"]), ("waiting#1", ["n3", "n4"])]
    assert [(left.node, left.code) for left in part.fallback] == [
        ("n5", "capacity"),
        ("n6", "capacity"),
    ]
    assert_right(Session(part), model)
    assert [device.held for device in devices] == [2 * MATRIX] * 2


def test_a_capacity_holds_over_all_regions_and_passes_over_what_could_never_fit():
    model = parse("""g (int64[2] ids) => (float[2, 32] y) { [table] e = Gather(big, ids) [n0] p = MatMul(e, a)
        [gap] t = Tanh(p) [n1] q = MatMul(t, b) [n2] y = MatMul(q, c) }""")
    with_weights(model, big=normal(999, 32), **{name: normal(32, 32) for name in "abc"})
    assert placed(transform(model, "stand_in:Waiting:capacity=8.2kB")) == [["n0"], ["n1"]]


def test_stages_are_even_and_a_single_spec_is_loaded_for_each(partition):
    onnx.save(model := products(*"abcdefgh"), "m.onnx")
    words = "m.onnx", "-b", SPEC, "--stages", 4, "--link-speed", "8Mbit", "-o", "cut.onnx"
    assert "Expect 3,906 runs a second" in partition(*words).out  # 256 bytes on each link
    report = json.loads(partition(*words, "--json").out)
    assert [(s["weight_bytes"], s["bytes_in"], s["flops"]) for s in report["stages"]] == [
        (2 * MATRIX, 256, 8192)
    ] * 4
    assert [region["options"]["device"] for region in report["regions"]] == [*"0123"]
    assert_right(session := Session("cut.onnx", backends=SPEC, strict=True), model)
    assert [piece.backend.plugin.device for piece in session.pieces] == [*"0123"]
    assert len(pickle.loads(pickle.dumps(transform(model, SPEC, stages=4))).stages) == 4


def test_stages_keep_within_each_capacity_and_follow_pins():
    model, small = products(*"abcdef"), load_backend(Waiting(), capacity=MATRIX)
    assert [*map(len, placed(transform(model, [small, Waiting("1")], stages=2)))] == [1, 5]
    assert [*map(len, placed(transform(model, SPEC, stages=2, pin={"n4": "waiting#0"})))] == [5, 1]
    part = transform(model, small, stages=3, strict=True)
    assert (placed(part), {left.code for left in part.fallback}) == (
        [["n0"], ["n1"], ["n2"]],
        {"capacity"},
    )
    assert_right(Session(part), model)


def test_each_stage_gets_only_what_its_own_backend_takes():
    model, devices = (
        chain("Neg", "Sin", "Neg", "Neg", "Neg", "Tanh", "Neg"),
        [Waiting(ops="Neg"), Waiting("1")],
    )
    part = transform(model, devices, stages=2)
    assert homes(part) == [
        ("waiting#0", ["n0"]),
        ("waiting#1", ["n1", "n2", "n3", "n4"]),
        ("waiting#1", ["n6"]),
    ]
    assert_right(Session(part, strict=True), model, {"x": X})


def test_among_even_stages_the_fewest_bytes_cross():
    tasks = [
        Task(work, {}, [(size, [n + 1])] if size else [])
        for n, (work, size) in enumerate([(5, 90), (0, 3), (0, 70), (5, 0)])
    ]
    assert balance(tasks, [math.inf] * 2) == [0, 0, 1, 1]


@pytest.mark.parametrize("seed", range(40))
def test_the_slowest_stage_is_as_quick_as_brute_force_finds(seed, monkeypatch):
    draw = random.Random(seed)
    size, stages, is_chain = draw.randint(4, 8), draw.randint(2, 3), seed % 2
    edges = [
        (a, b)
        for a, b in itertools.combinations(range(size), 2)
        if draw.random() < 0.3 or (is_chain and b == a + 1)
    ]
    readers = [[b for a, b in edges if a == n] for n in range(size)]
    tasks = [
        Task(
            draw.randint(1, 50),
            {f"w{draw.randrange(6)}": 1},
            [(draw.randint(1, 9), r)] if r else [],
        )
        for r in readers
    ]
    rooms = [draw.choice([2, 3, math.inf]) for _ in range(stages)]

    def slowest(way):
        own = [
            [task for task, s in zip(tasks, way, strict=True) if s == stage]
            for stage in range(stages)
        ]
        fits = all(
            len({w for t in some for w in t.weights}) <= room
            for some, room in zip(own, rooms, strict=True)
        )
        return (
            max(sum(t.work for t in some) for some in own)
            if fits and all(way[a] <= way[b] for a, b in edges)
            else math.inf
        )

    if is_chain:  # as if it were large
        monkeypatch.setattr(balancing, "_MOST_SEARCHED", 0)
    found = balance(tasks, rooms)
    assert (slowest(found) if found else math.inf) == min(
        map(slowest, itertools.product(range(stages), repeat=size))
    )


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_product_that_outweighs_a_stage_is_divided_by_its_columns(is_turned):
    head = "t = Transpose(w) y = MatMul(a, t)" if is_turned else "y = MatMul(a, w)"
    model = parse(f"g (float[2, 32] x) => (float[2, 140001] y) {{ a = Neg(x) {head} }}")
    with_weights(model, w=normal(*(32, 140_001)[:: -1 if is_turned else 1]))
    part = transform(model, SPEC, stages=3)
    assert max(stage.weight_bytes for stage in part.stages) < 1.15 * 32 * 140_001 * 4 / 3
    part.save("cut.onnx")
    assert Path("cut.onnx").stat().st_size < 1.01 * model.ByteSize()
    assert_right(Session("cut.onnx", backends=SPEC, strict=True), model)


@pytest.mark.parametrize(
    ("backends", "options", "message"),
    [
        ([SPEC] * 2, {"stages": 3}, "3 stages, but 2 backends"),
        (SPEC, {"stages": 0}, "whole number from 1 to 1024"),
        ("openvino:capacity=lots", {}, "Write capacity as a number"),
        ("openvino:remote=ssh", {}, "can only be 'ray'"),
        ([SPEC] * 2, {"pin": {"n0": "waiting#2"}}, "waiting#0, waiting#1, fallback"),
    ],
)
def test_bad_options_say_what_to_do(backends, options, message):
    with pytest.raises(OnnxifiError, match=message):
        transform(chain("Neg"), backends, **options)


def test_runs_overlap_across_stages_up_to_the_bound():
    """Each stage's first run waits for the others to have one, which only a full pipeline gives."""
    arrived, release, results, started = threading.Semaphore(0), threading.Event(), [], []

    class Last(Waiting):
        def compile(self, subgraph):
            run = super().compile(subgraph)
            return lambda x: (arrived.release(), release.wait(30), run(x))[-1]

    first = Waiting()
    session = Session(transform(chain("Neg", "Abs"), [first, Last("1")], stages=2), max_in_flight=3)

    def submit():
        for n in range(8):
            session.run_async(
                None, {"x": X * n} if n != 5 else {}, lambda *told: results.append(told), n
            )
            started.append(n)

    (thread := threading.Thread(target=submit)).start()
    assert arrived.acquire(timeout=30)
    while first.calls < 3:
        time.sleep(0.001)
    time.sleep(0.05)
    assert (first.calls, len(started), results) == (3, 3, [])
    release.set()
    thread.join()
    session.close()
    assert sorted(n for _, n, _ in results) == [*range(8)]
    for outputs, n, error in results:
        assert_same(outputs, [] if n == 5 else [abs(X * n)])
        assert ("missing" in error) == (n == 5)


def test_a_callback_may_begin_the_next_run():
    session, done = (
        Session(transform(chain("Neg", "Abs"), SPEC, stages=2), max_in_flight=1),
        threading.Event(),
    )

    def again(outputs, left, _):
        session.run_async(None, {"x": outputs[0]}, again, left - 1) if left else done.set()

    again([X], 5, "")
    session.close()
    assert done.is_set()
    assert [region["runs"] for region in session.stats()["regions"]] == [5, 5]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["vit", "distilgpt2"])
def test_real_models_in_four_even_stages(name):
    part, feed = transform(corpus.path(name), "openvino", stages=4), corpus.sample(name)
    work = [stage.flops for stage in part.stages]
    assert (max(work) < 1.15 * np.mean(work), len(part.regions)) == (True, 4)
    session = Session(part, strict=True)
    assert (
        relative_error(session.run(None, feed)[0], stock(corpus.path(name)).run(None, feed)[0])
        < 1e-4
    )
    assert [region["runs"] for region in session.stats()["regions"]] == [1] * 4


def test_one_node_that_is_out_of_order_costs_only_itself():
    devices = [Waiting(ops="Neg"), Waiting("1", ops="Abs")]
    part = transform(chain("Abs", *["Neg"] * 6), devices, stages=2)
    assert [left.node for left in part.fallback] == ["n0"]
    with pytest.raises(OnnxifiError, match="too early or too late"):
        transform(chain("Neg", "Neg"), SPEC, stages=2, pin={"n0": "waiting#1", "n1": "waiting#0"})


def test_the_first_stages_are_used_first_and_bounds_hold_for_their_regions():
    assert [region.stage for region in transform(products(*"ab"), SPEC, stages=4).regions] == [0, 1]
    assert len(transform(products(*"abcd"), SPEC, stages=4, keep_regions=3).regions) == 3
