"""The groups of nodes that PyTorch has one kernel for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir
import torch

from onnxifi_backends.torch.ops import FP8, OPS, fused
from onnxifi_backends.torch.region import Bound, Call, Region

Fusion = Callable[[Region, str, Bound], list[Call] | None]


def fusions(fp8_products: bool) -> Iterator[tuple[str, Fusion]]:
    """Each pattern with the function that fuses a match of it."""
    lefts = ("{}", "Cast({})") if fp8_products else ()
    rights = ("{}", "Cast({})", "turned := Transpose({})", "turned := Transpose(Cast({}))")
    for left, right in itertools.product(lefts, rights):
        a = left.format("da := DequantizeLinear(a, a_scale, ...)")
        b = right.format("db := DequantizeLinear(b, b_scale, ...)")
        yield f"Add(product := MatMul({a}, {b}), bias)", _fp8_product
        yield f"MatMul({a}, {b})", _fp8_product
        yield f"Gemm({a}, {b}, ...)", _fp8_product
    for weights, masked, scaled, operands in itertools.product(
        ("Where(IsNaN(p := Softmax({})), zero, p)", "p := Softmax({})"),
        ("Add({}, mask)", "{}"),
        ("Div({}, divisor)", "Mul({}, factor)", "{}"),
        ("Mul(q, q_factor), Mul(k, k_factor)", "q, k"),
    ):
        scores = masked.format(scaled.format(f"product := MatMul({operands})"))
        yield f"MatMul({weights.format(scores)}, v)", _attention
    yield "Add(product := MatMul(x, w), bias)", _linear
    centred = "d := Sub(x, mean := ReduceMean(x, ...))"
    spread = "Sqrt(Add(variance := ReduceMean(Pow(d, two), ...), epsilon))"
    yield f"Add(Mul(Div({centred}, {spread}), scale), bias)", _layer_norm
    gate = "Add(Erf(Div(x, root)), one)"
    for product in ("Mul(Mul(x, {}), half)", "Mul(Mul(x, half), {})"):
        yield product.format(gate), _gelu
        yield product.format("Add(Tanh(Mul(Add(x, Mul(Pow(x, three), cubic)), slope)), one)"), _gelu


def _linear(region: Region, result: str, bound: Bound) -> list[Call] | None:
    x, w, bias = bound["x"], bound["w"], bound["bias"]
    if (region.rank(w), region.rank(bias)) != (2, 1) or region.stored[bias].dims != region.stored[
        w
    ].dims[1:]:
        return None
    return [Call(fused.LINEAR, [x, w, bias], [result])]


def _attention(region: Region, result: str, bound: Bound) -> list[Call] | None:
    numbers = {
        name: region.scalar(bound[name])
        for name in ("q_factor", "k_factor", "factor", "divisor")
        if name in bound
    }
    if not all(numbers.values()) or ("zero" in bound and region.scalar(bound["zero"]) != 0):
        return None
    scale = math.prod(n if name != "divisor" else 1 / n for name, n in numbers.items() if n)
    settings = {
        "scale": float(scale),
        "nan_is_zero": "zero" in bound,
        **region.calls[bound["p"]].attributes,
    }
    inputs = [bound["q"], bound["k"], bound["v"]]
    if (mask := bound.get("mask")) is None:
        return [Call(fused.ATTENTION, inputs, [result], settings)]
    parts = [f"{mask}\1fitted", f"{mask}\1shut"]
    fitted = Call(fused.FITTED_MASK, [mask], parts, {"narrow": region.narrow})
    return [fitted, Call(fused.ATTENTION, inputs + parts, [result], settings)]


def _layer_norm(region: Region, result: str, bound: Bound) -> list[Call] | None:
    for mean in (region.calls[bound[name]] for name in ("mean", "variance")):
        given = region.stored.get(mean.inputs[-1]) if len(mean.inputs) > 1 else None
        axes = (
            onnx.numpy_helper.to_array(given)
            if given and given.dims == [1]
            else mean.attributes.get("axes", ())
        )
        if list(axes) != [-1] or not mean.attributes["keepdims"]:
            return None
    epsilon, operands = region.scalar(bound["epsilon"]), [bound[n] for n in ("x", "scale", "bias")]
    if not epsilon or not region.are(bound, two=2) or {*map(region.rank, operands[1:])} != {1}:
        return None
    return [Call(OPS["LayerNormalization"], operands, [result], {"axis": -1, "epsilon": epsilon})]


def _gelu(region: Region, result: str, bound: Bound) -> list[Call] | None:
    exact = "root" in bound
    numbers = (
        {"root": 2**0.5}
        if exact
        else {"three": 3, "cubic": 0.044715, "slope": (2 / math.pi) ** 0.5}
    )
    if not region.are(bound, one=1, half=0.5, **numbers):
        return None
    return [Call(OPS["Gelu"], [bound["x"]], [result], {"approximate": "none" if exact else "tanh"})]


def _fp8_product(region: Region, result: str, bound: Bound) -> list[Call] | None:
    types = [region.subgraph.element_type(bound[name]) for name in "ab"]
    call = region.calls[bound.get("product", result)]
    settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | call.attributes
    turned = region.calls[bound["turned"]].attributes.get("perm", ()) if "turned" in bound else None
    if (
        not FP8.issuperset(types)
        or set(types) == {ir.DataType.FLOAT8E5M2}
        or (settings["alpha"], settings["beta"], settings["transA"]) != (1, 1, 0)
        or (turned is not None and list(turned) != [1, 0])
        or region.dtype(result) == torch.float64
    ):
        return None
    transposed = bool(settings["transB"]) != (turned is not None)
    a_axis, b_axis = (region.calls[bound[name]].attributes.get("axis", 1) for name in ("da", "db"))
    columns = Call(
        fused.BY_COLUMNS, [bound["b"]], [f"{bound['b']}\1{transposed}"], {"transposed": transposed}
    )
    inputs = [bound["a"], bound["a_scale"], *columns.outputs, bound["b_scale"]]
    inputs += [bound["bias"]] if "bias" in bound else call.inputs[2:]
    attributes = {
        "a_axis": a_axis,
        "b_axis": 1 - b_axis % 2 if transposed else b_axis,
        "dtype": region.narrow or region.dtype(result),
    }
    return [columns, Call(fused.FP8_PRODUCT, inputs, [result], attributes)]
