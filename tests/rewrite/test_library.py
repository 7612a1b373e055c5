"""Each form of each bundled rewrite computes what onnxruntime does, on seeded random nodes."""

import numpy as np
import onnx
import pytest

from helpers import parse, unoptimised, with_weights
from onnxifi_py.model.doubts import doubtful
from onnxifi_py.model.edit import edited, fresh_names
from onnxifi_py.model.read import read
from onnxifi_py.model.view import View
from onnxifi_py.model.weights import attach
from onnxifi_py.regions.engines import evaluate
from onnxifi_py.rewrite.cleanup import tidied
from onnxifi_py.rewrite.library import bundled

SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 1e-30, -1e-30, 1e30, -1e30, 90, -90, 3, -3]


class Draw:
    """Makes the operands of one node. Its methods return their names."""

    def __init__(self, seed):
        self.rng, self.feed, self.stored = np.random.default_rng(seed), {}, {}
        self.has_open_batch = seed % 4 == 3

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, lowest=1, highest=4):
        return self.rng.integers(1, 5, self.rng.integers(lowest, highest + 1)).tolist()

    def broadcast(self, shape):
        return [self.one(size, size, 1) for size in shape[self.one(0, 0, 1) :]]

    def floats(self, shape, scale=2):
        return np.asarray(self.rng.normal(0, scale, shape), np.float32)

    def x(self, shape=None, special=False):
        array = self.floats(self.shape() if shape is None else shape)
        if special:
            odd = self.rng.choice(SPECIAL, array.shape).astype(np.float32)
            array = np.where(self.rng.random(array.shape) < 0.4, odd, array)
        return self.given(array)

    def given(self, array):
        self.feed[name := f"x{len(self.feed)}"] = np.asarray(array)
        return name

    def c(self, array):
        is_float = np.asarray(array).dtype.kind == "f"
        self.stored[name := f"c{len(self.stored)}"] = np.asarray(array, "f" if is_float else None)
        return name

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def axes(self, shape):
        return self.rng.permutation(len(shape))[: self.rng.integers(1, len(shape) + 1)].tolist()

    def model(self, body, opset):
        ports = []
        for name, array in self.feed.items():
            shape = [*map(str, array.shape)]
            if self.has_open_batch and shape and name == "x0":
                shape[0] = "N"
            kind = array.dtype.name.replace("float32", "float")
            ports.append(f"{kind}[{','.join(shape)}] {name}".replace("[]", ""))
        results = "y, z" if "y, z =" in body else "y"
        model = parse(
            f"g ({', '.join(ports)}) => ({results}) {{ {body} }}", opset, 11, ["com.microsoft"]
        )
        return with_weights(model, **self.stored)


def activation(d):
    op, opset = d.one(
        *(
            (op, d.one(9, 13, 21))
            for op in "Relu Sigmoid Softsign Softplus Abs Neg Reciprocal Erf".split()
        ),
        *(
            (f"{op}<alpha={d.one(0.3, 1.5, -2.0)}>", d.one(12, 21))
            for op in "LeakyRelu Elu Selu Celu".split()
        ),
        ("HardSigmoid<alpha=0.3, beta=0.4>", d.one(9, 13)),
        ("HardSwish", 14),
        ("Mish", 18),
        ("Swish<alpha=1.5>", 24),
        (d.one("Gelu", 'Gelu<approximate="tanh">'), 20),
        *((f"com.microsoft.{op}", d.one(13, 20)) for op in ("Gelu", "FastGelu", "QuickGelu")),
    )
    return f"y = {op}({d.x([3, 30], special='elu' not in op or 'Gelu' not in op)})", opset


def arithmetic(d):
    x = d.x(shape := d.shape(), special=True)
    return "y = " + d.one(
        lambda: f"Pow({x}, {d.c(d.one(1.0, 2.0, 3.0, 4.0, -1.0, -2.0))})",
        lambda: f"Pow({d.given(abs(d.floats(shape)))}, {d.c(d.one(0.5, -0.5))})",
        lambda: f"Div({x}, {d.c(d.floats(d.broadcast(shape)))})",
        lambda: f"Div({d.c(1.0)}, {x})",
        lambda: f"Sub({x}, {d.x(d.broadcast(shape), special=True)})",
        lambda: f"PRelu({x}, {d.c(d.floats(d.broadcast(shape)))})",
        lambda: f"{d.one('Min', 'Max')}({x}, {d.c(0.5)})",
        lambda: f"Clip({x}, {d.c(-1.0)}{d.one('', ', ' + d.c(2.0))})",
        lambda: f"{d.one('Sum', 'Mean')}({x}, {d.x(shape)}, {d.x(shape)})",
    )(), d.one(13, 21)


def reduction(d):
    shape, opset = d.shape(1, 6), d.one(11, 13, 18)
    op = d.one(*"L1 L2 SumSquare LogSum LogSumExp Min Max Sum Mean Prod".split())
    x = d.given(abs(d.floats(shape))) if op == "LogSum" else d.given(d.floats(shape, d.one(1, 100)))
    axes, keep = d.one(d.axes(shape), [-1]), f"keepdims={d.one(0, 1)}"
    if opset >= (13 if op == "Sum" else 18):
        return f"y = Reduce{op}<{keep}>({x}, {d.c(axes)})", opset
    return f"y = Reduce{op}<{keep}, axes={axes}>({x})", opset


def normalisation(d):
    shape = d.shape(3, 4)
    shape[-1] += 4
    x, by_channel = d.x(shape), lambda: d.c(abs(d.floats(shape[1])) + 0.1)
    conv = (
        f"t = Conv({x}, {d.c(d.floats([shape[1]] * 2 + [1] * (len(shape) - 2)))}, {by_channel()}) "
    )
    last = d.c(d.floats(shape[-1]))
    return d.one(
        lambda: f"y = Global{d.one('Average', 'Max')}Pool({x})",
        lambda: f"y = LpNormalization<p={d.one(1, 2)}, axis={d.axis(shape)}>({x})",
        lambda: f"y = {d.one('Softmax', 'LogSoftmax')}<axis={d.axis(shape)}>({x})",
        lambda: f"y = InstanceNormalization({x}, {by_channel()}, {by_channel()})",
        lambda: (
            f"y = GroupNormalization<num_groups={d.one(1, shape[1])}>({x}, {by_channel()}, {by_channel()})"
        ),
        lambda: f"y = LayerNormalization<epsilon=0.1>({x}, {last}, {last})",
        lambda: (
            f"y = com.microsoft.SkipLayerNormalization({(t := d.x([2, 3, shape[-1]]))}, {t}, {last})"
        ),
        lambda: f"{conv} y = BatchNormalization(t, {', '.join(by_channel() for _ in range(4))})",
    )(), 21


def product(d):
    m, k, n = d.shape(3, 3)
    stack, flip = d.shape(0, 4), d.one(0, 1)
    weight = d.c(d.floats([n, k] if flip else [k, n]))
    return "y = " + d.one(
        lambda: f"MatMul({d.x([*stack, m, k])}, {d.c(d.floats([k, n]))})",
        lambda: f"MatMul({d.x([*stack, m, k])}, {d.x([*d.broadcast(stack), k, n])})",
        lambda: (
            f"Gemm<transB={flip}, alpha=0.5, beta={d.one(1.0, 2.0)}>({d.x([m, k])}, {weight}, {d.x([n])})"
        ),
        lambda: f"com.microsoft.FusedMatMul<transB={flip}>({d.x([m, k])}, {weight})",
        lambda: (
            f'com.microsoft.FusedGemm<transB={flip}, activation="Relu">({d.x([m, k])}, {weight})'
        ),
    )(), 13


def einsum(d):
    size = dict(zip("abcdef", d.shape(6, 6), strict=True))
    terms = [
        "".join(d.rng.permutation([*size])[: d.one(1, 2, 3, 4)]) for _ in range(d.one(1, 2, 2, 3))
    ]
    letters = sorted({*"".join(terms)})
    result = "".join(d.rng.permutation(letters)[: d.rng.integers(len(letters) + 1)])
    dots = d.one("", "", "...")
    inputs = [d.x([2] * bool(dots) + [size[letter] for letter in term]) for term in terms]
    equation = ",".join(dots + term for term in terms) + d.one(*[f"->{dots}{result}"] * 3, "")
    return f'y = Einsum<equation="{equation}">({", ".join(inputs)})', d.one(12, 18)


def movement(d):
    x = d.x(shape := d.shape(1, 6))
    axis, pads = d.axis(shape), d.rng.integers(0, 2, 2 * len(shape))
    indices = d.rng.integers(-shape[axis], shape[axis], d.one([], [1], [2, 3]))
    each = d.rng.integers(-shape[axis], shape[axis], shape)
    grown = [3 if size == 1 else size for size in shape]
    return d.one(
        lambda: f"y = Transpose<perm={d.rng.permutation(len(shape)).tolist()}>({x})",
        lambda: f"y = Gather<axis={axis}>({x}, {d.one(d.c, d.given)(indices)})",
        lambda: f"y = Gather<axis={axis}>({x}, {d.c(-1)})",
        lambda: f"y = GatherElements<axis={axis}>({x}, {d.one(d.c, d.given)(each)})",
        lambda: f"y = Slice({x}, {d.c([-1])}, {d.c([-9])}, {d.c([axis])}, {d.c([d.one(-1, -2)])})",
        lambda: f"y = Concat<axis={axis}>({x}, {d.x(shape)})",
        lambda: (
            f"t = Concat<axis={axis}>({x}, {x}, {x}) y, z = Split<axis={axis}, num_outputs=2>(t)"
        ),
        lambda: f"y, z = TopK<axis={axis}>({x}, {d.c([1])})",
        lambda: f"y = Expand({x}, {d.c(d.one(grown, [2, *grown], [1, *shape]))})",
        lambda: f"y = Tile({x}, {d.c(pads[::2] + 1)})",
        lambda: f"y = Pad({x}, {d.c(pads)}, {d.c(1.5)})",
        lambda: f'y = Pad<mode="edge">({x}, {d.c(pads)})',
        lambda: f"y = Unsqueeze({x}, {d.c([axis])})",
        lambda: f"y = Flatten<axis={axis}>({x})",
        lambda: f"y = Reshape({x}, {d.c([-1, *shape[::-1][1:]])})",
    )(), 18


def high_rank(d):
    shape = d.one(d.shape(5, 7), d.shape(5, 7), [])
    x, other = (d.x(d.broadcast(shape), special=True) for _ in range(2))
    mask = d.rng.random(d.broadcast(shape)) < 0.5
    return "y = " + d.one(
        lambda: f"{d.one('Add', 'Mul', 'Div', 'Less')}({x}, {other})",
        lambda: f"Where({d.given(mask)}, {x}, {other})",
        lambda: f"Tanh({x})",
    )(), 18


def window(d):
    rank = d.one(1, 2)
    x = d.x([2, 4, *(int(n) + 4 for n in d.shape(rank, rank))])
    kernel, strides = d.rng.integers(2, 4, rank).tolist(), d.rng.integers(1, 4, rank).tolist()
    placed = (
        f"kernel_shape={kernel}, strides={strides}, pads={d.rng.integers(0, 2, 2 * rank).tolist()}"
    )
    counted = f"ceil_mode={d.one(0, 1)}, count_include_pad={d.one(0, 1)}"
    mode = d.one("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    resize = f'Resize<nearest_mode="{mode}", coordinate_transformation_mode="{d.one("asymmetric", "half_pixel")}">'
    scales = [1.0, 1.0, *(d.one(0.5, 0.6, 0.7, 1.5, 2.0, 3.0) for _ in range(rank))]
    return "y = " + d.one(
        lambda: (
            f"{d.one('Conv', 'ConvTranspose')}<{placed}>({x}, {d.c(d.floats([4, 4, *kernel]))})"
        ),
        lambda: f"MaxPool<{placed}>({x})",
        lambda: f"AveragePool<{placed}, {counted}>({x})",
        lambda: f"AveragePool<{placed}, {counted}>({x})",
        lambda: f'{resize}({x}, "", {d.c(scales)})',
        lambda: f'{resize}({x}, "", "", {d.c([2, 4, *(3 * n + 1 for n in kernel)])})',
        lambda: f'DepthToSpace<blocksize=2, mode="{d.one("DCR", "CRD")}">({d.x([2, 8, 2, 3])})',
        lambda: f"SpaceToDepth<blocksize=2>({d.x([2, 3, 4, 6])})",
    )(), d.one(13, 19)


def masking(d):
    """Some rows are masked whole."""
    keep = d.given(d.rng.random([2, 1, d.one(1, 3), 3]) < 0.4)
    scores, fill = (
        f"s = MatMul({d.x([2, 2, 3, 4])}, {d.x([2, 2, 4, 3])})",
        d.c(d.one(-np.inf, -3.4e38, -1e4)),
    )
    guard, zero = f"p = Softmax(t) n = IsNaN(p) y = Where(n, {d.c([0.0])}, p)", d.c(0.0)
    stored = d.c(np.where(d.feed[keep], 0, -np.inf))
    return d.one(
        f"y = Where({keep}, {zero}, {fill})",
        f"{scores} w = Where({keep}, s, {fill}) y = Softmax(w)",
        f"{scores} n = Not({keep}) w = Where(n, {fill}, s) y = Softmax(w)",
        f"{scores} m = Where({keep}, {zero}, {fill}) t = Add(s, m) {guard}",
        f"{scores} t = Add({stored}, s) {guard}",
        f"l = Log({d.x([2, 1, 3, 3])}) y = Where({keep}, l, {zero})",
    ), 18


KINDS = (
    activation,
    arithmetic,
    reduction,
    normalisation,
    product,
    einsum,
    movement,
    high_rank,
    window,
    masking,
)


def run(model, feed):
    return unoptimised(model).run(None, feed)


def check(kind, seed):
    """The rewrites that applied."""
    draw = Draw(seed)
    body, opset = kind(draw)
    proto = draw.model(body, opset)
    model, expected = read(proto).model, run(proto, draw.feed)
    view, names = View(model, evaluate), fresh_names(model)
    for node in (node for node in model.graph.nodes if node not in doubtful(model)):
        for rewrite in (rewrite for rewrite in bundled() if node.op in rewrite.ops):
            if rewrite.name == "definition":  # which is ONNX's own
                continue
            if tape := rewrite.draft(view.nodes[node.name], names, opset):
                other = tidied(edited(model, {node: tape.nodes}), model)
                onnx.shape_inference.infer_shapes(other.proto, check_type=True, strict_mode=True)
                results = run(attach(other.proto, other.weights), draw.feed)
                for result, wanted in zip(results, expected, strict=True):
                    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), (
                        seed,
                        body,
                    )
                    sizes = abs(wanted[abs(wanted.astype(float)) < 1e20].astype(float))
                    least = 2e-6 * (1 if kind is activation else sizes.max(initial=1))
                    np.testing.assert_allclose(
                        result, wanted, 2e-5, least, err_msg=f"{seed}: {body}"
                    )
                yield rewrite


def test_every_form_applies_and_is_exact_up_to_rounding():
    used = {
        rewrite for kind in KINDS for seed in range(200) for rewrite in map(id, check(kind, seed))
    }
    unused = [(r.name, *r.ops) for r in bundled() if id(r) not in used and r.name != "definition"]
    assert not unused


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_on_many_more_seeds(kind):
    assert sum(len([*check(kind, seed)]) for seed in range(200, 2000)) > 500
