"""A backend whose speed, rounding and faults a test controls."""

import time

import numpy as np

from onnxifi_py import Backend

OPS = {"Neg": np.negative, "Abs": np.abs, "Sin": np.sin, "Add": np.add, "Mul": np.multiply}


class Scripted(Backend):
    """`change(node, result, fused)` may alter a result. `fused` are the results that stay inside."""

    saved_options = ("precision",)

    def __init__(self, name="scripted", *, change=None, seconds=None, precision="f32", ops=OPS):
        self.name, self.precision, self.ops = name, precision, ops
        self.change = change or (lambda node, result, fused: result)
        self.seconds = seconds or (lambda node: 0)
        self.compiled = []

    def supported_ops(self):
        return self.ops

    def compile(self, subgraph):
        from onnx.numpy_helper import to_array

        graph = subgraph.model.graph
        self.compiled.append(graph)
        weights = {tensor.name: to_array(tensor) for tensor in graph.initializer}
        fused = {node.output[0] for node in graph.node} - {value.name for value in graph.output}
        delay = sum(map(self.seconds, graph.node))

        def run(*inputs):
            values = weights | {
                port.name: array for port, array in zip(graph.input, inputs, strict=True)
            }
            for node in graph.node:
                result = self.ops[node.op_type](*(values[name] for name in node.input))
                values[node.output[0]] = np.asarray(self.change(node, result, fused), result.dtype)
            if delay:
                time.sleep(delay)
            return [values[port.name] for port in graph.output]

        return run


def off_by(factor, *names):
    return lambda node, result, fused: result * factor if node.name in names else result
