import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import corpus
from helpers import Toy, X, assert_same, calling, chain, normal, parse, python, stock, with_weights
from onnxifi_py import OnnxifiError, OnnxifiWarning, Session, split, transform, tune, verify

TWO_PORTS = """g (float[batch,4] x, int64[1] k, float[4] w) => (float[batch,4] y, float[?,?] z)
    <float[4] w = {1,2,3,4}> { a = Mul(x, w) y = Tanh(a) z = Gather<axis=1>(y, k) }"""
FEED = {"x": X[None], "k": np.array([1])}


def test_it_describes_the_model_as_onnxruntime_does():
    model = parse(TWO_PORTS)
    model.doc_string, model.producer_name = "about", "me"
    model.metadata_props.add(key="labels", value="cat")
    ours, theirs = Session(transform(model).model), stock(model)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        a, b = ([(p.name, p.type, p.shape) for p in getattr(s, method)()] for s in (ours, theirs))
        assert a == b
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def test_outputs_come_in_the_order_asked_for_and_lists_are_converted():
    model = parse(TWO_PORTS)
    feed = {"x": [[1.0, 2, 3, 4]], "k": [2]}
    session = Session(transform(model, strict=True))
    assert_same(session.run(["z", "y"], feed), stock(model).run(["z", "y"], feed))
    assert session.regions


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": X[None]}, "'k' is missing"),
        (None, {"X": X[None], "k": FEED["k"]}, "no input 'X'. Did you mean 'x'"),
        (None, FEED | {"x": np.zeros((1, 4))}, "'x' is float64, but the model takes float32"),
        (None, FEED | {"x": X}, "shape 4, but the model takes batch x 4"),
        (None, FEED | {"x": normal(1, 5)}, "shape 1x5"),
        (None, FEED | {"x": [[1], [2, 3]]}, "not an array"),
        (None, FEED | {"k": np.array([4])}, "cannot run on these inputs"),
        (None, FEED | {"k": np.array([2**32 + 1])}, "cannot run on these inputs"),
        (None, [X], "must be a dict"),
        (["zz"], FEED, "no output 'zz'"),
    ],
)
def test_bad_inputs_are_named_and_demote_nothing(names, feed, message):
    session = Session(transform(parse(TWO_PORTS)))
    session.run(None, FEED)
    with pytest.raises(OnnxifiError, match=message):
        session.run(names, feed)
    assert len(session.regions) == 1
    assert_same(session.run(None, FEED), stock(parse(TWO_PORTS)).run(None, FEED))


class Careless(Toy):
    """Reuses one buffer for its result, and scribbles on its input."""

    def compile(self, subgraph):
        buffer = np.empty(4, np.float32)

        def run(x):
            np.maximum(x, 0, out=buffer)
            x[:] = 99
            return [buffer]

        return run


@pytest.mark.parametrize(
    "backend", ["openvino", "onnxruntime", "reference", Careless("Relu")], ids=str
)
@pytest.mark.parametrize("shape", ["4", "N"])
def test_results_and_inputs_belong_to_the_caller(backend, shape):
    session = Session(transform(chain("Relu", shape=shape), backend, strict=True))
    strided, frozen = np.repeat(X, 2)[::2], -X
    frozen.flags.writeable = False
    (first,) = session.run(None, {"x": strided})
    (second,) = session.run(None, {"x": frozen})
    (third,) = session.run(None, {"x": second})
    third += 1
    assert_same([strided, first, second], [X, np.maximum(X, 0), np.maximum(-X, 0)])
    assert len(session.regions) == 1


def test_an_output_that_is_an_input_or_a_weight_is_a_copy():
    model = parse(
        "g (float[4] x) => (float[4] x, float[1] w, float[4] y) <float[1] w = {3}> { y = Identity(x) }"
    )
    session = Session(transform(model, strict=True))
    x = X.copy()
    for _ in range(2):
        results = session.run(None, {"x": x})
        assert_same(results, [X, np.float32([3]), X])
        for result in results:
            result += 1


def hammer(runs):
    model = parse(
        "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = Tanh(a) c = Add(b, x) y = Relu(c) }"
    )
    w = normal(64, 64)
    session = Session(transform(with_weights(model, w=w), deny=["Tanh"], strict=True))

    def one(seed):
        x = normal(1 + seed * 7 % 200, 64, seed=seed)
        assert_same(session.run(None, {"x": x}), [np.maximum(np.tanh(x @ w) + x, 0)], 1e-4)

    for _ in range(10):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(runs)))
        session.settle()
        assert len(session.regions) == 2
        print(Path("/proc/self/statm").read_text().split()[1])


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_runs_from_four_threads_stay_right_in_flat_memory():
    done = python(calling(hammer, 1000))
    assert done.status == 0, done.err
    first, *_, last = map(int, done.out.split()[5:])  # by then the fixed forms are in use
    assert last - first < 2500  # pages


def relabelled(backend, options):
    model = transform(chain("Relu"), Toy("Relu")).model
    model.graph.node[0].metadata_props[0].value = backend
    model.graph.node[0].metadata_props.add(key="onnxifi.options", value=json.dumps(options))
    return model


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("toy", {}),
        ("helpers:Toy", {}),
        ("profile", {"path": "ops.txt"}),
        ("onnxruntime", {"custom_ops": "lib.so"}),
        ("openvino", {"device": "/tmp/plugin.so"}),
    ],
)
def test_a_file_names_only_an_installed_backend_and_plain_choices(backend, options):
    with pytest.warns(OnnxifiWarning, match="cannot be offloaded"):
        session = Session(relabelled(backend, options))
    assert not session.regions
    assert_same(session.run(None, {"x": X}), [np.maximum(X, 0)])
    with pytest.raises(OnnxifiError, match="cannot be offloaded"):
        Session(relabelled(backend, options), strict=True)


def test_a_given_backend_comes_before_the_partitions_own():
    own, given = Toy("Relu"), Toy("Relu")
    Session(transform(chain("Relu"), own), backends=[given]).run(None, {"x": X})
    assert (own.calls, given.calls) == (0, 1)


def test_a_saved_file_finds_its_backend_and_options():
    transform(chain("Relu"), "openvino:device=cpu").save("out.onnx")
    (region,) = Session("out.onnx", strict=True).regions
    assert (region.backend, region.options) == ("openvino", {"device": "CPU", "precision": "f32"})


def test_a_file_from_a_newer_release_is_refused():
    model = transform(chain("Relu")).model
    model.opset_import[-1].version = 2
    with pytest.raises(OnnxifiError, match=r"format 2.*Upgrade"):
        Session(model)


def test_nodes_without_an_onnxruntime_kernel_run_on_the_reference():
    model = parse("""g (double[4] x) => (double[4] y) {
        [a] a = Neg(x) [b] b = Asinh(a) [c] c = Abs(b) [d] y = Sqrt(c) }""")
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        stock(model)
    part = transform(model, Toy("Sqrt"), strict=True)
    assert [left.backend for left in part.fallback] == ["onnxruntime", "reference", "onnxruntime"]
    x = X.astype(float)
    assert_same(Session(part).run(None, {"x": x}), [np.sqrt(np.abs(np.arcsinh(-x)))])


def test_an_op_that_nothing_runs_is_named():
    model = parse(
        "g (float[4] x) => (float[4] y) { a = Neg(x) [odd] y = my.Op(a) }", domains=["my"]
    )
    with pytest.raises(OnnxifiError, match=r"'odd' \(my::Op\).*custom op"):
        Session(model)


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="it names the library as Linux does")
def test_the_fallback_takes_custom_op_libraries():
    # There is no build for this Python, but onnxruntime loads the library without importing it.
    older = "--no-deps", "--python-version", "3.13", "--target", "extensions"
    install = sys.executable, "-m", "pip", "install", "-q", *older, "onnxruntime-extensions"
    subprocess.run(install, check=True)
    library = str(next(Path("extensions").rglob("*.so")).absolute())
    model = parse(
        """g (float[4] x) => (float[4] y) {
        a = Relu(x) n, p = ai.onnx.contrib.NegPos(x) y = Add(a, n) }""",
        domains=["ai.onnx.contrib"],
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("n", 1, [4]))
    session = Session(transform(model, strict=True), custom_ops=[library])
    assert_same(session.run(None, {"x": X}), [X])
    assert session.regions[0].nodes == ["Relu_1", "Add_1"]
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    for given in ({"custom_ops": [library]}, {"sess_options": options}):
        part = transform(model, Toy("Relu", "Add"))
        assert verify(part, {"x": X}, **given).outputs == {"y": 0}
        assert len(split(part, "pieces", {"x": X}, **given)["pieces"][-1]["samples"]) == 1
        assert len(tune(model, {"x": X}, backends=Toy("Add"), **given).trials) == 2
    assert_same(Session(model, options, ["CPUExecutionProvider"]).run(None, {"x": X}), [X])
    with pytest.raises(OnnxifiError, match=r"missing\.so"):
        Session(model, custom_ops=["missing.so"])


@pytest.mark.heavy
@pytest.mark.parametrize("cached", [False, True])
def test_a_bad_request_does_not_spoil_the_next(cached):
    part, feed = transform(corpus.path("minilm"), strict=True), corpus.sample("minilm")
    for _ in range(1 + cached):
        session = Session(part, cache=cached and "cache")
    expected = session.run(None, feed)
    with pytest.raises(ValueError, match="cannot run on these inputs"):
        session.run(None, {name: np.ones((1, 600), np.int64) for name in feed})
    assert_same(session.run(None, feed), expected)
    assert session.regions


def test_a_services_options_are_honoured():
    options, terminating = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.intra_op_num_threads, terminating.terminate = 1, True
    part = transform(chain("Relu", "Neg"), deny="Neg")
    session = Session(part, options, Session(part).get_providers())
    assert_same(session.run(None, {"x": X}), [-np.maximum(X, 0)])
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"
    assert (
        session.pieces[0]._run.run.unguarded.runner.compiled.get_property("INFERENCE_NUM_THREADS")
        == 0
    )  # only the caller
    assert Session(part, None, ["CPUExecutionProvider"], [{}]).regions
    with pytest.raises(OnnxifiError, match="terminate"):
        session.run(None, {"x": X}, terminating)
