"""A quantised model on Qualcomm's emulator, whose kernels do not round just as ONNX does."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import counts, normal, parse, relative_error, unoptimised, with_weights
from onnxifi_py import Session, compile_model, quantize, split, transform, verify, verify_captured
from synthetic import small_cnn

pytestmark = [pytest.mark.heavy, pytest.mark.checked]
CHIP = "qnn:soc_model=QCS6490"


def test_no_channel_of_a_product_is_shifted_by_the_chips_short_multiplier():
    weights = normal(256, 64) * np.linspace(0.5, 2, 64, dtype=np.float32)
    model = parse("g (float[8, 256] x) => (float[8, 64] y) { y = MatMul(x, w) }")
    samples = [{"x": normal(8, 256) * size} for size in (100, 1)]  # as where there are outliers
    result = quantize(with_weights(model, w=weights), samples, dtype="int16", backend=CHIP)
    session = Session(transform(result.model, CHIP), check="never")
    (ours,), (theirs,) = (s.run(None, samples[1]) for s in (session, unoptimised(result.model)))
    assert (relative_error(ours, theirs) < 1e-2, counts(session)) == (True, [(1, 0)])


def test_codes_that_are_off_by_one_cost_no_region_and_fail_no_check():
    samples = [{"v0": normal(1, 3, 96, 96, seed=seed)} for seed in range(2)]
    shapes = {"v0": (1, 3, 96, 96)}
    model = quantize(small_cnn(), samples, dtype="int8", backend=CHIP, shapes=shapes).model
    part = transform(model, CHIP)
    assert verify(part, samples).ok
    written = compile_model(part, "m.onnx", samples)
    assert (written.ok, written.regions, written.moved) == (True, 1, [])

    split(part, "pieces", samples[0])
    pieces = json.loads(Path("pieces/manifest.json").read_text())["pieces"]
    (sample,) = next(piece["samples"] for piece in pieces if piece["offloaded"])
    ((name, codes),) = np.load(f"pieces/{sample['outputs']}").items()
    for shift, is_right in ((1, True), (20, False)):
        np.savez("device.npz", **{name: np.maximum(codes, shift) - np.uint8(shift)})
        assert verify_captured("pieces", "device.npz").ok == is_right


def test_small_errors_that_add_up_leave_the_file_and_name_a_tolerance(partition):
    steps = " ".join(f"v{n + 1} = Mul(v{n}, c)" for n in range(40))
    text = f"g (float[1, 512] v0) => (float[1, 512] v40) <float c = {{1.0004}}> {{ {steps} }}"
    onnx.save(parse(text), "m.onnx")
    np.save("x", normal(1, 512))
    done = partition("compile", "m.onnx", "-b", "qnn", "--inputs", "x.npy")
    assert (done.status, "would pass" in done.out, done.err) == (1, True, "")
    assert Path("m.compiled.onnx").exists()


def test_a_float_model_is_sent_to_quantize(partition):
    onnx.save(parse("g (float[1, 8] x) => (float[1, 8] y) { y = Sigmoid(x) }"), "m.onnx")
    assert "partition quantize" in partition("m.onnx", "-b", CHIP, "--dry-run").out
