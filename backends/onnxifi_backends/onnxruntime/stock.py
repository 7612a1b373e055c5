"""onnxruntime's own session class, even where a program has put another in its place."""

from __future__ import annotations

from typing import Any

import onnx
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from onnxifi_py import keep_after_fork

FATAL = 4  # the log level; every error also comes as an exception
CPU = ["CPUExecutionProvider"]


def new_options(threads: int = 0, *, optimise: bool = True) -> Any:
    """SessionOptions that log nothing."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = FATAL, threads
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # which trusts that sizes of one name are equal
    return options


def new_session(model: onnx.ModelProto, options: Any, providers: Any = CPU, **more: Any) -> Any:
    """A session that raises where onnxruntime would change providers in silence."""
    data = model.SerializeToString()
    return keep_after_fork(
        InferenceSession(data, options, providers, enable_fallback=False, **more)
    )
