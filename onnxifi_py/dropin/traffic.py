"""What a session's requests are like. The samples stay in memory."""

from __future__ import annotations

import threading
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

Feed = dict[str, Any]
_EAGER_LOOKS = 64  # after which requests are looked at only once in a while
_LOOK_EVERY = 0.004  # seconds of work
_SAMPLES = 12
_MOST_KINDS = 4
_MOST_BYTES = 64 << 20  # of samples, beyond the first two of each kind
_MOST_SHAPES = 4096
_MOST_CALLERS = 8
_SIMILAR = 4  # the factor by which the sizes of like workloads may differ


class Workload(NamedTuple):
    """What a verdict depends on, beside the model and the machine."""

    size: float  # the mean number of elements in a request
    callers: int  # that are usually in a run at once
    novelty: float  # the chance that a request has shapes that none had before

    def has_sizes_of(self, other: Workload) -> bool:
        """Whether requests are about as large."""
        return 1 / _SIMILAR <= (self.size + 1) / (other.size + 1) <= _SIMILAR

    def is_like(self, other: Workload) -> bool:
        """Whether a verdict on the other holds for it."""
        return not self.change_from(other)

    def change_from(self, other: Workload) -> str | None:
        """In words, if there is one that bears on a verdict."""
        if not self.has_sizes_of(other):
            return f"requests have gone from {other.size:,.0f} to {self.size:,.0f} elements"
        if (self.callers > 1) != (other.callers > 1):
            return f"the callers at once have gone from {other.callers} to {self.callers}"
        return "more requests have new shapes" if self.novelty > other.novelty + 0.25 else None


class Traffic:
    """The requests since some moment.

    Samples are drawn evenly from each kind of request, so that a decoder's rare prompts are among them.
    A kind says which sizes are 0, 1 or more.
    """

    def __init__(self, *, keeps_samples: bool = True) -> None:
        self.busy = self.next_look = 0.0  # seconds spent in runs
        self.looks = self._elements = self._callers = self._bytes = 0
        self._keeps_samples = keeps_samples
        self._shapes: dict[int, int] = {}
        self._earlier: set[int] = set()  # the shapes from before that moment
        self._kinds: dict[tuple[int, ...], tuple[int, list[Feed]]] = {}
        self._lock = threading.Lock()

    def continued(self) -> Traffic:
        """The requests from now on, without samples. The shapes that these have had are not new there."""
        later = Traffic(keeps_samples=False)
        with self._lock:
            later._earlier = {*self._shapes, *islice(self._earlier, _MOST_SHAPES)}
        return later

    def look(self, feed: Feed, outputs: Any, callers: int) -> None:
        """Take note of a request that has succeeded."""
        if self.looks >= _EAGER_LOOKS:
            self.next_look = self.busy + _LOOK_EVERY
        if not are_arrays(feed) or not self._lock.acquire(blocking=False):
            return
        try:
            self.looks += 1
            self._elements += size_of(feed)
            self._callers += callers
            shapes = hash(tuple(getattr(v, "shape", 0) for v in (*feed.values(), *outputs)))
            if shapes in self._shapes or len(self._shapes) < _MOST_SHAPES:
                self._shapes[shapes] = self._shapes.get(shapes, 0) + 1
            if self._keeps_samples:
                self._sample(feed)
        finally:
            self._lock.release()

    def _sample(self, feed: Feed) -> None:
        """Reservoir sampling, with a hash for its dice."""
        kind = tuple([min(size, 2) for value in feed.values() for size in value.shape])
        if kind not in self._kinds and len(self._kinds) == _MOST_KINDS:
            kind = next(reversed(self._kinds))
        count, kept = self._kinds.get(kind, (0, []))
        self._kinds[kind] = count + 1, kept
        place = count if count < _SAMPLES else hash((count, 0.5)) % (count + 1)
        if place >= _SAMPLES:
            return
        size = _bytes_of(feed)
        if len(kept) >= 2 and (place < len(kept) or self._bytes + size > _MOST_BYTES):
            self._bytes -= _bytes_of(kept.pop(place % len(kept)))
        kept.append({name: np.array(value) for name, value in feed.items()})
        self._bytes += size

    def samples(self) -> list[Feed]:
        """Copies of some requests, with each kind in about its true share, and the latest last."""
        with self._lock:
            kinds = self._kinds.values()
            shares = ((kept, round(_SAMPLES * count / self.looks)) for count, kept in kinds)
            return [feed for kept, share in shares for feed in kept[-max(share, 2) :]]

    @property
    def rehearsals(self) -> int:
        """The requests in which another engine would meet nearly all the shapes that these have had."""
        return min(5 * len(self._shapes), self.looks)

    def workload(self) -> Workload:
        """The novelty is the Good-Turing estimate: the share of shapes that came once."""
        with self._lock:
            looks, counts = self.looks or 1, [*self._shapes.values()]
            new = sum(n == 1 and shapes not in self._earlier for shapes, n in self._shapes.items())
            once = new + self.looks - sum(counts) if len(counts) > 1 else 0
            callers = min(max(round(self._callers / looks), 1), _MOST_CALLERS)
            return Workload(self._elements / looks, callers, once / looks)


def are_arrays(feed: Any) -> bool:
    """Whether a plan could take the inputs."""
    return type(feed) is dict and all(type(value) is np.ndarray for value in feed.values())


def size_of(feed: Feed) -> int:
    """The number of elements in a request."""
    return sum([getattr(value, "size", 1) for value in feed.values()])


def _bytes_of(feed: Feed) -> int:
    return sum(value.nbytes for value in feed.values())
