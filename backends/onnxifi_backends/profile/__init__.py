"""Hardware that is not on the desk, described by a file. Its regions run on onnxruntime."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxifi_backends.profile.parse import read_profile
from onnxifi_backends.profile.rule import type_name
from onnxifi_py import Simulator, op_name


class Profile(Simulator):
    """Takes what its file allows."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = f"profile:{Path(path).stem}"
        self._rules = read_profile(Path(path))
        self.opset, self.port_layout = self._rules.opset, self._rules.port_layout
        if not any(
            rule.limits_anything for rule in (self._rules.default, *self._rules.ops.values())
        ):
            # A plain list of ops need not be shown any node.
            self.why_unsupported = super().why_unsupported  # type: ignore[method-assign]

    def supported_ops(self) -> Collection[str]:
        return self._rules.ops.keys()

    def patterns(self) -> Collection[str]:
        return self._rules.patterns

    def describe(self) -> Mapping[str, str]:
        return {"description": self._rules.description} if self._rules.description else {}

    def why_unsupported(self, node: ir.Node) -> str | None:
        return self._rules.ops.get(op_name(node), self._rules.default).why_not(node)

    def why_not_at_cut(self, value: ir.Value) -> str | None:
        """The fallback takes any value, so only the profile's own limit counts."""
        if self._rules.port_types is None or value.dtype in self._rules.port_types:
            return None
        if not value.dtype:
            return "a value of unknown type"
        taken = " or ".join(sorted(map(type_name, self._rules.port_types)))
        return f"a tensor of {type_name(value.dtype)} (only {taken} is taken)"


class Nnapi(Profile):
    """Android's Neural Networks API."""

    def __init__(self) -> None:
        super().__init__(Path(__file__).with_name("nnapi.toml"))


class CoreMl(Profile):
    """Apple's Core ML, as an ML Program."""

    def __init__(self) -> None:
        super().__init__(Path(__file__).with_name("coreml.toml"))
