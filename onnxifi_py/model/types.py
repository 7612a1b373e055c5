"""Reading ONNX's type messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TypeProto

from onnxifi_py.model.sizes import Shape

UNKNOWN = TypeProto()


def dims(type_: TypeProto) -> Shape | None:
    """A tensor's dimensions, each a number, a name or None. None if the rank is unknown."""
    if not type_.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in type_.tensor_type.shape.dim
    )


def is_static(type_: TypeProto) -> bool:
    """Whether it is a tensor whose every size is known."""
    shape = dims(type_)
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def numpy_type(type_: TypeProto) -> np.dtype[Any] | None:
    """A tensor's element type. None for an unknown type, and for what is not a tensor."""
    element = type_.tensor_type.elem_type
    known = element in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(element) if known else None


def is_known(type_: TypeProto) -> bool:
    """Whether the kind of value is known and, for a tensor, its element type."""
    kind = type_.WhichOneof("value")
    return bool(type_.tensor_type.elem_type if kind == "tensor_type" else kind)


def has_rank(type_: TypeProto) -> bool:
    """Whether the type is known and, for a tensor, its rank."""
    tensor = type_.tensor_type
    return tensor.HasField("shape") if tensor.elem_type else is_known(type_)


def loosened(type_: TypeProto, *, keep_rank: bool = False) -> TypeProto:
    """The type without its shape, or without the sizes in it."""
    loose = TypeProto()
    loose.CopyFrom(type_)
    inner = loose
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner, keep_rank = getattr(inner, kind).elem_type, False
    if kind == "tensor_type" and keep_rank:
        for dim in inner.tensor_type.shape.dim:
            dim.Clear()
    elif kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return loose


def type_of(value: Any) -> TypeProto:
    """The type of an array, or of a list of arrays."""
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(type_of(value[0])) if value else UNKNOWN
    if not isinstance(value, np.ndarray):
        return UNKNOWN
    element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(element, value.shape)


def type_text(type_: TypeProto) -> str:
    """The type as onnxruntime spells it: "tensor(float)", "seq(tensor(int64))"."""

    def element(number: int) -> str:
        known = number in onnx.TensorProto.DataType.values()
        return onnx.TensorProto.DataType.Name(number).lower() if known else str(number)

    match type_.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(type_.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(type_.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_text(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(type_.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(type_.map_type.key_type)},{type_text(type_.map_type.value_type)})"
    return "unknown"


def input_shapes(
    declared: Mapping[str, TypeProto], given: Mapping[str, tuple[int, ...]]
) -> dict[str, Shape | None]:
    """The inputs' shapes. A size given for a named dimension holds wherever that name stands."""
    shapes = {name: dims(type_) for name, type_ in declared.items()}
    named = {
        dim: size
        for name, shape in given.items()
        for dim, size in zip(shapes.get(name) or (), shape, strict=False)
        if isinstance(dim, str)
    }
    return {
        n: s and tuple(named.get(d, d) if isinstance(d, str) else d for d in s)
        for n, s in shapes.items()
    } | dict(given)


def nominal(shape: Shape) -> tuple[int, ...]:
    """A plausible size for each open dimension: a batch of 1, pictures of 224, lengths of 64."""
    return tuple(
        dim
        if isinstance(dim, int)
        else 1
        if axis == 0 or "batch" in str(dim).lower()
        else 224
        if len(shape) == 4 and axis > 1 and 3 in (shape[1], shape[3])
        else 64
        for axis, dim in enumerate(shape)
    )
