"""Cases for where backends break though they pass the node tests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxifi_py.backend.patterns import Pattern, parse_pattern
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.kit.cases import Case, altered, copied, is_valid, on_the_fallback
from onnxifi_py.model.opset import at_opset
from onnxifi_py.model.read import read
from onnxifi_py.model.weights import attach
from onnxifi_py.runtime.feeds import Feed

_OPSET, _OLD_OPSET = 18, 11
_UNARY = frozenset(
    "Abs Ceil Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Neg Relu Sigmoid Sign "
    "Sin Softplus Tanh".split()
)
_BINARY = frozenset("Add Div Max Min Mul Sub".split())
_EXTREMES = {
    "int64": np.array([2**40, -(2**40) - 1, 16777217, 3]),
    "int32": np.array([16777217, -7, 1, 3], np.int32),
    "float64": np.array([1e100, 1 + 1e-12, -3, 1e-100]),
    "uint8": np.array([200, 3, 255, 100], np.uint8),
}
_EXACT = frozenset("Abs Add Div Identity Max Min Mul Neg Sub".split())  # on those numbers


def _values(shape: Sequence[int], seed: int = 0) -> np.ndarray:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def _built(
    name: str,
    op: str,
    nodes: Sequence[onnx.NodeProto],
    feeds: Sequence[Feed],
    weights: Feed | None = None,
    outputs: Sequence[str] = ("y",),
    opset: int = _OPSET,
    **settings: Any,
) -> Iterator[Case]:
    """The case, with the fallback's answers, unless that cannot run it. Sizes that vary are open."""
    inputs = []
    for key, first in feeds[0].items():
        sizes = zip(*(feed[key].shape for feed in feeds), strict=True)
        shape = [each[0] if len(set(each)) == 1 else "N" for each in sizes]
        inputs.append(
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(first.dtype), shape)
        )
    tensors = [numpy_helper.from_array(array, key) for key, array in (weights or {}).items()]
    graph = helper.make_graph(
        nodes, name, inputs, [onnx.ValueInfoProto(name=n) for n in outputs], tensors
    )
    domains = sorted({"", *(node.domain for node in nodes)})
    opsets = [helper.make_opsetid(domain, 1 if domain else opset) for domain in domains]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    model = onnx.shape_inference.infer_shapes(model)
    if (is_valid(model) or len(domains) > 1) and (expected := on_the_fallback(model, feeds)):
        yield Case(name, op, model, feeds, expected, **settings)


def elementwise_seams(op: str) -> Iterator[Case]:
    if op not in _UNARY | _BINARY:
        return
    names, stem = "ab"[: 1 + (op in _BINARY)], op.lower()
    node = helper.make_node(op, list(names), ["y"])

    def feed(*shape: int) -> Feed:
        return {name: _values(shape, seed) for seed, name in enumerate(names)}

    yield from _built(f"{stem}_scalar", op, [node], [feed()])
    yield from _built(f"{stem}_empty", op, [node], [feed(0, 3)])
    yield from _built(f"{stem}_lengths", op, [node], [feed(n, 3) for n in (16, 10, 0, 16)])
    if op in _BINARY:
        yield from _built(
            f"{stem}_broadcast", op, [node], [{"a": _values((3, 1)), "b": _values((2, 1, 4))}]
        )
    # Its names sort in another order than they stand in, and one output is also read inside.
    inner, outer = "z/<first> output", 'a "second" é'
    nodes = [helper.make_node(op, [*"ba"[-len(names) :]], [inner])]
    nodes += [helper.make_node(op, [inner, "w"][: len(names)], [outer])]
    weights = {"w": _values((20, 30), 9)} if op in _BINARY else {}
    yield from _built(f"{stem}_ports", op, nodes, [feed(20, 30)], weights, [outer, inner])
    if op not in _EXACT:
        return
    for kind, numbers in _EXTREMES.items():
        extreme = dict(zip(names, (numbers, numbers[::-1].copy()), strict=False))
        yield from _built(f"{stem}_large_{kind}", op, [node], [extreme], exact=True)


def other_types(case: Case) -> Iterator[Case]:
    """A float32 case in float64 and float16, which few node tests use."""
    for dtype in (np.dtype(np.float64), np.dtype(np.float16)):
        model = copied(case.model)
        for tensor in (
            value.type.tensor_type for value in (*model.graph.input, *model.graph.output)
        ):
            if tensor.elem_type == onnx.TensorProto.FLOAT:
                tensor.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
        with np.errstate(over="ignore"):
            feed = {
                name: value.astype(dtype) if getattr(value, "dtype", None) == np.float32 else value
                for name, value in case.feeds[0].items()
            }
        if is_valid(model) and (expected := on_the_fallback(model, [feed])):
            yield Case(f"{case.name}_{dtype}", case.op, model, [feed], expected)


def older(op: str, tests: Sequence[Case]) -> Iterator[Case]:
    """The op as models of opset 11 have it, where that differs: in attributes, or in meaning."""
    if op in ("Softmax", "LogSoftmax", "Hardmax"):
        node, feed = helper.make_node(op, ["x"], ["y"], axis=1), {"x": _values((2, 3, 4, 5))}
        yield from _built(f"{op.lower()}_opset_11", op, [node], [feed], opset=_OLD_OPSET)
    for case in [case for case in tests if case.model.graph.initializer][:3]:
        try:
            model = at_opset(read(case.model).model, _OLD_OPSET)
        except OnnxifiError:
            continue
        (old, *others), new = model.graph.live, case.model.graph.node[0]
        if not others and len(old.proto.input) != len(new.input):
            proto = attach(model.proto, model.weights)
            yield replace(case, name=f"{case.name}_opset_11", model=proto)


def twin(case: Case) -> Iterator[Case]:
    """Two of its node side by side, run from several threads, so that any mix-up shows."""
    feed, other = case.feeds[0], altered(case.feeds[0])
    if other is feed or not all(isinstance(value, np.ndarray) for value in feed.values()):
        return
    model = onnx.compose.add_prefix(case.model, "z_")
    second = onnx.compose.add_prefix(case.model, "a_").graph
    for field in ("input", "output", "node", "initializer"):
        getattr(model.graph, field).extend(getattr(second, field))
    feeds = [
        {f"z_{n}": v for n, v in one.items()} | {f"a_{n}": v for n, v in two.items()}
        for one, two in ((feed, other), (other, feed))
    ]
    if expected := on_the_fallback(model, feeds):
        yield Case(f"{case.name}_twice", case.op, model, feeds, expected, threads=True)


def pattern_case(text: str, number: int) -> Iterator[Case]:
    """The pattern on 4x4 pictures or matrices, if its ops take those with no attributes."""
    for shape in ((1, 4, 4, 4), (4, 4)):
        nodes: list[onnx.NodeProto] = []
        feed: dict[str, np.ndarray] = {}
        weights: dict[str, np.ndarray] = {}
        result = _write(parse_pattern(text), shape, nodes, feed, weights)
        for case in _built(f"pattern_{number}", text, nodes, [feed], weights, [result]):
            yield case
            return


def _write(
    pattern: Pattern,
    shape: tuple[int, ...],
    nodes: list[onnx.NodeProto],
    feed: dict[str, np.ndarray],
    weights: dict[str, np.ndarray],
) -> str:
    def fresh() -> str:
        return f"v.{len(nodes) + len(feed) + len(weights)}"

    if not pattern.op:
        name = fresh() if pattern.name == "_" else pattern.name
        if not any(name in node.output for node in nodes):
            feed.setdefault(name, _values(shape, len(feed)))
        return name
    domain, _, op = pattern.op.rpartition("::")
    schema = onnx.defs.get_schema(op, _OPSET) if onnx.defs.has(op, _OPSET) else None
    operands = [
        *pattern.inputs,
        *[Pattern()] * ((schema.min_input if schema else 1) - len(pattern.inputs)),
    ]
    inputs = []
    for position, operand in enumerate(operands):
        if position and not operand.op and op in _WEIGHTS:
            inputs.append(name := fresh())
            weights[name] = np.abs(_values(_WEIGHTS[op] if position == 1 else (4,), position))
        else:
            inputs.append(_write(operand, shape, nodes, feed, weights))
    name = fresh() if pattern.name == "_" else pattern.name
    nodes.append(helper.make_node(op, inputs, [name], domain=domain))
    return name


_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose"), (4, 4, 1, 1)),
    **dict.fromkeys(("Gemm", "MatMul"), (4, 4)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "LayerNormalization"), (4,)),
}
