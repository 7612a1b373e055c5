"""A region's nodes as calls of op functions, and what is known of its values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxifi_backends.torch.ops import DTYPES, OPS, Op, fused
from onnxifi_py import Subgraph, attribute, op_name


@dataclass(frozen=True)
class Call:
    """An op's function, with the names of its operands and results."""

    op: Op
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)


_REARRANGES = {OPS[op] for op in "Cast Expand Reshape Squeeze Transpose Unsqueeze".split()}
Bound = dict[str, str]  # the values that a pattern names


class Region:
    """A subgraph's calls, by their first result, before any fusion."""

    def __init__(
        self, subgraph: Subgraph, device: torch.device, narrow: torch.dtype | None
    ) -> None:
        model = subgraph.skeleton
        self.subgraph, self.narrow = subgraph, narrow
        # cuDNN's float32 kernels are the only ones that prefer channels first.
        self.channels_last = device.type == "cpu" or (device.type == "cuda" and narrow is not None)
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = Counter(name for node in model.graph.node for name in node.input)
        self.readers.update(subgraph.outputs)
        versions = {opset.domain: opset.version for opset in model.opset_import}
        self.calls = {
            node.output[0]: self._call(node, versions[node.domain]) for node in model.graph.node
        }

    def _call(self, proto: onnx.NodeProto, version: int) -> Call:
        op, inputs = OPS[op_name(proto)], list(proto.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        node = ir.Node(
            proto.domain,
            proto.op_type,
            (),
            map(ir.serde.deserialize_attribute, proto.attribute),
            version=version,
        )
        facts = {
            "version": version,
            "count": len(proto.output),
            "dtype": self.dtype(proto.output[0]),
        }
        given = {name: facts.get(name, attribute(node, name)) for name in op.parameters}
        names = [
            name or f"{proto.output[0]}\1{n}" for n, name in enumerate(proto.output[: op.outputs])
        ]
        call = Call(op, inputs, names, {name: v for name, v in given.items() if v is not None})
        quicker = fused.WITH_NUMBERS.get(proto.op_type)
        if quicker and all(not name or self.scalar(name) is not None for name in inputs[1:]):
            return Call(quicker, inputs, names, call.attributes)
        return call

    def dtype(self, name: str) -> torch.dtype | None:
        """A value's type, if torch has it."""
        return DTYPES.get(ir.DataType(self.subgraph.element_type(name)))

    def scalar(self, name: str) -> float | None:
        """The number in a constant of rank 0."""
        tensor = self.stored.get(name)
        return None if tensor is None or tensor.dims else onnx.numpy_helper.to_array(tensor).item()

    def are(self, bound: Bound, **numbers: float) -> bool:
        """Whether the values that a pattern named are these constants."""
        found = (self.scalar(bound[name]) or 0 for name in numbers)
        return all(
            math.isclose(a, b, rel_tol=1e-6) for a, b in zip(found, numbers.values(), strict=True)
        )

    def holds_integers(self, name: str) -> bool:
        """Whether a float value is only a rearrangement of wide integers, which 16 bits would round."""
        while (call := self.calls.get(name)) and call.op in _REARRANGES:
            if self.dtype(name := call.inputs[0]) in (torch.int32, torch.int64):
                return True
        return False

    def rank(self, name: str) -> int | None:
        """A constant's rank."""
        return len(self.stored[name].dims) if name in self.stored else None
