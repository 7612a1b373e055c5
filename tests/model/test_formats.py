"""Files that a release wrote open in every later one, and newer ones are refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import ROOT, assert_same, placed, stock
from onnxifi_py import OnnxifiError, Session, split, transform, verify, verify_captured

FIRST = ROOT / "tests/fixtures/format1"
FEED, EXPECTED = dict(np.load(FIRST / "inputs.npz")), [np.load(FIRST / "expected.npz")["y"]]
FOR_THE_PROFILE = [["conv", "gate", "swish"], ["flat", "gemm"], ["relu"], ["neg"]]


def test_a_profile():
    assert placed(transform(FIRST / "model.onnx", FIRST / "npu.toml")) == FOR_THE_PROFILE


def test_a_profile_in_the_second_format():
    part = transform(FIRST / "model.onnx", ROOT / "tests/fixtures/format2/npu.toml")
    assert placed(part) == [["conv", "gate", "swish"], ["flat", "gemm"], ["neg"]]
    assert split(part, "pieces")["pieces"][1]["inputs"][0]["layout"] == "NHWC"


def test_a_partitioned_file():
    session = Session(FIRST / "partitioned.onnx", strict=True)
    assert placed(session) == FOR_THE_PROFILE
    assert {(region.backend, region.opset) for region in session.regions} == {("profile:npu", 17)}
    for runner in (session, stock(FIRST / "partitioned.onnx")):
        assert_same(runner.run(None, FEED), EXPECTED)
    assert placed(transform(FIRST / "partitioned.onnx", FIRST / "npu.toml")) == FOR_THE_PROFILE


def test_a_tuned_file():
    session = Session(FIRST / "tuned.onnx", strict=True)
    assert_same(session.run(None, FEED), EXPECTED)
    assert verify(FIRST / "tuned.onnx", FEED).tolerance == 1e-4
    first = session.regions[0]
    assert (first.backend, first.options) == ("openvino", {"device": "CPU", "precision": "f32"})
    assert (len(session.regions), first.specializations) == (3, [((2, 4, 6, 6),)])


def test_a_split_folder():
    values = dict(FEED)
    for piece in json.loads((FIRST / "pieces/manifest.json").read_text())["pieces"]:
        given = {port["name"]: values[port["name"]] for port in piece["inputs"]}
        results = Session(FIRST / "pieces" / piece["file"]).run(None, given)
        values |= zip((port["name"] for port in piece["outputs"]), results, strict=True)
    assert_same([values["y"]], EXPECTED)
    np.savez("device.npz", y=values["y"])
    assert verify_captured(FIRST / "pieces", "device.npz").ok
    assert not split(FIRST / "partitioned.onnx", shutil.copytree(FIRST / "pieces", "again"))[
        "pieces"
    ][0]["samples"]


def test_files_from_a_newer_version_are_refused():
    model = onnx.load(FIRST / "partitioned.onnx")
    next(opset for opset in model.opset_import if opset.domain == "onnxifi").version = 2
    Path("npu.toml").write_text("format = 3\nnew_setting = true")
    Path("manifest.json").write_text('{"format": 2}')
    for use in (
        lambda: Session(model),
        lambda: transform(model),
        lambda: transform(FIRST / "model.onnx", "npu.toml"),
        lambda: verify_captured(".", "device.npz"),
    ):
        with pytest.raises(OnnxifiError, match="Upgrade onnxifi-py"):
            use()
