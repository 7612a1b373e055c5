"""Integer products are exact, also on a processor without VNNI."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from helpers import calling, counts, parse, python, reasons, with_weights
from onnxifi_py import Session, transform

CODES = np.full((64, 16), 127, np.int8)
RIGHT = 64 * 255 * 127
GRID = "<float s = {1}, uint8 z = {0}, int8 zero = {0}, float coarse = {16384}>"
PRODUCTS = [
    "d = DequantizeLinear(x, s, z) w = DequantizeLinear(codes, s, zero) y = MatMul(d, w)",
    "d = DequantizeLinear(x, s, z) w = DequantizeLinear(given, s, zero) y = MatMul(d, w)",
    "p = MatMulInteger(x, codes) y = Cast<to=1>(p)",
    "p = MatMulInteger(x, given) y = Cast<to=1>(p)",
    "q = QLinearMatMul(x, s, z, given, s, zero, coarse, z) y = DequantizeLinear(q, coarse, z)",
]
FEED = {"x": np.full((2, 64), 255, np.uint8), "given": CODES}


def product(body):
    text = f"g (uint8[2,64] x, int8[64,16] given) => (float[2,16] y) {GRID} {{ {body} }}"
    return with_weights(parse(text), codes=CODES)


def is_right(session):
    return bool(np.allclose(session.run(None, FEED)[0], RIGHT, rtol=5e-3))


def on_the_fallback():
    """Whether stock onnxruntime is right, whether we are, and whether the user's own choice holds."""
    theirs = onnxruntime.SessionOptions()
    theirs.add_session_config_entry("session.x64quantprecision", "0")
    models = [*map(product, PRODUCTS)]
    print(is_right(onnxruntime.InferenceSession(models[2].SerializeToString())))
    print(
        all(is_right(Session(m, o)) for m in models for o in (None, onnxruntime.SessionOptions()))
    )
    print(is_right(Session(models[2], theirs)))


@pytest.mark.heavy
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_the_fallback_is_exact_on_an_emulated_processor_with_only_avx2():
    code = calling(on_the_fallback)
    command = ["qemu-x86_64", "-cpu", "Haswell", os.path.realpath(sys.executable), "-c", code]
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
    )
    assert done.stdout.split() == ["False", "True", "False"], done.stderr[-2000:]


def test_the_fallback_honours_a_scale_for_each_channel_of_an_activation():
    model = parse("""g (float[1,2] x) => (float[1,2] y)
        <float s = {1}, uint8 z = {0}, float[2] t = {0.25, 0.5}, uint8[2] u = {0, 0}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) p = Softmax(d)
        r = QuantizeLinear(p, t, u) y = DequantizeLinear(r, t, u) }""")
    assert Session(model).run(None, {"x": np.float32([[0, 1]])})[0].tolist() == [[0.25, 0.5]]


def on_openvino():
    for body in PRODUCTS[:2]:
        session = Session(transform(product(body), strict=True))
        assert (is_right(session), counts(session)) == (True, [(1, 0)])


@pytest.mark.heavy
def test_openvino_is_exact_with_and_without_vnni():
    on_openvino()
    done = python(calling(on_openvino), ONEDNN_MAX_CPU_ISA="AVX2")
    assert done.status == 0, done.err


def test_openvino_leaves_a_dynamically_quantised_model_whole():
    model = parse("""g (float[2,64] x) => (float[2,16] y) {
        [first] a = Tanh(x) q, s, z = DynamicQuantizeLinear(a) p = MatMulInteger(q, codes, z)
        f = Cast<to=1>(p) y = Mul(f, s) }""")
    part = transform(with_weights(model, codes=CODES))
    assert not part.regions
    assert "dynamically quantised" in reasons(part)["first"]


@pytest.mark.parametrize("step", [2, 0.25, 0.01])
def test_a_result_may_have_finer_steps_than_the_sum_that_gives_it(step):
    draw = np.random.default_rng(0)
    model = parse(f"""g (float[3,14] x) => (float[3,300] y)
        <float s = {{{step}}}, float fine = {{0.0213}}, int8 z = {{10}}, int8 zero = {{0}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(codes, s, zero)
        p = MatMul(d, w) r = QuantizeLinear(p, fine, zero) y = DequantizeLinear(r, fine, zero) }}""")
    codes, x = draw.integers(-127, 128, (14, 300)), draw.integers(-2, 3, (3, 14))
    session = Session(transform(with_weights(model, codes=codes.astype(np.int8))), strict=True)
    (y,) = session.run(None, {"x": (x * step).astype(np.float32)})
    right = np.clip(np.round(x @ codes * step * step / 0.0213), -128, 127)
    assert (np.round(y / 0.0213) == right).all()
    assert counts(session) == [(1, 0)]
