"""What trials have found for one model on this machine. It holds sizes and times, and no request."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime
import xxhash

from onnxifi_py import __version__
from onnxifi_py.dropin.plain import are_intact
from onnxifi_py.dropin.traffic import Workload
from onnxifi_py.runtime.store import Entry

if TYPE_CHECKING:
    from onnxifi_py.dropin.switch import Switch

Verdict = dict[str, Any]
NOISY = "the timings were too noisy to trust"
_MOST = 4  # verdicts, each for another workload
_CHUNK = 1 << 18


class Verdicts:
    """Their file is named for all that they depend on, apart from the workload."""

    def __init__(self, folder: Path, switch: Switch, options: Any) -> None:
        source = switch.plain.source
        settings = options.intra_op_num_threads, int(options.graph_optimization_level)
        key = xxhash.xxh3_128(repr((_machine(), settings)).encode() + switch.wishes.pickled)
        if isinstance(source, bytes):
            key.update(source)
        else:
            with open(source, "rb") as file:
                while chunk := file.read(_CHUNK):
                    key.update(chunk)
        self._entry = Entry(folder / f"{key.hexdigest()}{switch.suffix}")
        self._beside = os.path.dirname(source) if isinstance(source, str) else None

    def _all(self) -> list[Verdict]:
        """The latest first. The same graph may lie elsewhere, beside other weights."""
        return [
            verdict
            for verdict in self._entry.read().get("verdicts", ())
            if not verdict.get("files")
            or (verdict["beside"] == self._beside and are_intact(verdict["files"]))
        ]

    def find(self, workload: Workload, *, promising_too: bool) -> Verdict | None:
        """The latest for a like workload."""
        like = (each for each in self._all() if workload.is_like(Workload(*each["workload"])))
        return next(
            (each for each in like if promising_too or each["outcome"] != "promising"), None
        )

    def latest_win(self, workload: Workload) -> Verdict | None:
        """After a request or two, only their size is known."""
        like = (each for each in self._all() if workload.has_sizes_of(Workload(*each["workload"])))
        verdict = next(like, None)
        return verdict if verdict and verdict["outcome"] == "won" else None

    def add(self, verdict: Verdict) -> None:
        """In place of any for a like workload."""
        if verdict["outcome"] != "none":
            workload = Workload(*verdict["workload"])
            others = [v for v in self._all() if not workload.is_like(Workload(*v["workload"]))]
            self._entry.write(verdicts=[verdict | {"beside": self._beside}, *others][:_MOST])


def _machine() -> object:
    processor, openvino = platform.machine(), None
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        processor += repr([line for line in lines if line.startswith(("model", "flags", "Feat"))])
    with contextlib.suppress(metadata.PackageNotFoundError):
        openvino = metadata.version("openvino")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return processor, cores, __version__, onnxruntime.__version__, openvino
