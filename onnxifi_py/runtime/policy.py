"""What a session's regions have in common at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.runtime.background import Background
from onnxifi_py.runtime.checks.probation import Check, are_uniform
from onnxifi_py.runtime.checks.tolerance import usual_tolerance
from onnxifi_py.runtime.checks.trial import Judge
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.flights import Flights
from onnxifi_py.runtime.notices import Notices
from onnxifi_py.runtime.specializations import Budget, repeats_warm_up


@dataclass(frozen=True)
class Policy:
    """How one session treats its regions."""

    check: Check
    tolerance: float | None  # the user's
    tuned_for: float | None
    least_usual: float  # the tolerance that suits the model's own types
    notices: Notices
    bound: Flights | None = None  # on the runs under way, if every run must keep it
    background: Background = field(default_factory=Background)
    budget: Budget = field(default_factory=Budget)
    # The model's inputs, for each thread that is running it.
    running: dict[int, Sequence[Any]] = field(default_factory=dict)

    def is_warm_up(self) -> bool:
        """Whether this thread's run is one. A run beside the requests stands for the one it repeats."""
        return repeats_warm_up.get() or are_uniform(self.running.get(get_ident(), ()))

    def judge(self, context: Context, backend: Handle) -> Judge:
        """Rounding is no excuse under a tolerance that the user has made tighter than usual."""
        usual = self.tuned_for
        if usual is None:
            usual = max(self.least_usual, usual_tolerance(backend, context.model))
        tolerance = usual if self.tolerance is None else self.tolerance
        return Judge(context, backend, tolerance, allows_rounding=tolerance >= usual)
