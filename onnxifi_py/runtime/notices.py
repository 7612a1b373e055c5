"""What the pieces found during a run, for the session to act on before that run returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxifi_py.errors import complain
from onnxifi_py.model.index import Model
from onnxifi_py.regions.region import Region
from onnxifi_py.runtime.checks.trial import Result
from onnxifi_py.wording import count


@dataclass(frozen=True)
class Notice:
    """A backend's failure, and the nodes that it costs, by name and with the reason."""

    problem: str
    remedy: str
    region: Region | None = None
    moves: Mapping[str, str] = field(default_factory=dict)
    is_failure: bool = True  # and so an error under `strict`


class Notices:
    """A queue that any thread may add to."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.pending: deque[Notice] = deque()
        self._has_told_of_rounding = False

    def add(self, notice: Notice) -> None:
        """Under `strict` this raises, so that nothing moves."""
        if self.strict:
            complain(notice.problem, notice.remedy, strict=True)
        self.pending.append(notice)

    def amplifies(self, region: Region, result: Result) -> None:
        """A region has missed the tolerance through no fault of its backend. That is said once."""
        if not self._has_told_of_rounding:
            self._has_told_of_rounding = True
            problem = (
                f"The model amplifies rounding in the region that starts at {region.members[0]!r}. "
                f"Backend {region.backend!r} differs from the fallback there ({result.difference}), "
                f"and rounding alone moves the fallback's own result as far ({result.rounding})"
            )
            self.pending.append(Notice(problem, "the regions stay", is_failure=False))

    def tell(self, notices: Sequence[Notice]) -> None:
        """One warning for all the failures of a run, and one for rounding."""
        for is_failure in (False, True):
            if some := [each for each in notices if each.is_failure == is_failure]:
                others = f" ({count(len(some) - 1, 'more region')} failed too)" if some[1:] else ""
                problem = some[0].problem.rstrip(".") + others
                complain(problem, some[0].remedy, strict=self.strict and is_failure)


def listing(model: Model, names: Iterable[str]) -> str:
    """The first few of these nodes, with their ops."""
    nodes = model.named(names)
    named = ", ".join(f"{node.name!r} ({node.op})" for node in nodes[:5])
    return f"{named} and {len(nodes) - 5} more" if len(nodes) > 5 else named
