"""The ranges of a model's floats, from onnxruntime's quantiser."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def ranges(
    path: Path, batches: Iterable[Sequence[Mapping[str, Any]]]
) -> list[dict[str, tuple[float, float]]]:
    """Each one's least and largest value so far, after each batch. Files are written beside the model."""
    from onnxruntime import quantization  # which takes half a second

    calibrator = quantization.create_calibrator(
        path,
        augmented_model_path=path.with_name("watched.onnx"),
        use_external_data_format=any(path.parent.glob("*.data")),
    )
    found = []
    for samples in batches:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of NaN
            calibrator.collect_data(SimpleNamespace(get_next=partial(next, iter(samples), None)))
        spans = ((name, data.range_value) for name, data in calibrator.compute_data().items())
        found.append({name: (low.item(), high.item()) for name, (low, high) in spans})
    return found
