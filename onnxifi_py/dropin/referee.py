"""Get a verdict for a session, from the cache or from a trial, and act on it."""

from __future__ import annotations

import contextlib
import fcntl
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from onnxifi_py.cache_folder import cache_folder
from onnxifi_py.dropin import trial_host
from onnxifi_py.dropin.duel import Duel
from onnxifi_py.dropin.plain import are_intact
from onnxifi_py.dropin.plan import Plan, load_plan
from onnxifi_py.dropin.probe import replaces_weights
from onnxifi_py.dropin.switch import Switch, log
from onnxifi_py.dropin.verdicts import NOISY, Verdict, Verdicts
from onnxifi_py.errors import WorkerError, gist
from onnxifi_py.forking import delays_fork, in_forked_child
from onnxifi_py.runtime.checks.difference import difference, worst
from onnxifi_py.runtime.store import Mapped, make_private
from onnxifi_py.worker.worker import Worker

_PATIENCE = {False: 600, True: 7200}  # seconds for a trial, by whether it is beside live requests
_LOCK = "trial.lock"
_POLL = 0.1  # seconds
_CHANGED = "the model's file has changed or gone since it was loaded"
_COMPARED = 4  # samples, before a plan answers anyone
_turn = [threading.Lock()]  # a file's lock keeps out only other processes


@in_forked_child
def _new_lock() -> None:
    _turn[0] = threading.Lock()


class _CancelledError(Exception):
    pass


class Referee:
    """One attempt at a decision, on the requests seen until it was made."""

    def __init__(self, switch: Switch) -> None:
        self._switch, self._plain = switch, switch.plain
        self._options = switch.plain.arguments["sess_options"]
        self._samples, self._workload = switch.traffic.samples(), switch.traffic.workload()
        self._cancelled = threading.Event()
        self._worker: Worker | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def cancel(self) -> None:
        """From any thread. The switch is then left as it is."""
        self._cancelled.set()
        if worker := self._worker:
            worker.kill()

    def recall(self) -> None:
        """Switch to the plan that an earlier trial found for requests of this size, if there is one."""
        with contextlib.suppress(Exception):  # a trial comes in due course, and says what is wrong
            self._open(cache_folder())
            if verdict := self._verdicts.latest_win(self._workload):
                self._act_on(verdict)
        self._samples = []

    def decide(self, *, live: bool) -> None:
        """Settle the switch, begin a duel, or postpone. A failure is never the service's."""
        try:
            with self._only_trial() as folder:
                if self._acts_on_stored(folder, live):
                    return
                verdict = self._trial(live) | {"workload": self._workload}
                self._verdicts.add(verdict)
            if not self._act_on(verdict):
                self._switch.stay(self._switch.reason)
        except _CancelledError:
            pass
        except Exception as error:
            if not self._cancelled.is_set():
                self._switch.stay(f"the trial failed: {gist(error)}")
        finally:
            self._samples = []
            if self._scratch:  # what is mapped outlasts it
                self._scratch.cleanup()

    def _acts_on_stored(self, own: Path, live: bool) -> bool:
        """A cache that cannot be written may still hold a verdict."""
        self._open(cache_folder() or own)
        verdict = self._verdicts.find(self._workload, promising_too=live)
        if verdict and self._act_on(verdict):
            return True
        if self._folder != own:
            self._open(own)
        return False

    @delays_fork
    def _open(self, folder: Path | None) -> None:
        if not are_intact(self._plain.stamps):
            raise OSError(_CHANGED)
        assert folder
        self._folder = folder
        self._verdicts = Verdicts(folder, self._switch, self._options)

    @contextlib.contextmanager
    def _only_trial(self) -> Iterator[Path]:
        """One runs on a machine at a time, in this folder. The others wait, and then find its verdict."""
        turn = _turn[0]
        self._wait_until(lambda: turn.acquire(blocking=False))
        try:  # only now, since closing the file would end another thread's lock on it
            with self._lock_file() as lock:
                self._wait_until(partial(_locks, lock))
                yield Path(lock.name).parent
        finally:
            turn.release()

    def _lock_file(self) -> TextIO:
        """In the cache, or if that is off or cannot be written, in a folder for this trial alone."""
        with contextlib.suppress(OSError):
            if folder := cache_folder():
                make_private(folder)
                return (folder / _LOCK).open("a")
        log.info("The cache is off or cannot be written, so no verdict is kept")
        self._scratch = tempfile.TemporaryDirectory(prefix="onnxifi-")
        return Path(self._scratch.name, _LOCK).open("a")

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._cancelled.wait(_POLL):
                raise _CancelledError

    def _trial(self, live: bool) -> Verdict:
        """The bundled engines are probed in workers of their own only after one has killed the trial."""
        request = {
            "source": self._plain.source,
            "samples": self._samples,
            "workload": self._workload,
            "wishes": self._switch.wishes.pickled,
            "threads": self._options.intra_op_num_threads,
            "folder": self._folder,
            "live": live,
        }
        for probes in (True,) if self._switch.wishes.backends else (False, True):
            self._worker = worker = Worker(trial_host.__file__, None, _PATIENCE[live])
            try:
                if not self._cancelled.is_set():
                    verdict: Verdict = worker.call("run", request | {"probes": probes})
                    if not are_intact(self._plain.stamps):
                        raise OSError(_CHANGED)
                    return verdict
            except WorkerError as error:
                problem = gist(error)
            except Exception as error:
                problem = gist(error)
                break
            finally:
                worker.kill()
            if self._cancelled.is_set():
                raise _CancelledError
        raise WorkerError(problem)

    def _act_on(self, verdict: Verdict) -> bool:
        """False if its plan cannot be used here."""
        switch, outcome = self._switch, verdict["outcome"]
        plan = self._in_lasting_thread(verdict) if "plan" in verdict else None
        if self._cancelled.is_set():
            raise _CancelledError
        switch.verdict = verdict
        if isinstance(plan, str):
            switch.reason = plan
            return False
        if plan is None:
            (switch.stay if outcome == "lost" else switch.postpone)(verdict["reason"])
        elif outcome == "won":
            switch.adopt(plan, f"it is right, and has {verdict['speed']:.2f} times the speed")
        else:
            on_end, traffic = partial(self._after_duel, plan, verdict), switch.traffic
            switch.compare(plan, Duel(on_end, traffic.rehearsals, self._workload.callers))
        return True

    def _after_duel(self, *outcome: Any) -> None:
        """Freeing an engine takes longer than a request."""
        self._switch.in_thread(partial(self._end_duel, *outcome), daemon=False)

    def _end_duel(
        self, plan: Plan, verdict: Verdict, won: bool | None, speeds: list[float]
    ) -> None:
        switch, speed = self._switch, statistics.geometric_mean(speeds)
        if won is None:
            switch.postpone(NOISY)
            return
        said = f"has {speed:.2f} times the speed on live requests"
        switch.verdict = verdict = verdict | {"outcome": "won" if won else "lost", "speed": speed}
        if won:
            switch.adopt(plan, f"it is right, and {said}")
        else:
            verdict["reason"] = f"{verdict.pop('plan')['label']} {said}, which is no clear gain"
            switch.stay(verdict["reason"])
        if not self._scratch:
            self._verdicts.add(verdict)
        switch.outlast_requests()

    def _in_lasting_thread(self, verdict: Verdict) -> Plan | str:
        """An engine crashes if the interpreter ends under it, as it may under a daemon."""
        found: list[Plan | str] = []

        def load() -> None:
            try:
                found.append(self._loaded(verdict))
            except Exception as error:
                found.append(f"{verdict['plan']['label']} cannot be used: {gist(error)}")

        if not threading.current_thread().daemon:
            load()
        elif threading.main_thread().is_alive():
            (thread := threading.Thread(target=load, name="onnxifi", daemon=False)).start()
            thread.join()
        return found[0] if found else "the program is ending"

    def _loaded(self, verdict: Verdict) -> Plan:
        """The plan, once it has given this very session's answers."""
        record, plain = verdict["plan"], self._plain
        backup = Mapped(self._folder / record["backup"])
        probe = bytes(Mapped(self._folder / record["probe"]).data())
        if replaces_weights(self._options, probe):
            raise ValueError("this session's options replace weights")
        shapes = {port.name: port.shape for port in plain.get().get_inputs()}  # with overrides
        ports = [(n, t, shapes.get(n) or dims) for n, t, dims in record.get("inputs", ())]
        record, backends = record | {"inputs": ports}, self._switch.wishes.backends
        plan = delays_fork(load_plan)(record, self._folder, self._options, backends)
        for feed in (self._samples * 2)[-_COMPARED:]:
            outputs = plan.run(None, feed)
            plan.settle()
            if not verdict["random"]:
                found = worst(map(difference, outputs, plain.get().run(None, feed)))
                if not found.is_within(verdict["tolerance"]):
                    raise ValueError(f"it differs from this session: {found}")
        plain.stamps = {**plain.stamps, **verdict["files"]}
        plain.backup = lambda: bytes(backup.data())
        return plan


def _locks(file: Any) -> bool:
    """With the kind of lock that a forked child does not inherit."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a file system without locks
        pass
    return True
