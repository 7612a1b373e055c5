"""Random graphs of floats, booleans and integers, on the engines that compute them their own way."""

import random

import numpy as np
import onnx
import pytest

from helpers import assert_same, normal, parse, stock, with_weights
from onnxifi_py import Session, transform

# Each template reads floats f and g, booleans b and c, and small integers i and j, all of rank 3.
TEMPLATES = {
    "f": [
        *(
            f"{op}({{f}})"
            for op in "Relu Neg Abs Tanh Sigmoid Erf Identity Softmax LeakyRelu".split()
        ),
        *(f"{op}({{f}}, {{g}})" for op in "Add Sub Mul Max Min Sum PRelu".split()),
        *(f"Reduce{op}({{f}}, axis)" for op in "Max Min Sum L1 SumSquare".split()),
        *(f"{op}({{f}}, half)" for op in "Add Sub Mul Div Max".split()),
        *(
            "Sub(half, {f})",
            "Mul({f}, unit)",
            "Clip({f}, , half)",
            "CumSum({f}, one)",
            "Trilu({f})",
        ),
        *("Where({b}, {f}, {g})", "Where({b}, half, {g})", "Cast<to=1>({b})", "Cast<to=1>({i})"),
        *("MatMul({f}, w)", "Add({f}, w0)", "Slice({f}, last, first, axis, last)"),
        *("Gather<axis=1>({f}, zero)", "Softmax<axis=1>({f})", "Expand({f}, size)"),
    ],
    "b": [
        *(f"{op}({{b}}, {{c}})" for op in ("And", "Or", "Xor", "Equal")),
        *(f"{op}({{i}}, {{j}})" for op in ("Less", "Equal", "GreaterOrEqual")),
        *("Not({b})", "Greater(x, half)", "Cast<to=9>({i})", "Expand({b}, size)", "IsNaN({f})"),
    ],
    "i": [
        *(f"{op}({{i}}, {{j}})" for op in "Add Sub Mul Max Min".split()),
        *(f"{op}({{i}}, three)" for op in "Add Sub Mul Div Mod".split()),
        *("Cast<to=7>({b})", "Neg({i})", "Abs({i})", "Where({b}, {i}, {j})", "CumSum({i}, one)"),
        *("ReduceSum({i}, axis)", "ArgMax<axis=2>(x)", "Clip({i}, one, three)", "Sign({i})"),
    ],
}


def mixed_graph(rng, shape):
    values = {"f": ["x"], "b": ["b0"], "i": ["i0"]}
    lines = ["b0 = Less(x, half) i0 = Cast<to=7>(b0) size = Shape(x)"]
    for number in range(rng.randint(2, 10)):
        kind = rng.choice("ffbi")
        reads = {
            key: rng.choice(values[of][-2:]) for key, of in zip("fgbcij", "ffbbii", strict=True)
        }
        template = rng.choice(TEMPLATES[kind]).replace(", ,", ', "",')
        lines.append(f"v{number} = {template.format(**reads)}")
        values[kind].append(f"v{number}")
    results = zip(("float", "bool", "int64"), values.values(), strict=True)
    outputs = ", ".join(f"{kind}[?,?,?] {names[-1]}" for kind, names in results)
    model = parse(f"g (float[{shape}] x) => ({outputs}) {{ {' '.join(lines)} }}")
    ints = {"one": 1, "three": 3, "axis": [1], "zero": [0], "last": [-1], "first": [-(2**63)]}
    floats = {"half": np.float32(0.5), "unit": np.float32(1), "w": normal(5, 5), "w0": normal(5)}
    return with_weights(model, **{name: np.array(value) for name, value in (ints | floats).items()})


@pytest.mark.heavy
@pytest.mark.parametrize(
    "batch", [b if b < 1 else pytest.param(b, marks=pytest.mark.slow) for b in range(30)]
)
@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_random_mixes_of_floats_booleans_and_integers(backend, batch):
    """Fusion breaks what each op gets right alone, and so do empty tensors."""
    offloaded = 0
    for seed in range(batch * 100, batch * 100 + 100):
        model = mixed_graph(random.Random(seed), "N,4,5" if seed % 2 else "3,4,5")
        session = Session(transform(model, backend, strict=True))
        offloaded += sum(len(region.nodes) for region in session.regions) / len(model.graph.node)
        for size in (3, 0, 1) if seed % 2 else (3,):
            feed = {"x": normal(size, 4, 5, seed=seed)}
            try:
                expected = stock(model).run(None, feed)
            except Exception:  # PRelu with a slope that is too large, or an op on an empty tensor
                continue
            try:
                assert_same(session.run(None, feed), expected, 1e-4)
            except Exception as error:
                error.add_note(
                    f"seed {seed}, size {size}: {onnx.printer.to_text(model.graph).rpartition('{')[2]}"
                )
                raise
    assert offloaded > 80
