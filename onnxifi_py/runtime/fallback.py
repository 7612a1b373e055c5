"""Run any subgraph: on onnxruntime, with the nodes that it has no kernel for on the reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from onnxifi_py.backend.contract import Backend, Compiled
from onnxifi_py.errors import InputError, OnnxifiError, gist
from onnxifi_py.model.index import Node
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import UNKNOWN, is_known, loosened, type_of
from onnxifi_py.partition.bisection import culprits
from onnxifi_py.partition.cutter import Cutter
from onnxifi_py.partition.engines import Engines, why_not_compiled
from onnxifi_py.runtime.program import Program, Step

_MOST_REFUSALS = 256


def loosen(subgraph: Subgraph, inputs: Sequence[Any], *, keep_rank: bool = False) -> Subgraph:
    """The subgraph without inferred shapes, and with the types of these inputs where none is known."""
    known = subgraph.source.types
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
        typed = all(is_known(subgraph.source.types.get(n, UNKNOWN)) for n in subgraph.inputs)
        self._run = _compile(engines, subgraph) if typed and not lazy else None
        self._standby: Compiled | None = None  # kept once it has answered where `_run` could not
        self._refusals: set[str] = (
            set()
        )  # errors, less their numbers, that proved the inputs' fault

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._run is None:
            self._run = _compile(self._engines, loosen(self.subgraph, inputs))
        try:
            return self._run(*inputs)
        except Exception as error:
            refusal = _without_numbers(error)
            if self.subgraph.standby or refusal in self._refusals:
                raise _as_input_error(error) from error
        return self._second_opinion(inputs, refusal)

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
    """Runs a profile's regions. It needs no profile, since the cut is already made."""

    reentrant = True
    shapes = "open"
    widens_float16 = True

    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    def supported_ops(self) -> Collection[str]:
        return self._engines.fallback.supported_ops()

    def compile(self, subgraph: Subgraph) -> Compiled:
        needs_functions = subgraph.source.proto.functions  # which a converted region lacks
        return FallbackPiece(
            self._engines, replace(subgraph, opset=None) if needs_functions else subgraph
        )


def _compile(engines: Engines, subgraph: Subgraph) -> Compiled:
    nodes = [node for node in subgraph.members if not node.constant]
    if len(nodes) <= 1:
        return engines.compile(subgraph)
    try:
        return engines.fallback.compile(subgraph)
    except OnnxifiError:
        raise
    except Exception:
        return _compile_in_parts(engines, subgraph, nodes)


def _compile_in_parts(engines: Engines, whole: Subgraph, nodes: list[Node]) -> Compiled:
    def fails(some: Sequence[Node]) -> str | None:
        return why_not_compiled(engines.fallback, engines.subgraph(some).retyped(whole.types))

    lacking = culprits(nodes, fails) or dict.fromkeys(nodes)
    cutter = Cutter(engines.model, nodes)
    groups, _ = cutter.regions(set(nodes) - lacking.keys())

    wide = whole.wide.intersection((*whole.inputs, *whole.outputs))

    def step(group: Sequence[Node], outputs: Sequence[str]) -> Step:
        part = replace(
            engines.subgraph(group, outputs), types=whole.types, wide=wide, standby=whole.standby
        )
        return Step(FallbackPiece(engines, part), part.inputs, part.outputs)

    constants = [name for name in whole.outputs if name in engines.model.constants]
    steps = [step([], constants)] if constants else []
    steps += needed_steps(cutter.in_running_order(groups), whole.outputs, step)
    return Program(steps, whole.inputs, whole.outputs)


def needed_steps(
    groups: Sequence[Sequence[Node]],
    outputs: Sequence[str],
    step: Callable[[Sequence[Node], Sequence[str]], Step],
) -> list[Step]:
    """A step for each group that the outputs depend on, giving only what is read later."""
    wanted, steps = set(outputs), []
    for group in reversed(groups):
        if gives := [name for node in group for name in node.writes if name in wanted]:
            steps.append(step(group, gives))
            wanted.update(steps[-1].inputs)
    return steps[::-1]
