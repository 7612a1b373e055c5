"""The limits that tell a backend's right cases from its faulty ones, as a profile."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import onnx

from onnxifi_py.measure.kit.cases import Case
from onnxifi_py.model.ops import default_attributes
from onnxifi_py.model.protos import attributes
from onnxifi_py.model.types import dims, is_static, numpy_type


def profile_text(
    backend: str, right: Sequence[Case], faulty: Sequence[Case]
) -> tuple[str, set[str]]:
    """The profile, and the ops and patterns in it."""
    patterns = {c.op for c in right if "(" in c.op} - {case.op for case in faulty}
    kept = set(patterns)
    lines = [
        f"description = {json.dumps(f'What {backend} computed rightly when it was checked')}",
        f"patterns = {json.dumps(sorted(patterns))}",
    ]
    for op in sorted({case.op for case in right if "(" not in case.op}):
        limits = _limits(*([case for case in cases if case.op == op] for cases in (right, faulty)))
        if limits is not None:
            kept.add(op)
            lines += ["", f"[op.{json.dumps(op)}]"]
            lines += [f"{key} = {json.dumps(value)}" for key, value in limits.items()]
    return "\n".join(lines) + "\n", kept


def _limits(right: Sequence[Case], faulty: Sequence[Case]) -> dict[str, Any] | None:
    """For each fault the first limit that shuts it out. None if that takes the whole op."""
    types = {name for case in right for name in _types(case)}
    settings = [_settings(case) for case in right]
    limits: dict[str, Any] = {}
    for case in faulty:
        novel = [k for k, v in _settings(case).items() if all(v != s.get(k) for s in settings)]
        ranks = sorted({_rank(other) for other in right})
        if not types.issuperset(_types(case)):
            continue
        if novel:
            allowed = (s[novel[0]] for s in settings if novel[0] in s)
            limits[f"attributes.{novel[0]}"] = [*{repr(value): value for value in allowed}.values()]
        elif not all(is_static(value.type) for value in case.model.graph.input):
            limits["static_shapes"] = True
        elif _rank(case) not in ranks and ranks[0] >= 0 and len(case.model.graph.node) == 1:
            first = onnx.defs.get_schema(case.model.graph.node[0].op_type).inputs[0].name
            limits[f"input.{first}.rank"] = ranks
        elif case.dtype in types:
            types.discard(case.dtype)
        else:
            return None
    still_right = any(types.issuperset(_types(case)) for case in right)
    return {"types": sorted(types), **limits} if still_right else None


def _rank(case: Case) -> int:
    shape = dims(case.model.graph.input[0].type) if case.model.graph.input else None
    return -1 if shape is None else len(shape)


def _types(case: Case) -> set[str]:
    ports = (*case.model.graph.input, *case.model.graph.output)
    dtypes = (numpy_type(value.type) for value in ports)
    return {dtype.name.replace("object", "string") for dtype in dtypes if dtype}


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
