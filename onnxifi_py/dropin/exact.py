"""Exact int8 products for `InferenceSession`, on a processor where onnxruntime's would saturate."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

from onnxifi_backends.onnxruntime.stock import EXACT_PRODUCTS, config_entry, new_options, saturates
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning

_ASSIGNMENTS = "session.record_ep_graph_assignment_info"
_HAVE_PRODUCTS = ("Integer", "QLinear", "Quantize", "quantize", "QAttention", "QGemm")


def prepared(options: Any) -> Any:
    """The user's options, or new ones, with onnxruntime's own remedy. None if none is called for."""
    if not saturates() or (options and config_entry(options, EXACT_PRODUCTS) == "0"):
        return None
    if not options:
        options = new_options()
        options.log_severity_level = -1  # the default
    for key in (EXACT_PRODUCTS, _ASSIGNMENTS):
        if config_entry(options, key) is None:
            options.add_session_config_entry(key, "1")
    return options


def repaired(session: Any, source: str | bytes) -> bytes | None:
    """The model with unsigned operands, if it has signed ones that the remedy leaves out."""
    shares = session.get_provider_graph_assignment_info()
    ops = {node.op_type for share in shares for node in share.get_nodes()}
    if not any(word in op for op in ops for word in _HAVE_PRODUCTS):
        return None
    from onnxifi_backends.onnxruntime.saturation import can_saturate, make_unsigned
    from onnxifi_py.model.read import read
    from onnxifi_py.model.weights import attach
    from onnxifi_py.regions.engines import subgraph_of

    try:
        model = read(source).model
    except OnnxifiError:  # such as an .ort file, which was optimised when it was written
        return None
    whole = subgraph_of(model, model.graph.live, outputs=model.graph.outputs)
    if not can_saturate(whole):
        return None
    _say_what_it_costs()
    proto = attach(model.proto, {})
    make_unsigned(proto.graph, whole)
    return None if proto == model.proto else attach(proto, model.weights).SerializeToString()


@cache
def _say_what_it_costs() -> None:
    warnings.warn(
        "On this processor onnxruntime's int8 products saturate, so exact ones are used. They take "
        f"up to 1.4 times as long. To have the quicker ones, set {EXACT_PRODUCTS} to 0 in sess_options.",
        OnnxifiWarning,
        stacklevel=4,
    )
