"""What a backend is tried on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.model.types import numpy_type, type_text
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session

Results = dict[str, Any]
TOLERANCE = 1e-3  # as in ONNX's own runner


@dataclass(frozen=True)
class Case:
    """A small model, with feeds and the right results for each."""

    name: str
    op: str  # or a pattern
    model: onnx.ModelProto
    feeds: Sequence[Feed]
    expected: Sequence[Results]
    exact: bool = False  # whether only the last bits may differ, whatever the tolerance
    threads: bool = False

    @property
    def dtype(self) -> str:
        """Of its first input, or else of its first output."""
        type_ = (*self.model.graph.input, *self.model.graph.output)[0].type
        dtype = numpy_type(type_)
        return dtype.name.replace("object", "string") if dtype else type_text(type_)

    @property
    def opset(self) -> int:
        return max(opset.version for opset in self.model.opset_import)


def on_the_fallback(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[Results] | None:
    """None if it cannot run there."""
    try:
        session = Session(model, cache=False)
        names = [value.name for value in model.graph.output]
        return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    except OnnxifiError:
        return None


def altered(feed: Feed) -> Feed:
    """Other values for its first float tensor, such as any op takes that took the first."""
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and "float" in value.dtype.name and value.size > 1:
            whole = np.array_equal(value, value.astype(np.float64).round()) and np.ptp(
                value.astype(np.float64)
            )
            return {
                **feed,
                name: np.flip(value).copy()
                if whole
                else (np.flip(value) * 0.75).astype(value.dtype),
            }
    return feed


def is_valid(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def copied(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())
