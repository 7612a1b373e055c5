"""What the kit found."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from onnxifi_py.errors import OnnxifiError
from onnxifi_py.measure.kit.cases import Case
from onnxifi_py.measure.kit.limits import profile_text
from onnxifi_py.measure.verdict import write_repro
from onnxifi_py.model.atomic import replacing
from onnxifi_py.wording import count, printable, table

# The worst comes last.
STATUSES = "declined", "right", "never computed", "failed to compile", "wrong", "crashed", "hung"
DECLINED, RIGHT, NEVER_COMPUTED, NO_COMPILE, WRONG, CRASHED, HUNG = STATUSES


class Finding(NamedTuple):
    """What came of one attempt."""

    status: str
    detail: str
    turn: int = 0  # the request at which it was found


@dataclass(frozen=True, eq=False)
class Outcome:
    """A finding with its case."""

    op: str
    type: str
    status: str
    detail: str
    case: Case = field(repr=False)

    @property
    def is_fault(self) -> bool:
        return self.status not in (DECLINED, RIGHT)


@dataclass(frozen=True, repr=False)
class Conformance:
    """What `check_backend` found."""

    backend: str
    tolerance: float
    outcomes: list[Outcome]  # one for each case
    untested: list[str]  # ops and patterns for which there is no case
    fuzzed: list[Outcome] = field(default_factory=list)  # one for each graph, with its ops as `op`

    @property
    def by_op_and_type(self) -> list[Outcome]:
        """The worst outcome of each. One that is right in any case counts as right, not declined."""
        ranked = sorted(self.outcomes, key=lambda o: (o.op, o.type, -STATUSES.index(o.status)))
        return [next(group) for _, group in groupby(ranked, lambda o: (o.op, o.type))]

    @property
    def faults(self) -> list[Outcome]:
        """A fuzzed graph that never computed is none, since its data may all be special."""
        fuzzed = (found for found in self.fuzzed if found.status != NEVER_COMPUTED)
        return [found for found in (*self.by_op_and_type, *fuzzed) if found.is_fault]

    @property
    def ok(self) -> bool:
        """Whether it took some case, and got all that it took right."""
        outcomes = (*self.outcomes, *self.fuzzed)
        return not self.faults and any(found.status == RIGHT for found in outcomes)

    def save_repro(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write a model for each fault, with its inputs and the right outputs. Returns the models."""
        paths = [Path(folder, f"{fault.case.name}.onnx") for fault in self.faults]
        for case, path in zip((fault.case for fault in self.faults), paths, strict=True):
            write_repro(path, case.model, {}, case.feeds[0], case.expected[0], [])
        return paths

    def save_profile(self, path: str | os.PathLike[str]) -> list[str]:
        """Write a profile that takes what was right, and declines every case that was not.

        Returns the ops that it must leave out for that.
        """
        right = [found.case for found in self.outcomes if found.status == RIGHT]
        faulty = [found.case for found in self.outcomes if found.is_fault]
        text, kept = profile_text(self.backend, right, faulty)
        if not kept:
            raise OnnxifiError(
                f"{path} is not written: no op is right within limits that it could state."
            )
        with replacing(Path(path)) as file:
            file.write(text.encode())
        return sorted({case.op for case in faulty} - kept)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

        def row(o: Outcome) -> dict[str, str]:
            return {
                "op": o.op,
                "type": o.type,
                "status": o.status,
                "detail": o.detail,
                "case": o.case.name,
            }

        fuzz = {
            "graphs": _counts(self.fuzzed),
            "findings": [row(found) for found in self.faults if found in self.fuzzed],
        }
        return {
            "backend": self.backend,
            "ok": self.ok,
            "tolerance": self.tolerance,
            "cases": _counts(self.outcomes),
            "results": [*map(row, self.by_op_and_type)],
            "untested": self.untested,
            "fuzz": fuzz if self.fuzzed else None,
        }

    def __repr__(self) -> str:
        types: dict[tuple[str, str], list[str]] = {}
        for found in self.by_op_and_type:
            types.setdefault((found.op, found.status), []).append(found.type)
        taken = {op for op, status in types if status != DECLINED}
        rows = [(*key, " ".join(names)) for key, names in types.items() if key[0] in taken]
        declined = {o.op: o.detail for o in reversed(self.outcomes) if o.op not in taken}
        rows += [
            (op, DECLINED, f"all: {printable(why, 70)}") for op, why in sorted(declined.items())
        ]
        notes = [f"Not checked, for want of a case: {printable(' '.join(self.untested), 300)}"]
        notes *= bool(self.untested)
        if alike := sum(bool(o.detail) for o in self.outcomes if o.status == RIGHT):
            notes.append(
                f"Right as onnxruntime has it, not as ONNX's test does: {count(alike, 'case')}"
            )
        if self.fuzzed:
            notes.append(f"Fuzzed {count(len(self.fuzzed), 'graph')}: {_tally(self.fuzzed)}")
        notes += [
            f"  {o.op} on {o.type}, in {o.case.name} (opset {o.case.opset}): {o.status}: {o.detail}"
            for o in self.faults
        ]
        problem = count(len(self.faults), "false claim") if taken else "it took no case"
        lines = [
            f"Checked {self.backend} at a tolerance of {self.tolerance:g}: {_tally(self.outcomes) or 'no cases'}",
            *(table(("Op", "Outcome", "Types"), rows, "<<<") if rows else []),
            *notes,
            "OK: no false claim" if self.ok else f"FAILED: {problem}",
        ]
        return "\n".join(map(printable, lines))


def _counts(outcomes: list[Outcome]) -> dict[str, int]:
    counts = Counter(found.status for found in outcomes)
    return {status: counts[status] for status in STATUSES}


def _tally(outcomes: list[Outcome]) -> str:
    return ", ".join(
        f"{number:,} {status}" for status, number in _counts(outcomes).items() if number
    )
