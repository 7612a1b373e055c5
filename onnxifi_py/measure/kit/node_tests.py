"""ONNX's own tests of single nodes, as cases."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxifi_py.measure.kit.cases import TOLERANCE, Case, copied, is_valid, on_the_fallback
from onnxifi_py.model.ops import op_name
from onnxifi_py.runtime.checks.difference import error


def node_tests(ops: Collection[str], highest: int) -> Iterator[Case]:
    """Each test of one of these ops, as written and with its later operands as weights.

    ONNX writes them at its newest opset. Those that hold at the `highest` one are moved there.
    """
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        assert test.model is not None and test.data_sets is not None
        graph = test.model.graph
        if len(graph.node) != 1 or op_name(graph.node[0]) not in ops or "_expanded" in test.name:
            continue
        feed, expected = (
            {port.name: _plain(value) for port, value in zip(ports, values, strict=False)}
            for ports, values in zip((graph.input, graph.output), test.data_sets[0], strict=True)
        )
        name = test.name.removeprefix("test_")
        case = Case(name, op_name(graph.node[0]), test.model, [feed], [expected])
        yield (case := _at_opset(case, highest))
        if len(feed) > 1 and all(isinstance(value, np.ndarray) for value in feed.values()):
            model, (first, *others) = copied(case.model), feed
            model.graph.initializer.extend(numpy_helper.from_array(feed[n], n) for n in others)
            del model.graph.input[1:]
            yield replace(
                case, name=f"{name}_with_weights", model=model, feeds=[{first: feed[first]}]
            )


def _at_opset(case: Case, highest: int) -> Case:
    if all(opset.domain or opset.version <= highest for opset in case.model.opset_import):
        return case
    model = copied(case.model)
    for opset in model.opset_import:
        opset.version = opset.version if opset.domain else highest
    model.ir_version = max(4, helper.find_min_ir_version_for(model.opset_import, True))
    found = on_the_fallback(model, case.feeds) if is_valid(model) else None
    holds = found and all(error(found[0][n], v) <= TOLERANCE for n, v in case.expected[0].items())
    return replace(case, model=model) if holds else case


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value
