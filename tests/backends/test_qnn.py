"""Qualcomm's compiler and emulator, against stock onnxruntime in a process without us."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench_npu
import zoo
from helpers import (
    assert_same,
    calling,
    chain,
    counts,
    normal,
    parse,
    placed,
    python,
    reasons,
    relative_error,
    stock,
)
from onnxifi_py import (
    OnnxifiError,
    OnnxifiWarning,
    Session,
    check_backend,
    compile_model,
    load_backend,
    quantize,
    split,
    transform,
)

pytestmark = pytest.mark.heavy
FEED = {"x": normal(1, 8)}
CUT = chain("Relu", "Sinh", "Tanh", "Sinh", "Neg", shape="1, 8")


def is_right(outputs, model=CUT):
    return relative_error(outputs[0], stock(model).run(None, FEED)[0]) < 1e-2


@pytest.mark.parametrize(
    ("title", "tolerance"),
    [("ResNet-50", 1e-2), ("ResNet-50 int8", 5e-2), ("MiniLM 16-bit", 5e-2), ("Silero", 1e-2)],
)
@pytest.mark.checked
def test_a_real_model_ships(title, tolerance):
    case, model, compiled = bench_npu.CASES[title], Path("model.onnx"), Path("compiled.onnx")
    case.write(model)
    with warnings.catch_warnings(action="ignore", category=OnnxifiWarning):  # of nodes that move
        result = compile_model(
            transform(model, case.spec, values=case.values), compiled, case.feed(0)
        )
    assert result.ok
    assert result.flops_precompiled > 0.95 * result.flops
    ran = bench_npu.on_stock(compiled, case.chip, case.feed(2))
    assert ran["graphs"] >= result.regions
    assert bench_npu.error_of(ran["outputs"], model, case.feed(2)) < tolerance


def test_a_compiled_file_keeps_our_cut(partition):
    onnx.save(CUT, "model.onnx")
    np.savez("in.npz", **FEED)
    done = partition(
        "compile", "model.onnx", "-b", "qnn", "--deny", "Tanh", "--inputs", "in.npz", "--json"
    )
    assert (done.status, json.loads(done.out)["regions"]) == (0, 2)
    ops = [node.op_type for node in onnx.load("model.compiled.onnx").graph.node]
    assert ops == ["EPContext", "Sinh", "Tanh", "Sinh", "EPContext"]
    assert is_right(
        bench_npu.on_stock(Path("model.compiled.onnx"), bench_npu.RECENT, FEED)["outputs"]
    )
    session = Session("model.compiled.onnx", backends="qnn", check="first")
    assert is_right(session.run(None, FEED))
    assert counts(session) == [(1, 0)]
    assert partition("run", "model.compiled.onnx", "-b", "qnn").status == 0
    assert "-b qnn" in partition("run", "model.compiled.onnx").err


def test_code_beside_the_file():
    for deny in ("Neg", "Tanh"):
        result = compile_model(transform(CUT, "qnn", deny=deny), "out.onnx", FEED, embed=False)
    assert (result.ok, len(result.code_files)) == (True, 2)
    assert {file.name for file in Path().glob("*.bin")} == {*result.code_files}
    assert is_right(bench_npu.on_stock(Path("out.onnx"), bench_npu.RECENT, FEED)["outputs"])


def write_as_qualcomm_does(embedded):
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    for key, value in (("enable", 1), ("embed_mode", embedded), ("file_path", "theirs.onnx")):
        options.add_session_config_entry(f"ep.context_{key}", str(value))
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(
        devices, bench_npu.RECENT | {"backend_path": qnn.get_qnn_htp_path()}
    )
    onnxruntime.InferenceSession(CUT.SerializeToString(), options)
    assert placed(transform(CUT, "qnn")) == [["n0"], ["n2"], ["n4"]]  # though it is registered


@pytest.mark.parametrize("embedded", [0, 1])
def test_session_runs_qualcomms_own_files(embedded):
    done = python(calling(write_as_qualcomm_does, embedded))
    assert done.status == 0, done.err
    assert bool([*Path().glob("*.bin")]) != embedded
    assert is_right(Session("theirs.onnx", backends="qnn").run(None, FEED))


def test_files_record_the_chip():
    part = transform(CUT, "qnn:soc_model=sm8550")
    session = Session(part.model, strict=True)
    assert is_right(session.run(None, FEED))
    assert counts(session) == [(1, 0)] * 3
    first = split(part.model, "pieces", compile=True)["pieces"][0]
    assert (first["options"], first["compiled"]) == ({"soc_model": "43"}, ["piece_0.ctx.onnx"])


def test_reasons_group_in_the_vendors_words(capfd):
    said = 'QNN says "Operators of type `Sinh` are not supported by QNN EP."'
    assert reasons(transform(CUT, "qnn")) == {"n1": said, "n3": said}
    assert capfd.readouterr() == ("", "")


def test_shape_arithmetic_makes_no_cut():
    model = parse("""g (float[1, 8] x) => (float[1, 8] y) <int64 last = {1}, int64[1] zero = {0}, int64[1] one = {1}> {
        s = Shape(x) n = Gather(s, last) u = Unsqueeze(n, zero) t = Concat<axis = 0>(one, u)
        r = Reshape(x, t) y = Tanh(r) }""")
    assert not transform(model, "qnn").fallback


def test_open_shapes_get_the_hint():
    part = transform(chain("Relu", shape="N, 8"), "qnn")
    assert (part.regions, part.shape_hint.shapes) == ([], {"x": (1, 8)})


def test_an_integer_only_chip_has_codes_at_its_ports():
    model = parse("""g (float[1, 8] x) => (float[1, 8] y) <float s = {0.02}, uint8 z = {128}> {
        [q] a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) c = Tanh(b)
        d = QuantizeLinear(c, s, z) [dq] y = DequantizeLinear(d, s, z) }""")
    session = Session(part := transform(model, "qnn:soc_model=35,htp_arch=68"))
    assert [*reasons(part)] == ["q", "dq"]
    assert np.abs(session.run(None, FEED)[0] - np.tanh(FEED["x"])).max() < 0.04
    assert counts(session) == [(1, 0)]


@pytest.mark.parametrize(("bias", "loads"), [("b", True), ("rounded", False)])
def test_a_model_loads_even_if_qualcomm_alone_loses_it(bias, loads):
    model = parse(f"""g (float[1, 2, 2, 2] x) => (float[1, 2, 2, 2] y)
        <float s = {{0.05}}, uint8 z = {{128}}, uint8[2, 2, 1, 1] w = {{140, 110, 120, 150}}, float[2] b = {{1, 2}}> {{
        a = QuantizeLinear(x, s, z) c = DequantizeLinear(a, s, z) t = Tanh(c)
        d = QuantizeLinear(t, s, z) e = DequantizeLinear(d, s, z) v = DequantizeLinear(w, s, z)
        codes = QuantizeLinear(b, s, z) rounded = DequantizeLinear(codes, s, z)
        [conv] f = Conv(e, v, {bias}) g = QuantizeLinear(f, s, z) y = DequantizeLinear(g, s, z) }}""")
    onnx.save(model, "model.onnx")
    assert bool(bench_npu.on_stock(Path("model.onnx"), bench_npu.INTEGER_ONLY)) == loads
    part, feed = transform(model, "qnn:soc_model=35"), {"x": normal(1, 2, 2, 2)}
    assert reasons(part).get("conv") == (
        None if loads else "QNN accepts it, and then cannot load it"
    )
    compile_model(part, "compiled.onnx")
    ran = bench_npu.on_stock(Path("compiled.onnx"), bench_npu.INTEGER_ONLY, feed)
    assert ran["graphs"] == 1
    assert relative_error(ran["outputs"][0], stock(model).run(None, feed)[0]) < 5e-2


@pytest.mark.parametrize(("chip", "said"), [("SM865", "SM8650"), ("999", "does not start")])
def test_an_unknown_chip_is_an_error(chip, said):
    with pytest.raises(OnnxifiError, match=said):
        load_backend(f"qnn:soc_model={chip}")


@pytest.mark.parametrize("odd", [np.nan, np.inf, -1e6, 20])  # the last overflows in the Exp
def test_a_run_beyond_float16_goes_to_the_fallback(odd):
    model, special = chain("Abs", "Exp", shape="1, 8"), {"x": np.full((1, 8), odd, np.float32)}
    session = Session(transform(model, "qnn"))
    assert is_right(session.run(None, FEED), model)
    assert_same(session.run(None, special), stock(model).run(None, special))
    assert counts(session) == [(1, 1)]


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min])
def test_a_mask_is_ordinary_data(low):
    model = parse(
        "g (float[1, 8] x, float[1, 8] m) => (float[1, 8] y) { s = Add(x, m) y = Softmax(s) }"
    )
    feed = FEED | {"m": np.array([[0, 0, low, 0, 0, low, low, low]], np.float32)}
    session = Session(transform(model, "qnn"))
    assert relative_error(session.run(None, feed)[0], stock(model).run(None, feed)[0]) < 1e-2
    assert counts(session) == [(1, 0)]


@pytest.mark.parametrize(
    "text",
    [
        "AveragePool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(x)",  # which would kill the process
        "AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
        'Resize<nearest_mode = "floor">(x, , twice)',
        "Resize(x, , half)",
        "LogSoftmax<axis = 1>(x)",
    ],
)
def test_what_the_emulator_gets_wrong_stays_behind(text):
    model = parse(f"""g (float[1, 3, 28, 28] a) => (float[1, 3, H, W] y)
        <float[4] twice = {{1, 1, 2, 2}}, float[4] half = {{1, 1, 0.5, 0.5}}> {{ x = Neg(a) y = {text} }}""")
    session, feed = Session(transform(model, "qnn")), {"a": normal(1, 3, 28, 28)}
    assert relative_error(session.run(None, feed)[0], stock(model).run(None, feed)[0]) < 1e-2
    assert counts(session) == [(1, 0)]


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ((1, 4, 2, 2, 2), "Mul(x, two)"),  # which would kill the process
        ((1, 4, 2, 2, 2), "LayerNormalization(x, two)"),
        ((1, 8, 14, 8), "AveragePool<kernel_shape = [2, 2]>(x)"),
        ((1, 4, 9, 14), "AveragePool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(x)"),
        ((2, 3, 4, 2, 2), "Mul(p, c)"),
        ((2, 8), "Celu<alpha = 0.1>(x)"),
    ],
)
def test_shapes_and_values_that_upset_the_emulator(shape, text):
    model = parse(f"""g (float{list(shape)} a) => (float[] y) <float[2] two = {{1, 2}}, float c = {{3}}>
        {{ x = Add(a, a) {"p = MatMul(x, x)" if "(p" in text else ""} y = {text} }}""")
    session, feed = Session(transform(model, "qnn", strict=True)), {"a": 9 * normal(*shape)}
    assert relative_error(session.run(None, feed)[0], stock(model).run(None, feed)[0]) < 1e-2
    assert counts(session) == [(1, 0)]


@pytest.mark.parametrize("op", ["Exp", "Softplus", "Mish"])
def test_very_negative_exponents_are_repaired(op):
    model, feed = (
        chain(op, shape="1, 8"),
        {"x": np.float32([[2, 0, -5, -87, -90, -120, -1e3, -1e4]])},
    )
    session = Session(transform(model, "qnn"))
    assert_same(session.run(None, feed), stock(model).run(None, feed), 1e-2)
    assert counts(session) == [(1, 0)]


def test_a_spelt_out_rms_norm_is_right_for_a_stack_and_for_large_values():
    model = parse(
        """g (float[2,16,32] x) => (float[2,16,32] y) <float two = {2}, float e = {0.01}> {
        p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) v = Add(m, e) s = Sqrt(v) y = Div(x, s) }""",
        17,
    )
    session, feed = Session(transform(model, "qnn")), {"x": normal(2, 16, 32) * 300}
    assert relative_error(session.run(None, feed)[0], stock(model).run(None, feed)[0]) < 1e-2
    assert counts(session) == [(1, 0)]


def test_int64_arithmetic_is_taken_until_it_could_overflow():
    model = parse(
        "g (int64[4] i) => (float[4] y) { p = Mul(i, i) c = Cast<to=9>(p) y = Cast<to=1>(c) }"
    )
    session = Session(transform(model, "qnn"))
    for number in (3, 2**16):
        assert_same(session.run(None, {"i": np.arange(4) * number}), [np.float32([0, 1, 1, 1])])
    assert counts(session) == [(1, 1)]


@pytest.mark.parametrize(("name", "dtype"), [("xlnet.17", None), ("gpt2.17", "int16")])
def test_a_model_that_qualcomm_cuts_or_loses_is_one_graph(name, dtype):
    chip, source = bench_npu.INTEGER_ONLY if dtype else bench_npu.RECENT, zoo.path(name)
    model, spec = source, f"qnn:soc_model={chip['soc_model']}"
    if dtype:
        model = quantize(
            source, [zoo.sample(name, i) for i in range(4)], dtype=dtype, backend=spec
        ).model
    compile_model(transform(model, spec), "compiled.onnx")
    ran = bench_npu.on_stock(Path("compiled.onnx"), chip, feed := zoo.sample(name, 7))
    assert ran["graphs"] == 1
    assert bench_npu.error_of(ran["outputs"], source, feed) < 5e-2


def test_the_kit_passes_on_what_the_emulator_gets_wrong():
    assert check_backend("qnn", ops=["Add", "Mod", "Relu"], fuzz=20).ok


@pytest.mark.parametrize("option", ["soc=QCS6490", "chip=35", "device=sm8550"])
def test_a_chip_under_another_option_is_refused(option):
    with pytest.raises(OnnxifiError, match="Name the chip as soc_model="):
        load_backend(f"qnn:{option}")
