"""The search, on a clock that only the engines move, so that no result depends on the machine."""

import json
import time

import numpy as np
import onnx
import pytest

import corpus
from detectors import BOXES, DETECTORS
from helpers import Toy, X, assert_same, chain, normal, parse, relative_error, stock
from numpy_backend import Scripted, off_by
from onnxifi_backends.onnxruntime import OnnxRuntime
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, transform, tune

MODEL = chain(*["Neg"] * 32)
MS = 1e-3


@pytest.fixture
def clock(monkeypatch):
    """Sleeping moves it. The fallback takes 1 ms for each node."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    def slow(self, subgraph, real=OnnxRuntime.compile):
        run = real(self, subgraph)
        return lambda *inputs: sleep(MS * len(subgraph.members)) or run(*inputs)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "perf_counter", lambda: sleep(1e-6) or now[0])
    monkeypatch.setattr(OnnxRuntime, "compile", slow)
    return now


def engine(name, ms, **options):
    return Scripted(name, seconds=ms if callable(ms) else lambda node: ms * MS, **options)


def homes(part):
    return {node: region.backend for region in part.regions for node in region.nodes}


@pytest.mark.parametrize(("ms", "chosen"), [(0.5, {"a"}), (0.99, set()), (2, set())])
def test_the_faster_engine_wins_unless_the_difference_is_noise(clock, ms, chosen):
    assert set(homes(tune(MODEL, {"x": X}, backends=[engine("a", ms)])).values()) == chosen


def test_each_part_goes_to_the_engine_that_is_fast_there(clock):
    early = engine("early", lambda node: (0.1 if int(node.name[1:]) < 16 else 3) * MS)
    late = engine("late", lambda node: (3 if int(node.name[1:]) < 24 else 0.1) * MS)
    part = tune(MODEL, {"x": X}, backends=[early, late])
    assert [(r.backend, r.nodes[0], r.nodes[-1]) for r in part.regions] == [
        ("early", "n0", "n15"),
        ("late", "n24", "n31"),
    ]
    assert_same(Session(part, strict=True).run(None, {"x": X}), [X])


def test_a_mix_must_pay_for_its_cuts(clock):
    class Distant(Scripted):
        def compile(self, subgraph):
            run = super().compile(subgraph)
            return lambda *inputs: time.sleep(5 * MS) or run(*inputs)

    backend = Distant(seconds=lambda node: (1.5 if node.name in ("n13", "n14") else 0.1) * MS)
    assert [len(region.nodes) for region in tune(MODEL, {"x": X}, backends=[backend]).regions] == [
        32
    ]


def test_only_the_node_that_rounding_hurts_stays_in_full_precision(clock):
    low = engine(
        "low",
        0.1,
        precision="bf16",
        change=lambda node, y, _: y * (1.3 if node.name == "n13" else 1.0002),
    )
    part = tune(MODEL, {"x": X}, tolerance=2e-2, backends=[low, engine("full", 0.8)])
    assert [node for node, home in homes(part).items() if home != "low"] == ["n13"]
    assert (
        relative_error(
            Session(part.model, backends=part.backends, strict=True).run(None, {"x": X})[0], X
        )
        < 2e-2
    )


def test_a_lower_precision_needs_a_tolerance_and_real_inputs(clock):
    backends = [engine("low", 0.1, precision="bf16"), engine("full", 0.5)]
    assert set(homes(tune(MODEL, {"x": X}, backends=backends)).values()) == {"full"}
    with pytest.warns(OnnxifiWarning, match="Generated inputs"):
        assert set(homes(tune(MODEL, tolerance=1, backends=backends)).values()) == {"full"}
    assert set(homes(tune(MODEL, {"x": X}, tolerance=1e-2, backends=backends)).values()) == {"low"}


def test_the_tolerance_holds_on_every_sample(clock):
    clips = engine("clips", 0.1, change=lambda node, y, _: np.clip(y, -10, 10))
    assert tune(MODEL, {"x": X}, tolerance=1e-2, backends=[clips]).regions
    with pytest.warns(OnnxifiWarning, match="No backend meets a tolerance of 0.01.*nearest needs"):
        assert not tune(MODEL, [{"x": X}, {"x": X * 100}], tolerance=1e-2, backends=[clips]).regions


@pytest.mark.parametrize("layout", DETECTORS)
@pytest.mark.filterwarnings("ignore:No backend meets")
def test_a_plan_that_loses_small_scores_is_never_picked(clock, layout):
    model = parse(f"g (float[50,4] b, float[50,1] p) => {DETECTORS[layout]}")
    assert not tune(
        model, BOXES, tolerance=2e-2, backends=[engine("a", 0.01, change=off_by(0, "score"))]
    ).regions


def test_it_stays_within_its_budget(clock):
    class SlowToCompile(Scripted):
        def compile(self, subgraph):
            time.sleep(2)
            return super().compile(subgraph)

    part = tune(
        MODEL,
        {"x": X},
        budget=8,
        backends=[SlowToCompile(f"b{i}", seconds=lambda _: MS / 2) for i in range(9)],
    )
    assert part.regions
    assert clock[0] <= 8


def test_a_model_that_draws_random_numbers_is_tuned_and_still_draws_them(clock):
    model = parse(
        "g (float[4] x) => (float[4] y) { a = Neg(x) r = RandomNormalLike(a) y = Add(a, r) }"
    )
    part = tune(model, {"x": X}, backends=[engine("a", 0.1)])
    assert len(part.regions) == 2
    assert b"seed" not in part.model.SerializeToString()


def test_the_file_remembers_fixed_shapes_and_is_right_on_others(clock):
    class LikesFixed(Scripted):
        def compile(self, subgraph):
            run, size = (
                super().compile(subgraph),
                subgraph.model.graph.input[0].type.tensor_type.shape.dim[0].dim_value,
            )
            return lambda x: time.sleep((0.1 if size else 0.5) * MS) or run(x.reshape(size or -1))

    tune(chain("Neg", shape="N"), {"x": X}, backends=[LikesFixed()]).save("tuned.onnx")
    backend = LikesFixed()
    session = Session("tuned.onnx", backends=[backend], strict=True)
    for x in (X, *[normal(7)] * 20):
        assert_same(session.run(None, {"x": x}), [-x])
        session.settle()
    assert [
        graph.input[0].type.tensor_type.shape.dim[0].dim_value for graph in backend.compiled
    ] == [0, 4]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"X": X}, {}, "Did you mean 'x'"),
        ({"x": X.astype(int)}, {}, r"astype\('float32'\)"),
        ({"x": X[:3]}, {}, "the model takes 4"),
        ([], {}, "dict of names"),
        ({"x": X}, {"tolerance": -1}, "No result can meet"),
        ({"x": X}, {"budget": 0}, "number of seconds"),
    ],
)
def test_bad_arguments_say_what_to_do(inputs, options, message):
    with pytest.raises(OnnxifiError, match=message):
        tune(MODEL, inputs, **options)


@pytest.mark.heavy
@pytest.mark.slow
def test_the_commands_on_a_real_model(partition):
    for index in range(2):
        np.savez(f"{index}.npz", **corpus.sample("minilm", index))
    words = ("--inputs", "0.npz", "--inputs", "1.npz", "--json")
    report = json.loads(
        partition("tune", corpus.path("minilm"), *words, "--tolerance", 2e-2, "--budget", 40).out
    )
    assert sum(trial["chosen"] for trial in report["trials"]) == 1
    onnx.checker.check_model("minilm.tuned.onnx")
    unseen = {name: array[:, :40] for name, array in corpus.sample("minilm", 4).items()}
    result = Session("minilm.tuned.onnx", strict=True).run(None, unseen)[0]
    assert relative_error(result, stock(corpus.path("minilm")).run(None, unseen)[0]) < 2e-2
    timed = json.loads(
        partition("bench", corpus.path("minilm"), *words, "--deny", "Softmax", "--seconds", 0.2).out
    )
    assert sum(piece["label"].startswith("openvino") for piece in timed["pieces"]) == 7
    assert 0 < timed["latency"]["low"] <= timed["latency"]["median"] <= timed["latency"]["high"]


def test_a_tuned_file_keeps_its_tolerance_and_its_choice_of_no_region(partition):
    slow = Scripted(seconds=lambda node: 0.01)
    tune(chain("Neg"), {"x": X}, tolerance=3e-3, backends=slow).save("t.onnx")
    assert "0 regions offloaded" in partition("run", "t.onnx").out
    assert "at a tolerance of 0.003" in partition("verify", "t.onnx").out
    assert not Session("t.onnx").get_modelmeta().custom_metadata_map
    assert not transform("t.onnx").model.metadata_props


@pytest.mark.slow
def test_it_keeps_the_rewrites_that_join_regions(clock):
    model = parse("g (float[4] x) => (float[4] y) { a = Neg(x) b = Sum(a, a) y = Neg(b) }")
    backend = Toy("Neg", "Add")
    part = tune(model, {"x": X}, backends=[backend])
    assert ([len(region.nodes) for region in part.regions], part.rewrites[0].rewrite) == (
        [3],
        "sum",
    )


def test_a_pin_may_name_any_candidate(clock):
    part = tune(MODEL, {"x": X}, backends=[engine("a", 0.1), engine("b", 0.5)], pin={"n31": "b"})
    assert (homes(part)["n0"], homes(part)["n31"]) == ("a", "b")


def test_it_says_when_the_budget_ends_before_any_backend(clock):
    with pytest.warns(OnnxifiWarning, match="ended before any backend was measured"):
        assert not tune(MODEL, {"x": X}, backends=[engine("a", 0.1)], budget=1e-3).regions


def test_a_score_judges_in_place_of_the_error(clock):
    def tuned(change, **goal):
        low = engine("low", 0.1, precision="bf16", change=change)
        return tune(MODEL, [{"x": X}, {"x": -X}], backends=[low], **goal)

    def everywhere(part):
        return [len(region.nodes) for region in part.regions] == [32]

    part = tuned(off_by(1.5, "n3"), score="top1", min_score=1)
    assert (everywhere(part), [trial.score for trial in part.trials[:2]]) == (True, [1, 1])
    assert everywhere(tuned(off_by(1.5, "n3"), score="Cosine", min_score=0.999))
    assert "n3" not in homes(tuned(off_by(-1, "n3"), score="top1", min_score=0.5))
    assert "n3" not in homes(tuned(off_by(1.5, "n3"), score="top1", min_score=1, tolerance=0.1))

    def sign_kept(outputs, expected, inputs):
        return np.mean(np.sign(outputs[0]) == np.sign(inputs["x"]))

    assert everywhere(tuned(off_by(9, "n3"), score=sign_kept, min_score=1))


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"min_score": 1}, "together with its least value"),
        ({"score": "top1", "min_score": 97}, "at most 1"),
        ({"score": lambda a, b: 0.5, "min_score": 0.9}, "itself scores 0.5"),
        ({"score": lambda a, b: a.argmax(), "min_score": 0.9}, "two lists of outputs"),
    ],
)
def test_a_score_that_cannot_work_says_why(clock, goal, message):
    with pytest.raises(OnnxifiError, match=message):
        tune(MODEL, {"x": X}, backends=[engine("a", 0.1)], **goal)


def test_no_plan_wins_at_the_cost_of_one_kind_of_request(clock):
    class SlowOnPrompts(Scripted):
        shapes = "open"

        def compile(self, subgraph):
            run, nodes = super().compile(subgraph), len(subgraph.members)
            return lambda x: time.sleep(nodes * MS * (1.5 if len(x) > 1 else 0.1)) or run(x)

    samples = [{"x": normal(size, seed=seed)} for seed, size in enumerate([9, 1, 1, 1, 1, 1])]
    part = tune(chain(*["Neg"] * 8, shape="N"), samples, backends=[SlowOnPrompts()])
    assert not part.regions
    assert "0.67 of onnxruntime's speed on one sample" in part.trials[1].reason


def test_run_says_when_the_cut_is_slower(partition):
    onnx.save(chain(*["Neg", "Abs"] * 30), "m.onnx")
    done = partition("run", "m.onnx", "-b", "reference", "--deny", "Abs", "--check")
    assert (done.status, "slower than onnxruntime alone" in done.out) == (0, True)
