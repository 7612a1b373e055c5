"""onnxruntime's own session class, even where a program has put another in its place."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from onnxifi_py import keep_after_fork

if TYPE_CHECKING:
    import onnx

# onnxruntime's remedy for `saturates`. It covers only constant weights, and only with its optimiser on.
EXACT_PRODUCTS = "session.x64quantprecision"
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


def config_entry(options: Any, key: str) -> str | None:
    """An entry of a SessionOptions, if it is set."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def new_session(
    model: onnx.ModelProto | bytes, options: Any, providers: Any = CPU, **more: Any
) -> Any:
    """A session that raises where onnxruntime would change providers in silence."""
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return keep_after_fork(
        InferenceSession(data, options, providers, enable_fallback=False, **more)
    )


@cache
def saturates() -> bool:
    """Whether uint8 x int8 products saturate on this processor, by one trial."""
    # y = MatMulInteger(uint8[2, 2] a, int8[2, 2] b), as bytes, since importing onnx takes long.
    model = bytes.fromhex(
        "08083a5e0a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201675a130a0161120e0a"
        "0c080212080a0208020a0208025a130a0162120e0a0c080312080a0208020a02080262130a0179120e0a0c"
        "080612080a0208020a02080242040a00100d"
    )
    feed = {"a": np.full((2, 2), 255, np.uint8), "b": np.full((2, 2), 127, np.int8)}
    return bool(new_session(model, new_options(1)).run(None, feed)[0][0, 0] != 2 * 255 * 127)
