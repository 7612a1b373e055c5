import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import corpus
import fp8_oracle as oracle
from helpers import assert_same, chain, normal, parse, relative_error, stock, with_weights
from onnxifi_py import Session, quantize, transform

W = normal(64, 16) * np.float32(10.0 ** np.arange(-8, 8))


def product():
    return with_weights(
        parse("g (float[2,64] x) => (float[2,16] y) { r = Relu(x) y = MatMul(r, w) }", opset=13),
        w=W,
    )


@pytest.mark.parametrize("name", oracle.FORMATS)
@pytest.mark.parametrize("activations", [False, True])
def test_weights_are_scaled_by_channel_and_activations_by_all_samples(name, activations):
    samples = [{"x": normal(2, 64, seed=seed) * seed} for seed in (1, 3)]
    result = quantize(product(), samples, dtype=name, activations=activations)
    onnx.checker.check_model(result.model, full_check=True)

    def rounded(values, largest):
        scale = largest / np.float32(oracle.value(name, oracle.largest_code(name)))
        return oracle.round_all(name, values / scale) * scale

    x = np.maximum(samples[0]["x"], 0)
    expected = (rounded(x, samples[1]["x"].max()) if activations else x) @ rounded(
        W, np.abs(W).max(0)
    )
    for session in (stock(result.model), Session(result.model)):
        np.testing.assert_allclose(session.run(None, samples[0])[0], expected, rtol=1e-4)
    assert 1e-3 < result.errors["y"] < 0.3


def test_the_command(partition):
    onnx.save(product(), "m.onnx")
    np.savez("stacked.npz", x=normal(5, 2, 64))
    report = json.loads(
        partition("quantize", "m.onnx", "--inputs", "stacked.npz", "--type", "E5M2", "--json").out
    )
    assert (report["dtype"], report["weights"], report["activations"]) == ("float8_e5m2", 1, 1)
    assert (report["bytes_before"], report["bytes_after"]) == (64 * 16 * 4, 64 * 16 + 16 * 4 + 4)
    assert "0 activations" in partition("quantize", "m.onnx", "--weights-only").out
    assert_same(
        Session("m.fp8.onnx").run(None, {"x": normal(2, 64) * 0}), [np.zeros((2, 16), np.float32)]
    )
    onnx.save(chain("Relu"), "plain.onnx")
    for words, message in [
        ("m.onnx", "need real inputs"),
        ("m.onnx --type e3m4", "not an FP8"),
        ("plain.onnx --weights-only", "no float weights"),
    ]:
        done = partition("quantize", *words.split())
        assert done.status == 2
        assert message in done.err


@pytest.mark.heavy
@pytest.mark.parametrize("name", [pytest.param("resnet50", marks=pytest.mark.slow), "minilm"])
@pytest.mark.parametrize("activations", [pytest.param(False, marks=pytest.mark.slow), True])
def test_real_models_shrink_and_err_as_on_the_reference(name, activations):
    result = quantize(
        corpus.path(name), [corpus.sample(name, i) for i in range(3)], activations=activations
    )
    result.save("fp8.onnx")
    assert Path("fp8.onnx").stat().st_size < 0.3 * corpus.path(name).stat().st_size
    feed = corpus.sample(name, 3)
    exact = stock(corpus.path(name)).run(None, feed)[0]
    wanted = relative_error(ReferenceEvaluator("fp8.onnx").run(None, feed)[0], exact)
    parts = [
        transform("fp8.onnx", deny=deny, strict=True)
        for deny in ((), corpus.MODELS[name].common_ops)
    ]
    assert all(part.totals.flops_offloaded > 0.95 * part.totals.flops for part in parts)
    errors = [
        relative_error(s.run(None, feed)[0], exact)
        for s in (Session("fp8.onnx"), *map(Session, parts), stock(parts[1].model))
    ]
    print(name, activations, result.bytes_after / result.bytes_before, wanted, errors)
    # A last-bit difference before a quantizer moves a code, so with those the errors are only alike.
    assert errors == pytest.approx([wanted] * 4, rel=0.25 if activations else 1e-3)


def test_stock_onnxruntime_does_not_round_the_bias_to_an_integer():
    model = parse("g (float[1,4,8] x) => (float[1,4,8] y) { a = Conv(x, w, b) y = Conv(a, w, b) }")
    feed = {"x": normal(1, 4, 8)}
    result = quantize(with_weights(model, w=normal(4, 4, 1), b=normal(4) * 9), feed, dtype="e5m2")
    assert_same(
        stock(result.model).run(None, feed), ReferenceEvaluator(result.model).run(None, feed), 1e-4
    )
