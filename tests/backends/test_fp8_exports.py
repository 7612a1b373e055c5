"""FP8 models as PyTorch exports them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fp8_oracle as oracle
from helpers import X, assert_same, normal
from onnxifi_py import Session, transform

EACH_TYPE = pytest.mark.parametrize("name", oracle.FORMATS)
EACH_BACKEND = pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "reference"])

pytestmark = pytest.mark.heavy


class Torch(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.register_buffer("weight", torch.from_numpy(normal(64, 64)).to(dtype))

    def forward(self, x, given):
        largest = torch.finfo(self.dtype).max
        scaled = (x / 0.003).clamp(-largest, largest).to(self.dtype).float() * 0.003
        product = (scaled + given.float()) @ self.weight.float()
        return x.to(self.dtype).float(), scaled, product, x.to(self.dtype)


@EACH_TYPE
def test_pytorchs_exports(name):
    dtype, ours = getattr(torch, f"float8_{name}"), getattr(ml_dtypes, f"float8_{name}")
    x, given = (
        torch.from_numpy(normal(8, 64, seed=1)),
        torch.from_numpy(normal(8, 64, seed=2)).to(dtype),
    )
    torch.onnx.export(Torch(dtype).eval(), (x, given), "m.onnx", opset_version=19, verbose=False)
    part = transform("m.onnx", strict=True)
    assert part.totals.flops_offloaded > 0.9 * part.totals.flops
    results = Session(part).run(
        None, {"x": x.numpy(), "given": given.view(torch.uint8).numpy().view(ours)}
    )
    assert results[3].dtype == ours
    assert_same(
        [r.astype(np.float32) for r in results],
        [e.float().numpy() for e in Torch(dtype)(x, given)],
        1e-4,
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_torchscript_exporters_fp8_input():
    class Widen(torch.nn.Module):
        def forward(self, x):
            return x.float()

    torch.onnx.export(
        Widen(),
        (torch.from_numpy(X).to(torch.float8_e4m3fn),),
        "m.onnx",
        opset_version=19,
        dynamo=False,
        input_names=["x"],
    )
    session = Session(transform("m.onnx", strict=True))
    assert_same(session.run(None, {"x": X.astype(ml_dtypes.float8_e4m3fn)}), [X])
    assert session.regions
