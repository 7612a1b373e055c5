"""What a tuned model's results must keep: a tolerance, a task's own score, or both."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxifi_py.errors import OnnxifiError, gist, suggest

Outputs = Sequence[Any]
# Of one sample's outputs, the reference's and, if it takes a third argument, the inputs.
Score = Callable[..., float]


def _same_top(result: np.ndarray, reference: np.ndarray) -> Any:
    return result.argmax(-1) == reference.argmax(-1)


def _cosine(result: np.ndarray, reference: np.ndarray) -> Any:
    lengths = np.linalg.norm(result, axis=-1) * np.linalg.norm(reference, axis=-1)
    both_zero = (result == reference).all(-1)
    return np.where(
        lengths, (result * reference).sum(-1) / np.where(lengths, lengths, 1), both_zero
    )


# Each gives a figure for every row of the first output, and those of all samples are averaged.
NAMED = {"top1": _same_top, "cosine": _cosine}
_ALIASES = {"top-1": "top1", "top-class": "top1", "top-token": "top1", "argmax": "top1"}


@dataclass(frozen=True)
class Quality:
    """How one plan did on all the samples."""

    error: float = math.inf
    score: float | None = None
    loss: float = math.inf  # as a share of what the goal allows, so that up to 1 passes


@dataclass(frozen=True)
class Goal:
    """An infinite tolerance leaves all to the score."""

    tolerance: float
    score: str | Score | None = None
    min_score: float | None = None

    def scored(self, results: Sequence[Outputs], right: Sequence[Outputs], feeds: Any) -> float:
        """The mean score, which is -inf where there is none."""
        if isinstance(self.score, str):
            figures = [_rows(self.score, a[0], b[0]) for a, b in zip(results, right, strict=True)]
            mean = np.concatenate(figures).mean()
        else:
            assert self.score
            count = _arguments(self.score)
            try:
                rows = zip(results, right, feeds, strict=True)
                mean = np.mean([float(self.score(*row[:count])) for row in rows])
            except Exception as error:
                if results is not right:  # such as for another length
                    return -math.inf
                raise OnnxifiError(
                    f"The score fails on the reference's own results: {gist(error)}. "
                    "It gets two lists of outputs, the plan's and the reference's."
                ) from error
        return -math.inf if math.isnan(mean) else float(mean)

    def quality(self, error: float, score: float | None, full_score: float | None) -> Quality:
        """`full_score` is what the reference itself gets."""
        loss = _share(error, self.tolerance)
        if score is not None and full_score is not None and self.min_score is not None:
            loss = max(loss, _share(full_score - score, full_score - self.min_score))
        return Quality(error, score, loss)

    def __str__(self) -> str:
        said = [f"a tolerance of {self.tolerance:g}"] if self.tolerance < math.inf else []
        return " and ".join(said + ([f"a score of {self.min_score:g}"] if self.score else []))


def checked_score(score: object, min_score: object) -> str | Score | None:
    """The function, or the proper name."""
    if score is None and min_score is None:
        return None
    if score is None or not isinstance(min_score, int | float) or not math.isfinite(min_score):
        raise OnnxifiError(
            "Give a score together with its least value, such as score='top1', min_score=0.97."
        )
    if callable(score):
        return score
    name = str(score).lower().replace("_", "-")
    if (name := _ALIASES.get(name, name)) not in NAMED:
        raise OnnxifiError(
            f"There is no score {score!r}.{suggest(name, NAMED)} Choose from: {', '.join(NAMED)}."
        )
    if min_score > 1:
        raise OnnxifiError(f"The score {name} is at most 1, so none can reach {min_score:g}.")
    return name


def _rows(name: str, result: Any, reference: Any) -> np.ndarray:
    if not isinstance(reference, np.ndarray) or reference.shape[-1:] < (2,):
        raise OnnxifiError(
            f"The score {name} needs a first output with several values along its last axis. "
            "In Python, give a function of your own."
        )
    if result.shape != reference.shape or (np.isnan(result) != np.isnan(reference)).any():
        return np.array([-math.inf])
    return np.ravel(NAMED[name](result.astype(np.float64), reference.astype(np.float64))) * 1.0


def _arguments(score: Score) -> int:
    parameters = inspect.signature(score).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return max(len(required), 2)


def _share(used: float, allowed: float) -> float:
    if used <= 0 or allowed == math.inf:
        return 0.0
    return used / allowed if allowed > 0 else math.inf
