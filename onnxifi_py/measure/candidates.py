"""The backends that `tune` tries, each probed in a worker before it may enter this process."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.isolated import WorkerHandle
from onnxifi_py.errors import OnnxifiError, OnnxifiWarning
from onnxifi_py.partition.planner import Job
from onnxifi_py.partition.result import partition
from onnxifi_py.progress import announce
from onnxifi_py.regions.engines import subgraph_of
from onnxifi_py.runtime.feeds import Feed
from onnxifi_py.runtime.session import Session


def offered(found: Sequence[Handle], *, lower: bool) -> list[Handle]:
    """Those of full precision first, and the others only if `lower`."""
    full = [backend for backend in found if not backend.is_reduced_precision]
    if not (found if lower else full):
        raise OnnxifiError(
            "There is no backend to tune for. One of lower precision needs real inputs and a tolerance."
        )
    return [*full, *(backend for backend in found if lower and backend not in full)]


def promising(job: Job) -> Job:
    """Without the backends that see no gain in its model."""
    whole = subgraph_of(job.model, job.model.graph.live, outputs=job.model.graph.outputs)
    return replace(job, backends=[each for each in job.backends if each.may_speed_up(whole)])


def probe(
    job: Job, backend: WorkerHandle, sample: Feed, seconds: float, **fallback: Any
) -> Handle | None:
    """The backend as it would be deployed, unless it dies on the model or takes longer than this."""
    announce(f"Probing {backend.label}")
    worker = backend.worker
    worker.deadline, worker.gives_up = time.monotonic() + seconds, True
    # Any other failure comes again when it is measured, and is reported then.
    with (
        contextlib.suppress(OnnxifiError),
        warnings.catch_warnings(action="ignore", category=OnnxifiWarning),
    ):
        part = partition(replace(job.only([backend]), strict=False))
        with Session(part, strict=True, cache=False, check="never", **fallback) as session:
            session.run(None, sample)
    backend.close()
    death, worker.deadline, worker.gives_up = worker.death, math.inf, False
    if death:
        problem = f"Backend {backend.label!r} is not tried: {death}"
        warnings.warn(f"{problem.rstrip('.')}.", OnnxifiWarning, stacklevel=5)
        return None
    return backend if backend.wants_worker else backend.make()
