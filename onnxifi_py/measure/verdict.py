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
from onnxifi_py.runtime.checks.difference import Difference, worst


@dataclass(frozen=True)
class RegionCheck:
    """How one region did by itself."""

    region: int
    backend: str
    tolerance: float
    difference: Difference | None  # None if the inputs never reached it
    rounding: Difference | None = None  # how far that moves the fallback, if it is the explanation
    is_idle: bool = False  # whether the backend declined every run

    @property
    def error(self) -> float | None:
        """Its relative error."""
        return self.difference.error if self.difference else None

    @property
    def problem(self) -> str | None:
        """Why it has no figure."""
        return self.difference.problem if self.difference else None

    @property
    def ok(self) -> bool:
        """Whether it is within its tolerance."""
        return self.difference is None or self.difference.is_within(self.tolerance)


@dataclass(frozen=True)
class Fault:
    """A smallest set of nodes that the backend gets wrong."""

    region: int
    nodes: list[str]
    ops: list[str]
    blamed: int  # which of the nodes to keep from the backend
    difference: Difference
    subgraph: Subgraph = field(repr=False)
    inputs: Mapping[str, Any] = field(repr=False)
    expected: Mapping[str, Any] = field(repr=False)

    @property
    def error(self) -> float:
        """Its relative error."""
        return self.difference.error

    @property
    def problem(self) -> str | None:
        """Why it has no figure."""
        return self.difference.problem

    @property
    def flag(self) -> str:
        """The option that avoids it."""
        return f"--pin {shlex.quote(f'{self.nodes[self.blamed]}=fallback')}"


@dataclass(frozen=True)
class Verdict:
    """What `verify` returns."""

    tolerance: float
    regions: list[RegionCheck]
    faults: list[Fault]
    differences: dict[str, Difference]  # of each output, with the whole model running as it is cut
    note: str | None = None  # on the whole model
    unchecked: list[str] | None = None  # for a split folder, offloaded pieces without a capture
    files: Sequence[Path] = field(
        default=(), repr=False
    )  # the model's, which are never overwritten

    @property
    def outputs(self) -> dict[str, float]:
        """The relative error of each."""
        return {name: each.error for name, each in self.differences.items()}

    @property
    def largest(self) -> Difference:
        """The largest figures of any region or output."""
        regions = filter(None, (check.difference for check in self.regions))
        return worst([*regions, *self.differences.values()])

    @property
    def error(self) -> float:
        """The largest relative error. Codes are apart, in `largest`."""
        return self.largest.error

    @property
    def ok(self) -> bool:
        """Whether all is within the tolerance."""
        outputs = (each.is_within(self.tolerance) for each in self.differences.values())
        return all(outputs) and all(check.ok for check in self.regions)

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

        def some(thing: object, keys: str) -> dict[str, Any]:
            values = ((key, getattr(thing, key)) for key in keys.split())
            return {k: asdict(v) if isinstance(v, Difference) else v for k, v in values}

        checks = "region backend error problem tolerance difference rounding"
        faults = "region nodes ops error problem flag difference"
        return some(self, "ok error tolerance culprits outputs note unchecked") | {
            "differences": {name: asdict(each) for name, each in self.differences.items()},
            "regions": [some(check, checks) for check in self.regions],
            "faults": [some(fault, faults) for fault in self.faults],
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
