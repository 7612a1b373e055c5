"""Spread a draft's regions over a pipeline of devices."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Node, in_order
from onnxifi_py.partition.balance import EVERYWHERE, Task, balance, fill, out_of_order
from onnxifi_py.partition.capacity import NO_ROOM, weights_of
from onnxifi_py.regions.grouping import Group

if TYPE_CHECKING:
    from onnxifi_py.partition.planner import Planner

_OUT_OF_ORDER = Refusal("the stages that may take it come too early or too late", Code.STEERED)


class Device(NamedTuple):
    """One stage's backend. Of those that are alike, only one is asked what it takes."""

    backend: Handle
    kind: int  # the place of that one among the job's backends


def devices_of(backends: Sequence[Handle]) -> tuple[list[Handle], list[Device]]:
    """One backend of each kind, and the devices."""
    kinds: dict[object, Handle] = {}
    devices = []
    for each in backends:
        is_listed = not each.answers - {"precompile"}  # all that it takes is in its lists
        lists = each.supported_ops(), tuple(each.patterns()), each.opset, each.takes_idle_regions
        kind = each.name, lists if is_listed else each.origin or each
        kinds.setdefault(kind, each)
        devices.append(Device(each, [*kinds].index(kind)))
    return [*kinds.values()], devices


class Staged(NamedTuple):
    """The groups in running order, each with its stage, and the nodes that no stage has."""

    groups: list[tuple[int, Group]]
    refusals: dict[Node, Refusal]


def staged(planner: Planner) -> Staged:
    """Each stage gets its part of each of the draft's groups. A node with bodies is not divided."""
    draft, graph, devices = planner.draft, planner.model.graph, planner.job.stages
    numbers = {node: number for number, group in enumerate(draft.groups) for node in group}
    atoms = planner.atoms(graph.live)
    offloaded = [
        [inner for node in atom for inner in ([node] if node in numbers else node.walk())]
        for atom in atoms
    ]
    offloaded = [[node for node in nodes if node in numbers] for nodes in offloaded]
    tasks = _tasks(planner, atoms, offloaded)
    pins = planner.job.steering.pinned
    pinned = {place for place, nodes in enumerate(offloaded) if any(n.name in pins for n in nodes)}
    stages = _placed(tasks, [device.backend.settings.capacity for device in devices], pinned)
    parts: dict[tuple[int, int], list[Node]] = {}
    refusals: dict[Node, Refusal] = {}
    for nodes, task, stage in zip(offloaded, tasks, stages, strict=True):
        if stage is None or not task.stages >> stage & 1:
            refusals |= dict.fromkeys(nodes, NO_ROOM if stage is None else _OUT_OF_ORDER)
        else:
            for node in nodes:
                parts.setdefault((stage, numbers[node]), []).append(node)
    groups: list[tuple[int, Group]] = [(key[0], in_order(parts[key])) for key in sorted(parts)]
    if refusals or len(planner.claims) > 1:  # the parts may have holes, or could be one
        groups = _regrouped(
            planner, groups, dict(zip(map(tuple, atoms), stages, strict=True)), refusals
        )
    return Staged(groups, refusals)


def _tasks(planner: Planner, atoms: Sequence[Group], offloaded: Sequence[Group]) -> list[Task]:
    model, devices = planner.model, planner.job.stages
    costs, readers = Costs.of(model), model.graph.readers
    places = {node: place for place, atom in enumerate(atoms) for node in atom}
    pins = planner.job.steering.stages
    bits = [
        sum(1 << stage for stage, device in enumerate(devices) if device.kind == kind)
        for kind in range(len(planner.claims))
    ]
    tasks = []
    for place, (atom, nodes) in enumerate(zip(atoms, offloaded, strict=True)):
        stages = EVERYWHERE
        if nodes and len(bits) > 1:
            takers = (c.device for c in planner.claims if not any(map(c.why_not, nodes)))
            stages = sum(bits[kind] for kind in takers) or EVERYWHERE
        for node in (node for node in nodes if node.name in pins):
            stages &= 1 << pins[node.name]
        results = [
            (costs.bytes(name), later)
            for node in atom
            for name in node.writes
            if (later := [p for r in readers.get(name, ()) if (p := places.get(r, 0)) > place])
        ]
        work = sum(max(costs.flops_within(node), 1) for node in nodes)
        tasks.append(Task(work, weights_of(model, nodes), results, stages))
    return tasks


def _placed(
    tasks: Sequence[Task], room: Sequence[float | None], pinned: set[int]
) -> Sequence[int | None]:
    """If no way keeps every rule, the least work is given up that is out of order. Then the last may not fit."""
    capacities = [math.inf if size is None else size for size in room]
    too_large = {n for n, task in enumerate(tasks) if sum(task.weights.values()) > max(capacities)}
    if too_large:
        tasks = [Task(0, {}, t.results) if n in too_large else t for n, t in enumerate(tasks)]
    found: Sequence[int | None] | None = balance(tasks, capacities)
    if found is None:
        whole = sum(task.work for task in tasks)
        costs = [task.work + whole * (place in pinned) for place, task in enumerate(tasks)]
        lost = out_of_order(tasks, costs, len(capacities))
        tasks = [
            t._replace(work=0, stages=EVERYWHERE) if n in lost else t for n, t in enumerate(tasks)
        ]
        found = balance(tasks, capacities)
    if found is None:
        ends = fill(tasks, capacities)
        found = [bisect_right(ends, n) if n < ends[-1] else None for n in range(len(tasks))]
    return [None if place in too_large else stage for place, stage in enumerate(found)]


def _regrouped(
    planner: Planner,
    groups: Sequence[tuple[int, Group]],
    stages: Mapping[tuple[Node, ...], int | None],
    refusals: dict[Node, Refusal],
) -> list[tuple[int, Group]]:
    """Each stage's nodes of the main graph are cut again, by the rules of its own backend."""
    graph, found = planner.model.graph, list[tuple[int, Group]]()
    spans: dict[int, list[Node]] = {}
    homes: dict[str, int] = {}  # the stage that gives each value
    for atom, stage in stages.items():
        if stage is None:  # it must lie between what it reads and what reads it
            stage = max((homes.get(name, 0) for node in atom for name in node.reads), default=0)
        homes |= {name: stage for node in atom for name in node.writes}
        spans.setdefault(stage, []).extend(atom)
    for stage in sorted({stage for stage, _ in groups}):
        own = [group for number, group in groups if number == stage]
        accepted = {node for group in own if group[0].graph is graph for node in group}
        claims = planner.claims[planner.job.stages[stage].kind]
        parts, held = planner.regroup(claims, in_order(spans[stage]), accepted)
        refusals |= held
        found += [(stage, g) for g in (*parts, *(g for g in own if g[0].graph is not graph))]
    return found
