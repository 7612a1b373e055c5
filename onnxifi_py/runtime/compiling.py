"""Compile one subgraph on a backend, for the shapes that it has."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.model.index import Model
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.equal_forms import Option
from onnxifi_py.runtime.cache import NO_CACHE, Cache
from onnxifi_py.runtime.float16 import with_wide_ports
from onnxifi_py.runtime.respelling import respelt


@dataclass(frozen=True)
class Context:
    """What all the pieces of one model share."""

    model: Model
    engines: Engines
    cache: Cache = NO_CACHE  # for whole regions
    wide: frozenset[str] = frozenset()  # the float16 values that cross cuts as float32
    forms: dict[str, Option] = field(default_factory=dict)  # of nodes that failed to compile

    def compile(self, backend: Handle, subgraph: Subgraph, cache: Cache = NO_CACHE) -> Compiled:
        """With an adapter at its ports, if the backend takes none that are wide."""
        subgraph = respelt(subgraph, self.forms, backend)
        if not subgraph.wide or backend.widens_float16:
            return cache.compile(backend, subgraph)
        run = cache.compile(backend, replace(subgraph, wide=frozenset()))
        return with_wide_ports(run, subgraph, self.model)
