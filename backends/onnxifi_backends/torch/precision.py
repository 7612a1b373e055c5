"""PyTorch's settings for float32, which are global: ours while a region runs, the user's after."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

# cuDNN's own switch starts in a state that cannot be set again, in which it follows the one above it.
_KNOBS = {
    "cuda": (torch.backends.cudnn, torch.backends.cuda.matmul, torch.backends.cudnn.conv),
    "cpu": (None, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv),
    "mps": (None,),
}


class _Settings:
    """Runs that want the same mode overlap. The last one out restores what the first one found."""

    def __init__(self, parent: Any, *knobs: Any) -> None:
        self._parent, self._knobs = parent, knobs
        self._idle = threading.Condition()
        self._mode, self._users = "", 0
        self._found: list[tuple[Any, str]] = []

    def enter(self, mode: str) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._users or self._mode == mode)
            if not self._users:
                self._found = []
                if self._parent and not all(_is_at(knob, mode) for knob in self._knobs):
                    self._set(self._parent, mode)
                for knob in (knob for knob in self._knobs if not _is_at(knob, mode)):
                    self._set(knob, mode)
            self._mode, self._users = mode, self._users + 1

    def _set(self, knob: Any, mode: str) -> None:
        self._found.append((knob, knob.fp32_precision))
        knob.fp32_precision = mode

    def leave(self) -> None:
        with self._idle:
            self._users -= 1
            if not self._users:
                for knob, old in reversed(self._found):
                    knob.fp32_precision = "none"  # which follows the user's general setting
                    if knob.fp32_precision != old:
                        knob.fp32_precision = old
                self._idle.notify_all()


def _is_at(knob: Any, mode: str) -> bool:
    return bool(knob.fp32_precision.replace("none", "ieee") == mode)


_SETTINGS = {kind: _Settings(*knobs) for kind, knobs in _KNOBS.items()}


@contextlib.contextmanager
def as_asked(kind: str, tf32: bool) -> Iterator[None]:
    """On this kind of device, float32 is float32 (or TF32), even inside the caller's autocast."""
    casting = torch.is_autocast_enabled(kind)
    _SETTINGS[kind].enter("tf32" if tf32 else "ieee")
    try:
        with torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext():
            yield
    finally:
        _SETTINGS[kind].leave()
