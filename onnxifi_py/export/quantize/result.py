"""What `quantize` returns."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxifi_py.model.index import Model
from onnxifi_py.model.weights import attach
from onnxifi_py.model.write import write_model
from onnxifi_py.partition.planner import Applied
from onnxifi_py.partition.result import Placed


@dataclass(frozen=True)
class Placement:
    """How a model of integers fits the backend that it was made for."""

    backend: str
    regions: int
    share: float  # of the FLOPs that is offloaded
    rewrites: list[Applied]
    left: list[Placed]  # on the host
    raised: list[str]  # the nodes that got 16 bits in place of 8
    in_float: list[str]  # those that the tolerance, or their scales, kept from being quantised
    held_out: int  # the samples that the errors were measured on, without being calibrated on
    tolerance: float | None


@dataclass(frozen=True)
class Quantized:
    """A quantised model, with its size and error."""

    source: Model
    dtype: str
    weights: int  # how many tensors were quantised
    activations: int
    bytes_before: int  # of all the model's weights
    bytes_after: int
    errors: dict[str, float]  # for each output, the largest against the float model on any sample
    placement: Placement | None = None

    @property
    def ok(self) -> bool:
        """Whether it is within the tolerance, if one was given."""
        tolerance = self.placement.tolerance if self.placement else None
        return tolerance is None or max(self.errors.values()) <= tolerance

    @property
    def model(self) -> onnx.ModelProto:
        """With all its weights inside."""
        return attach(self.source.proto, self.source.weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, atomically."""
        write_model(self.source.proto, self.source.weights, Path(path), self.source.files)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        own = {
            key: value for key, value in vars(self).items() if key not in ("source", "placement")
        }
        return own | (asdict(self.placement) | {"ok": self.ok} if self.placement else {})


def weight_bytes(model: Model) -> int:
    """The size of all that it stores."""
    tensors = (model.small_constant(name) for name in model.constants)
    small = sum(onnx.numpy_helper.to_array(t).nbytes for t in tensors if t is not None)
    return small + sum(weight.nbytes for weight in model.weights.values())
