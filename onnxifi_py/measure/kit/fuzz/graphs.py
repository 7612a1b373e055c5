"""From a seed to a graph and its requests."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from onnxifi_py.measure.kit.fuzz import layers  # noqa: F401  (which adds its steps)
from onnxifi_py.measure.kit.fuzz.draft import Draft, Input, Value, element_type
from onnxifi_py.measure.kit.fuzz.steps import STEPS, WEIGHTS
from onnxifi_py.model.ops import op_name
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.specializations import SIGHTINGS

_TRIES = 60  # at drawing a graph's steps
_ORDINARY = ("normal", "ties", "positive", "wide")
_SPECIAL = ("not finite", "huge")


@dataclass(frozen=True)
class Recipe:
    """Each step has its own seed, so that it stays the same when others are left out."""

    seed: int
    steps: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Fuzzed:
    """A graph and the requests to send it."""

    draft: Draft
    model: onnx.ModelProto
    requests: list[Feed]  # some of them bad


def _start(seed: int) -> Draft:
    choice = random.Random(seed)
    opset = choice.choice([12, 13, 17, 18, 19, 19, 21, 21, 21])
    draft = Draft(opset, np.float16 if choice.random() < 0.12 else np.float32)
    draft.random = choice
    rank = choice.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5])
    sizes = [1, 2, 3, 3, 4, 5, 6, 8, 14, 16] if rank < 5 else [1, 2, 3, 4]
    shape = [choice.choice([1, 1, 2, 3, 5]), *(choice.choice(sizes) for _ in range(rank - 1))]
    draft.results.append(draft.input(draft.weights(*shape if rank > 1 else [choice.choice(sizes)])))
    return draft


def _take(draft: Draft, name: str, seed: int) -> bool:
    draft.random = random.Random(seed)
    x = draft.pick(*draft.results) if draft.chance(0.15) else draft.results[-1]
    return draft.attempt(partial(STEPS[name], draft, x))


def draw(seed: int, ops: Collection[str]) -> Recipe:
    """Two to eight steps, of which those with one of these ops are the likelier."""
    choice, recipe, draft = random.Random(f"steps {seed}"), Recipe(seed), _start(seed)
    length, has_op = choice.randint(2, 8), False
    for _ in range(_TRIES):
        step = choice.choices([*WEIGHTS], [*WEIGHTS.values()])[0], choice.getrandbits(32)
        before = len(draft.nodes)
        if not _take(draft, *step):
            continue
        wanted = any(op_name(node) in ops for node, _ in draft.nodes[before:])
        if wanted or choice.random() < (0.5 if has_op else 0.1):
            recipe, has_op = replace(recipe, steps=(*recipe.steps, step)), has_op or wanted
        else:
            draft = _drafted(recipe)
        if len(recipe.steps) == length:
            break
    return recipe


def _drafted(recipe: Recipe) -> Draft:
    draft = _start(recipe.seed)
    for step in recipe.steps:
        _take(draft, *step)
    return draft


def build(recipe: Recipe) -> Fuzzed:
    """The same graph and requests for the same recipe."""
    draft, choice = _drafted(recipe), random.Random(f"ports {recipe.seed}")
    read = {name for node, _ in draft.nodes for name in node.input}
    shown = choice.random() < 0.2  # a value that is both read and returned stops many fusions
    outputs = [
        value
        for number, value in enumerate(draft.results[1:])
        if value.name not in read or (shown and number % 2 == 0)
    ]
    style = choice.choice(["fixed", "fixed", "batch", "some", "all", "all"])
    some = {size for size in range(1, 20) if choice.random() < 0.5}

    def dimension(axis: int, size: int) -> int | str:
        """Open dimensions of one size share a name, and so change together."""
        is_open = {"fixed": False, "batch": axis == 0, "some": size in some, "all": True}[style]
        return f"n{size}" if is_open else size

    dims = [[*map(dimension, range(i.value.rank), i.value.shape)] for i in draft.inputs]
    ports = [
        onnx.helper.make_tensor_value_info(i.value.name, element_type(i.value.array.dtype), shape)
        for i, shape in zip(draft.inputs, dims, strict=True)
    ]
    requests = _requests(draft.inputs, dims, np.random.default_rng(recipe.seed))
    if any(node.op_type in ("GRU", "LSTM") for node, _ in draft.nodes):  # which kill the oracle
        requests = [feed for feed in requests if all(array.size for array in feed.values())]
    return Fuzzed(draft, draft.model(ports, outputs), requests)


def _requests(
    inputs: Sequence[Input], dims: Sequence[Sequence[int | str]], numbers: np.random.Generator
) -> list[Feed]:
    def request(kind: str, changed: str = "", size: int = 0, among: int = -1) -> Feed:
        """`changed` gets another size, in all the inputs or only in the one numbered `among`."""
        feed, special = {}, numbers.integers(len(inputs)) * numbers.integers(2)
        for number, (each, names) in enumerate(zip(inputs, dims, strict=True)):
            shape = [
                size if name == changed and among in (-1, number) else old
                for name, old in zip(names, each.value.shape, strict=True)
            ]
            own = "normal" if kind in _SPECIAL and number != special else kind
            feed[each.value.name] = _filled(each.value, each.role, own, shape, numbers)
        return feed

    usual = [request(kind) for kind in (*_ORDINARY, *_SPECIAL)]
    if not (names := sorted({name for shape in dims for name in shape if isinstance(name, str)})):
        return [*usual, request("not finite"), request("ties")]
    others = [
        request(kind, str(numbers.choice(names)), size, among)
        for kind, size, among in [
            ("normal", int(numbers.integers(2, 10)), -1),
            ("normal", 0, -1),
            ("ties", 1, -1),
            ("normal", int(numbers.integers(1, 8)), int(numbers.integers(len(inputs)))),
            ("ties", int(numbers.integers(2, 20)), -1),
        ]
    ]
    mixed = [
        feed for pair in zip(usual, [*others, request("normal")], strict=True) for feed in pair
    ]
    kinds = ("positive",) * SIGHTINGS + (*_ORDINARY, *_SPECIAL)  # past the compile for this shape
    return [*mixed, *map(request, kinds), others[0]]


def _filled(
    first: Value, role: str, kind: str, shape: Sequence[int], numbers: np.random.Generator
) -> np.ndarray:
    dtype = first.array.dtype
    if role == "fixed":  # indices, which special requests put out of range
        return np.asarray(np.resize(first.array, shape) + 50 * (kind in _SPECIAL), dtype)
    largest, normal = float(np.finfo(dtype).max), numbers.standard_normal(shape)
    odd: list[float] = []
    if role == "mask":
        values = np.where(numbers.random(shape) < 0.3, numbers.choice([-math.inf, -largest]), 0)
    elif kind == "ties":
        values = np.round(normal * 4) * numbers.choice([1, 0.5, 0.125, 0.025, 7, 3])
    else:
        values = {"positive": np.abs(normal) * 0.3 + 0.05, "wide": normal * 30}.get(kind, normal)
    if kind in _SPECIAL:
        huge = [largest, -largest, largest**0.5 * 2, -(largest**0.6), largest**0.25, largest**-0.7]
        odd = huge if kind == "huge" else [math.nan, math.inf, -math.inf]
    values = np.array(values, dtype)
    if odd and values.size:
        spots = numbers.integers(values.size, size=numbers.choice([1, 2, 5 * values.size]))
        values.flat[spots] = numbers.choice(odd)
    return values
