"""A region at run time: on its backend for as long as that behaves, and then on the fallback."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.outputs import mismatch
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import DeclinedError, InputError, OnnxifiError, WorkerError, complain, gist
from onnxifi_py.model.contexts import CONTEXT
from onnxifi_py.model.sizes import shape_text
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.model.types import dims
from onnxifi_py.regions.region import Region, Signature
from onnxifi_py.runtime.checks.difference import failure
from onnxifi_py.runtime.checks.probation import (
    Checker,
    MismatchError,
    Probation,
    find_culprits,
)
from onnxifi_py.runtime.checks.trial import Trial, standby
from onnxifi_py.runtime.compiling import Context
from onnxifi_py.runtime.fallback import FallbackPiece, loosen
from onnxifi_py.runtime.history import ShapeHistory, signature_of
from onnxifi_py.runtime.notices import Notice, Notices, listing
from onnxifi_py.runtime.policy import Policy
from onnxifi_py.runtime.specializations import FixedShapes, ShapeSpecializations
from onnxifi_py.runtime.store import Entry

Forms = Probation | ShapeSpecializations | FixedShapes
_MOST_DEATHS = 3  # of its worker that no node can be blamed for, after which a region moves
_RECENT = 1000  # runs, within which they must come


class OffloadedPiece:
    """`runs` are those that the backend computed, and `fallback_runs` the others that were answered."""

    def __init__(
        self, context: Context, policy: Policy, region: Region, backend: Handle, subgraph: Subgraph
    ) -> None:
        self.region = region
        self.subgraph = subgraph
        self.backend = backend
        self.offloaded = True
        self.is_only_inexact = False  # whether it has moved for small errors that add up
        self.runs = self.fallback_runs = 0
        self._deaths: list[int] = []  # after how many runs each came
        self.reason: str | None = None  # for the latest run on the fallback
        self.specializations: ShapeSpecializations | None = None
        self._context, self._policy, self._strict = context, policy, policy.notices.strict
        self._fallback = standby(context, subgraph)
        # The fallback is the backend of the one, and cannot run the other.
        mode = "never" if region.simulated or CONTEXT in subgraph.ops else policy.check
        judge = policy.judge(context, backend)
        self._checker = Checker(
            judge, region, self._fallback, mode, policy.notices, policy.is_warm_up
        )
        self._verdict = self._checker.verdict(subgraph) if mode != "never" else Entry(None)
        # What an earlier session found to be wrong. It is not compiled then.
        self.known_culprits: dict[str, str] = self._verdict.read().get("culprits", {})
        self._run: Forms | None = (
            None if self.known_culprits else self._compile(region.specializations)
        )
        self._lock = threading.Lock()
        self._checked: object = None  # the types and shapes of the last call that passed
        self._history = ShapeHistory()
        self._met_bad_inputs = False

    def _compile(self, wanted: Sequence[Signature] | None) -> Forms:
        policy, subgraph = self._policy, self.subgraph
        compile_ = partial(_compile_form, self._context, self._checker)
        if self.backend.shapes == "open" or not subgraph.has_open_shapes:
            return compile_(subgraph)
        if self.backend.shapes == "fixed":
            return FixedShapes(compile_, subgraph, policy.budget)
        report = partial(_report_form, policy.notices, self._where)
        self.specializations = ShapeSpecializations(
            compile_, subgraph, wanted, policy.background, policy.budget, report
        )
        return self.specializations

    @property
    def _where(self) -> str:
        region = self.region
        return f"Backend {region.device_name!r} failed in the region that starts at {region.members[0]!r}"

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        run = self._run
        if run is None or ((self._met_bad_inputs or self._history.failed) and self._skips(inputs)):
            return self._fall_back(inputs, self.reason)
        try:
            outputs = run(*inputs)
            try:
                seen = [(value.dtype, value.shape) for value in (*inputs, *outputs)]
            except (AttributeError, TypeError):
                seen = None
            if seen is None or seen != self._checked:
                if problem := mismatch(self.subgraph, inputs, outputs):
                    raise ValueError(problem)
                self._checked = seen
                self._history.record(signature_of(inputs), passed=True)
        except DeclinedError as declined:
            return self._fall_back(inputs, gist(declined))
        except Exception as error:
            return self._contain(run, [*map(on_host, inputs)], error)
        self.runs += 1
        return outputs

    def _contain(self, run: Forms, inputs: Sequence[Any], error: Exception) -> Sequence[Any]:
        """Answer from the fallback, which raises if the inputs are at fault, and then find out why."""
        if CONTEXT in self.subgraph.ops:
            raise OnnxifiError(
                f"{self.backend.label} cannot run the model: {gist(error)}"
            ) from error
        if isinstance(error, MismatchError):
            outputs = error.expected
            self.fallback_runs, self.reason = self.fallback_runs + 1, f"a wrong result: {error}"
        else:
            outputs = self._fall_back(inputs, gist(error))
        with self._lock:
            if self._run is run:
                if isinstance(error, MismatchError | WorkerError):
                    self._repair(run, inputs, error)
                else:
                    self._blame(inputs, outputs, error)
        return outputs

    def _repair(
        self, run: Forms, inputs: Sequence[Any], error: MismatchError | WorkerError
    ) -> None:
        """Find the nodes that are wrong, or that kill the worker. Other runs fall back meanwhile."""
        call, model = dict(zip(self.subgraph.inputs, inputs, strict=True)), self._context.model
        has_died = isinstance(error, WorkerError)
        trial = Trial(self._checker.judge, self.region, [call], only_deaths=has_died)
        notices, stays, self._run = self._policy.notices, True, None
        try:
            if has_died and not trial.whole().is_wrong:
                self._deaths = [*(at for at in self._deaths if at > self.runs - _RECENT), self.runs]
                if len(self._deaths) < _MOST_DEATHS:
                    notices.add(Notice(f"{self._where}: {error}", "the fallback made that run"))
                    return
            found = error.found if isinstance(error, MismatchError) else failure(str(error))
            culprits = getattr(error, "culprits", None) or find_culprits(
                trial, in_chunks=trial.may_add_up(found)
            )
            if culprits:
                what = (
                    f"fails on {listing(model, culprits)}"
                    if has_died
                    else f"computes {listing(model, culprits)} wrongly"
                )
                problem = (
                    f"Backend {self.region.device_name!r} {what}: {next(iter(culprits.values()))}"
                )
            else:
                problem = f"{self._where}, and no smaller part is to blame: {error}"
                culprits = dict.fromkeys(self.region.members, str(error))
                self.is_only_inexact = self._checker.judge.is_slight(found)
            if not has_died:
                problem += f", at a tolerance of {self._checker.judge.tolerance:g}"
                self._verdict.write(culprits=culprits)
            notices.add(Notice(problem, "the fallback runs that", self.region, culprits))
            stays = False
        finally:
            self._run = run if stays else None

    def count_as(self, earlier: OffloadedPiece) -> None:
        """Go on from the counts of the piece that its nodes were in."""
        self.runs, self.fallback_runs = earlier.runs, earlier.fallback_runs
        self.reason = earlier.reason

    def executables(self) -> dict[object, Any]:
        """What each form calls, by its shapes, or None for the open one. Only some are Executables."""
        if not (forms := self.specializations):
            return {None: getattr(self._run, "run", None)}
        fixed: dict[object, Any] = {
            shapes: form.run for shapes, form in forms.fixed.items() if form is not forms.open
        }
        return {None: forms.open.run, **fixed}

    def retire(self) -> None:
        """The region has moved as a whole."""
        self._run, self.specializations, self.offloaded = None, None, False

    def _skips(self, inputs: Sequence[Any]) -> bool:
        """Whether the backend has failed on these shapes. Raises if they are bad.

        Bad shapes can cost an engine a new compile. So once a caller has sent some, the fallback
        is the first to see any that are unfamiliar.
        """
        signature = signature_of(inputs)
        if signature in self._history.failed:
            return True
        if self._met_bad_inputs and not self._history.is_familiar(signature):
            self._fallback(*map(on_host, inputs))
        return False

    def _fall_back(self, inputs: Sequence[Any], reason: str | None) -> Sequence[Any]:
        try:
            outputs = self._fallback(*map(on_host, inputs))
        except InputError:
            self._met_bad_inputs = True
            raise
        self.fallback_runs += 1
        self.reason = reason
        return outputs

    def _blame(self, inputs: Sequence[Any], outputs: Sequence[Any], error: Exception) -> None:
        """The backend failed where the fallback did not. Decide what it gets from now on."""
        if mismatch(self.subgraph, inputs, outputs) and not self.subgraph.port_types:
            # The shapes that we inferred were wrong, which is not the backend's fault.
            self.subgraph = loosen(self.subgraph, inputs, keep_rank=True)
            try:
                self._run = self._compile(())
                return
            except Exception as again:
                error = again
        problem, signature = self._where, signature_of(inputs)
        if self._is_unusual(signature):
            if not self._history.failed:
                shapes = ", ".join(map(shape_text, signature))
                problem = f"{problem}, on inputs of {shapes}: {gist(error)}"
                complain(problem, "such shapes run on the fallback", strict=self._strict)
            self._history.record(signature, passed=False)
        else:
            complain(f"{problem}: {gist(error)}", "it runs on the fallback", strict=self._strict)
            plain = replace(self.subgraph, opset=None)
            self._fallback = FallbackPiece(self._context.engines, plain, lazy=True)
            self.retire()

    def _is_unusual(self, signature: Signature) -> bool:
        """Whether the shapes may be to blame: the backend has passed only on others, or before any
        pass, an open size is 0, or is 1 past the batch axis."""
        if self._history.passed:
            return signature not in self._history.passed
        declared = (dims(self.subgraph.port_type(name)) or () for name in self.subgraph.inputs)
        return any(
            size <= min(axis, 1) and not isinstance(dim, int)
            for shape, dimensions in zip(signature, declared, strict=True)
            for axis, (size, dim) in enumerate(zip(shape, dimensions, strict=False))
        )

    def stats(self) -> dict[str, Any]:
        """Its entry in `Session.stats`."""
        return {
            "backend": self.region.backend,
            "device": self.region.device_name,
            "first_node": self.region.members[0],
            "nodes": len(self.region.nodes),
            "offloaded": self.offloaded,
            "rewritten": [name for name in self._context.forms if name in self.region.members],
            "runs": self.runs,
            "fallback_runs": self.fallback_runs,
            "reason": self.reason,
            "check": self._trust(),
            "checked_runs": self._checker.compared,
            "error": self._checker.largest.error if self._checker.compared else None,
        }

    def all_stats(self) -> list[dict[str, Any]]:
        """Its entries, which are more if it has been divided elsewhere."""
        return [self.stats()]

    def _trust(self) -> str:
        checker, run = self._checker, self._run
        if checker.mode == "never" or checker.why_unchecked:
            return "unchecked"
        if run is None:
            return "failed"
        return "trusted" if run.is_trusted else "pending"


def _compile_form(context: Context, checker: Checker, subgraph: Subgraph) -> Probation:
    return checker.on_probation(
        context.compile(checker.judge.backend, subgraph, context.cache), subgraph
    )


def _report_form(notices: Notices, where: str, signature: Signature, error: BaseException) -> None:
    """From any thread. Under `strict`, it is the next run that raises."""
    problem = f"{where}, as compiled for {', '.join(map(shape_text, signature))}: {gist(error)}"
    notices.pending.append(Notice(problem, "its form for open shapes takes those"))
