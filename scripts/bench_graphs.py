"""Count the graphs that Qualcomm's own partitioner makes and that we make, and compare the errors.

    python scripts/bench_graphs.py graphs [NAME ...]    # on the small models of zoo.py
    python scripts/bench_graphs.py errors [NAME ...]    # of int8 and int16, on real models

Both print a Markdown table. All files are loaded by stock onnxruntime, on Qualcomm's emulator.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import corpus
import zoo
from bench_npu import CASES, INTEGER_ONLY, RECENT, Case, error_of, on_stock, quantized
from onnxifi_py import Partition, compile_model, quantize, transform
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Model
from onnxifi_py.model.ops import DEQUANTIZE, QUANTIZE
from onnxifi_py.model.read import read
from onnxifi_py.rewrite.shapes import with_static_shapes

REAL = {
    "ResNet-50": CASES["ResNet-50"],
    "MiniLM": CASES["MiniLM"],
    "DistilGPT2": Case("distilgpt2", INTEGER_ONLY, cut=lambda ids: ids[:, :16]),
}


class Count(NamedTuple):
    graphs: int
    share: float  # of the FLOPs, without those of QuantizeLinear and DequantizeLinear


def _count(graphs: int, model: Model, left: Iterable[str]) -> Count:
    nodes = (node for node in model.graph.nodes if node.op not in QUANTIZE | DEQUANTIZE)
    flops = {node.name: Costs.of(model).flops_within(node) for node in nodes}
    return Count(graphs, 1 - sum(flops.get(name, 0) for name in left) / sum(flops.values()))


def _theirs(files: Iterable[Path], chip: dict[str, str]) -> Count | None:
    """The best of those that load."""
    loaded = ((file, found) for file in files if (found := on_stock(file, chip)))
    counts = (
        _count(f["graphs"], with_static_shapes(read(file).model), f["left"]) for file, f in loaded
    )
    return min(counts, key=lambda count: (count.graphs, -count.share), default=None)


def _ours(part: Partition, chip: dict[str, str], folder: Path) -> Count | None:
    compile_model(part, folder / "compiled.onnx")
    found = on_stock(folder / "compiled.onnx", chip)
    return found and _count(found["graphs"], part.source, (left.node for left in part.fallback))


def _recipes(
    model: Path, feeds: list[corpus.Feed], folder: Path, widths: Iterable[int]
) -> Iterator[Path]:
    """Qualcomm's preprocessing, and then its quantiser, unless the width is 0."""
    for bits in widths:
        shutil.copyfile(model, target := folder / f"theirs{bits}.onnx")
        try:
            quantized(target, feeds, bits)
        except Exception as error:
            print(f"Qualcomm's recipe fails: {error}", file=sys.stderr)
        else:
            yield target


def graphs(names: list[str], folder: Path) -> None:
    print("| Model | SM8650: Qualcomm | Ours | QCS6490: Qualcomm | Ours | `nnapi` | `coreml` |")
    print("|---|---|---|---|---|---|---|")
    pairs, profiles = [], []
    for name in names or zoo.NAMES:
        model, feeds = zoo.path(name), [zoo.sample(name, index) for index in range(4)]
        codes = quantize(model, feeds, dtype="int8", backend="qnn:soc_model=35").model
        row = [
            _theirs([model, *_recipes(model, feeds, folder, [0])], RECENT),
            _ours(transform(model, "qnn:soc_model=57"), RECENT, folder),
            _theirs(_recipes(model, feeds, folder, [8, 16]), INTEGER_ONLY),
            _ours(transform(codes, "qnn:soc_model=35"), INTEGER_ONLY, folder),
        ]
        pairs += [row[:2], row[2:]]
        regions = [
            [len(transform(model, profile, no_rewrite=off).regions) for off in ("all", None)]
            for profile in ("nnapi", "coreml")
        ]
        profiles.append(regions)
        cells = [
            "no load"
            if not c
            else f"{c.graphs}" + (f" ({c.share:.2%})" if c.share < 0.99995 else "")
            for c in row
        ]
        print("|", " | ".join([name, *cells, *(f"{a} → {b}" for a, b in regions)]), "|", flush=True)
    for title, own in (("SM8650", pairs[::2]), ("QCS6490", pairs[1::2])):
        both = [(theirs, ours) for theirs, ours in own if theirs and ours]
        several = [(theirs.graphs, ours.graphs) for theirs, ours in both if theirs.graphs > 1]
        print(
            f"{title}: more graphs on {sum(o.graphs > t.graphs for t, o in both)}, "
            f"fewer FLOPs on {sum(o.share < t.share - 1e-9 for t, o in both)}; "
            f"where Qualcomm makes several, {np.sum(several, 0)}; one graph with 99% on "
            f"{sum(bool(o and o.graphs == 1 and o.share >= 0.99) for _, o in own)} of {len(own)}"
        )
    print("nnapi and coreml, without rewrites and with them:", np.sum(profiles, 0).tolist())


def errors(names: list[str], folder: Path) -> None:
    """Four samples calibrate, and the error is the mean on two others."""
    print("| Model | Type | Qualcomm's recipe | Ours |\n|---|---|---|---|")
    for name in names or REAL:
        if name in REAL:
            REAL[name].write(model := folder / "model.onnx")
            feeds = [*map(REAL[name].feed, range(6))]
        else:
            model, feeds = zoo.path(name), [zoo.sample(name, index) for index in range(6)]
        for bits in (8, 16):
            ours = folder / "ours.onnx"
            quantize(model, feeds[:4], dtype=f"int{bits}", backend="qnn:soc_model=35").save(ours)
            cells = []
            for file in (next(_recipes(model, feeds[:4], folder, [bits]), None), ours):
                runs = ((file and on_stock(file, INTEGER_ONLY, feed), feed) for feed in feeds[4:])
                found = [error_of(run["outputs"], model, feed) for run, feed in runs if run]
                cells.append(f"{np.mean(found):.1e}" if found else "no load")
            print(f"| {name} | int{bits} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"graphs": graphs, "errors": errors}[sys.argv[1]](sys.argv[2:], Path(scratch))
