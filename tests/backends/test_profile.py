import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from helpers import X, assert_same, chain, normal, parse, placed, reasons, survives, with_weights
from onnxifi_py import OnnxifiError, Session, load_backend, transform


def profile(text, name="npu.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ops.txt", "Relu\nMatMul\ncom.microsoft::Gelu\n"),
        ("ops.txt", "\ufeffRelu\r\n\r\nMatMul \r\ncom.microsoft::Gelu"),
        ("OPS.TXT", "# ours\nRELU, matmul,\ncom.microsoft::gelu  # fused"),
        ("ops.csv", '"Relu";"MatMul"\t"com.microsoft:Gelu";;\r'),
        ("ops", "- ai.onnx::Relu\n- MatMul\n- com.microsoft.Gelu"),
        ("npu.toml", '\ufeffOps = ["relu", "MATMUL"]\r\n\r\n[op."com.microsoft::Gelu"]\r\n'),
        ("npu.TOML", 'ops = "Relu, MatMul, com.microsoft::Gelu"'),
    ],
)
def test_profiles_are_read_as_people_save_them(name, text):
    assert set(load_backend(profile(text, name)).supported_ops()) == {
        "Relu",
        "MatMul",
        "com.microsoft::Gelu",
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ops.txt", "Relu\nSofmax", "line 2: 'Sofmax' is not an ONNX op. Did you mean 'Softmax'"),
        ("ops.txt", "# nothing", "names no ops"),
        ("ops.txt", "Relu".encode("utf-16"), "not UTF-8"),
        ("ops.txt", b"Relu\n" * 300_000, "over 1 MB"),
        ("npu.toml", "ops = [Relu]", "not valid TOML"),
        ("npu.toml", 'ops = ["Relu"]\nmax_rnak = 4', "Did you mean 'max_rank'"),
        ("npu.toml", 'ops = ["Relu"]\nmax_rank = "4"', "whole number"),
        ("npu.toml", 'ops = ["Relu"]\ntypes = ["flaot32"]', "Did you mean 'float32'"),
        ("npu.toml", 'ops = ["Relu"]\nopset = [13, 9]', r"\[lowest, highest\]"),
        ("npu.toml", 'ops = ["Relu"]\nformat = 3', "Upgrade"),
        (
            "npu.toml",
            "[op.Conv]\nattributes = { groups = 1 }",
            r"\[op.Conv\].*Did you mean 'group'",
        ),
        ("npu.toml", '[op.Conv]\nconstant = ["weight"]', "no input 'weight'.*B, W, X"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_profile_is_named_with_its_cause(name, text, message):
    with pytest.raises(OnnxifiError, match=f"Profile {name}.*{message}"):
        load_backend(profile(text, name))


NET = """g (float[N,2,6,6] x, float[2,2,1,1] k) => (float[N,72] y) <int64[2] flat = {0,-1}> {
    [wide] a = Conv<pads=[1,1,1,1]>(x, w) [given] b = Conv(a, k) [leaky] c = LeakyRelu<alpha=0.1>(b)
    [half] h = Cast<to=10>(c) [back] f = Cast<to=1>(h) [flat] y = Reshape(f, flat) }"""
EVERY = {"wide", "given", "leaky", "half", "back", "flat"}


@pytest.mark.parametrize(
    ("limits", "left", "reason"),
    [
        ("", set(), ""),
        ("static_shapes = true", EVERY, "dynamic shape"),
        ('types = ["float32"]', {"half", "back"}, "a tensor is float16; only float32 is taken"),
        ('types = ["float"]\n[op.Cast]\ntypes = ["f32", "FLOAT16"]', set(), ""),
        ("[op.Reshape]\nmax_rank = 3", {"flat"}, "rank 4, limit 3"),
        ("max_dim = 64", {"flat"}, "a dimension is over 64"),
        ('[op.Conv]\nconstant = ["W"]', {"given"}, "input W is not constant"),
        ("[op.Conv]\nconstant = 1", {"given"}, "input W is not constant"),
        (
            "[op.Conv]\nattributes.pads = { max = 0 }",
            {"wide"},
            "pads is [1, 1, 1, 1]; only up to 0 is taken",
        ),
        ("[op.Conv]\nattributes.pads = [[1, 1, 1, 1]]", set(), ""),
        (
            "[op.Conv]\nattributes.group = [2, 4]",
            {"wide", "given"},
            "group is 1; only 2 or 4 is taken",
        ),
        ("attributes.alpha = 0.1", set(), ""),
    ],
)
def test_each_limit_keeps_the_right_nodes_behind(limits, left, reason):
    model = with_weights(parse(NET), w=normal(2, 2, 3, 3))
    part = transform(model, profile(f'ops = ["Conv", "LeakyRelu", "Cast", "Reshape"]\n{limits}'))
    assert reasons(part) == dict.fromkeys(left, reason)
    assert {name for region in placed(part) for name in region} == EVERY - left


def test_a_profiles_regions_run_without_its_file():
    survives(chain("Relu", "Neg"), profile("Relu", "npu.txt"), regions=1).save("out.onnx")
    Path("npu.txt").unlink()
    session = Session("out.onnx", strict=True)
    assert [(region.backend, region.simulated) for region in session.regions] == [
        ("profile:npu", True)
    ]
    assert_same(session.run(None, {"x": X}), [-np.maximum(X, 0)])


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        ("nnapi", "y = Conv(x, w)", None),
        ("nnapi", "y = Conv(x, x)", "input W is not constant"),
        ("nnapi", "y = GlobalMaxPool(m)", "input X has rank 2; only 4 is taken"),
        ("nnapi", "y = Gemm<transB=1>(m, m)", None),
        (
            "nnapi",
            "y = Gemm(m, m)",
            "input B is not constant; or else transB is 0; only 1 is taken",
        ),
        ("nnapi", "y = Gather(m, i)", None),
        (
            "nnapi",
            "y = Gather(m, j)",
            "input indices is not constant; or else input indices is int64; only int32 is taken",
        ),
        ("nnapi", "p = Constant<value_ints=[0, 1, 0, 0]>() y = Pad(m, p)", None),
        (
            "nnapi",
            "p = Constant<value_ints=[0, -1, 0, 0]>() y = Pad(m, p)",
            "input pads is out of range; only 0 or more is taken",
        ),
        ("nnapi", "y = Relu(open)", "dynamic shape"),
        ("coreml", "y = Relu(open)", None),
        ("coreml", "y = ConvTranspose(x, w)", None),
        (
            "coreml",
            "y = ConvTranspose<output_shape=[2, 2]>(x, w)",
            "output_shape is [2, 2]; it must be absent",
        ),
    ],
)
def test_the_bundled_profiles_hold_their_sources_limits(name, body, reason):
    ports = "float[1, 4, 2, 2] x, float[2, 2] m, int32[1] i, int64[1] j, float[N] open"
    model = with_weights(parse(f"g ({ports}) => (float[] y) {{ {body} }}"), w=normal(4, 4, 1, 1))
    assert [left.reason for left in transform(model, name, no_rewrite="all").fallback] == [
        reason
    ] * bool(reason)


@pytest.mark.parametrize(
    ("name", "ports", "body", "taken"),
    [
        ("nnapi", "float[2] x", "y = Add(x, x)", True),
        ("nnapi", "double[2] x", "y = Add(x, x)", False),
        ("nnapi", "int64[2] x", "y = Add(x, x)", False),
        ("nnapi", "float[1, 1, 1, 1, 2] x", "y = Add(x, x)", False),
        ("nnapi", "float[2, 2] x", "y = MatMul(x, w)", True),
        ("nnapi", "float[2, 2] x", "y = MatMul(x, x)", False),
        ("nnapi", "float[3, 2, 2] x", "y = MatMul(x, w)", False),
        ("nnapi", "float[3, 2, 2] x", "y = MatMul(x, x)", True),
        ("coreml", "float[1, 2, 3, 3] x", "y = BatchNormalization(x, v, v, v, v)", True),
        ("coreml", "float[1, 2, 3] x", "y = BatchNormalization(x, v, v, v, v)", False),
        ("coreml", "float[2] x, int64[1] i", "y = Gather(x, i)", True),
        ("coreml", "float[2, 2] x, int64 i", "y = Gather(x, i)", False),
        ("coreml", "float[2] x", "y = Pad(x, ones)", True),
        ("coreml", "float[2] x", 'y = Pad<mode="edge">(x, ones)', False),
        ("coreml", "float[1] x", "y = Reshape(x, ones)", True),
        ("coreml", "float[1] x, int64[2] s", "y = Reshape(x, s)", False),
    ],
)
def test_the_bundled_profiles_follow_the_builders_not_the_tables(name, ports, body, taken):
    model = parse(f"g ({ports}) => ({ports.partition('[')[0]}[] y) {{ {body} }}")
    model = with_weights(model, w=normal(2, 2), v=np.ones(2, np.float32), ones=np.ones(2, np.int64))
    assert bool(placed(transform(model, name, no_rewrite="all"))) == taken


@pytest.mark.parametrize(
    ("name", "table", "unlisted"),
    [
        ("nnapi", "nnapi_supported_ops", "QLinearMul"),
        (
            "coreml",
            "coreml_supported_mlprogram_ops",
            "BatchNormalization Gather Pad ReduceMin ReduceProd",
        ),
    ],
)
def test_the_bundled_profiles_claim_no_op_beyond_their_sources(name, table, unlisted):
    text = (Path(onnxruntime.__file__).parent / f"tools/mobile_helpers/{table}.md").read_text()
    listed = set(re.findall(r"^\|[\w.]+:(\w+)\|", text.lower(), re.MULTILINE))
    listed |= set(unlisted.lower().split())  # these have a builder but no row
    ours = {op.rpartition(":")[2].lower() for op in load_backend(name).supported_ops()}
    assert ours <= listed
    assert ours == listed or not onnxruntime.__version__.startswith("1.32")
