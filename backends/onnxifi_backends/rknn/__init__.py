"""Rockchip's NPUs, through rknn-toolkit2 in a Python of its own. Regions run on its simulator."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_py import (
    Compiled,
    ExternalBackend,
    Refusal,
    Rewrite,
    Subgraph,
    attribute,
    standard_ops,
)

_LACKING = frozenset({"Gelu", "If", "Loop", "Scan"})
_STORED_OPERANDS = ("Pad", "Resize", "Slice")
# A cut would not help these. They would run on the same processor, after a round trip.
_MOVES = frozenset(
    "Cast Concat Expand Flatten Gather Pad Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)
_TAG = re.compile(r"node(\d+)x")  # the compiler adds to names, and cuts long ones short


class Rknn(ExternalBackend):
    """`target` is the chip, as the toolkit names it."""

    name = "rknn"
    engine = "engine.py"
    opset = (11, 19)
    shapes = "fixed"
    precision = "f16"
    takes_idle_regions = False
    saved_options = ("target",)

    def __init__(self, target: str = "rk3588") -> None:
        self.target = target.strip().lower()

    def supported_ops(self) -> Collection[str]:
        """The compiler fuses ops that it lacks alone, so only it can tell."""
        self.call("check_target", self.target)
        return standard_ops() - _LACKING

    def why_unsupported(self, node: ir.Node) -> str | None:
        for value in (value for value in (*node.inputs, *node.outputs) if value and value.name):
            if value.shape is None or not value.shape.is_static():
                return Refusal("RKNN needs fixed shapes", "open-shape")
        if any(0 in (value.shape or ()) for value in node.outputs):
            return Refusal("RKNN has no empty tensors", "limit")
        operands = node.inputs[1:] if node.op_type in _STORED_OPERANDS else ()
        if any(value and value.name and value.const_value is None for value in operands):
            return Refusal("RKNN needs its operands to be constants", "open-shape")
        if node.op_type == "MaxPool" and len(node.outputs[0].shape or ()) > 4:
            return Refusal("RKNN dies on a pool in three dimensions", "limit")
        return None

    def why_not_region(self, subgraph: Subgraph) -> str | Mapping[str, str] | None:
        """The nodes that the compiler puts on the processor."""
        try:
            layers = self.call("layers_on_cpu", self.serialized(subgraph), self.options)
        except Exception as error:
            return f'RKNN says "{_TAG.sub("it", str(error))[:200]}"'
        nodes = subgraph.skeleton.graph.node
        named = (nodes[int(number)] for layer in layers for number in _TAG.findall(layer)[:1])
        return {n.name: "RKNN leaves it to the CPU" for n in named if n.op_type not in _MOVES}

    def rewrites(self) -> Sequence[Rewrite]:
        return [Rewrite("rknn-gelu", {"Gelu"}, _gelu)]

    def serialized(self, subgraph: Subgraph) -> bytes:
        """With tags for the nodes' names, and no scalar at a port, which breaks the simulator."""
        model = onnx.ModelProto.FromString(super().serialized(subgraph))
        for number, node in enumerate(model.graph.node):
            node.name = f"node{number}x"
        _widen_scalar_ports(model.graph)
        return model.SerializeToString()

    def compile(self, subgraph: Subgraph) -> Compiled:
        """The simulator gives every result as float32, and some with more axes."""
        simulate = super().compile(subgraph)
        tensors = [value.type.tensor_type for value in subgraph.skeleton.graph.output]
        dtypes = [onnx.helper.tensor_dtype_to_np_dtype(each.elem_type) for each in tensors]
        shapes = [[dim.dim_value for dim in each.shape.dim] for each in tensors]

        def run(*inputs: Any) -> Sequence[Any]:
            results = zip(simulate(*map(np.atleast_1d, inputs)), dtypes, shapes, strict=True)
            return [array.astype(dtype).reshape(shape) for array, dtype, shape in results]

        run.close = simulate.close  # type: ignore[attr-defined]
        return run

    def precompile(self, subgraph: Subgraph) -> Mapping[str, bytes]:
        return {".rknn": self.call("export", self.serialized(subgraph), self.options)}

    def describe(self) -> Mapping[str, str]:
        return {
            "version": self.call("version"),
            "target": self.target,
            "runs on": "Rockchip's simulator",
        }


def _gelu(node: ir.Node, tape: Any) -> str | None:
    """In the spelling that the compiler fuses. In ONNX's own it leaves the Erf on the processor."""
    x = node.inputs[0]
    if attribute(node, "approximate") != "none" or not x or x.dtype != ir.DataType.FLOAT:
        return None
    curve = tape("Add", tape("Erf", tape("Div", x, math.sqrt(2))), 1.0)
    return str(tape("Mul", tape("Mul", x, curve), 0.5))


def _widen_scalar_ports(graph: onnx.GraphProto) -> None:
    """Each keeps its name, and gets the shape [1]."""
    for is_input, ports in ((True, graph.input), (False, graph.output)):
        for port in (port for port in ports if not port.type.tensor_type.shape.dim):
            port.type.tensor_type.shape.dim.add(dim_value=1)
            inner, shape = f"{port.name}/scalar", f"{port.name}/shape"
            for node in graph.node:
                for side in (node.input, node.output):
                    side[:] = [inner if name == port.name else name for name in side]
            sizes = np.array([] if is_input else [1], np.int64)
            graph.initializer.append(onnx.numpy_helper.from_array(sizes, shape))
            source, result = (port.name, inner) if is_input else (inner, port.name)
            reshape = onnx.helper.make_node("Reshape", [source, shape], [result], shape)
            graph.node.insert(0 if is_input else len(graph.node), reshape)
