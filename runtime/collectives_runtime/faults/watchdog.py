"""A thread that answers for a busy rank, and ends the job when an error cannot reach the user."""

import atexit
import os
import threading
import time
import traceback
from typing import NoReturn

from collectives_runtime.errors import CollectiveError, CollectiveTimeout

from . import clock
from .diagnosis import Cause, Fault
from .exit import abort_job, say
from .health import Health
from .mailbox import Mailbox
from .messenger import ANSWER_SECONDS, LEAVING_SECONDS, Messenger
from .wording import name_group, name_ranks

TICK_SECONDS = 0.1
#: How long garbage may lie in an output array before the job is ended.
UNOBSERVED_SECONDS = 10.0
#: How long a blocked library call gets to come back, once its group has failed and aborted it.
UNBLOCK_SECONDS = 2.0

#: One for each world that has not been closed by all its ranks, oldest first.
running: list["Watchdog"] = []
os.register_at_fork(after_in_child=running.clear)
#: GPU memory of groups that were left, which must not be freed while peers have it mapped.
_still_mapped: list[object] = []


def exit_patience(timeout: float) -> float:
    """How long an exiting rank waits for ranks that have already missed a deadline."""
    return max(timeout, UNOBSERVED_SECONDS)


class Watchdog(Messenger):
    """Runs from init until the world has been closed or left by all ranks, or until exit."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(mailbox)
        self._stopped = threading.Event()
        self._in_use_at = clock.now()
        self._thread = threading.Thread(target=self._run, name="collectives-watchdog", daemon=True)

    def register(self, health: Health) -> None:
        super().register(health)
        if not health.key:  # not before, or a question could come that the world cannot answer
            for earlier in running.copy():
                earlier.forget_idle_gpus()
            running.append(self)
            self._thread.start()

    def unregister(self, health: Health) -> None:
        if not health.key:
            self._stop()
            self.listen()
            self.mailbox.close()
        super().unregister(health)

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
            health.leave()
            health.mark_closed()
            if health.pending:
                health.pending.leave()
        self.say_goodbye()

    def wait_for_others(self) -> None:
        """They may have questions for this rank, or need a store that it hosts. MPI_Finalize would
        wait for them too, but without answering them or a deadline."""
        patience, deadline = exit_patience(self.groups[()].timeout), None
        awaited = set(range(self.size))
        next_ping = clock.now() + ANSWER_SECONDS
        while self.mailbox.is_open and (awaited := awaited - self.finished):
            self._pause()
            if stalled := self._stalled_ranks():
                deadline = deadline or clock.now() + patience
                if clock.now() > deadline:
                    say(
                        f"collectives: rank {self.rank} has waited {patience:g} s to exit, and "
                        f"{name_ranks(stalled)} still did not arrive. Ending the job."
                    )
                    abort_job()
            elif clock.now() > next_ping:  # with no launcher, nothing else notices a death
                awaited -= self.unresponsive
                self.ping(awaited)
                next_ping = clock.now() + patience
            time.sleep(0.01)
        self._stop()

    def _stalled_ranks(self) -> list[int]:
        """Those that missed a deadline and have not seen the error since. The rest may take as
        long as they like, say to write a checkpoint."""
        stalled: set[int] = set()
        for health in self._healths():
            if isinstance(health.refusal, CollectiveTimeout):
                suspects = health.refusal.missing_ranks or health.members
                stalled |= set(suspects) - self.departures(health).keys()
        return sorted(stalled - self.finished - {self.rank})

    def _stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopped.wait(TICK_SECONDS):
                self.listen()
                for health in self._healths():
                    self._watch(health)
                if self._is_left_by_all():
                    _still_mapped.extend(filter(None, (h.still_mapped for h in self._healths())))
                    with self._lock:
                        self.mailbox.close()
                    break
            for health in self._healths():
                health.release()
        except Exception:
            say(f"{traceback.format_exc()}collectives: rank {self.rank}'s watchdog failed.")
            abort_job()
        running.remove(self)

    def _is_left_by_all(self) -> bool:
        """A rank that has left gives the exception that made it leave time to reach our hook."""
        if self._is_in_use():
            self._in_use_at = clock.now()
        elif clock.now() - self._in_use_at > LEAVING_SECONDS:
            if self.mailbox.is_open:  # or else the goodbye is left for the exit to say
                self.say_goodbye()
            return len(self.finished) == self.size or self.mailbox.why_lost is not None
        return False

    def _is_in_use(self) -> bool:
        return (
            not self.groups[()].is_closed
            or self.last_words is not None
            or any(health.monitor for health in self._healths())
        )

    def _watch(self, health: Health) -> None:
        health.poll()
        if why := self.mailbox.why_lost:  # from now on a dead rank would go unnoticed
            health.adopt(CollectiveError(f"{name_group(health.members)} has failed, because {why}"))
        if self.mailbox.is_open:
            health.notice_departures()
        blocked_since = health.blocked_since
        if blocked_since is not None and clock.now() - blocked_since > health.timeout:
            health.fail(Fault(Cause.DEADLINE, health.recorder.current))
        if health.releases and (health.failed_at is not None or health.have_all_left()):
            health.release()
        if health.failed_at is None:
            return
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
    """Those whose mailbox is of this `kind`."""
    leaving = [watchdog for watchdog in running.copy() if isinstance(watchdog.mailbox, kind)]
    try:
        # All goodbyes come first, because ranks need not have made their worlds in one order.
        for watchdog in leaving:
            watchdog.leave_all()
        for watchdog in leaving:
            watchdog.wait_for_others()
    except BaseException as error:
        say(f"collectives: {error!r} while exiting. Ending the job.")
        abort_job()
