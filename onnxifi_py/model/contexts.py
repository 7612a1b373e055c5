"""EPContext nodes, in which onnxruntime's providers keep precompiled code."""

from __future__ import annotations

from pathlib import Path

import onnx

from onnxifi_py.model.index import Model
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.weights import beside

CONTEXT = "com.microsoft::EPContext"
SUFFIX = ".ctx.onnx"  # of a model that is made of them


def context_sources(model: Model) -> set[str]:
    """The providers that its precompiled code is for."""
    nodes = (node.proto for node in model.nodes.values() if node.op == CONTEXT)
    items = ([item.s for item in node.attribute if item.name == "source"] for node in nodes)
    return {b"".join(found).decode(errors="replace") for found in items}


def embed_contexts(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Move into each node the code that it keeps in a file beside the model. Returns those files."""
    files = []
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        items = {item.name: item for item in node.attribute}
        if "embed_mode" in items and not items["embed_mode"].i:
            items["embed_mode"].i = 1
            if name := attributes(node).get("ep_cache_context"):
                what = f"The code of node {node.name!r}"
                files.append(beside(path, name.decode(errors="replace"), what))
                items["ep_cache_context"].s = files[-1].read_bytes()
    return files
