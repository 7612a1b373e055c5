import ml_dtypes
import numpy as np
import onnx
import pytest

import fp8_oracle as oracle
from onnxifi_py import OnnxifiError, fp8

EACH_TYPE = pytest.mark.parametrize("name", oracle.FORMATS)
ALL_16_BITS = np.arange(1 << 16, dtype=np.uint16)


@EACH_TYPE
@pytest.mark.parametrize("count", [255, 256])
def test_every_code_decodes_to_its_value(name, count):
    codes = np.arange(256, dtype=np.uint8)[-count:]
    decoded = fp8.decode(codes.view(getattr(ml_dtypes, f"float8_{name}")))
    assert decoded.dtype == np.float32
    oracle.assert_identical(decoded, np.float32([oracle.value(name, int(code)) for code in codes]))


@EACH_TYPE
@pytest.mark.parametrize(
    ("saturate", "opset"), [(True, None), (True, 19), (True, 23), (False, 19), (False, 24)]
)
def test_encoding_follows_the_cast_table(name, saturate, opset):
    sources = [ALL_16_BITS.view(np.float16), ALL_16_BITS.view(ml_dtypes.bfloat16)]
    for values in (*sources, oracle.hard_cases(name), oracle.hard_cases(name, np.float64)):
        encoded = fp8.encode(values, name, saturate, opset)
        assert encoded.dtype.name == f"float8_{name}"
        oracle.assert_identical(
            encoded, oracle.round_all(name, values, saturate=saturate, opset=opset or 24)
        )


@pytest.mark.parametrize(
    "dtype",
    [
        onnx.TensorProto.FLOAT8E5M2,
        ml_dtypes.float8_e5m2,
        np.dtype(ml_dtypes.float8_e5m2),
        "float8_e5m2",
        "FLOAT8E5M2",
    ],
)
def test_any_name_of_the_type_and_any_layout_of_the_values(dtype):
    grid = np.float32([[1, 2, 3], [4, 5, 6]])
    for values in (grid.T, grid[:, ::2], grid[0, 0], grid[:0], grid.astype(">f4"), [1, 2], 3.0):
        np.testing.assert_array_equal(
            fp8.decode(fp8.encode(values, dtype).T).T, np.float32(values), strict=True
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8.encode([1], "e4m3"), "Did you mean 'e4m3fn'"),
        (lambda: fp8.encode([1], onnx.TensorProto.INT8), "not an FP8 type"),
        (lambda: fp8.encode([1], [17]), "not an FP8 type"),
        (lambda: fp8.encode([1], 17, opset=18), "came with opset 19"),
        (lambda: fp8.encode(["1"], 17), "Only real numbers"),
        (lambda: fp8.decode(np.uint8([1])), "not uint8"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(OnnxifiError, match=message):
        call()
