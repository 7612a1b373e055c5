"""Small models, toy backends, and the oracle: stock onnxruntime on the uncut model."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from onnxifi_py import Backend, Session, transform

ROOT = Path(__file__).parents[1]
X = np.array([-1.5, -0.25, 0.5, 2.0], np.float32)


def parse(text, opset=21, ir=10, domains=()):
    imports = "".join(f', "{domain}": 1' for domain in domains)
    return onnx.parser.parse_model(
        f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]>{text}'
    )


def chain(*ops, shape="4"):
    """x -> n0 -> n1 -> ... -> y, with nodes named n0, n1, ..."""
    names = ["x", *(f"v{i}" for i in range(len(ops) - 1)), "y"]
    body = "\n".join(f"[n{i}] {names[i + 1]} = {op}({names[i]})" for i, op in enumerate(ops))
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}")


def with_weights(model, **arrays):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def stock(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def assert_same(results, expected, tolerance=1e-5):
    if isinstance(expected, list | tuple):
        assert len(results) == len(expected)
        for result, wanted in zip(results, expected, strict=True):
            assert_same(result, wanted, tolerance)
    elif isinstance(expected, np.ndarray):
        assert (result_type := results.dtype) == expected.dtype, result_type
        assert results.shape == expected.shape
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(results, expected)
    else:
        assert results == expected


def relative_error(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result.astype(float) - expected) / (np.linalg.norm(expected) or 1)


class Toy(Backend):
    """Takes the given ops, and fails if it is ever handed another."""

    name = "toy"

    def __init__(self, *ops):
        self.ops = set(ops)
        self.compiled = []
        self.calls = 0

    def __repr__(self):
        return type(self).__name__

    def supported_ops(self):
        return self.ops

    def compile(self, subgraph):
        model = subgraph.model
        assert {node.op_type for node in model.graph.node} <= {"Constant"} | {
            op.rpartition(":")[2] for op in self.ops
        }
        self.compiled.append(model)
        session = stock(model)
        names = [value.name for value in model.graph.input]

        def run(*inputs):
            self.calls += 1
            return session.run(None, dict(zip(names, inputs, strict=True)))

        return run


def survives(model, backend, *feeds, regions, declined=0, **options):
    """Cut the model into so many regions, and get the same answers in every way of running it.

    The backends compute every run of a region but for so many that are `declined`.
    """
    before = model.SerializeToString()
    part = transform(model, backend, strict=True, **options)
    assert model.SerializeToString() == before
    assert len(part.regions) == regions
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        pass
    else:
        onnx.checker.check_model(part.model, full_check=True)
    sessions = [Session(part), Session(part.model, backends=part.backends, strict=True)]
    for feed in feeds or [{"x": X}]:
        expected = stock(model).run(None, feed)
        for session in (*sessions, stock(part.model)):
            assert_same(session.run(None, feed), expected)
    assert [len(session.regions) for session in sessions] == [regions, regions]
    for session in sessions:
        assert sum(missed for _, missed in counts(session)) == declined
    return part


def counts(session):
    """For each region, its runs on the backend and on the fallback."""
    return [(region["runs"], region["fallback_runs"]) for region in session.stats()["regions"]]


def unoptimised(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def placed(part):
    return [region.nodes for region in part.regions]


def reasons(part):
    return {left.node: left.reason for left in part.fallback}


@dataclass
class Finished:
    status: int
    out: str
    err: str


def python(code, **environment):
    """Run code in a new interpreter."""
    env = {k: v for k, v in (os.environ | environment).items() if v is not None}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=600
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def calling(function, *arguments):
    """Code with which a new interpreter calls a function of the test's own file."""
    file, name = function.__code__.co_filename, function.__name__
    paths = [str(ROOT / folder) for folder in ("tests", "scripts")]
    return f"import runpy, sys; sys.path += {paths!r}; runpy.run_path({file!r})[{name!r}](*{arguments!r})"
