"""Turn the inputs on which onnxruntime ends the process into errors."""

from __future__ import annotations

import numpy as np
import onnx

# A Reshape to each of these fails if one of the axes that it keeps is empty.
_NOT_EMPTY = {"GRU": ([-1, 0, 0], [0, -1, 0]), "LSTM": ([-1, 0, 0],)}


def refuse_empty_batches(graph: onnx.GraphProto) -> None:
    """Put a Reshape that fails on an empty batch before each LSTM and GRU, in place."""
    for index, node in reversed(list(enumerate(graph.node))):
        for body in (item.g for item in node.attribute if item.HasField("g")):
            refuse_empty_batches(body)
        for number, shape in enumerate(() if node.domain else _NOT_EMPTY.get(node.op_type, ())):
            name = f"{node.name}: {node.op_type} takes no empty batch\1{number}"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape), f"{name}shape"))
            check = onnx.helper.make_node("Reshape", [node.input[0], f"{name}shape"], [name], name)
            node.input[0] = name
            graph.node.insert(index + number, check)
