"""How long `transform` takes, beside torch.fx's partitioner and onnx-ir's reading and writing.

python scripts/bench_transform.py
"""

from __future__ import annotations

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnx_ir

import corpus
from onnxifi_py import transform
from synthetic import chain

LACKING = {"Softmax", "Tanh", "Erf", "Pad", "RandomNormalLike"}


def best(*calls: Callable[[], object], rounds: int = 3) -> list[float]:
    """The shortest time of each call, taken in turn."""

    def once(call: Callable[[], object]) -> float:
        gc.collect()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return [min(times) for times in zip(*([*map(once, calls)] for _ in range(rounds)), strict=True)]


def fx_cut(model: onnx.ModelProto) -> Callable[[], object]:
    """CapabilityBasedPartitioner on an fx graph with the same nodes and edges."""
    import torch
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    graph = torch.fx.Graph()
    values = {value.name: graph.placeholder(f"x{i}") for i, value in enumerate(model.graph.input)}
    for node in model.graph.node:
        call = graph.call_function(torch.cat, ([values[n] for n in node.input if n in values],))
        call.meta["supported"] = node.op_type not in LACKING
        values |= dict.fromkeys(node.output, call)
    graph.output([values[value.name] for value in model.graph.output])
    support = create_op_support(lambda _, node: node.meta.get("supported", False))
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    return lambda: CapabilityBasedPartitioner(module, support, True).propose_partitions()


def piper(folder: Path) -> None:
    path = corpus.path("piper")
    model = onnx.load(path)
    ops = sorted({node.op_type for node in model.graph.node} - LACKING)
    (folder / "ops.txt").write_text("\n".join(ops))
    (folder / "npu.toml").write_text(f"ops = {ops}\nmax_rank = 4\nopset = [9, 17]")
    cuts = [partial(transform, path, folder / name) for name in ("ops.txt", "npu.toml")]
    ours = best(*(lambda cut=cut: cut().model for cut in cuts))
    (theirs,) = best(fx_cut(model), rounds=1)
    for kind, seconds in zip(("an op list", "a TOML profile"), ours, strict=True):
        print(
            f"Piper, {kind}: {seconds:.2f} s; torch.fx {theirs:.1f} s; {theirs / seconds:.0f}x (target 20x)"
        )
    (folder / "few.toml").write_text(f"ops = {ops[::4] + ops[1::4] + ops[2::4]}\nmax_rank = 4")
    for cut in (cuts[1], partial(transform, path, folder / "few.toml")):
        alone, explained = best(cut, lambda cut=cut: cut().to_dict())
        print(
            f"Piper, {len(cut().blockers)} blockers: explaining adds {explained - alone:.2f} s "
            f"to {alone:.2f} s (target: no more)"
        )


def large(folder: Path) -> None:
    (folder / "relu.txt").write_text("Relu")
    out = folder / "out.onnx"

    def ours(path: Path) -> None:
        transform(path, folder / "relu.txt").save(out)

    for regions, every in ((1, 10**6), (5000, 20)):
        big, small = folder / "big.onnx", folder / "small.onnx"
        onnx.save(chain(100_000, every), big)
        onnx.save(chain(10_000, every), small)
        whole, tenth, theirs = best(
            partial(ours, big),
            partial(ours, small),
            lambda p=big: onnx_ir.save(onnx_ir.load(p), out),
        )
        print(
            f"100,000 nodes in {regions} regions: {whole:.2f} s; {whole / theirs:.2f}x onnx-ir "
            f"(target 3x); {whole / tenth:.1f}x a tenth of the size (target 15x)"
        )


def on_openvino() -> None:
    def cut(length: int) -> Callable[[], object]:
        model = chain(length, every=2)
        for node in model.graph.node[::2]:
            node.op_type = "Add"
            node.input.append("v0")
        return partial(transform, model, "openvino")

    long, short = best(cut(2000), cut(200))
    print(f"2,000 nodes on OpenVINO: {long:.2f} s; {long / short:.1f}x a tenth (target 15x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        on_openvino()
        large(Path(scratch))
        piper(Path(scratch))
