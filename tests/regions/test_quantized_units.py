"""int8 models on a device that has nothing else."""

from pathlib import Path

import numpy as np
import pytest

from helpers import normal, parse, reasons, survives, with_weights
from onnxifi_py import transform

FEED = {"x": normal(1, 2, 4, 4)}
UNITS = """g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) <float s = {0.05}, int8 z = {0}> {
    [q0] q0 = QuantizeLinear(x, s, z) [d0] d0 = DequantizeLinear(q0, s, z) w = DequantizeLinear(codes, s, z)
    [conv] c = Conv(d0, w) [q1] q1 = QuantizeLinear(c, s, z)
    [d1] d1 = DequantizeLinear(q1, s, z) [gate] g = Sigmoid(d1) [q2] q2 = QuantizeLinear(g, s, z)
    [d2] d2 = DequantizeLinear(q2, s, z) [last] y = Conv(d2, w) }"""


@pytest.fixture
def model():
    return with_weights(parse(UNITS), codes=np.int8([3, -7, 11, 5]).reshape(2, 2, 1, 1))


def profile(ops, limits=""):
    Path("npu.toml").write_text(f'ops = "QuantizeLinear DequantizeLinear {ops}"\n{limits}')
    return "npu.toml"


def test_an_integer_only_device_takes_units_and_no_floats(model):
    npu = profile("Conv Sigmoid", 'quantized = true\ntypes = ["int8"]')
    assert reasons(survives(model, npu, FEED, regions=1)) == {"last": "it is not quantised"}
    unsigned = profile("Conv Sigmoid", 'quantized = true\ntypes = ["uint8"]')
    assert reasons(transform(model, unsigned))["conv"] == "a tensor is int8; only uint8 is taken"


def test_a_stop_after_an_op_takes_its_unit_along(model):
    part = transform(model, profile("Conv Sigmoid"), stop_after="conv")
    assert [region.nodes for region in part.regions] == [["q0", "d0", "conv", "q1"]]


def test_the_explanation_blames_only_the_op_that_is_lacking(model):
    part = transform(model, profile("Conv"))
    assert reasons(part)["q2"] == "part of a quantised unit, and its Sigmoid is not taken"
    assert [(fix.ops, fix.regions) for fix in part.fixes] == [(["Sigmoid"], 1)]


def test_one_scale_for_a_tensor_converts_to_an_opset_without_an_axis(model):
    part = survives(model, profile("Conv Sigmoid", "opset = 11"), FEED, regions=1)
    assert not part.fallback
