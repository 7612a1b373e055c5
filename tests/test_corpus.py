"""Real models on real engines. They are fetched or exported on first use."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.tools.mobile_helpers import usability_checker

import corpus
from helpers import counts, relative_error, stock
from onnxifi_py import Session, transform

pytestmark = pytest.mark.heavy
HUGE = "light_vgg19"  # its weights are all alike, so its last layers pass on values over 1e27


def same_answers(name, part):
    feed, session = corpus.sample(name), Session(part)
    expected = stock(corpus.path(name)).run(None, feed)
    results = session.run(None, feed)
    assert len(session.regions) == len(part.regions)
    assert not any(missed for _, missed in counts(session)) or name == HUGE
    if name == "kokoro":  # it amplifies rounding, so far that onnxruntime differs from itself
        assert [r.shape for r in results] == [e.shape for e in expected]
    else:
        assert max(map(relative_error, results, expected)) < 1e-4
    return expected


def same_answers_by_region(name, part):
    """Each region alone on its backend, fed with what onnxruntime computes for its inputs."""
    model, feed = onnx.load(corpus.path(name)), corpus.sample(name)
    ports = {n for r in part.regions for n in (*r.inputs, *r.outputs)} - feed.keys()
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=port) for port in sorted(ports))
    values = feed | dict(zip(sorted(ports), stock(model).run(None, feed), strict=True))
    for region in part.regions:
        subgraph = region.subgraph(part.source)
        results = part.backends[0].compile(subgraph)(*(values[n] for n in subgraph.inputs))
        for port, result in zip(subgraph.outputs, results, strict=True):
            assert relative_error(result, values[port]) < 1e-4, port


SLOW = {"kokoro", "piper", "minilm_int8", *corpus.LIGHT} - {
    HUGE,
    "light_inception_v2",
    "light_shufflenet",
}


@pytest.mark.parametrize(
    "cut_up", [pytest.param(False, marks=pytest.mark.slow), True], ids=["whole", "cut"]
)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            n, marks=[pytest.mark.declines] * (n == HUGE) + [pytest.mark.slow] * (n in SLOW)
        )
        for n in corpus.MODELS
    ],
)
def test_openvino_gives_onnxruntimes_answers(name, cut_up):
    deny = corpus.MODELS[name].common_ops if cut_up else ()
    part = transform(corpus.path(name), deny=deny, strict=True)
    denied = sum(part.costs.flops(n) for n in part.source.nodes.values() if n.op in deny)
    if name == "minilm_int8":  # dynamically quantised
        assert not part.regions
    else:
        assert part.totals.flops_offloaded >= 0.95 * (part.totals.flops - denied)
    if name in ("minilm", "vit", "distilgpt2") and not cut_up:
        assert len(part.regions) <= 3
        assert part.totals.flops_offloaded >= 0.99 * part.totals.flops
    expected = same_answers(name, part)
    if name == "kokoro":  # it takes the sine of large phases, and the angle of spectra near zero
        same_answers_by_region(name, transform(corpus.path(name), deny=[*deny, "Sin", "STFT"]))
    part.save("out.onnx")
    onnx.checker.check_model("out.onnx", full_check=name != "kokoro")  # which fails it uncut too
    options = onnxruntime.SessionOptions()
    if name == "kokoro":  # at its highest level onnxruntime fuses the two files differently
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        expected = onnxruntime.InferenceSession(corpus.path(name), options).run(
            None, corpus.sample(name)
        )
    saved = onnxruntime.InferenceSession("out.onnx", options).run(None, corpus.sample(name))
    assert max(map(relative_error, saved, expected)) < 1e-6


@pytest.mark.slow
@pytest.mark.declines  # which `same_answers` rules out for all but one model
@pytest.mark.parametrize("name", corpus.MODELS)
def test_each_op_type_denied_in_turn(name):
    source = transform(corpus.path(name), "reference").source
    for op in sorted({node.op for node in source.nodes.values() if not node.constant}):
        part = transform(corpus.path(name), deny=[op], strict=True)
        assert op in {left.op for left in part.fallback}
        same_answers(name, part)


class Listed:
    def __init__(self, ops):
        self.ops = ops

    def is_op_supported(self, node):
        return node.op_type in self.ops

    def get_caveats(self):
        return []


@pytest.mark.parametrize("name", corpus.MODELS)
def test_no_more_regions_than_onnxruntimes_checker_finds(name, tmp_path):
    graph = onnx.load(corpus.path(name)).graph
    inner = [n for top in graph.node for a in top.attribute for n in a.g.node]
    ops = {node.op_type for node in (*graph.node, *inner)} - set(corpus.MODELS[name].common_ops)
    for number, node in enumerate(graph.node):
        node.name = f"n{number}"
    theirs = usability_checker.check_partitioning(graph, Listed(ops), False).num_partitions
    (tmp_path / "ops.txt").write_text("\n".join(ops))
    assert 1 < len(transform(corpus.path(name), tmp_path / "ops.txt").regions) <= theirs


@pytest.mark.slow
def test_the_report_on_6000_nodes_fits_one_screen(partition):
    lines = partition(
        corpus.path("piper"), "--deny", "Erf,Tanh,Pad,Pow,Sqrt,Less", "--dry-run"
    ).out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_lengths_may_change_between_runs():
    session, plain = (
        Session(transform(corpus.path("minilm"), deny=["Softmax"], strict=True)),
        stock(corpus.path("minilm")),
    )
    for batch, length in [(1, 16), (3, 10), (1, 16)]:
        feed = {k: np.repeat(v[:, :length], batch, 0) for k, v in corpus.sample("minilm").items()}
        assert relative_error(session.run(None, feed)[0], plain.run(None, feed)[0]) < 1e-4
    assert len(session.regions) == 7


def test_an_uncut_model_is_fused_and_rounded_exactly_as_on_onnxruntime():
    path, feed = corpus.path("kokoro"), corpus.sample("kokoro")
    np.testing.assert_array_equal(Session(path).run(None, feed)[0], stock(path).run(None, feed)[0])
