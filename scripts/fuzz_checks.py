"""How many of a raw engine's wrong results a checked session stops.

python scripts/fuzz_checks.py [GRAPHS] [SEED]

The backend is OpenVINO with none of our rules, repairs or run-time checks, in a worker. It gets the
fuzzer's graphs, and those of their good requests that are finite and not empty.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from onnxifi_backends.openvino import rules
from onnxifi_backends.openvino.engine import core
from onnxifi_py import Backend, Compiled, OnnxifiError, Session, Subgraph, transform
from onnxifi_py.backend.handle import Handle
from onnxifi_py.measure.kit.fuzz.graphs import build, draw
from onnxifi_py.measure.kit.fuzz.oracle import Oracle
from onnxifi_py.measure.kit.worker import attempted, start


class Raw(Backend):
    def supported_ops(self) -> Collection[str]:
        return rules.OPS

    def compile(self, subgraph: Subgraph) -> Compiled:
        model = core().read_model(subgraph.model.SerializeToString())
        compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda *inputs: compiled(list(inputs)).to_tuple()


def one_graph(backend: Handle, seed: int) -> Counter[str]:
    """The same requests go to a session that checks, and to one that does not."""
    with np.errstate(all="ignore"):
        fuzzed = build(draw(seed, rules.OPS))
        oracle = Oracle(fuzzed, 1e-3)
    turns = [
        turn
        for turn, feed in enumerate(fuzzed.requests)
        if oracle.expected[turn] is not None
        and all(v.size and np.isfinite(v).all() for v in (*feed.values(), *oracle.expected[turn]))
    ]
    part, wrong = transform(fuzzed.model, backend), dict[Any, set[int]]()
    moved = {}
    for check in ("never", "first"):
        session, wrong[check] = Session(part, check=check, cache=False), set()
        for turn in turns:
            with contextlib.suppress(OnnxifiError), np.errstate(all="ignore"):
                if oracle.problem(turn, session.run(None, fuzzed.requests[turn])):
                    wrong[check].add(turn)
            session.settle()
        moved[check] = len(session.stats()["moved"])
    return Counter(
        {
            "graphs": 1,
            "requests": len(turns),
            "wrong results without the check": len(wrong["never"]),
            "wrong results with it": len(wrong["first"]),
            "graphs wrong without it": bool(wrong["never"]),
            "graphs wrong with it": bool(wrong["first"]),
            "of those, in one of the first two requests": bool(wrong["first"] & {*turns[:2]}),
            "graphs that were right, and lost a node to it": moved["first"] > moved["never"]
            and not wrong["never"],
        }
    )


if __name__ == "__main__":
    import fuzz_checks  # so that the worker finds these by name

    warnings.simplefilter("ignore")
    graphs = int(sys.argv[1]) if sys.argv[1:] else 1000
    first = int(sys.argv[2]) if sys.argv[2:] else 0
    total = Counter[str]()
    with contextlib.closing(start(fuzz_checks.Raw(), 60)) as worker:
        for seed in range(first, first + graphs):
            try:
                found = attempted(worker, fuzz_checks.one_graph, seed)
            except (RuntimeError, OnnxifiError):  # the oracle cannot run it
                continue
            total += found if isinstance(found, Counter) else Counter(["graphs that killed it"])
    print(*(f"{number:7,} {what}" for what, number in total.items()), sep="\n")
