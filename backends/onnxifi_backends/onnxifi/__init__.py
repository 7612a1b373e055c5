"""A C library that implements ONNXIFI, the ONNX Interface for Framework Integration."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_backends.onnxifi import abi
from onnxifi_backends.onnxifi.device import Device
from onnxifi_py import Backend, Compiled, OnnxifiError, Refusal, Subgraph, standard_ops

_STAND_IN = 16  # for a size that is open, when one node is asked about


class Onnxifi(Backend):
    """One of the backends that such a library offers."""

    name = "onnxifi"
    shapes = "fixed"  # the caller allocates the outputs
    reentrant = True

    def __init__(self, library: str | os.PathLike[str], index: str | int = 0) -> None:
        if not str(index).isdecimal():
            raise OnnxifiError(f"The index of an ONNXIFI backend is a number, not {index!r}.")
        self._device = Device(os.fspath(library), int(index))
        information = self._device.information
        pairs = (word.rpartition(":") for word in information["opsets"].split())
        self._opsets = {"" if d == "ai.onnx" else d: int(version) for d, _, version in pairs}
        self._ir_versions = [*map(int, information["IR versions"].split())]
        if "" not in self._opsets or not self._ir_versions:
            raise OnnxifiError(f"{library} names no IR version or no version of ai.onnx.")
        self.opset = 1, self._opsets[""]

    def describe(self) -> Mapping[str, str]:
        found = self._device.information
        return (
            {key: found[key] for key in abi.TEXTS}
            | {
                "device type": abi.DEVICE_TYPES.get(found["device type"], "unknown"),
                "interface": "{}.{}".format(*divmod(found["interface"], 1 << 32)),
                "capabilities": hex(found["capabilities"]),
                "memory": f"{found['memory']:,} bytes",
            }
            | {
                f"index={n}": f"{b['name']} on {b['device']}"
                for n, b in enumerate(self._device.all)
            }
        )

    def supported_ops(self) -> Collection[str]:
        """The interface has no list of ops: it answers node by node."""
        return {op for op in standard_ops() if op.rpartition("::")[0] in self._opsets}

    def why_unsupported(self, node: ir.Node) -> str | None:
        """Ask the library about a model of this node alone."""
        values = {str(v.name): v for v in (*node.inputs, *node.outputs) if v and v.name}
        if any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values()):
            return "it has a body"
        for value in values.values():
            if not isinstance(value.type, ir.TensorType) or value.dtype not in abi.TYPES:
                return f"ONNXIFI has no type {value.type or 'for a value of unknown type'}"
        proto = ir.serde.serialize_node(node)
        ports = {name: self._port(value) for name, value in values.items()}
        graph = onnx.helper.make_graph(
            [proto],
            "node",
            [port for name, port in ports.items() if name not in proto.output],
            [port for name, port in ports.items() if name in proto.output],
        )
        version = min(node.version or 1, self._opsets[node.domain])
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        refusal = self._refusal(onnx.helper.make_model(graph, opset_imports=opsets))
        exact = all(v.shape is not None and v.shape.is_static() for v in values.values())
        # A complaint about made-up sizes says nothing. The region is asked about with real ones.
        return refusal if refusal and (exact or refusal.code != "open-shape") else None

    def _port(self, value: ir.Value) -> onnx.ValueInfoProto:
        symbolic = self._device.information["capabilities"] & abi.SYMBOLIC_SIZES
        sizes = [
            dim
            if isinstance(dim, int)
            else (dim.value or f"{value.name}_{axis}")
            if symbolic
            else _STAND_IN
            for axis, dim in enumerate(value.shape or ())
        ]
        return onnx.helper.make_tensor_value_info(
            str(value.name), int(value.dtype or 0), None if value.shape is None else sizes
        )

    def _refusal(self, model: onnx.ModelProto) -> Refusal | None:
        try:
            self._device.check(self._serialized(model))
        except abi.StatusError as error:
            code = "open-shape" if error.is_about_shapes else "limit"
            return Refusal(f"the library answers: {error.meaning}", code)
        return None

    def _serialized(self, model: onnx.ModelProto) -> bytes:
        """With its initializers as inputs, at the IR version nearest to what it needs."""
        sent = onnx.ModelProto()
        sent.CopyFrom(model)
        for tensor in model.graph.initializer:
            sent.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
        sent.graph.ClearField("initializer")
        needed = onnx.helper.find_min_ir_version_for(list(sent.opset_import), ignore_unknown=True)
        sent.ir_version = min(self._ir_versions, key=lambda v: (v < needed, abs(v - needed)))
        return sent.SerializeToString()

    def why_not_region(self, subgraph: Subgraph) -> str | None:
        """The caller allocates the outputs, so their shapes must be known."""
        try:
            _outputs(subgraph)
        except ValueError as error:
            return Refusal(str(error), "open-shape")
        return self._refusal(subgraph.skeleton)

    def compile(self, subgraph: Subgraph) -> Compiled:
        """Initialise a graph, with the weights passed as descriptors."""
        outputs, names = _outputs(subgraph), list(subgraph.inputs)
        weights = {
            tensor.name: subgraph.weights[tensor.name].numpy()
            if tensor.name in subgraph.weights
            else onnx.numpy_helper.to_array(tensor)
            for tensor in subgraph.skeleton.graph.initializer
        }
        graph = self._device.graph(self._serialized(subgraph.skeleton), weights)

        def run(*inputs: np.ndarray) -> Sequence[np.ndarray]:
            results = {name: np.empty(shape, dtype) for name, (shape, dtype) in outputs.items()}
            given = (np.require(array, requirements=["C", "A"]) for array in inputs)
            graph(dict(zip(names, given, strict=True)), results)
            return list(results.values())

        return run


def _outputs(subgraph: Subgraph) -> dict[str, tuple[list[int], np.dtype[np.generic]]]:
    found = {}
    for value in subgraph.skeleton.graph.output:
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") or not all(
            d.HasField("dim_value") for d in tensor.shape.dim
        ):
            raise ValueError(
                f"the shape of {value.name!r} cannot be inferred; give it with --shape"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        found[value.name] = [dim.dim_value for dim in tensor.shape.dim], dtype
    return found
