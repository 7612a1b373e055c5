"""The provider's reasons, which it gives only in onnxruntime's log, and the emulator's chatter."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextvars import ContextVar

LOG_ID = "onnxifi-qnn"
is_wanted: ContextVar[bool] = ContextVar("is_wanted", default=False)
_ENTRY = re.compile(
    rb"(?:\x1b\[[\d;]*m)?\d{4}-[\d\-:. ]+\[\w:onnxruntime:%b, [^\]]*\] (.*?)(?:\x1b\[m)?\n(?:\x1b\[m\n)?"
    % LOG_ID.encode()
)
_REFUSED = re.compile(r"does not support \w+ for \S+ node '(.*?)': (.*)")
_turn = threading.Lock()


@contextlib.contextmanager
def _filtered(descriptor: int, pattern: re.Pattern[bytes]) -> Iterator[list[str]]:
    """Afterwards the list holds what was written there and matches. All else is passed on."""
    found: list[str] = []
    with _turn, tempfile.TemporaryFile() as file, open(os.dup(descriptor), "wb") as real:
        os.dup2(file.fileno(), descriptor)
        try:
            yield found
        finally:
            os.dup2(real.fileno(), descriptor)
            file.seek(0)
            text = file.read()
            found += [each.decode(errors="replace") for each in pattern.findall(text)]
            real.write(pattern.sub(b"", text))


@contextlib.contextmanager
def captured() -> Iterator[list[str]]:
    """What this thread's new sessions log, once the block has ended."""
    token = is_wanted.set(True)
    try:
        with _filtered(2, _ENTRY) as lines:
            yield lines
    finally:
        is_wanted.reset(token)


def without_banner() -> contextlib.AbstractContextManager[object]:
    """Keep the line that the emulator prints when it is loaded out of the program's output."""
    return _filtered(1, re.compile(rb"\s*# LIBNATIVE: .*\n"))


def vendor_reasons(lines: list[str]) -> dict[str, str]:
    """By node, and without the names of nodes and tensors, so that equal reasons group."""
    reasons = {}
    for before, line in zip(["", *lines], lines, strict=False):
        if found := _REFUSED.search(line):
            name, words = found.groups()
            if "backendValidateOpConfig" in before:  # which says more than "Failed to add node"
                words = before
            words = re.sub(r" for node `.*?` of type|(?<=\.)\S+ node `.*", "", words)
            reasons[name] = f'QNN says "{words.replace(name, "it") if name[3:] else words}"'
    return reasons


def without_names(error: str) -> str:
    """The reason that a session could not be made, in a form that groups."""
    if "was not selected by that EP" in error:
        return "QNN accepts it, and then cannot load it"
    return re.sub(r"'[^']*'|QNNExecutionProvider_\w+", "it", error)
