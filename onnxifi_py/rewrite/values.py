"""Fix the values of inputs, so that constant folding can take the branches that they decide."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnxifi_py.errors import OnnxifiError, suggest
from onnxifi_py.model.edit import Tape, edited, fresh_names
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import CHECK
from onnxifi_py.model.protos import all_graphs, all_nodes, refill
from onnxifi_py.model.sizes import fits, shape_text
from onnxifi_py.model.types import dims, numpy_type

MOST_ELEMENTS = 128


def with_values(model: Model, values: Mapping[str, Any]) -> Model:
    """Each input gets its value as a default, and its readers get a constant.

    The model's first output then passes a check in plain ONNX, which fails on any other value.
    """
    if not values:
        return model
    arrays = {name: _checked(model, name, value) for name, value in values.items()}
    gated = next(
        (n for n in model.graph.outputs if n in model.producer and model.element_type(n)), None
    )
    if gated is None or model.opsets[""] < 11:
        raise OnnxifiError(
            "Fixing a value needs a model of opset 11 or later that computes a tensor."
        )
    names = fresh_names(model)
    renamed = {name: names.claim(f"{name}_fixed") for name in arrays}
    renamed[gated] = names.claim(f"{gated}_unchecked")
    said = ", ".join(f"{name} was fixed at {array.tolist()}" for name, array in arrays.items())
    check = Tape(names, f"{CHECK}: {said}"[:200], model.opsets[""])
    _gate(check, renamed[gated], gated, arrays)

    def change(proto: onnx.ModelProto) -> None:
        graph = proto.graph
        for node in all_nodes(graph.node):
            for ports in (node.input, node.output):
                ports[:] = [renamed.get(name, name) for name in ports]
        for value in (value for body in all_graphs(graph)[1:] for value in body.output):
            value.name = renamed.get(value.name, value.name)
        refill(graph.initializer, (t for t in graph.initializer if t.name not in arrays))
        for name, array in arrays.items():
            graph.initializer.extend(
                numpy_helper.from_array(array, n) for n in (name, renamed[name])
            )
        for value in (value for value in graph.input if value.name in arrays):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(element, arrays[value.name].shape)
            )
        graph.node.extend(map(copy, check.nodes))

    return edited(model, {}, change)


def _gate(tape: Tape, source: str, result: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Gather the only row of the output. The index is the number of elements that differ."""
    counts = []
    for name, array in arrays.items():
        differs = tape("Cast", tape("Not", tape("Equal", name, array)), to=TensorProto.INT64)
        counts.append(tape("ReduceSum", tape("Reshape", differs, [-1]), keepdims=0))
    for count in counts[1:]:
        counts[0] = tape("Add", counts[0], count)
    row = (
        tape("Unsqueeze", source, [0]) if tape.opset >= 13 else tape("Unsqueeze", source, axes=[0])
    )
    tape("Gather", row, counts[0], gives=result)


def _checked(model: Model, name: str, value: Any) -> np.ndarray:
    inputs = model.graph.inputs
    if name not in inputs:
        hint = suggest(name, inputs) or f" Its inputs: {', '.join(inputs)}."
        raise OnnxifiError(f"The model has no input {name!r} to fix the value of.{hint}")
    dtype, shape = numpy_type(model.types[name]), dims(model.types[name])
    try:
        given = np.asarray(value)
        if dtype is None or dtype.kind not in "biuf" or given.dtype.kind not in "biuf":
            raise ValueError
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        if not np.isfinite(array).all() or (dtype.kind != "f" and (array != given).any()):
            raise ValueError
    except ValueError:
        raise OnnxifiError(
            f"Input {name!r} is {dtype}, and cannot be fixed at {value!r}."
        ) from None
    if shape is not None and array.ndim < len(shape):  # as for 16000 in place of [16000]
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if not fits(array.shape, shape) or array.size > MOST_ELEMENTS:
        problem = f"Input {name!r} has shape {shape_text(shape)}, and got {shape_text(array.shape)}"
        raise OnnxifiError(
            f"{problem}. A fixed value must fit, with at most {MOST_ELEMENTS} elements."
        )
    return array
