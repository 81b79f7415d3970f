"""A thread that answers for a busy rank, and ends the job when an error cannot reach the user."""

import atexit
import functools
import os
import threading
import time
import traceback
from typing import Any, NoReturn

from mpi4py import MPI

from ..faults.diagnosis import Cause, Fault
from ..faults.health import Health
from .messenger import Messenger
from .startup import abort_job, say

TICK_SECONDS = 0.1
#: How long garbage may lie in an output array before the job is ended.
UNOBSERVED_SECONDS = 10.0

_running: list["Watchdog"] = []


def exit_patience(timeout: float) -> float:
    """After a failure, how long an exiting rank waits for the others to exit too."""
    return max(timeout, UNOBSERVED_SECONDS)


class Watchdog(Messenger):
    """Runs from init until the world has closed on all ranks, or else until the process exits."""

    def __init__(self, comm: Any, timeout: float) -> None:
        super().__init__(comm)
        self._timeout, self._pid = timeout, os.getpid()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="collectives-watchdog", daemon=True)
        self._thread.start()
        _running.append(self)
        _stop_before_finalize()

    def unregister(self, health: Health) -> None:
        super().unregister(health)
        if not health.key:
            self._stop()
            self.close()

    def _stop(self) -> None:
        _running.remove(self)
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(TICK_SECONDS):
                self.pump()
                for health in list(self.groups.values()):
                    self._watch(health)
        except Exception:
            self._end_job(f"the watchdog failed:\n{traceback.format_exc()}")

    def _watch(self, health: Health) -> None:
        health.poll()
        issued, blocked_since = health.journal.count, health.blocked_since
        gone = tuple(
            rank
            for rank, departure in list(self.departures.get(health.key, {}).items())
            if departure.issued < issued and self.has_left(health.key, rank)
        )
        if gone:
            first_lost = min(self.departures[health.key][rank].issued for rank in gone) + 1
            health.fail(Fault(Cause.DEPARTURE, first_lost, gone))
        if blocked_since is not None and time.monotonic() - blocked_since > health.timeout:
            health.fail(Fault(Cause.DEADLINE, health.journal.current))
            self._end_job(
                f"this rank is blocked in a library call, and cannot raise {health.refusal!r}"
            )
        if (
            _hides_garbage(health)
            and time.monotonic() - (health.failed_at or 0) > UNOBSERVED_SECONDS
        ):
            self._end_job(
                f"nothing has raised this error for {UNOBSERVED_SECONDS:g} s: {health.refusal}"
            )

    def _end_job(self, reason: str) -> NoReturn:
        say(f"collectives, rank {self.comm.rank}: {reason}\nEnding the job.")
        abort_job()

    def _say_goodbye(self) -> None:
        for health in list(self.groups.values()):
            if health.monitor and health.failed_at is None:
                while not health.monitor.is_idle() and health.failed_at is None:
                    time.sleep(0.01)  # each call on the GPU has its own deadline
            health.poll()
            if _hides_garbage(health):
                self._end_job(f"exiting with an error that nothing has raised: {health.refusal}")
            health.leave()
        self.send(range(self.comm.size), "exit", (), None)

    def _wait_for_others(self) -> None:
        """MPI_Finalize would wait for them too, but without answering them or a deadline."""
        deadline = None
        while len(self.exiting) < self.comm.size - 1:
            self.pump()
            time.sleep(0.005)
            if deadline is None and any(h.failed_at for h in list(self.groups.values())):
                deadline = time.monotonic() + exit_patience(self._timeout)
            if deadline and time.monotonic() > deadline:
                late = sorted(set(range(self.comm.size)) - self.exiting - {self.comm.rank})
                self._end_job(f"ranks {late} have not exited after a failure")
        self._stop()


def _hides_garbage(health: Health) -> bool:
    if health.failed_at is None or health.observed:
        return False
    return health.monitor is not None and health.monitor.lost_results


@atexit.register
def _leave_open_worlds(*_: Any) -> None:
    watchdogs = [watchdog for watchdog in _running if watchdog._pid == os.getpid()]
    try:
        for watchdog in watchdogs:
            watchdog._say_goodbye()
        for watchdog in watchdogs:
            watchdog._wait_for_others()
    except BaseException as error:
        say(f"collectives: {error!r} while exiting. Ending the job.")
        abort_job()


@functools.cache
def _stop_before_finalize() -> None:
    """MPI_Finalize first deletes the attributes of COMM_SELF, also when the user calls it."""
    keyval = MPI.Comm.Create_keyval(delete_fn=_leave_open_worlds)
    MPI.COMM_SELF.Set_attr(keyval, True)
