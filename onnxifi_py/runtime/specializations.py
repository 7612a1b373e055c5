"""Shape specialisation: a region compiled for open shapes, and again for those that keep coming."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxifi_py.backend.outputs import mismatch
from onnxifi_py.backend.tensor import on_host
from onnxifi_py.errors import DeclinedError, InputError, WorkerError
from onnxifi_py.model.subgraph import Subgraph
from onnxifi_py.regions.engines import subgraph_of
from onnxifi_py.regions.region import Signature
from onnxifi_py.rewrite.shapes import with_shapes
from onnxifi_py.runtime.background import Background
from onnxifi_py.runtime.checks.probation import MismatchError, Probation

SIGHTINGS = 8  # of a shape before it gets its own form
MOST_FORMS = 4
_MOST_FORMS_IF_NEEDED = 8
_MOST_COUNTED = 256
SPARE_BYTES = 1 << 30  # for all the further forms of one session
_WORKING_SETS = 4  # a form's buffers, as a multiple of its ports' size
repeats_warm_up: ContextVar[bool] = ContextVar("repeats_warm_up", default=False)
Compile = Callable[[Subgraph], Probation]


class Budget:
    """The memory that one session's further forms may take. An engine holds the weights for each."""

    def __init__(self) -> None:
        self._left = SPARE_BYTES

    def take(self, size: int) -> bool:
        """Claim so many bytes, if they are left."""
        if size > self._left:
            return False
        self._left -= size
        return True

    def give_back(self, size: int) -> None:
        """Undo a claim."""
        self._left += size


def _size(subgraph: Subgraph, ports: Sequence[Any]) -> int:
    arrays = sum(
        int(np.prod(value.shape)) * value.dtype.itemsize
        for value in ports
        if hasattr(value, "dtype")
    )
    return sum(weight.nbytes for weight in subgraph.data.values()) + _WORKING_SETS * arrays


def _fixed(subgraph: Subgraph, signature: Signature) -> Subgraph:
    """For these shapes. The branches that they rule out are gone, since those may be invalid now."""
    if "If" not in subgraph.ops or subgraph.opset or subgraph.port_types:
        return subgraph.fixed(signature)
    model = with_shapes(subgraph.index, dict(zip(subgraph.inputs, signature, strict=True)))
    folded = subgraph_of(model, model.graph.live, outputs=subgraph.outputs)
    kept = ("inputs", "alone", "threads", "resident", "rounded_later", "wide", "checked_outputs")
    folded = replace(folded, **{name: getattr(subgraph, name) for name in kept})
    return replace(folded, types={**model.types, **folded.types}).fixed(signature)


@dataclass
class _Candidate:
    """A form that is being built or checked."""

    size: int
    form: Probation | None = None
    job: threading.Thread | None = None


class ShapeSpecializations:
    """The open form answers, until one for these very shapes has been built and trusted beside it.

    Those are never replaced, which bounds the compiles too. `wanted` are the only shapes to
    specialise for, at first sight. None leaves that to the count.
    """

    def __init__(
        self,
        compile_: Compile,
        subgraph: Subgraph,
        wanted: Sequence[Signature] | None,
        background: Background,
        budget: Budget,
        report: Callable[[Signature, BaseException], None],
    ) -> None:
        self.wanted = wanted
        self.seen: Counter[Signature] = Counter()
        self.open = compile_(subgraph)
        self.fixed: dict[Signature, Probation] = {}  # or the open form, where that is to stay
        self._compile, self._subgraph, self._report = compile_, subgraph, report
        self._background, self._budget = background, budget
        self._candidates: dict[Signature, _Candidate] = {}
        self._room = MOST_FORMS
        self._lock = threading.Lock()

    @property
    def is_trusted(self) -> bool:
        """Whether the open form is. No other answers until it is too."""
        return self.open.is_trusted

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        signature = tuple([value.shape for value in inputs])
        form = self.fixed.get(signature)
        if form is None:
            outputs = self.open(*inputs)  # first, since bad shapes must not use up the forms
            if self._room or self._candidates:
                self._notice(signature, inputs, outputs)
            return outputs
        try:
            return form(*inputs)
        except Exception as error:
            if form is self.open or isinstance(error, DeclinedError | InputError):
                raise
            outputs = self.open(*inputs)
            self._give_up(signature, error)  # since only the fixed form was at fault
            return outputs

    def _give_up(self, signature: Signature, error: BaseException) -> None:
        self.fixed[signature] = self.open
        if isinstance(error, MismatchError | WorkerError):
            self._report(signature, error)

    def _notice(self, signature: Signature, inputs: Sequence[Any], outputs: Any) -> None:
        with self._lock:
            if len(self.seen) >= _MOST_COUNTED:
                self.seen.clear()
            self.seen[signature] += 1
            is_due = self.seen[signature] >= SIGHTINGS
            if self.wanted is not None:
                is_due = signature in self.wanted
            candidate = self._candidates.get(signature)
            if candidate is None and is_due and self._room and signature not in self.fixed:
                if self._budget.take(size := _size(self._subgraph, [*inputs, *outputs])):
                    self._room -= 1
                    candidate = self._candidates[signature] = _Candidate(size)
                else:
                    self.fixed[signature] = self.open
            if candidate and not (candidate.job and candidate.job.is_alive()):
                own = [np.array(on_host(value)) for value in inputs]  # the caller may reuse theirs
                job = partial(self._advance, signature, own, self.open.checker.is_warm_up())
                with contextlib.suppress(RuntimeError):  # no thread can be started
                    candidate.job = self._background.start(job)

    def _advance(self, signature: Signature, inputs: Sequence[Any], is_warm_up: bool) -> None:
        """Build the form if need be, and give it this run. It takes over once it is trusted."""
        repeats_warm_up.set(is_warm_up)
        candidate = self._candidates[signature]
        try:
            candidate.form = candidate.form or self._compile(_fixed(self._subgraph, signature))
            if problem := mismatch(self._subgraph, inputs, candidate.form(*inputs)):
                raise ValueError(problem)
            if not candidate.form.is_trusted:
                return
            self.fixed[signature] = candidate.form
        except (DeclinedError, InputError):  # another run may have better inputs
            if candidate.form:
                return
            self.fixed[signature] = self.open
        except (Exception, SystemExit) as error:
            self._budget.give_back(candidate.size)
            self._give_up(signature, error)
        del self._candidates[signature]


class FixedShapes:
    """For a device that takes only fixed shapes: a form for each, of which the latest are kept."""

    def __init__(self, compile_: Compile, subgraph: Subgraph, budget: Budget) -> None:
        self._compile, self._subgraph, self._budget = compile_, subgraph, budget
        self._forms: dict[Signature, Probation] = {}
        self._claims: list[int] = []  # on the budget, for each form but one
        self._lock = threading.Lock()

    @property
    def is_trusted(self) -> bool:
        """Whether there are forms, and all are."""
        forms = [*self._forms.values()]
        return bool(forms) and all(form.is_trusted for form in forms)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        signature = tuple([value.shape for value in inputs])
        return (self._forms.get(signature) or self._build(signature, inputs))(*inputs)

    def _build(self, signature: Signature, inputs: Sequence[Any]) -> Probation:
        with self._lock:
            if signature not in self._forms:
                form, size = (
                    self._compile(self._subgraph.fixed(signature)),
                    _size(self._subgraph, inputs),
                )
                while self._forms:
                    if len(self._forms) < _MOST_FORMS_IF_NEEDED and self._budget.take(size):
                        self._claims.append(size)
                        break
                    self._forms.pop(next(iter(self._forms))).drop()
                    self._budget.give_back(self._claims.pop(0) if self._claims else 0)
                self._forms[signature] = form
            return self._forms[signature]
