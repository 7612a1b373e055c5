"""Run any subgraph: on onnxruntime, with the nodes that it has no kernel for on the reference."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.backend.handle import Handle
from onnxifi_py.errors import InputError, OnnxifiError, gist
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import UNKNOWN, is_known, loosened, type_of
from onnxifi_py.regions.blame import blame
from onnxifi_py.regions.engines import Engines, subgraph_of, why_not_compiled
from onnxifi_py.regions.grouping import Group, Grouper
from onnxifi_py.regions.pieces import connected
from onnxifi_py.runtime.program import Program, Step

_MOST_REFUSALS = 256


def loosen(subgraph: Subgraph, inputs: Sequence[Any], *, keep_rank: bool = False) -> Subgraph:
    """The subgraph without inferred shapes, and with the types of these inputs where none is known."""
    known = subgraph.types
    types = {name: loosened(known.get(name, UNKNOWN)) for name in subgraph.outputs}
    for name, value in zip(subgraph.inputs, inputs, strict=True):
        declared = known.get(name, UNKNOWN)
        seen = not is_known(declared) or (keep_rank and declared.HasField("tensor_type"))
        types[name] = loosened(type_of(value) if seen else declared, keep_rank=keep_rank)
    return subgraph.retyped(types)


class FallbackPiece:
    """It raises only if the subgraph itself cannot run on the inputs, whatever we inferred."""

    def __init__(self, engines: Engines, subgraph: Subgraph, *, lazy: bool = False) -> None:
        self.subgraph = subgraph
        self._engines = engines
        typed = all(is_known(subgraph.types.get(n, UNKNOWN)) for n in subgraph.inputs)
        self._run = _compile(engines, subgraph) if typed and not lazy else None
        self._standby: Compiled | None = None  # kept once it has answered where `_run` could not
        # The errors, less their numbers, that proved to be the inputs' fault.
        self._refusals: set[str] = set()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        run = self._run
        if run is None:
            run = self._run = _compile(self._engines, loosen(self.subgraph, inputs))
        try:
            return run(*inputs)
        except Exception as error:
            refusal = _without_numbers(error)
            if self.subgraph.standby or refusal in self._refusals:
                raise _as_input_error(error) from error
        return self._second_opinion(inputs, refusal)

    def executables(self) -> dict[object, Any]:
        """As for an OffloadedPiece. It has no form for fixed shapes."""
        return {None: None if self._standby else self._run}

    def release(self) -> None:
        """Free its engine. The next run builds it again."""
        self._run = self._standby = None

    def _second_opinion(self, inputs: Sequence[Any], refusal: str) -> Sequence[Any]:
        """An inferred shape may be wrong, or an optimisation. The form without either decides."""
        loose = loosen(self.subgraph, inputs)
        standby = self._standby or _compile(self._engines, replace(loose, standby=True))
        try:
            outputs = standby(*inputs)
        except Exception as error:
            if _without_numbers(error) == refusal and len(self._refusals) < _MOST_REFUSALS:
                self._refusals.add(refusal)
            raise _as_input_error(error) from error
        if self._standby is None:
            try:
                optimised = _compile(self._engines, loose)
                outputs, self._run = optimised(*inputs), optimised
            except Exception:
                self._standby = standby
        return outputs


def _without_numbers(error: Exception) -> str:
    """What stays the same for one fault in any form of a model: the words after the node's name."""
    return re.sub(r"\d+", "", str(error).rpartition("Status Message:")[2])


def _as_input_error(error: Exception) -> OnnxifiError:
    if isinstance(error, OnnxifiError):
        return type(error)(*error.args)
    return InputError(f"The model cannot run on these inputs: {gist(error)}")


class Simulator(Backend):
    """A backend that only decides what it takes. The fallback computes its regions."""

    reentrant = True
    shapes = "open"
    widens_float16 = True
    engines: Engines | None = None  # a session's own, with its user's options

    def supported_ops(self) -> Collection[str]:
        return Engines().fallback.supported_ops()

    def compile(self, subgraph: Subgraph) -> Compiled:
        if subgraph.functions:  # which a converted region lacks
            subgraph = replace(subgraph, opset=None)
        return FallbackPiece(self.engines or Engines(), subgraph)


def simulator(engines: Engines) -> Handle:
    """What runs a profile's regions. It needs no profile, since the cut is already made."""
    backend = Simulator()
    backend.engines = engines
    return Handle(backend)


def _compile(engines: Engines, subgraph: Subgraph) -> Compiled:
    try:
        return engines.fallback.compile(subgraph)
    except OnnxifiError:
        raise
    except Exception as error:
        if len(subgraph.index.graph.live) <= 1:
            return engines.compile(subgraph)
        return _compile_in_parts(engines, subgraph, gist(error))


def _compile_in_parts(engines: Engines, whole: Subgraph, reason: str) -> Compiled:
    """Each node that onnxruntime lacks goes to the last resort by itself."""
    model, wide = whole.index, whole.wide.intersection((*whole.inputs, *whole.outputs))

    def fails(nodes: Group) -> str | None:
        part = partial(subgraph_of, model, nodes, port_types=whole.port_types)
        return why_not_compiled(engines.fallback, part)

    grouper = Grouper(model, model.graph)
    lacking = blame(model, grouper.nodes, None, fails, reason)
    groups = grouper.in_running_order(grouper.regions(set(grouper.nodes) - lacking.keys())[0])
    steps = []
    for piece in connected(model, groups, whole.outputs, {}):
        part = piece.subgraph(model, port_types=whole.port_types, wide=wide, standby=whole.standby)
        steps.append(Step(FallbackPiece(engines, part), part.inputs, part.outputs))
    return Program(steps, whole.inputs, whole.outputs)
