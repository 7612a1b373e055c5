"""Generated models for benchmarks."""

import onnx


def chain(length: int, every: int) -> onnx.ModelProto:
    """A chain of Relu from v0 on, in which each `every`-th node is a Tanh."""
    nodes = [
        onnx.helper.make_node(
            "Relu" if (i + 1) % every else "Tanh", [f"v{i}"], [f"v{i + 1}"], f"n{i}"
        )
        for i in range(length)
    ]
    ends = [[onnx.helper.make_tensor_value_info(f"v{i}", 1, [4])] for i in (0, length)]
    graph = onnx.helper.make_graph(nodes, "chain", *ends)
    return onnx.helper.make_model(
        graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )
