"""Generated models for benchmarks."""

import itertools

import numpy as np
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


def mixer(blocks: int, width: int = 64) -> onnx.ModelProto:
    """Residual blocks of ten nodes each, with an open batch and seeded weights."""
    random, lines, tensors = np.random.default_rng(0), [], []
    for i in range(blocks):
        lines.append(f"""
            n{i} = LayerNormalization(v{i}, gain) a{i} = MatMul(n{i}, up{i}) b{i} = Add(a{i}, gain)
            g{i} = Gelu(b{i}) s{i} = Shape(g{i}) t{i} = Tanh(g{i}) r{i} = Reshape(t{i}, s{i})
            d{i} = MatMul(r{i}, down{i}) h{i} = Mul(d{i}, small) v{i + 1} = Add(v{i}, h{i})""")
        for name in ("up", "down"):
            weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
            tensors.append(onnx.numpy_helper.from_array(weight, f"{name}{i}"))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        mixer (float[N, {width}] v0) => (float[N, {width}] v{blocks})
        <float small = {{0.01}}, float[{width}] gain = {{{", ".join(["1"] * width)}}}> {{ {"".join(lines)} }}""")
    model.graph.initializer.extend(tensors)
    return model


def small_cnn() -> onnx.ModelProto:
    """Six convolutions on a picture of 96x96, with an open batch and seeded weights."""
    random, lines, tensors = np.random.default_rng(0), [], []
    for i, (before, after) in enumerate(itertools.pairwise([3, 32, 32, 64, 64, 96, 96])):
        weight = random.standard_normal((after, before, 3, 3), np.float32) / np.float32(
            3 * before**0.5
        )
        tensors.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
        lines.append(
            f"c{i} = Conv<pads=[1,1,1,1], strides={[1 + i % 2] * 2}>(v{i}, w{i}) v{i + 1} = Relu(c{i})"
        )
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        cnn (float[N, 3, 96, 96] v0) => (float[N, 96, 1, 1] y)
        {{ {" ".join(lines)} y = GlobalAveragePool(v6) }}""")
    model.graph.initializer.extend(tensors)
    return model
