"""The two engines behind everything: the fallback, and the last resort for what it lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnxifi_py.backend.discovery import FALLBACK, LAST_RESORT, backend_class
from onnxifi_py.backend.executable import Executable
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.ops import op_name
from onnxifi_py.model.subgraph import Subgraph, extract
from onnxifi_py.model.types import UNKNOWN, is_known, type_text


def evaluate(subgraph: Subgraph) -> Sequence[np.ndarray]:
    """The results of a subgraph without inputs, which is how constants are folded."""
    try:
        return Engines().compile(subgraph)()
    except Exception as error:
        raise OnnxifiError(
            f"The constant {subgraph.outputs[0]!r} cannot be computed: {gist(error)}"
        ) from error


def subgraph_of(model: Model, nodes: Sequence[Node], **settings: Any) -> Subgraph:
    """`extract`, with the constants folded on the fallback."""
    return extract(model, nodes, evaluate, **settings)


def why_not_compiled(backend: Handle, extract_: Callable[[], Subgraph]) -> str | None:
    """The error, if the subgraph cannot be extracted or the backend cannot compile it."""
    try:
        subgraph = extract_()
        backend.compile(subgraph.fixed() if backend.shapes == "fixed" else subgraph)
    except Exception as error:
        return gist(error)
    return None


class Engines:
    """Both are loaded on first use. `options` are the fallback's."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self.threads: int = getattr(options.get("sess_options"), "intra_op_num_threads", 0)
        self._homes: dict[tuple[str, ...], str] = {}

    @cached_property
    def fallback(self) -> Handle:
        """onnxruntime."""
        return Handle(backend_class(FALLBACK)(**self._options))

    @cached_property
    def last_resort(self) -> Handle:
        """onnx's reference evaluator."""
        return Handle(backend_class(LAST_RESORT)())

    def session_options(self, threads: int) -> Any:
        """New options of the fallback's, for so many threads."""
        return self.fallback.plugin.session_options(threads)  # type: ignore[attr-defined]

    def close(self) -> None:
        """Close all that either has compiled."""
        for engine in vars(self).keys() & {"fallback", "last_resort"}:
            getattr(self, engine).close()

    def compile(self, subgraph: Subgraph) -> Executable:
        """The whole subgraph on the fallback, or else on the last resort."""
        try:
            return self.fallback.compile(subgraph)
        except OnnxifiError:
            raise
        except Exception as error:
            try:
                return self.last_resort.compile(subgraph)
            except Exception:
                last = subgraph.members[-1] if subgraph.members else None
                what = f"node {last.name!r} ({op_name(last)})" if last else "the model"
                hint = " If it is a custom op, pass its library." if last and last.domain else ""
                raise OnnxifiError(f"No engine can run {what}: {gist(error)}{hint}") from error

    def home_of(self, model: Model, node: Node) -> str:
        """The name of the engine that runs a node left behind. Like nodes are tried once."""
        types = [model.types.get(name, UNKNOWN) for name in (*node.reads, *node.writes)]
        settings = [(item.name, item.i, item.s) for item in node.proto.attribute]
        kind = (node.op, repr(settings), *map(type_text, types))
        if kind not in self._homes:
            moves = (
                not node.bodies
                and all(map(is_known, types[: len(node.reads)]))
                and node.op in self.last_resort.supported_ops()
                # A standby folds no constants.
                and why_not_compiled(
                    self.fallback, lambda: subgraph_of(model, [node], standby=True)
                )
            )
            self._homes[kind] = LAST_RESORT if moves else FALLBACK
        return self._homes[kind]
