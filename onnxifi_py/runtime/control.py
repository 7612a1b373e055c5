"""If, Loop and Scan, for when their bodies hold offloaded regions.

Each takes the node's own inputs (None for an omitted one) and then the values that its bodies read
from outside. Each body takes its own inputs and then those same outer values.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxifi_py.backend.contract import Compiled
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.index import Node
from onnxifi_py.model.protos import attributes

Bodies = Mapping[str, Compiled]
Results = Sequence[Any] | None  # None when no trip was made, so that no shape was seen


def _if(settings: Mapping[str, Any], bodies: Bodies, own: list[Any], outer: Any) -> Results:
    return bodies["then_branch" if on_host(own[0]).item() else "else_branch"](*outer)


def _loop(settings: Mapping[str, Any], bodies: Bodies, own: list[Any], outer: Any) -> Results:
    limit, condition, *state = own
    condition = np.array(True) if condition is None else condition
    counter, flag = (len(value.type.tensor_type.shape.dim) for value in settings["body"].input[:2])
    rows = []
    for trip in itertools.count() if limit is None else range(limit.item()):
        if not condition.item():
            break
        number = np.full((1,) * counter, trip, np.int64)
        condition, *results = bodies["body"](number, condition.reshape((1,) * flag), *state, *outer)
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
    return [*state, *map(np.stack, zip(*rows, strict=True))] if rows else None


def _scan(settings: Mapping[str, Any], bodies: Bodies, own: list[Any], outer: Any) -> Results:
    def axes_and_steps(side: str) -> Any:
        axes, directions = (
            itertools.chain(settings.get(f"scan_{side}_{key}", ()), itertools.repeat(0))
            for key in ("axes", "directions")
        )
        return zip(axes, (-1 if backwards else 1 for backwards in directions), strict=False)

    count = len(own) - settings["num_scan_inputs"]
    state = own[:count]
    scanned = [
        np.moveaxis(array, axis, 0)[::step]
        for array, (axis, step) in zip(own[count:], axes_and_steps("input"), strict=False)
    ]
    rows = []
    for items in zip(*scanned, strict=True):
        results = bodies["body"](*state, *map(np.array, items), *outer)
        state = list(results[:count])
        rows.append(results[count:])
    columns = zip(zip(*rows, strict=True), axes_and_steps("output"), strict=False)
    return [*state, *(np.stack(c[::step], axis) for c, (axis, step) in columns)] if rows else None


_RUNNERS: dict[str, Callable[..., Results]] = {"If": _if, "Loop": _loop, "Scan": _scan}


def control_flow(
    node: Node, inputs: Sequence[str], outer: Sequence[str], bodies: Bodies, without_trips: Compiled
) -> Compiled:
    """A function from `inputs` to what the node writes. `without_trips` takes the same inputs."""
    runner, settings = _RUNNERS[node.op], attributes(node.proto)
    own, named = list(node.proto.input), list(map(bool, node.proto.output))

    def run(*values: Any) -> Sequence[Any]:
        given = dict(zip(inputs, values, strict=True))
        try:
            results = runner(
                settings, bodies, [given.get(n) for n in own], [given[n] for n in outer]
            )
        except ValueError as error:
            raise OnnxifiError(f"{node.op} node {node.name!r} cannot run: {error}.") from error
        return without_trips(*values) if results is None else [*itertools.compress(results, named)]

    return run
