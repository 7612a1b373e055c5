"""Read a profile: TOML, or a plain list of op names."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import onnx
import onnx_ir as ir

from onnxifi_backends.profile.rule import Operand, Rule, type_name
from onnxifi_py import OnnxifiError, load_backend, parse_pattern, resolve_op, standard_ops, suggest

MAX_BYTES = 1 << 20
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Rules:
    """All that a profile says."""

    default: Rule
    ops: dict[str, Rule]
    opset: tuple[int, int] | None = None
    patterns: tuple[str, ...] = ()
    description: str = ""
    port_types: frozenset[ir.DataType] | None = None
    port_layout: Literal["NCHW", "NHWC"] = "NCHW"


def read_profile(path: Path) -> Rules:
    """Read a TOML profile or a plain list of ops."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OnnxifiError(f"it is over {MAX_BYTES >> 20} MB, which is the limit")
        text = path.read_text(encoding="utf-8-sig")
        is_toml = path.suffix.lower() == ".toml" or re.search(r"^[^#\n]*=", text, re.MULTILINE)
        rules = _from_toml(tomllib.loads(text)) if is_toml else _from_list(text)
        if not rules.ops and not rules.patterns:
            raise OnnxifiError("it names no ops")
    except OSError as error:
        raise OnnxifiError(f"Profile {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OnnxifiError(f"Profile {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OnnxifiError(f"Profile {path} is not valid TOML: {error}.") from None
    except OnnxifiError as error:
        stop = "" if str(error).endswith((".", "?")) else "."
        raise OnnxifiError(f"Profile {path}: {error}{stop}") from None
    return rules


def _op(written: str) -> str:
    if written in standard_ops():
        return written
    return resolve_op(written, load_backend("onnxruntime").supported_ops())  # knows contrib ops


def _names(text: str) -> list[str]:
    return [_op(word) for word in re.findall(r"[^\s,;|\"'\[\]{}]+", text) if word not in "-*"]


def _from_list(text: str) -> Rules:
    ops: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            ops += _names(line.partition("#")[0])
        except OnnxifiError as error:
            raise OnnxifiError(f"line {number}: {error}") from None
    return Rules(Rule(), dict.fromkeys(ops, Rule()))


def _from_toml(table: dict[str, Any]) -> Rules:
    formats = [_whole(value, key) for key, value in table.items() if key.lower() == "format"]
    if max(formats, default=1) > FORMAT_VERSION:
        raise OnnxifiError(f"its format is newer than {FORMAT_VERSION}. Upgrade onnxifi-py")
    settings = [*_LIMITS, "ops", "op", "opset", "patterns", "format", "description"]
    settings += "port_types", "port_layout"
    table = _known(table, settings, "setting")
    table.pop("format", None)
    description = str(table.pop("description", ""))
    patterns = tuple(map(str, _list(table.pop("patterns", []))))
    for text in patterns:
        parse_pattern(text)
    opset = _opset(table.pop("opset"), "opset") if "opset" in table else None
    ports = _types(table.pop("port_types"), "port_types") if "port_types" in table else None
    (layout,) = _known({str(table.pop("port_layout", "NCHW")): None}, ("NCHW", "NHWC"), "layout")
    listed, tables = table.pop("ops", []), table.pop("op", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise OnnxifiError("write the limits of one op in a table, such as [op.Conv]")
    if isinstance(listed, dict):
        raise OnnxifiError('ops is a list, such as ["Conv"]; limits go in tables such as [op.Conv]')
    default = _rule(Rule(), table)
    ops = dict.fromkeys((op for item in _list(listed) for op in _names(str(item))), default)
    for written, limits in tables.items():
        op = _op(written)
        try:
            ops[op] = _checked(op, _rule(ops.get(op, default), _known(limits, _LIMITS, "limit")))
        except OnnxifiError as error:
            raise OnnxifiError(f"[op.{written}]: {error}") from None
    return Rules(
        default, ops, opset, patterns, description, ports, "NHWC" if layout == "NHWC" else "NCHW"
    )


def _known(table: Mapping[str, Any], keys: Collection[str], kind: str) -> dict[str, Any]:
    """The table with its keys spelt as in `keys`, from any letter case."""
    spellings = {key.lower(): key for key in keys}
    for key in table:
        if key.lower().replace("-", "_") not in spellings:
            hint = suggest(key, keys) or f" Choose from: {', '.join(sorted(keys)) or 'none'}."
            raise OnnxifiError(f"there is no {kind} {key!r}.{hint}")
    return {spellings[key.lower().replace("-", "_")]: value for key, value in table.items()}


def _rule(base: Rule, limits: Mapping[str, Any]) -> Rule:
    parsed = {key: _LIMITS[key](value, key) for key, value in limits.items()}
    if "attributes" in parsed:
        parsed["attributes"] = {**base.attributes, **parsed["attributes"]}
    return replace(base, **parsed)


def _checked(op: str, rule: Rule) -> Rule:
    """Refuse names that the op does not have, since such a limit would silently never apply."""
    schemas = _schemas().get(op)
    if not schemas:
        return rule
    inputs = {formal.name for schema in schemas for formal in schema.inputs}
    named = _known({name: None for name in rule.constant if isinstance(name, str)}, inputs, "input")
    known = sorted({name for schema in schemas for name in schema.attributes})
    constant: list[int | str] = [
        *named,
        *(index for index in rule.constant if isinstance(index, int)),
    ]
    return replace(
        rule,
        constant=tuple(constant),
        attributes=_known(rule.attributes, known, "attribute"),
        input=_known(rule.input, inputs, "input"),
        either=tuple(_checked(op, choice) for choice in rule.either),
        but_not=tuple(_checked(op, case) for case in rule.but_not),
    )


@cache
def _schemas() -> dict[str, list[onnx.defs.OpSchema]]:
    found: dict[str, list[onnx.defs.OpSchema]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found.setdefault(f"{schema.domain}::{schema.name}".removeprefix("::"), []).append(schema)
    return found


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _whole(value: Any, key: str) -> int:
    if type(value) is not int or value < 0:
        raise OnnxifiError(f"{key} must be a whole number, not {value!r}")
    return value


def _flag(value: Any, key: str) -> bool:
    if not isinstance(value, bool):
        raise OnnxifiError(f"{key} must be true or false, not {value!r}")
    return value


def _opset(value: Any, key: str) -> tuple[int, int]:
    ends = [_whole(end, key) for end in _list(value)]
    if len(ends) not in (1, 2) or not 0 < ends[0] <= ends[-1]:
        raise OnnxifiError(f"{key} must be one version or [lowest, highest], not {value!r}")
    return ends[0], ends[-1]


def _types(value: Any, key: str) -> frozenset[ir.DataType]:
    real = [dtype for dtype in ir.DataType if dtype]
    names = {n: d for d in real for n in (type_name(d), d.name.lower(), d.short_name())}
    written = {str(name).strip(): None for name in _list(value)}
    return frozenset(names[name] for name in _known(written, names, "type"))


def _attributes(value: Any, key: str) -> dict[str, Any]:
    for name, allowed in _table(value, key, "{ group = 1 }").items():
        if isinstance(allowed, dict):
            value[name] = _known(allowed, ("min", "max"), "bound")
            if not all(isinstance(end, int | float) for end in allowed.values()):
                raise OnnxifiError(f"the bounds of {name} must be numbers")
    return dict(value)


def _operands(value: Any, key: str) -> list[int | str]:
    return [item if isinstance(item, str) else _whole(item, key) for item in _list(value)]


def _table(value: Any, key: str, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OnnxifiError(f"{key} must be a table, such as {example}")
    return value


def _inputs(value: Any, key: str) -> dict[str, Operand]:
    operands = {}
    for name, written in _table(value, key, "{ X = { rank = 4 } }").items():
        limits = _table(written, f"{key}.{name}", "{ rank = 4 }")
        limits = _known(limits, ("rank", "types", "min", "max"), "limit")
        operands[name] = Operand(
            [_whole(rank, "rank") for rank in _list(limits.pop("rank", []))],
            _types(limits.pop("types", []), "types"),
            _attributes({name: limits}, key)[name],
        )
    return operands


def _either(value: Any, key: str) -> list[Rule]:
    tables = (_table(item, f"each item of {key}", '{ constant = ["B"] }') for item in _list(value))
    return [_rule(Rule(), _known(table, _LIMITS, "limit")) for table in tables]


_LIMITS: dict[str, Callable[[Any, str], Any]] = {
    "static_shapes": _flag,
    "quantized": _flag,
    "types": _types,
    "max_rank": _whole,
    "max_dim": _whole,
    "min_dim": _whole,
    "but_not": _either,
    "attributes": _attributes,
    "constant": _operands,
    "input": _inputs,
    "either": _either,
}
