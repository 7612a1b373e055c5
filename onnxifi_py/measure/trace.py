"""What the uncut model computes inside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from onnxifi_py.model.edit import edited
from onnxifi_py.model.index import Model
from onnxifi_py.runtime.feeds import Feed, Feeds
from onnxifi_py.runtime.session import Session


def trace(
    model: Model, names: Iterable[str], samples: Iterable[Feed], **fallback: Any
) -> Iterator[dict[str, Any]]:
    """For each sample: the inputs, the outputs and these values of the main graph, on the fallback."""
    extra = [
        n for n in dict.fromkeys(names) if n not in (*model.graph.inputs, *model.graph.outputs)
    ]
    watched = edited(
        model, {}, lambda p: p.graph.output.extend(onnx.ValueInfoProto(name=n) for n in extra)
    )
    session, complete = Session(watched, **fallback), Feeds(model)
    for feed in samples:
        inputs = dict(zip(model.graph.inputs, complete(feed), strict=True))
        yield inputs | dict(zip(watched.graph.outputs, session.run(None, feed), strict=True))
