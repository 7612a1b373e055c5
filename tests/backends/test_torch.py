"""The torch backend, on the best device that is here."""

import importlib.util
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnx.reference
import pytest
import torch

import corpus
from helpers import (
    X,
    assert_same,
    chain,
    normal,
    parse,
    python,
    relative_error,
    stock,
    survives,
    with_weights,
)
from onnxifi_backends.torch import plan as planning
from onnxifi_backends.torch.calls import calls_of
from onnxifi_backends.torch.replay import Replay, own_stream
from onnxifi_py import (
    DeviceTensor,
    OnnxifiError,
    OnnxifiWarning,
    Session,
    load_backend,
    quantize,
    transform,
    tune,
)

pytestmark = pytest.mark.heavy
FIVE = ("resnet50", "vit", "minilm", "distilgpt2", "ppocr")
DEVICE = load_backend("torch").device
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def wholly_on_torch(model, backend):
    part = transform(model, backend, strict=True)
    assert (len(part.regions), part.fallback) == (1, [])
    return Session(part)


def watching(name):
    """A mock that counts the calls of a function in torch.nn.functional."""
    return mock.patch.object(torch.nn.functional, name, wraps=getattr(torch.nn.functional, name))


@pytest.mark.parametrize("name", FIVE)
def test_a_real_model_gives_onnxruntimes_answers(name):
    part = transform(corpus.path(name), "torch", strict=True)
    assert (len(part.regions), part.fallback) == (1, [])
    session, plain = Session(part), stock(corpus.path(name))
    for index in range(2):
        feed = corpus.sample(name, index)
        with watching("scaled_dot_product_attention") as fused:
            results = session.run(None, feed)
        assert max(map(relative_error, results, plain.run(None, feed))) < 1e-4
        assert index or fused.call_count == {"vit": 12, "minilm": 6, "distilgpt2": 6}.get(name, 0)


@pytest.mark.parametrize("name", FIVE)
def test_a_real_model_never_waits_on_the_device_for_a_shape(name):
    """Meta tensors hold no data, so reading one back raises. So does mixing them with the host's."""
    meta, part = torch.device("meta"), transform(corpus.path(name), "torch")
    subgraph, feed = part.regions[0].subgraph(part.source), corpus.sample(name)
    plan = planning.Plan(subgraph, calls_of(subgraph, meta, None, fp8_products=False), meta, None)
    inputs = [torch.from_numpy(feed[name]).to(meta) for name in subgraph.inputs]
    shaped = plan.frontier(planning.Level.SHAPED)
    known = dict(zip(shaped, plan.program({}, plan.inputs, shaped)(*inputs), strict=True))
    assert not plan.shapes_depend_on_data
    # Once the shapes are fixed, nothing is left on the host, which a CUDA graph could not replay.
    assert all(value.is_meta for value in known.values() if isinstance(value, torch.Tensor))
    assert plan.program(known, plan.inputs, plan.outputs)(*inputs)[0].is_meta


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_lower_precision_is_used_and_stays_close_under_a_padding_mask(precision):
    feed = corpus.sample("minilm")
    feed["attention_mask"][:, 90:] = 0
    session = Session(transform(corpus.path("minilm"), f"torch:precision={precision}", strict=True))
    result, expected = (s.run(None, feed)[0] for s in (session, stock(corpus.path("minilm"))))
    assert result.dtype == np.float32
    assert 1e-5 < relative_error(result, expected) < 2e-2


def test_shapes_that_keep_coming_and_others_give_the_same_answers_from_several_threads():
    model = parse("""g (float[N, 6] x, int64[2] s) => (float[?, ?] y, int64[2] size) {
        size = Shape(x) n = Size(x) f = Cast<to=1>(n) m = MatMul(x, w) d = Div(m, f) y = Reshape(d, s) }""")
    with_weights(model, w=normal(6, 60))
    session, plain = wholly_on_torch(model, "torch"), stock(model)
    rng = random.Random(0)
    feeds = [
        {
            "x": normal(rng.choice([2, 2, 2, 4, 6]), 6, seed=n),
            "s": np.array([rng.choice([2, 2, 3]), -1]),
        }
        for n in range(120)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert_same(results, [plain.run(None, feed) for feed in feeds])


def test_a_shape_that_depends_on_data_is_never_fixed():
    model = parse("""g (float[4] x) => (float[?] y) <int64[1] zero = {0}> {
        n = ArgMax(x) part = Slice(x, zero, n) size = Shape(part) ones = ConstantOfShape(size) y = Add(part, ones) }""")
    survives(model, "torch", *({"x": np.roll(X, n)} for n in (0, 0, 0, 2, 3)), regions=1)


def test_each_weight_goes_to_the_device_once():
    model = parse(
        "g (float[N, 40] x) => (float[N, 40] y) { a = MatMul(x, w) b = Neg(a) y = MatMul(b, w) }"
    )
    with mock.patch.object(planning, "_loaded", wraps=planning._loaded) as loaded:
        session = Session(
            transform(with_weights(model, w=normal(40, 40)), "torch", deny="Neg", strict=True)
        )
        for size in [3] * 10 + [5] * 10:
            session.run(None, {"x": normal(size, 40)})
    assert (len(session.regions), loaded.call_count) == (2, 1)


def test_results_belong_to_the_caller():
    model = parse("""g (float[4] x) => (float[4] same, float[4] again, float[4] stored) {
        same = Identity(x) again = Identity(same) size = Shape(x) stored = Reshape(w, size) }""")
    session, x = wholly_on_torch(with_weights(model, w=X * 2), "torch"), X.copy()
    for _ in range(3):
        results = session.run(None, {"x": x})
        assert_same(results, [X, X, X * 2])
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *results], 2))
        results[2][:] = 0


def test_an_index_out_of_range_is_the_callers_error_and_harms_nothing():
    model = with_weights(parse("g (int64[2] i) => (float[2] y) { y = Gather(w, i) }"), w=X)
    session = wholly_on_torch(model, "torch")
    for _ in range(3):
        with pytest.raises(OnnxifiError, match="cannot run on these inputs"):
            session.run(None, {"i": np.array([1, 4])})
        assert_same(session.run(None, {"i": np.array([-4, 3])}), [X[[0, 3]]])


DECODER = """g (float[1, 4] x, float[N, 4] past) => (float[1, 4] y, float[M, 4] present) <int64[1] zero = {0}> {
    k = Tanh(x) present = Concat<axis=0>(past, k) n = Neg(k) s = Mul(present, n) y = ReduceSum(s, zero) }"""


def test_a_cache_never_leaves_the_device_not_even_between_regions():
    model = parse(DECODER)
    session = Session(
        transform(model, "torch", deny="Neg", cut_at="present", strict=True), device_outputs="pres*"
    )
    past, expected = torch.zeros(0, 4, device=DEVICE), [None, np.zeros((0, 4), np.float32)]
    fetched, numpy = set(), torch.Tensor.numpy
    for thread in (each for each in threading.enumerate() if each.name == "onnxifi"):
        thread.join()  # an earlier test's compile would be counted too
    with mock.patch.object(torch.Tensor, "numpy", lambda t: fetched.add(t.shape) or numpy(t)):
        for step in range(5):
            y, past = session.run(None, {"x": normal(1, 4, seed=step), "past": past})
            expected = stock(model).run(None, {"x": normal(1, 4, seed=step), "past": expected[1]})
            assert_same(y, expected[0])
    assert fetched == {(1, 4)}
    assert isinstance(past, DeviceTensor)
    assert torch.from_dlpack(past).device.type == DEVICE
    assert_same(np.asarray(past), expected[1])


@pytest.mark.parametrize("seed", range(25))
def test_values_reach_every_reader_wherever_each_node_runs(seed):
    rng, model = random.Random(seed), parse(DECODER)
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
    pins = {
        node.name: rng.choice(["torch", "torch", "reference", "fallback"])
        for node in model.graph.node
    }
    part = transform(
        model, ["torch", "reference"], pin=pins, max_nodes=rng.choice([1, 9]), strict=True
    )
    kept = rng.choice([(), "present"])
    feed = {"x": normal(1, 4), "past": normal(3, 4, seed=1)}
    given = {n: rng.choice([np.asarray, torch.from_numpy])(array) for n, array in feed.items()}
    y, present = Session(part, device_outputs=kept).run(None, given)
    assert isinstance(present, DeviceTensor) == bool(kept and pins["n1"] == "torch")
    assert_same([y, np.asarray(present)], stock(model).run(None, feed))


def test_running_out_of_memory_moves_only_that_region():
    model = chain("Abs", "Neg", "Softplus", "Neg")
    session = Session(transform(model, "torch", max_nodes=1))
    failing = mock.patch(
        "torch.nn.functional.softplus", side_effect=torch.OutOfMemoryError("CUDA out of memory")
    )
    with failing, pytest.warns(OnnxifiWarning, match="out of memory"):
        session.run(None, {"x": X})
    assert_same(session.run(None, {"x": X}), stock(model).run(None, {"x": X}))
    assert len(session.regions) == 3


def test_a_wrong_device_tensor_is_named():
    with pytest.raises(OnnxifiError, match="'x' is float64, but the model takes float32"):
        Session(transform(chain("Neg"), "torch")).run(
            None, {"x": torch.zeros(4, dtype=torch.float64)}
        )


def test_float32_is_float32_and_the_users_settings_stay():
    model = with_weights(
        parse("g (float[64, 512] x) => (float[64, 512] y) { y = MatMul(x, w) }"), w=normal(512, 512)
    )
    session, feed = wholly_on_torch(model, "torch"), {"x": normal(64, 512, seed=1)}
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            (result,) = session.run(None, feed)
            assert torch.is_autocast_enabled(DEVICE)
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(result, stock(model).run(None, feed)[0]) < 1e-6


@pytest.mark.parametrize("fill", ["-inf", "-3.4e38"])
@pytest.mark.parametrize(
    "tail", ["y = MatMul(p, v)", "n = IsNaN(p) c = Where(n, zero, p) y = MatMul(c, v)"]
)
@pytest.mark.parametrize("keys", ["1, 2", "1, 1"], ids=["fused", "broadcast"])
def test_attention_keeps_the_meaning_of_a_row_that_is_all_masked(keys, tail, fill):
    model = parse(f"""g (float[1, 2, 16, 8] q, float[{keys}, 8, 16] k, float[{keys}, 16, 8] v, float[16, 16] mask)
        => (float[1, 2, 16, 8] y) <float two = {{2}}, float zero = {{0}}> {{
        s = MatMul(q, k) d = Div(s, two) m = Add(d, mask) p = Softmax(m) {tail} }}""")
    heads, mask = int(keys[-1]), np.triu(np.full((16, 16), fill, np.float32))
    feed = {
        "q": normal(1, 2, 16, 8),
        "k": normal(1, heads, 8, 16, seed=1),
        "v": normal(1, heads, 16, 8, seed=2),
    }
    survives(model, "torch", feed | {"mask": mask}, regions=1)


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, one) y = Mul(h, h)",
        "i = Cast<to=7>(x) f = Cast<to=1>(i) h = MatMul(f, one) y = Cos(h)",
    ],
)
def test_16_bits_spare_squares_and_positions(body):
    model = with_weights(
        parse(f"g (float[2, 1] x) => (float[2, 1] y) {{ {body} }}"), one=np.float32([[1]])
    )
    feed = {"x": np.float32([[3001], [3003]])}
    (result,) = wholly_on_torch(model, "torch:precision=f16").run(None, feed)
    assert relative_error(result, stock(model).run(None, feed)[0]) < 2e-3


@pytest.mark.parametrize("columns", [48, 10])
def test_fp8_products_give_what_floats_give_with_weights_quantised_once(columns):
    model = parse(f"""g (float[2, 5, 32] x) => (float[2, 5, {columns}] y) {{
        a = MatMul(x, w) h = Add(a, b) r = Relu(h) y = MatMul(r, u) }}""")
    feed = {"x": normal(2, 5, 32, seed=1)}
    model = quantize(
        with_weights(model, w=normal(32, 64), b=normal(64), u=normal(64, columns)), feed
    ).model
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feed)
    for products in {False, DEVICE == "cpu" or load_backend("torch").fp8_products}:
        backend = load_backend("torch")
        backend.fp8_products = products
        session = wholly_on_torch(model, backend)
        with mock.patch("torch._scaled_mm", wraps=torch._scaled_mm) as scaled_mm:
            assert relative_error(session.run(None, feed)[0], expected) < 1e-3
        assert scaled_mm.call_count == products * (1 + (columns == 48))
        assert all(call.args[1].mT.is_contiguous() for call in scaled_mm.call_args_list)


@pytest.mark.parametrize("seed", range(60))
def test_windows_slices_and_resizing_with_random_attributes(seed):
    rng = random.Random(seed)

    def some(*choices, count=2):
        return [rng.choice(choices) for _ in range(count)]

    window = f"strides={some(1, 2)}, " + rng.choice(
        [f"pads={some(0, 1, count=4)}", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']
    )
    pool = f"kernel_shape={some(2, 3)}, {window}, ceil_mode={rng.choice([0, 0, 1])}"
    coordinates = rng.choice(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
    nearest = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    bodies = [
        f"Conv<{window}>(x, w)",
        f"ConvTranspose<strides={some(2, 3)}, pads={some(0, 1, count=4)}, output_padding={some(0, 1)}>(x, w)",
        f"MaxPool<{pool}>(x)",
        f"AveragePool<{pool}, count_include_pad={seed % 2}>(x)",
        "Slice(x, starts, ends, axes, steps)",
        f'Pad<mode="{rng.choice(["constant", "edge", "reflect", "wrap"])}">(x, pads, "", axes)',
        f'Resize<mode="{rng.choice(["nearest", "linear"])}", coordinate_transformation_mode="{coordinates}",'
        f' nearest_mode="{nearest}">(x, "", scales)',
    ]
    outputs = ", ".join(f"float[?, ?, ?, ?] y{n}" for n in range(len(bodies)))
    model = parse(
        f"g (float[1, 2, 7, 6] x) => ({outputs}) {{ {' '.join(f'y{n} = {b}' for n, b in enumerate(bodies))} }}"
    )
    ends = (-(2**63), -9, -3, -1, 0, 2, 5, 9, 2**63 - 1)
    integers = {
        "starts": some(*ends),
        "ends": some(*ends),
        "axes": [2, -1],
        "steps": some(-2, -1, 1, 3),
    }
    integers["pads"] = some(0, 1, 3, count=4)
    scales = np.float32([1, 1, *some(0.5, 0.6, 1, 1.5, 2, 3)])
    with_weights(
        model, w=normal(2, 2, 3, 2), scales=scales, **{n: np.array(v) for n, v in integers.items()}
    )
    part, feed = transform(model, "torch", strict=True), {"x": normal(1, 2, 7, 6, seed=seed)}
    assert {left.op for left in part.fallback} <= {"MaxPool", "AveragePool"}
    assert_same(Session(part).run(None, feed), stock(model).run(None, feed))


def test_tune_considers_it():
    trials = tune(chain("Relu", "Neg"), {"x": X}, budget=20).trials
    assert f"torch {DEVICE} f32" in [trial.plan for trial in trials]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("torch:device=cuda:99", "no device 'cuda:99' here, only .*cpu"),
        ("torch:precision=bf61", "Did you mean 'bf16'"),
        ("torch:compile=maybe", "true or false"),
    ],
)
def test_a_bad_option_is_named(spec, message):
    with pytest.raises(OnnxifiError, match=message):
        load_backend(spec)


def test_without_torch_the_error_names_the_extra_and_tune_goes_on():
    onnx.save(chain("Relu"), "m.onnx")
    code = "import sys; sys.modules['torch'] = None; from onnxifi_py.cli.main import main; main({})"
    assert "its extra 'torch'" in python(code.format(["m.onnx", "-b", "torch"])).err
    if importlib.util.find_spec("openvino"):
        assert python(code.format(["tune", "m.onnx", "--budget", "1"])).status == 0


@pytest.mark.slow
def test_torch_compile_gives_the_same_answers():
    model = parse("""g (float[3, 40] x, int64[2] i) => (float[2, 40] y) {
        a = MatMul(x, w) b = Tanh(a) c = Mul(b, x) y = Gather(c, i) }""")
    feeds = ({"x": normal(3, 40, seed=n), "i": np.array([n, -1])} for n in range(3))
    survives(with_weights(model, w=normal(40, 40)), "torch:compile=true", *feeds, regions=1)


@needs_cuda
def test_a_shape_that_keeps_coming_is_replayed():
    model = chain("Relu", "Tanh", shape="N")
    session = wholly_on_torch(model, "torch")
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        results = [session.run(None, {"x": normal(9, seed=n)}) for n in range(20)]
    assert replay.call_count >= 10
    assert_same(results, [stock(model).run(None, {"x": normal(9, seed=n)}) for n in range(20)])


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (13, "y = LayerNormalization(x, x)"),
        (19, "y = ThresholdedRelu(x)"),
        (19, "k = Constant<value_float=2.0>() y = Mul(x, k)"),
    ],
)
def test_defaults_and_constants_in_other_forms(opset, body):
    model = parse(f"g (float[4] x) => (float[4] y) {{ {body} }}", opset)
    assert_same(
        wholly_on_torch(model, "torch").run(None, {"x": X}), stock(model).run(None, {"x": X})
    )


def test_cudnn_still_follows_the_general_switch_afterwards():
    done = python("""if True:
        import torch
        from onnxifi_backends.torch.precision import as_asked
        with as_asked("cuda", tf32=False):
            print(torch.backends.cudnn.conv.fp32_precision)
        print(torch.backends.cudnn.conv.fp32_precision)
        torch.backends.fp32_precision = "ieee"
        print(torch.backends.cudnn.conv.fp32_precision)""")
    assert done.out.split() == ["ieee", "tf32", "ieee"], done.err


def test_a_driver_that_is_too_old_leaves_the_processor(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [each.device for each in type(load_backend("torch")).candidates()] == ["cpu"]
    with pytest.raises(OnnxifiError, match="driver may be too old"):
        load_backend("torch:device=cuda")


def test_no_two_cuda_graphs_share_a_stream(monkeypatch):
    pool = itertools.cycle(mock.Mock(cuda_stream=number) for number in range(-32, 0))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: next(pool))
    owners = [Replay.__new__(Replay) for _ in range(33)]
    streams = [own_stream(owner) for owner in owners[:32]]
    with pytest.raises(RuntimeError, match="every stream"):
        own_stream(owners[32])
    del owners[5]
    assert (len(set(streams)), own_stream(owners[-1])) == (32, streams[5])
