"""Carry float16 values across cuts as float32, as onnxruntime carries them between most nodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.errors import DeclinedError
from onnxifi_py.model.index import Model
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.runtime.program import Step

_MASK_STEPS = 8  # from an attention mask to its Softmax


def wide_values(model: Model, on_device: Collection[str]) -> frozenset[str]:
    """The computed float16 values, less those that a node with bodies or a device's memory holds."""
    nodes = model.nodes.values()
    halves = {
        name
        for node in nodes
        if not (node.constant or node.bodies)
        for name in node.writes
        if model.element_type(name) == onnx.TensorProto.FLOAT16
    }
    return frozenset(halves.difference(on_device, *(node.reads for node in nodes if node.bodies)))


def narrowing_step(names: Sequence[str]) -> Step:
    """Round a graph's wide results. Each comes out under the name that `narrow_name` gives."""

    def run(*values: np.ndarray) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            return [value.astype(np.float16) for value in values]

    return Step(run, names, [*map(narrow_name, names)], "rounding to float16")


def narrow_name(name: str) -> str:
    """The name of a wide value once it is rounded."""
    return f"{name}\0float16"


def with_wide_ports(run: Compiled, subgraph: Subgraph, model: Model) -> Compiled:
    """Adapt a backend that really computes in float16. It declines a run that overflows at a port."""
    inputs, outputs = (
        [(index, name) for index, name in enumerate(names) if name in subgraph.wide]
        for names in (subgraph.inputs, subgraph.outputs)
    )
    masks = {name for _, name in (*inputs, *outputs) if _leads_to_softmax(model, name)}

    def converted(given: Sequence[Any], ports: list[tuple[int, str]], dtype: type) -> list[Any]:
        values = list(given)
        for index, name in ports:
            with np.errstate(over="ignore"):
                half = values[index].astype(np.float16, copy=False)
            if not (half < np.inf if name in masks else np.isfinite(half)).all():
                raise DeclinedError("a value is too large for float16")
            values[index] = half.astype(dtype, copy=False)
        return values

    def adapted(*values: Any) -> Sequence[Any]:
        return converted(run(*converted(values, inputs, np.float16)), outputs, np.float32)

    return adapted if inputs or outputs else run


def _leads_to_softmax(model: Model, name: str) -> bool:
    names, readers = {name}, model.producer[name].graph.readers
    for _ in range(_MASK_STEPS):
        nodes = {node for each in names for node in readers.get(each, ())}
        if any(node.op.endswith(("Softmax", "Attention")) for node in nodes):
            return True
        names = {each for node in nodes if node.op != "MatMul" for each in node.writes}
    return False
