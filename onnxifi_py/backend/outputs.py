"""Whether what a backend returned is what was due, values aside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxifi_py.backend.tensor import DeviceTensor
from onnxifi_py.model.sizes import shape_text, why_not_tensor
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import dims, numpy_type


def why_not_outputs(outputs: Any, count: int) -> str | None:
    """How they differ from a list of so many values, if they do."""
    if not isinstance(outputs, list | tuple):
        return f"it returned {type(outputs).__name__}, not a list of arrays"
    return None if len(outputs) == count else f"it returned {len(outputs)} outputs, not {count}"


def mismatch(subgraph: Subgraph, inputs: Sequence[Any], outputs: Any) -> str | None:
    """How the values of a run differ from what the subgraph declares, if they do."""
    if problem := why_not_outputs(outputs, len(subgraph.outputs)):
        return problem
    sizes: dict[object, set[int]] = {}  # that each named dimension has among the inputs
    names = (*subgraph.inputs, *subgraph.outputs)
    for index, (name, value) in enumerate(zip(names, (*inputs, *outputs), strict=True)):
        type_, is_input = subgraph.port_type(name), index < len(inputs)
        dtype, shape = numpy_type(type_), dims(type_)
        if dtype is None:
            continue
        kinds = (np.ndarray, DeviceTensor) if is_input or name in subgraph.resident else np.ndarray
        what = f"{'input' if is_input else 'output'} {name!r}"
        if problem := why_not_tensor(value, dtype, shape, kinds):
            return f"{what} {problem}"
        for dim, size in zip(shape or (), value.shape, strict=False):
            if isinstance(dim, str) and is_input:
                sizes.setdefault(dim, set()).add(size)
            if size not in sizes.get(dim, {size}):
                return f"{what} has shape {shape_text(value.shape)}, not {shape_text(shape)}"
    return None
