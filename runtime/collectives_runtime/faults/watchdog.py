"""A thread that answers for a busy rank, and ends the job when an error cannot reach the user."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from collectives_runtime.errors import CollectiveError, CollectiveTimeout

from . import clock
from .diagnosis import Cause, Fault
from .exit import abort_job, say
from .health import Health, Key
from .messenger import ANSWER_SECONDS, DYING_SECONDS, LEAVING_SECONDS, Messenger
from .out_of_band import OutOfBand
from .record import own_record
from .wording import name_group, name_ranks

TICK_SECONDS = 0.1
#: How long garbage may lie in an output array before the job is ended.
UNOBSERVED_SECONDS = 10.0
#: How long a blocked library call gets to come back, once its group has failed and aborted it.
UNBLOCK_SECONDS = 2.0

#: One for each world that has not been left by all its ranks, oldest first.
running: list["Watchdog"] = []
os.register_at_fork(after_in_child=running.clear)
#: GPU memory of groups that were left, which must not be freed while peers have it mapped.
_still_mapped: list[object] = []


def exit_patience(timeout: float) -> float:
    """How long an exiting rank waits for ranks that have already missed a deadline."""
    return max(timeout, UNOBSERVED_SECONDS)


class Watchdog(Messenger):
    """Runs from init until all ranks have finished with the world."""

    def __init__(self, out_of_band: OutOfBand) -> None:
        super().__init__(out_of_band)
        self._stopped, self._tidying = threading.Event(), threading.RLock()
        self._goodbye_at = 0.0
        self._lost_at: float | None = None
        self._finished_at: float | None = None
        #: Closed here, and not yet forgotten.
        self._closed: dict[Key, Health] = {}
        self._thread = threading.Thread(target=self._run, name="collectives-watchdog", daemon=True)

    def register(self, health: Health) -> None:
        super().register(health)
        if not health.key:  # not before, or a question could come that the world cannot answer
            for earlier in running.copy():
                earlier.forget_idle_gpus()
                earlier.tidy()
            running.append(self)
            self._thread.start()

    def retire(self, health: Health) -> None:
        self._closed[health.key] = health
        if not health.key and sys.exception():  # which gets time to reach our hook
            self._goodbye_at = clock.now() + LEAVING_SECONDS
        self.tidy()

    def tidy(self) -> None:
        """Let go of the groups that all ranks have left, and at last of the world.

        Not only the watchdog calls this, because its thread may be barred from MPI."""
        with self._tidying:
            out_of_band = self.out_of_band
            if self._stopped.is_set() or not (out_of_band.is_open or out_of_band.why_lost):
                return
            self.listen()
            for health in list(self._closed.values()):
                if health.is_deserted and health.key and not health.monitor:
                    self._let_go(self._closed.pop(health.key))
                    self.forget(health)
            if not self.has_said_goodbye and not self._is_in_use():
                self.say_goodbye()
            if self.has_said_goodbye and self._have_all_finished():
                with self._lock:
                    if not out_of_band.close(self.gone):
                        return
                for health in self._healths():
                    self._let_go(health)
                self._stopped.set()

    def forget_idle_gpus(self) -> None:
        """Of groups that were left. This calls CUDA, which the watchdog's own thread never may."""
        for health in self._healths():
            if health.is_closed and health.monitor and health.monitor.is_idle():
                health.poll()
                if not health.hides_garbage:
                    health.monitor = None

    def leave_all(self) -> None:
        """The process is ending, or its bootstrap is, with groups still open."""
        for health in self._healths():
            if health.pending and not health.is_closed:
                health.pending.finish_at_exit()
                if health.has_lost_a_call and not health.observed:
                    self._end_job(health, "is exiting with a failed call, and never saw")
        for health in self._healths():
            while health.monitor and health.can_fail and not health.monitor.is_idle():
                self._pause()
                health.poll()  # each call on the GPU has its own deadline
            health.poll()
            if health.hides_garbage:
                self._end_job(health, "is exiting with wrong results, and never saw")
            health.close()
        self.say_goodbye()

    def waiting_for_others(self) -> Iterator[bool]:
        """They may have questions for this rank, or need a store that it hosts. MPI_Finalize would
        wait for them too, but without answering them or a deadline."""
        patience, deadline = exit_patience(self.groups[()].timeout), None
        next_ping, rounds, answered_at = clock.now() + ANSWER_SECONDS, 0, clock.now()
        while self.out_of_band.is_open and not self._stopped.is_set():
            self.tidy()
            if not self.out_of_band.why_silent(waits_on_host=True):
                answered_at = clock.now()
            if stalled := self._stalled_ranks():
                deadline = deadline or clock.now() + patience
                if clock.now() > deadline:
                    say(
                        f"collectives: rank {self.rank} has waited {patience:g} s to exit, and "
                        f"{name_ranks(stalled)} still did not arrive. Ending the job."
                    )
                    abort_job()
            elif clock.now() > next_ping and not self.out_of_band.is_supervised:
                is_cut_off = clock.now() > answered_at + patience  # so no goodbye could come
                suspects = set(range(self.size)) if is_cut_off else self.unresponsive
                if silent := suspects - self.finished():
                    self.write_off(silent)
                self.ping(self._ranks_to_ping(rounds))
                next_ping, rounds = clock.now() + patience, rounds + 1
            yield True
        self.tidy()
        self._stopped.set()
        self._thread.join()

    def _ranks_to_ping(self, turn: int) -> set[int]:
        """Nothing else notices a death on another host. The ranks that wait share the others out,
        and differently each time, because one of them may have died too."""
        finished = self.finished()
        waiting = sorted(finished - self.gone() | {self.rank})
        unseen = set(range(self.size)) - finished - self.neighbours.processes.keys()
        return {rank for rank in unseen if waiting[(rank + turn) % len(waiting)] == self.rank}

    def _stalled_ranks(self) -> list[int]:
        """Those that missed a deadline and have not seen the error since. The rest may take as
        long as they like, say to write a checkpoint."""
        stalled: set[int] = set()
        for health in self._healths():
            if isinstance(health.refusal, CollectiveTimeout):
                suspects = health.refusal.missing_ranks or health.members
                stalled |= set(suspects) - self.departures(health).keys()
        return sorted(stalled - self.finished() - {self.rank})

    def _run(self) -> None:
        try:
            while not self._stopped.wait(TICK_SECONDS):
                self._tick()
        except Exception:
            say(f"{traceback.format_exc()}collectives: rank {self.rank}'s watchdog failed.")
            abort_job()
        running.remove(self)

    def _tick(self) -> None:
        if record := own_record():
            record.beat()
        self.listen()
        for health in self._healths():
            self._watch(health)
        if self._closed:
            self.tidy()

    def _let_go(self, health: Health) -> None:
        if health.still_mapped:
            _still_mapped.append(health.still_mapped)
            health.still_mapped = None
        health.release()

    def _is_in_use(self) -> bool:
        return (
            () not in self._closed
            or clock.now() < self._goodbye_at
            or self.last_words is not None
            or any(health.monitor for health in self._healths())
        )

    def _have_all_finished(self) -> bool:
        if self.out_of_band.why_lost:
            return True
        if len(self.finished()) < self.size:
            return False
        # A goodbye can overtake a departure, and a rank may never have got into some group.
        self._finished_at = self._finished_at or clock.now()
        return not self._left or clock.now() > self._finished_at + LEAVING_SECONDS

    def _notice_loss(self, health: Health, why: str) -> None:
        """From now on a dead rank would go unnoticed. Calls that are about to end may do so."""
        self._lost_at = self._lost_at or clock.now()
        if clock.now() > self._lost_at + DYING_SECONDS and health.can_fail:
            dead = sorted(self.neighbours.dead())
            deaths = f"; {name_ranks(dead)} died" if dead else ""
            what = name_group(health.members)
            health.adopt(CollectiveError(f"{what} has failed, because {why}{deaths}"))

    def _watch(self, health: Health) -> None:
        health.poll()
        if why := self.out_of_band.why_lost:
            self._notice_loss(health, why)
        if self.out_of_band.is_open:
            health.notice_departures()
            if health.comparison:
                health.comparison.advance()
        blocked_since = health.blocked_since
        if blocked_since is not None and clock.now() - blocked_since > health.timeout:
            health.fail(Fault(Cause.DEADLINE, health.recorder.current))
        if health.failed_at is None:
            return
        if health.releases:
            with self._tidying:
                health.release()
        now, blocked_since = clock.now(), health.blocked_since
        if blocked_since and now - max(blocked_since, health.failed_at) > UNBLOCK_SECONDS:
            self._end_job(health, "is blocked in a library call, so it cannot raise")
        if health.hides_garbage and now - health.failed_at > UNOBSERVED_SECONDS:
            self._end_job(
                health, f"has held wrong results for {UNOBSERVED_SECONDS:g} s without seeing"
            )

    def _end_job(self, health: Health, trouble: str) -> NoReturn:
        error = f"the {type(health.refusal).__name__} of {name_group(health.members)}"
        say(f"collectives: rank {self.rank} {trouble} {error}. Ending the job.")
        abort_job()


@atexit.register
def leave_open_worlds(kind: type = object) -> None:
    """Those whose `OutOfBand` is of this `kind`."""
    leaving = [watchdog for watchdog in running.copy() if isinstance(watchdog.out_of_band, kind)]
    try:
        # All side by side, because ranks need not have made their worlds in one order.
        for watchdog in leaving:
            watchdog.leave_all()
        waits = [watchdog.waiting_for_others() for watchdog in leaving]
        while waits := [wait for wait in waits if next(wait, False)]:
            time.sleep(0.01)
    except BaseException as error:
        say(f"collectives: {error!r} while exiting. Ending the job.")
        abort_job()
