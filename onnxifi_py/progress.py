"""Where long work says what it is doing. Nothing listens unless the command line does."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda _: None)


def announce(activity: str) -> None:
    """Say what is being done now."""
    listener.get()(activity)
