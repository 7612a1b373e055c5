"""EPContext nodes, in which onnxruntime's providers keep precompiled code."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

import onnx

from onnxifi_py.model.atomic import replacing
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


def unembed_contexts(model: onnx.ModelProto, path: Path, protected: Sequence[Path]) -> list[Path]:
    """Move each node's code into a file beside `path`. Returns those files.

    They are named for their contents, so an earlier model at `path` keeps its own.
    """
    files = []
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        items = {item.name: item for item in node.attribute}
        if "embed_mode" not in items:
            items["embed_mode"] = node.attribute.add(
                name="embed_mode", type=onnx.AttributeProto.INT
            )
        items["embed_mode"].i = 0
        if code := attributes(node).get("ep_cache_context"):
            files.append(path.with_name(f"{path.name}.{hashlib.sha256(code).hexdigest()[:12]}.bin"))
            with replacing(files[-1], protected) as file:
                file.write(code)
            items["ep_cache_context"].s = files[-1].name.encode()
    return files
