"""A session compares before it believes, and moves only the nodes at fault."""

import functools
import json
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import corpus
from helpers import Toy, X, assert_same, chain, counts, normal, parse, placed, stock, with_weights
from numpy_backend import OPS, Scripted, off_by
from onnxifi_py import InputError, OnnxifiError, OnnxifiWarning, Session, transform, verify
from onnxifi_py.gc_pause import gc_paused

pytestmark = pytest.mark.checked
FEED = {"x": X}


def moved(session):
    return [each["node"] for each in session.stats()["moved"]]


def trust(session):
    return [(each["check"], each["checked_runs"]) for each in session.stats()["regions"]]


def is_right(session, model, feed=FEED):
    assert_same(session.run(None, feed), stock(model).run(None, feed))
    return True


def test_two_runs_are_compared_and_then_none():
    session = Session(transform(chain("Neg", "Sin"), Scripted()))
    seen = [trust(session) for _ in range(4) if session.run(None, FEED)]
    assert seen == [[("pending", 1)], *[[("trusted", 2)]] * 3]
    assert counts(session) == [(4, 0)]


@pytest.mark.parametrize("seed", range(12))
def test_wrong_nodes_move_alone_before_the_run_returns(seed):
    draw = random.Random(seed)
    model = chain(*draw.choices(["Neg", "Sin", "Tanh"], [5, 5, 1], k=40))
    taken = [node.name for node in model.graph.node if node.op_type != "Tanh"]
    wrong = sorted(draw.sample(taken, draw.randint(1, 4)))
    session = Session(transform(model, Scripted(change=off_by(1.01, *wrong))))
    with pytest.warns(OnnxifiWarning, match="wrongly: error 1.0e-02") as caught:
        assert is_right(session, model)
    assert (len(caught), sorted(moved(session))) == (1, wrong)
    assert {name for nodes in placed(session) for name in nodes} == {*taken} - {*wrong}
    assert all(is_right(session, model) for _ in range(3))
    assert all(runs >= 3 for runs, _ in counts(session))


def test_of_a_wrongly_fused_pair_one_moves():
    def change(node, result, fused):
        return result + (node.name == "n3" and "v2" in fused)

    model = chain(*["Neg", "Sin"] * 4)
    session = Session(transform(model, Scripted(change=change)))
    with pytest.warns(OnnxifiWarning, match="'n3' .Sin. wrongly"):
        assert is_right(session, model)
    assert is_right(session, model)
    assert (moved(session), counts(session)) == (["n3"], [(1, 1)] * 2)


def test_under_strict_every_run_raises_and_nothing_moves():
    session = Session(transform(chain("Neg", "Sin"), Scripted(change=off_by(2, "n1")), strict=True))
    for _ in range(3):
        with pytest.raises(OnnxifiError, match=r"'n1' \(Sin\) wrongly.*Without strict"):
            session.run(None, FEED)
    assert placed(session) == [["n0", "n1"]]


def test_warm_ups_earn_no_trust_up_to_eight():
    model, zeros = chain("Neg", "Sin"), {"x": np.zeros(4, np.float32)}
    session = Session(transform(model, Scripted(change=off_by(2, "n0"))))
    assert all(is_right(session, model, zeros) for _ in range(9))
    with pytest.warns(OnnxifiWarning, match="'n0'"):
        assert is_right(session, model)
    honest = Session(transform(model, Scripted()))
    assert all(is_right(honest, model, zeros) for _ in range(20))
    assert trust(honest) == [("trusted", 10)]


def test_a_warm_up_is_one_for_the_regions_inside_the_model_too():
    model = parse("""g (float[4] x) => (float[4] y) <float[4] b = {1, 2, 3, 4}> {
        s = Sum(x, b) [bad] y = Abs(s) }""")
    backend = Scripted(ops={"Abs": lambda s: s})
    session = Session(transform(model, backend))
    assert all(is_right(session, model, {"x": np.zeros(4, np.float32)}) for _ in range(5))
    with pytest.warns(OnnxifiWarning, match="'bad'"):
        assert is_right(session, model)


class WrongWhenFixed(Scripted):
    def compile(self, subgraph):
        run = super().compile(subgraph)
        return run if subgraph.has_open_shapes else lambda x: [2 * y for y in run(x)]


@pytest.mark.parametrize("check", ["first", "always"])
def test_a_wrong_form_for_one_shape_never_answers(check):
    model = chain("Neg", "Sin", shape="N")
    session = Session(transform(model, WrongWhenFixed()), check=check)
    with pytest.warns(OnnxifiWarning, match="as compiled for 4: error") as caught:
        for _ in range(30):
            assert is_right(session, model)
            session.settle()
    assert (len(caught), counts(session), moved(session)) == (1, [(30, 0)], [])


def test_each_form_of_a_device_of_fixed_shapes_is_new():
    def change(node, result, fused):
        return result * (1 + (node.name == "n1" and len(result) == 7))

    model, backend = chain("Neg", "Sin", "Neg", shape="N"), Scripted(change=change)
    backend.shapes = "fixed"
    session = Session(transform(model, backend))
    assert all(is_right(session, model) for _ in range(5))
    with pytest.warns(OnnxifiWarning, match="'n1'"):
        assert is_right(session, model, {"x": normal(7)})
    assert moved(session) == ["n1"]


def test_no_request_waits_for_an_optional_compile():
    release, used = threading.Event(), []

    class Slow(Scripted):
        def compile(self, subgraph):
            run, is_open = super().compile(subgraph), subgraph.has_open_shapes
            assert is_open or release.wait(60)
            return lambda x: used.append(is_open) or run(x)

    model = chain("Neg", shape="N")
    session = Session(transform(model, Slow(), strict=True))
    assert all(is_right(session, model) for _ in range(30))
    release.set()
    for _ in range(3):
        session.settle()
        assert is_right(session, model)
    assert (used[:30], used[-1]) == ([True] * 30, False)


def test_the_forms_of_all_regions_share_one_bound(monkeypatch):
    monkeypatch.setattr("onnxifi_py.runtime.specializations.SPARE_BYTES", 1_200_000)
    model = parse("g (float[N,10000] x) => (y) { a = Add(x, w) b = Tanh(a) y = Add(b, w) }")
    session = Session(transform(with_weights(model, w=normal(10000)), backend := Scripted()))
    for rows in [50, 1, 2] * 12:  # a form of one row counts as 360 kB, and one of two as 680
        session.run(None, {"x": normal(rows, 10000)})
        session.settle()
    batches = [graph.input[0].type.tensor_type.shape.dim[0].dim_value for graph in backend.compiled]
    assert batches == [0, 0, 1, 1]


def test_always_catches_a_fault_that_comes_late_and_never_catches_none():
    def late(node, result, fused):
        return result * (1 + (node.name == "n1" and abs(result).max() > 5))

    model, large = chain("Neg", "Abs"), {"x": 10 * X}
    always, never = (
        Session(transform(model, Scripted(change=late)), check=c) for c in ("always", "never")
    )
    assert all(is_right(always, model) for _ in range(5))
    with pytest.warns(OnnxifiWarning, match="'n1'"):
        assert is_right(always, model, large)
    assert_same(never.run(None, large), [20 * abs(X)])
    assert trust(never) == [("unchecked", 0)]
    with pytest.raises(OnnxifiError, match="'first', 'always' or 'never', not True"):
        Session(model, check=True)


def halved(node, result, fused):
    return result.astype(np.float16)


def test_the_tolerance_is_the_users_or_else_suits_the_declared_precision():
    model, feed = chain("Sin", shape="99"), {"x": normal(99)}
    for precision, tolerance, stays in [
        ("f16", None, True),
        ("f32", 1e-2, True),
        ("f32", None, False),
        ("f16", 1e-6, False),
    ]:
        session = Session(
            transform(model, Scripted(change=halved, precision=precision)),
            strict=True,
            tolerance=tolerance,
        )
        if stays:
            assert session.run(None, feed)
            assert 1e-5 < session.stats()["regions"][0]["error"] < 1e-3
        else:
            with pytest.raises(OnnxifiError, match="wrongly"):
                session.run(None, feed)


def test_small_errors_that_add_up_move_the_whole_region():
    model = chain(*["Neg"] * 30)
    session = Session(
        transform(model, Scripted(change=lambda node, result, fused: result * 1.00003))
    )
    with pytest.warns(OnnxifiWarning, match="no smaller part is to blame"):
        assert is_right(session, model)
    assert (session.regions, trust(session)) == ([], [("failed", 1)])


def chaotic(steps=40):
    body = " ".join(f"[m{i}] u{i} = Mul(v{i}, k) [s{i}] v{i + 1} = Sin(u{i})" for i in range(steps))
    return parse(f"g (float[64] v0) => (float[64] v{steps}) <float k = {{3.7}}> {{ {body} }}")


def last_bit(node, result, fused):
    return np.nextafter(result, np.float32(9))


def test_a_model_that_amplifies_rounding_keeps_its_regions_with_one_warning():
    part, feed = transform(chaotic(), Scripted(change=last_bit), strict=True), {"v0": normal(64)}
    session = Session(part)
    with pytest.warns(OnnxifiWarning, match="amplifies rounding.*as far .error") as caught:
        assert all(session.run(None, feed) for _ in range(4))
    assert (len(caught), counts(session), moved(session)) == (1, [(4, 0)], [])
    verdict = verify(part, feed)
    assert (verdict.ok, verdict.culprits, verdict.regions[0].rounding.error > 0.1) == (
        False,
        [],
        True,
    )


def test_a_fault_does_not_hide_in_such_a_model():
    part, feed = transform(chaotic(), Scripted(change=off_by(1.05, "s21"))), {"v0": normal(64)}
    session = Session(part)
    with pytest.warns(OnnxifiWarning, match="'s21'"):
        session.run(None, feed)
    assert moved(session) == verify(part, feed).culprits == ["s21"]


def test_a_region_that_the_fallback_cannot_run_is_unchecked_and_says_so():
    class Own(Toy):
        def compile(self, subgraph):
            return lambda x: [3 * x]

    model = parse("g (float[4] x) => (float[4] y) { y = acme.Triple(x) }", domains=["acme"])
    session = Session(transform(model, Own("acme::Triple"), strict=True))
    assert_same(session.run(None, FEED), [3 * X])
    assert (trust(session), counts(session)) == ([("unchecked", 0)], [(1, 0)])


def test_a_bad_request_that_the_backend_would_answer_raises():
    class Lenient(Toy):
        def compile(self, subgraph):
            return lambda x, i: [x.take(i, mode="clip")]

    model = parse("g (float[4] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }")
    session = Session(transform(model, Lenient("Gather")))
    with pytest.raises(InputError):
        session.run(None, {"x": X, "i": np.array([1, 9])})
    assert is_right(session, model, {"x": X, "i": np.array([1, 3])})


@pytest.mark.parametrize("wrong", [[], ["sum"]])
def test_random_ops_raise_no_alarm_and_hide_no_fault(wrong, recwarn):
    model = parse(
        "g (float[4] x) => (float[4] y) { a = Neg(x) r = RandomNormalLike(a) [sum] y = Add(a, r) }"
    )
    backend = Scripted(
        change=off_by(2, *wrong), ops=OPS | {"RandomNormalLike": lambda x: normal(4)}
    )
    session = Session(transform(model, backend))
    assert all(session.run(None, FEED) for _ in range(3))
    assert (moved(session), len(recwarn)) == (wrong, len(wrong))


def test_a_fault_inside_a_loop_moves_during_its_first_trip():
    model = parse("""g (float[4] x) => (float[4] y) <int64 n = {5}, bool t = {1}> {
        y = Loop(n, t, x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] r) {
            d = Identity(c) [a] a = Neg(s) [bad] b = Sin(a) [e] r = Add(b, x) }> }""")
    session = Session(transform(model, Scripted(change=off_by(2, "bad"))))
    with pytest.warns(OnnxifiWarning, match="'bad'") as caught:
        assert is_right(session, model)
    assert is_right(session, model)
    assert (len(caught), placed(session), counts(session)) == (1, [["a"], ["e"]], [(5, 5)] * 2)


@pytest.mark.heavy
def test_values_stay_on_the_device_through_a_check_and_a_repair():
    from onnxifi_backends.torch import Torch
    from onnxifi_py import DeviceTensor

    class Flawed(Torch):
        def compile(self, subgraph):
            run = super().compile(subgraph)
            return (lambda x: run(2 * np.asarray(x))) if "Sin" in subgraph.ops else run

    model = chain("Neg", "Abs", "Sin", "Neg", "Relu", "Neg")
    session = Session(transform(model, Flawed(), cut_at=["v0", "v4"]), device_outputs="y")
    with pytest.warns(OnnxifiWarning, match="'n2'"):
        results = [session.run(None, FEED)[0] for _ in range(3)]
    assert all(isinstance(each, DeviceTensor) for each in results)
    assert_same([*map(np.asarray, results)], stock(model).run(None, FEED) * 3)
    assert moved(session) == ["n2"]


def test_no_wrong_result_gets_past_four_threads(recwarn):
    model = chain(*["Neg", "Sin"] * 10)
    session = Session(transform(model, Scripted(change=off_by(2, "n3", "n14"))))
    with ThreadPoolExecutor(4) as pool:
        assert all(
            pool.map(lambda n: is_right(session, model, {"x": normal(4, seed=n)}), range(99))
        )
    assert (moved(session), len(recwarn)) == (["n3", "n14"], 1)


class Cached(Scripted):
    def __init__(self, wrong="", version="1"):
        super().__init__(change=off_by(2, wrong))
        self.version = version

    def fingerprint(self):
        return self.version


def test_a_second_start_checks_nothing_unless_something_has_changed():
    def checked_runs(version="1", **options):
        session = Session(
            transform(chain("Neg"), Cached(version=version)), cache="cache", **options
        )
        assert all(is_right(session, chain("Neg")) for _ in range(3))
        return trust(session)[0][1]

    assert [checked_runs(), checked_runs(), checked_runs("2")] == [2, 0, 2]
    assert [checked_runs(tolerance=1e-5), checked_runs(check="always")] == [2, 3]
    for entry in Path("cache").iterdir():
        entry.write_bytes(entry.read_bytes()[1:])
    assert checked_runs() == 2


def test_a_second_start_knows_the_culprits():
    model = chain("Neg", "Sin", "Neg")
    with pytest.warns(OnnxifiWarning, match="'n1'"):
        first = Session(transform(model, Cached("n1")), cache="cache")
        assert all(is_right(first, model) for _ in range(3))
    with pytest.warns(OnnxifiWarning, match="'n1'.*an earlier session found it wrong"):
        second = Session(transform(model, Cached("n1")), cache="cache")
    assert is_right(second, model)
    assert (trust(second), counts(second)) == ([("trusted", 0)] * 2, [(1, 0)] * 2)


def test_the_repaired_cut_is_saved_from_the_command_line(partition, recwarn):
    onnx.save(model := chain("Neg", "Sin", "Neg"), "m.onnx")
    np.savez("x.npz", **FEED)
    words = "run", "m.onnx", "-b", "test_checks:Cached:wrong=n1", "--inputs", "x.npz", "--json"
    done = partition(*words, "--save", "good.onnx", "-o", "y.npz")
    assert [each["node"] for each in json.loads(done.out)["stats"]["moved"]] == ["n1"]
    assert_same([np.load("y.npz")["y"]], stock(model).run(None, FEED))
    session = Session("good.onnx", backends=Cached("n1"), strict=True)
    assert is_right(session, model) and is_right(stock("good.onnx"), model)
    assert counts(session) == [(1, 0)] * 2
    for options in (("--check-runs", "never"), ("--tolerance", 2)):
        assert json.loads(partition(*words, *options).out)["stats"]["moved"] == []
    assert partition(*words, "--strict").status == 2


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The model amplifies rounding")
@pytest.mark.parametrize(
    "name",
    [
        "minilm",
        "ppocr",
        "silero",
        pytest.param("piper", marks=pytest.mark.slow),
        pytest.param("kokoro", marks=pytest.mark.slow),
    ],
)
def test_a_real_model_raises_no_false_alarm(name):
    session = Session(transform(corpus.path(name), strict=True))
    for index in range(2):
        session.run(None, corpus.sample(name, index))
    assert any(runs == 2 for runs, _ in counts(session))
    assert moved(session) == []


def test_a_part_that_fails_only_for_its_new_ports_takes_no_blame():
    class Picky(Scripted):
        def compile(self, subgraph):
            assert "v4" not in (*subgraph.inputs, *subgraph.outputs)
            return super().compile(subgraph)

    model = chain(*["Neg"] * 12)
    session = Session(transform(model, Picky(change=off_by(2, "n1", "n9"))))
    with pytest.warns(OnnxifiWarning, match="'n1' .Neg., 'n9' .Neg. wrongly"):
        assert is_right(session, model)


def test_a_form_that_makes_room_is_freed_at_once():
    alive, backend = weakref.WeakSet(), Toy("Neg")
    backend.shapes, whole = "fixed", backend.compile

    def compile_(subgraph):
        alive.add(run := functools.partial(whole(subgraph)))
        return run

    backend.compile = compile_
    session = Session(transform(chain("Neg", shape="N"), backend))
    with gc_paused():
        for size in range(2, 20):
            assert_same(session.run(None, {"x": normal(size)}), [-normal(size)])
        assert len(alive) == 8


def test_a_pair_that_is_slightly_wrong_is_found_wherever_it_lies_in_a_large_region():
    class Fusing(Toy):
        def compile(self, subgraph):
            run = super().compile(subgraph)
            is_fused = {"n19", "n20"} <= {node.name for node in subgraph.members}
            return lambda x: [y * np.float32(1.0005 if is_fused else 1) for y in run(x)]

    session = Session(transform(chain(*["Neg"] * 160), Fusing("Neg")))
    with pytest.warns(OnnxifiWarning, match="wrongly"):
        assert_same(session.run(None, {"x": X}), [X])
    assert [each["node"] for each in session.stats()["moved"]] == ["n20"]


@pytest.mark.parametrize(("points", "moves"), [("10, 10", 0), ("10, 245", 1)])
def test_codes_pass_as_floats_only_around_one_zero_point(points, moves):
    model = parse(f"""g (float[2, 64] x) => (uint8[2, 64] y) <float[2] s = {{1, 1}}, uint8[2] z = {{{points}}}>
        {{ y = QuantizeLinear<axis = 0>(x, s, z) }}""")

    class Npu(Toy):
        precision = "f16"

        def compile(self, subgraph):
            run = super().compile(subgraph)
            return lambda x: [y + np.uint8(2) for y in run(x)]

    x = np.float32([np.arange(64) + 60, np.arange(64) % 5 + 100 * (not moves)])
    session = Session(transform(model, Npu("QuantizeLinear")))
    with warnings.catch_warnings(action="ignore"):
        session.run(None, {"x": x})
    assert len(session.stats()["moved"]) == moves
    assert counts(session) == [(1 - moves, moves)]
