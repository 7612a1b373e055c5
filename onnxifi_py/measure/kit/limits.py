"""The limits that tell a backend's right cases from its faulty ones, as a profile."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxifi_py.measure.kit.cases import Case
from onnxifi_py.model.ops import default_attributes
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.types import dims, is_static, numpy_type

_OLDEST_USUAL = 13  # the highest that a profile's lowest opset may be raised to


def profile_text(
    backend: str, right: Sequence[Case], faulty: Sequence[Case]
) -> tuple[str, set[str]]:
    """The profile, and the ops and patterns in it."""
    patterns = {c.op for c in right if "(" in c.op} - {case.op for case in faulty}
    kept = set(patterns)
    lines = [
        "format = 2",
        f"description = {json.dumps(f'What {backend} computed rightly when it was checked')}",
        f"patterns = {json.dumps(sorted(patterns))}",
    ]
    if lowest := max((_first_right_opset(case, right) for case in faulty), default=0):
        lines.append(f"opset = [{lowest}, {onnx.defs.onnx_opset_version()}]")
        faulty = [case for case in faulty if not _first_right_opset(case, right)]
    for op in sorted({case.op for case in right if "(" not in case.op}):
        limits = _limits(*([case for case in cases if case.op == op] for cases in (right, faulty)))
        if limits is not None:
            kept.add(op)
            lines += ["", f"[op.{json.dumps(op)}]"]
            lines += [f"{key} = {_toml(value)}" for key, value in limits.items()]
    return "\n".join(lines) + "\n", kept


def _first_right_opset(case: Case, right: Sequence[Case]) -> int:
    """If only later versions of its op are right, the opset of the first. Otherwise 0."""
    if "(" in case.op:
        return 0
    first = min((_schema(other).since_version for other in right if other.op == case.op), default=0)
    return first if _schema(case).since_version < first <= _OLDEST_USUAL else 0


def _limits(right: Sequence[Case], faulty: Sequence[Case]) -> dict[str, Any] | None:
    """For each fault, the narrowest limit that shuts its kind out. None if that takes the whole op."""
    limits: dict[str, Any] = {}
    cases: list[dict[str, Any]] = []
    spoilt: set[str] = set()  # the types that no limit could save
    for case in faulty:
        alike = [other for other in right if other.dtype == case.dtype and not _is_empty(other)]
        first = _first_input(case)
        if alike and _is_empty(case):
            limits["min_dim"] = 1
        elif alike and (novel := _novel_settings(case, alike)):
            cases.append({f"attributes.{name}": [value] for name, value in novel.items()})
        elif alike and not all(is_static(value.type) for value in case.model.graph.input):
            limits["static_shapes"] = True
        elif alike and first and _rank(case) not in {-1, *map(_rank, alike)}:
            cases.append({f"input.{first}.rank": _rank(case)})
        elif alike and (operands := _operands(case)) and operands not in map(_operands, alike):
            cases.append(operands)
        elif (
            first
            and (dtype := numpy_type(case.model.graph.input[0].type))
            and dtype.name == case.dtype
        ):
            cases.append({f"input.{first}.types": [case.dtype]})
            spoilt.add(case.dtype)
        else:
            return None
    if cases:
        limits["but_not"] = [*{repr(each): each for each in cases}.values()]
    return limits if any(case.dtype not in spoilt for case in right) else None


def _is_empty(case: Case) -> bool:
    return any(isinstance(v, np.ndarray) and not v.size for v in case.feeds[0].values())


def _novel_settings(case: Case, right: Sequence[Case]) -> dict[str, Any]:
    """Its attributes that no right case has: the modes and switches, or else the lists."""
    known = [_settings(other) for other in right]
    novel = {k: v for k, v in _settings(case).items() if all(v != each.get(k) for each in known)}
    return {k: v for k, v in novel.items() if not isinstance(v, list)} or novel


def _first_input(case: Case) -> str | None:
    """The op's own name for the case's first input."""
    graph = case.model.graph
    node = graph.node[0]
    if not (graph.input and graph.input[0].name in node.input):
        return None
    formals = _schema(case).inputs
    return str(formals[min([*node.input].index(graph.input[0].name), len(formals) - 1)].name)


def _schema(case: Case) -> onnx.defs.OpSchema:
    node = case.model.graph.node[0]
    version = next(o.version for o in case.model.opset_import if o.domain == node.domain)
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def _operands(case: Case) -> dict[str, Any]:
    """The limits that hold for its operands: each one's rank, and which are constant."""
    graph = case.model.graph
    stored = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    ranks = {
        v.name: len(shape) for v in graph.input if (shape := dims(v.type)) is not None
    } | stored
    names = zip((formal.name for formal in _schema(case).inputs), graph.node[0].input, strict=False)
    known = {formal: name for formal, name in names if name in ranks}
    limits: dict[str, Any] = {f"input.{formal}.rank": ranks[name] for formal, name in known.items()}
    constant = [formal for formal, name in known.items() if name in stored]
    return limits | ({"constant": constant} if constant else {})


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _rank(case: Case) -> int:
    shape = dims(case.model.graph.input[0].type) if case.model.graph.input else None
    return -1 if shape is None else len(shape)


def _settings(case: Case) -> dict[str, Any]:
    """Its node's plain attributes, with the defaults."""
    node = case.model.graph.node[0]
    version = next(o.version for o in case.model.opset_import if o.domain == node.domain)
    defaults = default_attributes(node.op_type, version, node.domain).values()
    found = {}
    for name, value in (attributes(onnx.NodeProto(attribute=defaults)) | attributes(node)).items():
        items = value if isinstance(value, list) else [value]
        # What an axis means depends on the rank, so its value tells nothing.
        if "ax" not in name.replace("max", "") and all(
            isinstance(item, int | float | str | bytes) for item in items
        ):
            plain = [item.decode() if isinstance(item, bytes) else item for item in items]
            found[name] = plain if isinstance(value, list) else plain[0]
    return found
