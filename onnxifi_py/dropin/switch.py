"""Which engine answers a session's requests, and when to think about that again."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from onnxifi_py.cache_folder import cache_folder
from onnxifi_py.dropin.plain import Plain
from onnxifi_py.dropin.traffic import Feed, Traffic, Workload
from onnxifi_py.dropin.wishes import Wishes
from onnxifi_py.forking import delays_fork, in_forked_child
from onnxifi_py.memory import return_free_memory

if TYPE_CHECKING:
    from onnxifi_py.dropin.duel import Duel
    from onnxifi_py.dropin.plan import Plan
    from onnxifi_py.dropin.referee import Referee

BUSY = 10.0  # seconds of work before a trial, and between two reviews of its winner
_GLANCE, _IDLE = 0.05, 0.5  # seconds without a request that show a session not to be serving
_SURE = 1.3  # a speed that no change of workload is likely to undo
_MOST_DECLINED = 0.25  # of the requests
log = logging.getLogger("onnxifi_py")
_switches: weakref.WeakSet[Switch] = weakref.WeakSet()


class Switch:
    """`state` is "watching", "trying" in a worker, "comparing" on live requests, or "settled"."""

    def __init__(self, name: str, plain: Plain, wishes: Wishes) -> None:
        self._name, self.plain, self.wishes = name, plain, wishes
        self.answer: Callable[..., Any] = self._answer
        self.state, self.reason = "watching", "it has not been busy for long enough to try others"
        self.verdict: Mapping[str, Any] = {}
        self.plan: Plan | None = None
        self.duel: Duel | None = None
        self.traffic = Traffic()
        self._due = BUSY
        self._has_looked_up = False
        self._counts = 0, 0  # the plan's runs and those that it declined, at the last review
        self._start_afresh()
        _switches.add(self)

    def _start_afresh(self) -> None:
        self._flying: list[None] = []  # one for each run under way
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._referee: Referee | None = None

    def _answer(self, names: Sequence[str] | None, feed: Feed, run_options: object) -> Any:
        if run_options is not None:  # only onnxruntime can be terminated, or load an adapter
            return self.plain.pin().run(names, feed, run_options)
        plan, duel, flying = self.plan, self.duel, self._flying
        if duel and not (turn := duel.begin()) % 2:
            plan = None
        flying.append(None)
        started = perf_counter()
        try:
            if plan is None or (outputs := plan(names, feed)) is None:
                outputs = self.plain.get().run(names, feed)
                if plan:
                    plan.fallback_runs += 1
        except BaseException:
            if duel:
                duel.note(turn, feed, None)
            raise
        finally:
            flying.pop()
        traffic, seconds = self.traffic, perf_counter() - started
        traffic.busy += seconds
        if duel:
            duel.note(turn, feed, seconds)
        if traffic.busy >= traffic.next_look:
            traffic.look(feed, outputs, len(flying) + 1)
            if traffic.busy >= self._due or (not self._has_looked_up and traffic.looks > 1):
                self._attend()
        return outputs

    def _attend(self) -> None:
        """No request waits for another that is here."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._has_looked_up:
                self._has_looked_up = True
                if self.state == "watching" and self._may_have_verdict():
                    self.in_thread(lambda: self._new_referee().recall(), daemon=False)
            elif self.state == "watching" and not (self._thread and self._thread.is_alive()):
                if self.traffic.looks:
                    self._start_trial()
            elif self.state == "settled" and self.plan and self.traffic.busy >= self._due:
                self._review(self.plan)
        finally:
            self._lock.release()

    def _may_have_verdict(self) -> bool:
        """A verdict's file is named for the model's size too, so that a miss costs next to nothing."""
        with contextlib.suppress(OSError):
            if folder := cache_folder():
                return any(name.endswith(self.suffix) for name in os.listdir(folder))
        return False

    @property
    def suffix(self) -> str:
        """Of the file with its verdicts."""
        source = self.plain.source
        return (
            f".{len(source) if isinstance(source, bytes) else self.plain.stamps[source][0]}.trial"
        )

    def in_thread(self, job: Callable[[], None], *, daemon: bool) -> None:
        """Do a job that no request should wait for."""
        self._thread = threading.Thread(target=job, name="onnxifi", daemon=daemon)
        try:
            self._thread.start()
        except RuntimeError:  # the interpreter is ending, or has no thread left
            self._thread = None
            self.postpone("no thread could be started")

    @delays_fork
    def _new_referee(self) -> Referee:
        from onnxifi_py.dropin.referee import Referee

        self._referee = Referee(self)
        return self._referee

    def _review(self, plan: Plan) -> None:
        """Go back to onnxruntime if the requests are no longer those that the plan won on."""
        traffic, self.traffic = self.traffic, self.traffic.continued()
        runs, declined = plan.runs - self._counts[0], plan.fallback_runs - self._counts[1]
        self._counts = plan.runs, plan.fallback_runs
        change = traffic.workload().change_from(Workload(*self.verdict["workload"]))
        if declined > _MOST_DECLINED * (runs + declined):
            self.stay("the winner of the trial declines too many requests")
        elif change and self.verdict["speed"] < _SURE:
            self.in_thread(lambda: self._watch_again(change), daemon=False)
        elif not declined and self.plain.session and not self.plain.is_pinned:
            self.in_thread(self._release, daemon=False)

    def _watch_again(self, change: str) -> None:
        self.plain.get()
        self.plan, self.traffic, self._due = None, Traffic(), BUSY
        self._enter("watching", f"since the trial, {change}")

    def _enter(self, state: str, reason: str) -> None:
        self.state, self.reason = state, reason
        log.info("%s: %s, on %s: %s", self._name, state, self.engine, reason)

    @property
    def engine(self) -> str:
        """What answers now."""
        if (plan := self.plan) is None:
            return "onnxruntime"
        return f"{plan.label} and onnxruntime" if self.duel else plan.label

    def postpone(self, reason: str) -> None:
        """There is no verdict. Try again after three times as long."""
        self.plan = self.duel = None
        self._due = 4 * max(self.traffic.busy, BUSY)
        self._enter("watching", reason)

    def stay(self, reason: str) -> None:
        """Settle on onnxruntime, which then gets the requests directly."""
        self.answer = self.plain.pin().run
        self.plan = self.duel = None
        self.traffic = Traffic(keeps_samples=False)
        self._enter("settled", reason)

    def compare(self, plan: Plan, duel: Duel) -> None:
        """Let the plan and onnxruntime take turns with the requests."""
        self.duel, self.plan = duel, plan
        self._enter("comparing", "they are taking turns")

    def adopt(self, plan: Plan, reason: str) -> None:
        """Settle on the plan, and free onnxruntime."""
        self.traffic, self._due = self.traffic.continued(), BUSY
        self._counts = plan.runs, plan.fallback_runs
        self.plan, self.duel = plan, None
        self._enter("settled", reason)
        self._release()

    def _release(self) -> None:
        engine = self.plain.release()
        self.outlast_requests()
        del engine
        return_free_memory()

    def outlast_requests(self) -> None:
        """Whoever lets go of an engine last has to free it, which no request should have to do."""
        if self._flying:
            time.sleep(_IDLE)

    def interrupt(self) -> None:
        """End the trial, or whatever else goes on beside the requests."""
        while (thread := self._thread) and thread.is_alive():
            if self._referee:
                self._referee.cancel()
            thread.join(0.01)

    def settle(self) -> None:
        """Decide now, in place of whatever is going on."""
        with self._lock:
            if self.state != "settled" and self._is_serving(_GLANCE):
                self._settle_beside_requests()
            self.interrupt()
            if self.state != "settled":
                unseen = "no request has been seen that has only arrays, and no run options"
                self.postpone("settle() was called" if self.traffic.looks else unseen)
                self._due = BUSY
                if self.traffic.looks:
                    self._new_referee().decide(live=False)

    def _is_serving(self, seconds: float) -> bool:
        """Whether other threads make requests within so long."""
        traffic, busy = self.traffic, self.traffic.busy
        time.sleep(seconds)
        return bool(self._flying) or traffic.busy != busy or self.traffic is not traffic

    def _settle_beside_requests(self) -> None:
        """A trial at full speed would slow those, and be too noisy. It waits for as long as they come."""
        if self._thread and self.state == "watching":
            self._thread.join()
        if self.state == "watching" and self.traffic.looks:
            self._start_trial()
        while self.state in ("trying", "comparing") and self._is_serving(_IDLE):
            pass
        if self._thread and self.state == "settled":
            self._thread.join()

    def _start_trial(self) -> None:
        self._enter("trying", "a worker is trying the candidates, for minutes on a busy machine")
        self.in_thread(lambda: self._new_referee().decide(live=True), daemon=True)

    def close(self) -> None:
        """End the trial, and let go of both engines. It waits for nothing."""
        if self._referee:
            self._referee.cancel()
        self.plan = self.duel = self._referee = self.plain.session = self.plain.backup = None
        self.state, self.traffic = "settled", Traffic(keeps_samples=False)
        del self.answer


@in_forked_child
def _leave_the_parents_trials() -> None:
    for switch in _switches:
        switch._start_afresh()
        switch.plain.lock = threading.Lock()
        if switch.state != "settled":
            switch.postpone("this process was forked")
            switch._due, switch._has_looked_up = BUSY, False
        switch.traffic._lock = threading.Lock()
