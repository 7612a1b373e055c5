"""What we know of ops by name."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Protocol

import onnx

from onnxifi_py.errors import OnnxifiError, suggest

CHECK = "shape check"  # begins the name of each node that checks an inner tensor
RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
    + [f"com.microsoft::{op}" for op in ("BiasDropout", "BitmaskDropout", "Sampling")]
)
# Any other domain's ops may keep state, so they are never copied or computed ahead.
PURE_DOMAINS = frozenset({"", "ai.onnx.ml", "com.microsoft", "trt"})
QUANTIZE = frozenset(
    {"QuantizeLinear", "com.microsoft::QuantizeLinear", "trt::TRT_FP8QuantizeLinear"}
)
DEQUANTIZE = frozenset(
    {"DequantizeLinear", "com.microsoft::DequantizeLinear", "trt::TRT_FP8DequantizeLinear"}
)
# The results of these jump at some values, so the last bit of an operand can change them wholly.
JUMPS = QUANTIZE | frozenset(
    """ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod Round
    Shrink Sign ThresholdedRelu TopK""".split()
)
# These round nothing, or round as IEEE 754 says, so a tie that they lead to is no accident.
ROUND_NOTHING = frozenset(
    """Abs Cast Ceil Clip Concat ConstantOfShape DepthToSpace Expand Flatten Floor Gather
    GatherElements GatherND GlobalMaxPool Hardmax Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin
    Relu Reshape Round Sign Slice SpaceToDepth Split Squeeze ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Where""".split()
)
KEEP_TIES = ROUND_NOTHING | DEQUANTIZE | {"Add", "Div", "Mul", "Sub"}


class _Op(Protocol):
    @property
    def domain(self) -> str: ...
    @property
    def op_type(self) -> str: ...


def op_name(node: _Op) -> str:
    """The name that backends list: "Relu", or "com.microsoft::Gelu"."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def is_denied(op: str, deny: Collection[str]) -> bool:
    """Whether the op is among these, with or without its domain."""
    return op in deny or op.rpartition(":")[2] in deny


def is_random(node: onnx.NodeProto) -> bool:
    """Whether the node may draw random numbers."""
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    return may_train or op_name(node) in RANDOM


@cache
def standard_ops() -> frozenset[str]:
    """Every op that the installed onnx defines."""
    return frozenset(
        f"{schema.domain}::{schema.name}" if schema.domain else schema.name
        for schema in onnx.defs.get_all_schemas()
    )


def resolve_op(written: str, also: Collection[str] = ()) -> str:
    """The op that a person meant, in any letter case: a standard one, or one of `also`.

    A name with a domain that is not ONNX's own is taken as written.

    >>> resolve_op("ai.onnx::matmul"), resolve_op("zipmap")
    ('MatMul', 'ai.onnx.ml::ZipMap')
    """
    domain, _, op = (part.strip() for part in written.rpartition(":"))
    domain = domain.rstrip(":")
    name = op if domain.lower() in ("", "ai.onnx") else f"{domain}::{op}"
    known = standard_ops() | set(also)
    if name in known:
        return name
    spellings = {op.rpartition(":")[2].lower(): op for op in sorted(known)}
    spellings |= {op.lower().replace("::", dot): op for op in sorted(known) for dot in ("::", ".")}
    if name.lower() in spellings:
        return spellings[name.lower()]
    if "::" in name and op and not name.startswith("ai.onnx"):
        return name
    hint = suggest(name, known) or " Write an op from outside the standard as 'domain::Op'."
    raise OnnxifiError(f"{written[:100]!r} is not an ONNX op.{hint}")


@cache
def default_attributes(
    op_type: str, version: int, domain: str = ""
) -> Mapping[str, onnx.AttributeProto]:
    """The attributes that an op's schema gives a default. None for an op that onnx lacks."""
    if not onnx.defs.has(op_type, version, domain):
        return {}
    formals = onnx.defs.get_schema(op_type, version, domain).attributes
    return {name: each.default_value for name, each in formals.items() if each.default_value.type}


def spell_out_defaults(node: onnx.NodeProto, version: int) -> None:
    """Give the node each attribute that it leaves to the default of this opset."""
    given = {item.name for item in node.attribute}
    defaults = default_attributes(node.op_type, version, node.domain)
    node.attribute.extend(item for name, item in defaults.items() if name not in given)


def is_shape_check(node_name: str) -> bool:
    """Files mark such nodes by name, since a name is all that onnxruntime's error shows."""
    return node_name.startswith(f"{CHECK}: ")
