"""Time a plan against onnxruntime on live requests, which no rehearsal on a busy machine can replace."""

from __future__ import annotations

import threading
from collections.abc import Callable

from onnxifi_py.dropin.traffic import Feed, size_of
from onnxifi_py.measure.timing import is_faster

_LEAST_SECONDS, _LEAST_RUNS = 0.5, 8  # in a turn
_WARM_UP = 0.4  # of a turn's length, before it, in which the other engine's threads go to sleep
_REHEARSAL, _ASIDE = -1, -2  # turns that do not count
_MOST_ROUNDS = 100


class Duel:
    """The plan has the odd turns. `on_end` gets whether it won, or None, and its speed in each round.

    First the plan makes so many `rehearsals`, one at a time, in which it meets the usual shapes.
    """

    def __init__(
        self,
        on_end: Callable[[bool | None, list[float]], None],
        rehearsals: int = 0,
        callers: int = 1,
    ) -> None:
        self.turn, self._rehearsals, self._stage = 0, rehearsals, threading.Lock()
        self._length = _LEAST_SECONDS * callers
        self._on_end, self._lock = on_end, threading.Lock()
        self._speeds: list[float] = []
        self._runs, self._seconds, self._elements, self._warming = 0, 0.0, 0, 0.0
        self._plain_pace, self._has_ended = 0.0, False

    def begin(self) -> int:
        """The turn of a run that begins now. `note` must follow."""
        if self._rehearsals > 0:
            return _REHEARSAL if self._stage.acquire(blocking=False) else _ASIDE
        return self.turn

    def note(self, turn: int, feed: Feed, seconds: float | None) -> None:
        """Count a run that began in this turn, unless it failed."""
        if turn == _REHEARSAL:
            self._rehearsals -= 1
            self._stage.release()
        with self._lock:
            if turn != self.turn or seconds is None or self._has_ended:
                return
            if self._warming < _WARM_UP * self._length:
                self._warming += seconds
                return
            self._runs, self._seconds = self._runs + 1, self._seconds + seconds
            self._elements += size_of(feed) + 1
            if self._runs >= _LEAST_RUNS and self._seconds >= self._length:
                self._end_turn(self._seconds / self._elements)

    def _end_turn(self, pace: float) -> None:
        self._runs, self._seconds, self._elements, self._warming = 0, 0.0, 0, 0.0
        self.turn += 1
        if self.turn % 2:
            self._plain_pace = pace
            return
        self._speeds.append(self._plain_pace / pace)
        if (has_won := is_faster(self._speeds)) is not None or len(self._speeds) == _MOST_ROUNDS:
            self._has_ended = True
            self._on_end(has_won, self._speeds)
