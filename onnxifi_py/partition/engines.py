"""The two engines behind everything: the fallback, and the last resort for what it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.discovery import FALLBACK, LAST_RESORT, backend_class
from onnxifi_py.errors import OnnxifiError, gist
from onnxifi_py.model.index import Model, Node
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import UNKNOWN, is_known, type_text


def why_not_compiled(backend: Backend, subgraph: Subgraph) -> str | None:
    try:
        backend.compile(subgraph)
    except Exception as error:
        return gist(error)
    return None


class Engines:
    """Both are loaded on first use. `options` are the fallback's."""

    def __init__(self, model: Model, **options: Any) -> None:
        self.model = model
        self._options = options
        self.threads: int = getattr(options.get("sess_options"), "intra_op_num_threads", 0)
        self._homes: dict[tuple[str, ...], str] = {}

    @cached_property
    def fallback(self) -> Backend:
        return backend_class(FALLBACK)(**self._options)

    @cached_property
    def last_resort(self) -> Backend:
        return backend_class(LAST_RESORT)()

    def subgraph(self, nodes: Sequence[Node], outputs: Sequence[str] | None = None) -> Subgraph:
        return Subgraph.of(self.model, nodes, self.fold, outputs=outputs)

    def compile(self, subgraph: Subgraph) -> Compiled:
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
                what = f"node {last.name!r} ({last.op})" if last else "the model"
                hint = (
                    " If it is a custom op, pass its library." if last and "::" in last.op else ""
                )
                raise OnnxifiError(f"No engine can run {what}: {gist(error)}{hint}") from error

    def fold(self, names: Sequence[str]) -> Sequence[np.ndarray]:
        """The values of constants, computed where weight-only nodes give them."""
        if all(
            name in self.model.initializers or self.model.small_constant(name) for name in names
        ):
            return [self.model.stored(name) for name in names]
        return self.compile(self.subgraph([], names))()

    def home_of(self, node: Node) -> str:
        """The name of the engine that runs a node left behind. Like nodes are tried once."""
        types = [self.model.types.get(name, UNKNOWN) for name in (*node.reads, *node.writes)]
        settings = [(item.name, item.i, item.s) for item in node.proto.attribute]
        kind = (node.op, repr(settings), *map(type_text, types))
        if kind not in self._homes:
            testable = not node.bodies and all(map(is_known, types[: len(node.reads)]))
            alone = replace(self.subgraph([node]), standby=True)  # which folds no constants
            moves = (
                testable
                and node.op in self.last_resort.supported_ops()
                and why_not_compiled(self.fallback, alone)
            )
            self._homes[kind] = LAST_RESORT if moves else FALLBACK
        return self._homes[kind]
