"""What `verify` found."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.arrays import write_arrays
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.weights import Weight
from onnxifi_py.model.write import write_model


@dataclass(frozen=True)
class RegionCheck:
    """How one region did by itself."""

    region: int
    backend: str
    error: float | None  # None if the inputs never reached it
    problem: str | None  # why it gave no result


@dataclass(frozen=True)
class Fault:
    """A smallest set of nodes that the backend gets wrong."""

    region: int
    nodes: list[str]
    ops: list[str]
    error: float
    problem: str | None
    subgraph: Subgraph = field(repr=False)
    inputs: Mapping[str, Any] = field(repr=False)
    expected: Mapping[str, Any] = field(repr=False)

    @property
    def flag(self) -> str:
        """The option that keeps its last node on the fallback."""
        return f"--pin {shlex.quote(f'{self.nodes[-1]}=fallback')}"


@dataclass(frozen=True)
class Verdict:
    """What `verify` returns."""

    tolerance: float
    regions: list[RegionCheck]
    faults: list[Fault]
    outputs: dict[str, float]  # the error of each, with the whole model running as it is cut
    note: str | None = None  # on the whole model
    unchecked: list[str] | None = None  # for a split folder, offloaded pieces without a capture
    files: Sequence[Path] = field(
        default=(), repr=False
    )  # the model's, which are never overwritten

    @property
    def error(self) -> float:
        """The largest of all, which is the tolerance that would pass."""
        return max(
            [*(check.error or 0 for check in self.regions), *self.outputs.values()], default=0
        )

    @property
    def ok(self) -> bool:
        """Whether every error is within the tolerance."""
        return self.error <= self.tolerance

    @property
    def culprits(self) -> list[str]:
        """The names of the nodes at fault."""
        return [name for fault in self.faults for name in fault.nodes]

    def save_repro(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write a model for each fault, with its inputs and the right outputs. Returns the models."""
        paths = [Path(folder, f"fault_{number}.onnx") for number in range(len(self.faults))]
        for fault, path in zip(self.faults, paths, strict=True):
            part = fault.subgraph
            write_repro(path, part.skeleton, part.weights, fault.inputs, fault.expected, self.files)
        return paths

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = ("region", "nodes", "ops", "error", "problem", "flag")
        return {
            **{
                key: getattr(self, key)
                for key in ("ok", "error", "tolerance", "culprits", "outputs", "note", "unchecked")
            },
            "regions": [asdict(check) for check in self.regions],
            "faults": [{key: getattr(fault, key) for key in fields} for fault in self.faults],
        }


def write_repro(
    path: Path,
    model: onnx.ModelProto,
    weights: Mapping[str, Weight],
    inputs: Mapping[str, Any],
    expected: Mapping[str, Any],
    protected: Sequence[Path],
) -> None:
    """Write a model, and beside it those of its inputs and right outputs that are tensors."""
    try:
        path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise OnnxifiError(f"{path.parent} cannot be written: {error.strerror}.") from None
    write_model(model, weights, path, protected)
    for kind, values in (("inputs", inputs), ("expected", expected)):
        tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        write_arrays(path.with_suffix(f".{kind}.npz"), tensors, protected)
