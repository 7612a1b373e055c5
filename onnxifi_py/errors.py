"""The exceptions and the one warning that users see."""

import difflib
import warnings
from collections.abc import Iterable


class OnnxifiError(Exception):
    """Something that the user can put right. The message names the thing and the cause."""


class InputError(OnnxifiError, ValueError):
    """The inputs of a run do not suit the model."""


class BackendError(OnnxifiError):
    """A backend's failure under `strict`."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem

    def __str__(self) -> str:
        return "{}. Without strict, {}.".format(*self.args)


class WorkerError(RuntimeError):
    """The process that holds a backend died, or hung and was killed."""

    def __init__(self, message: str, has_hung: bool = False) -> None:
        super().__init__(message)
        self.has_hung = has_hung


class DeclinedError(Exception):
    """Raised by a compiled region: the fallback is to make this one run, and the region stays."""


class OnnxifiWarning(UserWarning):
    """Work that was meant for a backend runs on the fallback."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the known word nearest to a misspelt one, or nothing.

    >>> suggest("Sofmax", ["Softmax", "Relu"])
    " Did you mean 'Softmax'?"
    """
    by_case = {word.lower(): word for word in sorted(known)}
    nearest = difflib.get_close_matches(name.lower()[:100], by_case, n=1)
    return f" Did you mean {by_case[nearest[0]]!r}?" if nearest else ""


def gist(error: BaseException) -> str:
    """An engine's error as one line of bounded length."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    said = f"{error.problem}." if isinstance(error, BackendError) else str(error)
    if isinstance(error, KeyError):  # whose text is only the key
        said = f"KeyError: {said}"
    text = " ".join(said.partition("Stack backtrace:")[0].split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-240:]}"


def complain(problem: str, remedy: str, *, strict: bool) -> None:
    """Report a backend's failure: an error under `strict`, otherwise a warning."""
    if strict:
        raise BackendError(problem.rstrip("."), remedy)
    warnings.warn(f"{problem.rstrip('.')}; {remedy}.", OnnxifiWarning, stacklevel=2)
