"""Find out whether a SessionOptions replaces any of a model's weights. It has no call that tells."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from onnxifi_py.dropin.plain import Stock

_INPUT = "the probe's input"


def _marks(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32) + np.float32(0.3183)


def probe_for(names: Collection[str]) -> bytes:
    """A model that lists its initializers, which have these names and known values."""
    from onnx import TensorProto, helper, numpy_helper

    marks = zip(_marks(len(names) + 1)[1:, None], names, strict=True)
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, None)] for n in (_INPUT, "listed\1")
    )
    node = helper.make_node("Concat", [_INPUT, *names], ["listed\1"], axis=0)
    graph = helper.make_graph(
        [node], "probe", next(ends), next(ends), [numpy_helper.from_array(*m) for m in marks]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return model.SerializeToString()


def replaces_weights(options: Any, probe: bytes) -> bool:
    """A replacement of another type or shape makes the probe fail, which tells as much."""
    level, options.log_severity_level = options.log_severity_level, 4
    try:
        session = Stock(probe, options, ["CPUExecutionProvider"], enable_fallback=False)
        (listed,) = session.run(None, {_INPUT: _marks(1)})
    except Exception:
        return True
    finally:
        options.log_severity_level = level
    return not np.array_equal(listed, _marks(len(listed)))
