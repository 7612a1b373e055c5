"""ONNX's own node tests, through the whole product."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from helpers import X, chain, stock
from helpers import counts as counts_of
from onnxifi_py import OnnxifiError, onnx_backend

# Stock onnxruntime passes none of these either.
KNOWN_FAILURES = {
    "the expected values are numpy's random draws": [
        "bernoulli",
        "training_dropout(_default)?(_mask)?$",
    ],
    "onnxruntime rounds to 2- and 4-bit integers, where the tests truncate": [
        "cast(like)?_FLOAT(16)?_to_U?INT[24]",
    ],
    "the tolerance is below the rounding of either engine": [
        "attention_4d_causal_fp16$",
        "dft",
        "geglu",
        "(logsoftmax|sce)_small_lo",
    ],
    "onnxruntime loads the node and then refuses its inputs": [
        "attention_4d_diff_heads_mask4d_padded_kv$",
        "maxunpool_export_4d",
        "reduce_m.._empty_set_bool",
    ],
    "onnxruntime reads the op's definition differently": [
        "attention_4d_with_past_and_present_qk_matmul_bias_.d_mask_causal$",
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    ],
    "the suite cannot compare a sequence that holds a scalar": ["loop16_seq_none"],
}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def as_written(model, inputs):
    return inputs


def with_constants(model, inputs):
    """As in real models, all but the first input are weights."""
    if all(value.type.HasField("tensor_type") for value in model.graph.input):
        for value, array in zip(model.graph.input[1:], inputs[1:], strict=False):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        del model.graph.input[1:]
    return inputs[: len(model.graph.input)]


def with_open_shapes(model, inputs):
    for value in (*model.graph.input[:1], *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return inputs


def outcome(case, variant, engine):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = ([plain(value) for value in side] for side in case.data_sets[0])
    try:
        results, offloaded = engine(model, variant(model, inputs))
        Runner.assert_similar_outputs(expected, results, case.rtol, case.atol)
    except Exception:
        return "failed"
    return "offloaded" if offloaded else "passed"


def ours(model, inputs):
    prepared = onnx_backend.prepare(model, strict=True)
    results = prepared.run(inputs)
    return results, any(runs for runs, _ in counts_of(prepared.session))


def onnxruntime(model, inputs):
    return stock(model).run(
        None, {v.name: a for v, a in zip(model.graph.input, inputs, strict=True)}
    ), False


@pytest.mark.heavy
@pytest.mark.declines
@pytest.mark.parametrize(
    ("variant", "step"),
    [
        (as_written, 5),
        *(
            pytest.param(variant, 1, marks=pytest.mark.slow)
            for variant in (as_written, with_constants, with_open_shapes)
        ),
    ],
)
def test_the_node_tests(variant, step):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")[::step]
    outcomes = {case.name: outcome(case, variant, ours) for case in cases}
    failed = [case for case in cases if outcomes[case.name] == "failed"]
    known = re.compile(f"test_({'|'.join(map('|'.join, KNOWN_FAILURES.values()))})")
    counts = Counter(outcomes.values())
    print(counts)
    assert [case.name for case in failed if not known.match(case.name)] == []
    assert [
        c.name
        for c in failed
        if "bernoulli" not in c.name and outcome(c, variant, onnxruntime) != "failed"
    ] == []
    assert counts["offloaded"] + counts["passed"] >= 2120 or step > 1
    assert counts["offloaded"] >= 1100 / step


def test_the_standard_interface():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:1")
    for inputs in (X, [X], {"x": X}):
        np.testing.assert_array_equal(
            onnx_backend.run_model(chain("Neg"), inputs, backend="reference")["y"], -X
        )
    with pytest.raises(OnnxifiError, match="CUDA"):
        onnx_backend.prepare(chain("Neg"), "CUDA")
