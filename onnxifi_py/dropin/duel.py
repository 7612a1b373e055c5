"""Time a plan against onnxruntime on live requests, which no rehearsal on a busy machine can replace."""

from __future__ import annotations

import threading
from collections.abc import Callable

from onnxifi_py.dropin.traffic import Feed, size_of
from onnxifi_py.measure.timing import is_faster

_LEAST_SECONDS, _LEAST_RUNS = 0.5, 8  # in a turn
_WARM_UPS = 2  # runs at the start of a turn that do not count
_MOST_ROUNDS = 100


class Duel:
    """The plan has the odd turns. `on_end` gets whether it won, or None, and its speed in each round."""

    def __init__(self, on_end: Callable[[bool | None, list[float]], None]) -> None:
        self.turn = 0
        self._on_end, self._lock = on_end, threading.Lock()
        self._speeds: list[float] = []
        self._runs, self._seconds, self._elements = -_WARM_UPS, 0.0, 0
        self._plain_pace = 0.0

    def note(self, turn: int, feed: Feed, seconds: float) -> None:
        """Count a run that began in this turn."""
        with self._lock:
            if turn != self.turn:
                return
            self._runs += 1
            if self._runs > 0:
                self._seconds += seconds
                self._elements += size_of(feed) + 1
            if self._runs >= _LEAST_RUNS and self._seconds >= _LEAST_SECONDS:
                self._end_turn(self._seconds / self._elements)

    def _end_turn(self, pace: float) -> None:
        self._runs, self._seconds, self._elements = -_WARM_UPS, 0.0, 0
        self.turn += 1
        if self.turn % 2:
            self._plain_pace = pace
            return
        self._speeds.append(self._plain_pace / pace)
        if (has_won := is_faster(self._speeds)) is not None or len(self._speeds) == _MOST_ROUNDS:
            self._on_end(has_won, self._speeds)
