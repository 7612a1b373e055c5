"""What the planner hands to the executor, to `split` and to `verify`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxifi_py.backend.handle import Handle
from onnxifi_py.gc_pause import gc_paused
from onnxifi_py.model.index import Model
from onnxifi_py.model.read import TOLERANCE, Source, read
from onnxifi_py.model.weights import attach
from onnxifi_py.model.write import write_model
from onnxifi_py.progress import announce
from onnxifi_py.regions.offload import unwrap, wrap
from onnxifi_py.regions.region import Region
from onnxifi_py.rewrite.trt import lower_trt


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedModel:
    """A model and its regions, which may be none. It never changes, and it pickles."""

    source: Model
    regions: list[Region]
    backends: Sequence[Handle] = ()  # that it was cut for. A file only names them
    tolerance: float | None = None  # that it was tuned for
    strict: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with one offload node for each region, and all its weights inside."""
        return attach(self._skeleton(), self.source.weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, atomically. Its own input files are never overwritten."""
        announce("Saving")
        write_model(self._skeleton(), self.source.weights, Path(path), self.source.files)

    @gc_paused()
    def _skeleton(self) -> onnx.ModelProto:
        skeleton = wrap(self.source, self.regions)
        if self.tolerance is not None:
            skeleton.metadata_props.add(key=TOLERANCE, value=repr(float(self.tolerance)))
        return skeleton


def load(
    model: PartitionedModel | Model | Source, *, has_custom_ops: bool = False
) -> PartitionedModel:
    """Any model as a PartitionedModel. One without offload nodes has no regions."""
    if isinstance(model, PartitionedModel):
        return model
    if isinstance(model, Model):
        return PartitionedModel(model, [])
    source, offloaded, tolerance = read(model)
    if not offloaded:
        source = lower_trt(source, allow_unknown=has_custom_ops)
    return PartitionedModel(source, unwrap(source, offloaded), tolerance=tolerance)
