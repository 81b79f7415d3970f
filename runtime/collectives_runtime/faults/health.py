"""Whether a group can still be used, and the one road by which it fails."""

import contextlib
import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

from ..errors import ArgumentError, CollectiveError
from .diagnosis import Cause, Fault, Testimony, abbreviate, diagnose, recent_activity
from .journal import Journal, as_record

#: Names a group on all its ranks: its parent's key, which split made it, and which of the lists.
Key = tuple[int, ...]


class Witnesses(Protocol):
    """The other ranks, as far as they can be reached outside any collective."""

    def register(self, health: "Health") -> None: ...

    def unregister(self, health: "Health") -> None: ...

    def ask(self, key: Key, number: int, ranks: Sequence[int]) -> dict[int, Testimony] | None:
        """Answers from those that give one in time. None if asking is impossible."""

    def announce(self, health: "Health", error: CollectiveError, report: str) -> None:
        """Show the report, and fail the group on its other ranks."""

    def leave(self, health: "Health") -> None:
        """Tell the group that this rank will make no more calls."""

    def has_left(self, key: Key, rank: int) -> bool: ...


class Monitor(Protocol):
    """A view of the work that a GPU runs after the call that issued it has returned."""

    def poll(self) -> Fault | None: ...

    def abort(self) -> None:
        """End all waits, without blocking."""

    def is_idle(self) -> bool: ...

    @property
    def started(self) -> int: ...

    @property
    def lost_results(self) -> bool:
        """Whether a call gave up, and so left garbage in its output."""


class Health:
    def __init__(
        self,
        members: tuple[int, ...],
        position: int,
        timeout: float,
        witnesses: Witnesses,
        key: Key = (),
        parent: "Health | None" = None,
    ) -> None:
        self.members, self.position, self.rank = members, position, members[position]
        self.timeout, self.witnesses, self.key = timeout, witnesses, key
        self.journal: Journal = Journal(members, parent.journal if parent else None)
        self.monitor: Monitor | None = None
        #: Why calls are refused: a failure, or that the group is closed.
        self.refusal: CollectiveError | None = None
        self.failed_at: float | None = None
        #: Whether the failure has been raised to the user.
        self.observed = False
        #: When a call that Python cannot interrupt began.
        self.blocked_since: float | None = None
        self.has_left = False
        self._mismatch_at: int | None = None
        self._failing = threading.RLock()
        witnesses.register(self)

    def child(self, positions: Sequence[int], index: int) -> "Health":
        """The health of list `index` of the split that is under way."""
        members = tuple(self.members[position] for position in positions)
        key = (*self.key, self.journal.count, index)
        return Health(members, members.index(self.rank), self.timeout, self.witnesses, key, self)

    def poll(self) -> None:
        """Take note of a fault on the GPU."""
        if self.monitor and not self.refusal and (fault := self.monitor.poll()):
            self.fail(fault)

    def check(self) -> None:
        """Raise if the group has failed or is closed."""
        self.poll()
        if self.refusal:
            error = copy.copy(self.refusal)
            if self.observed:
                error.add_note("The group failed earlier, and refuses all further calls.")
            self.observed = self.failed_at is not None
            raise error

    def give_up(self, cause: Cause, absent: Iterable[int] = ()) -> None:
        """Fail the current call and raise. `absent` are the positions known to be missing."""
        ranks = tuple(self.members[position] for position in absent)
        self.fail(Fault(cause, self.journal.current, ranks))
        self.check()

    def fail(self, fault: Fault) -> None:
        """Ask the other ranks what they did, report it, and refuse further calls."""
        with self._failing:
            if self.refusal:
                return
            if fault.cause is Cause.MISMATCH:
                self._mismatch_at = fault.number
            involved, entry = self.members, self.journal.find(fault.number)
            if entry and entry[1].peer is not None:
                involved = (self.rank, self.members[entry[1].peer])
                fault = replace(fault, absent=involved[1:])
            others = [rank for rank in involved if rank != self.rank]
            answers = self.witnesses.ask(self.key, fault.number, others)
            testimonies = {**(answers or {}), self.rank: self.testify(fault.number, own=True)}
            error = diagnose(
                fault, involved, self.rank, testimonies, self.timeout, could_ask=answers is not None
            )
            self.condemn(error)

    def condemn(self, error: CollectiveError) -> None:
        """Fail the group on every rank."""
        if not self.refusal:
            report = f"{type(error).__name__}: {error}\n{recent_activity(self.journal, self.rank)}"
            self.witnesses.announce(self, error, report)
            self.adopt(error)

    def adopt(self, error: CollectiveError) -> None:
        """Fail the group on this rank."""
        if not self.refusal:
            self.failed_at, self.refusal = time.monotonic(), error
            if self.monitor:
                self.monitor.abort()

    def interrupted(self, error: BaseException) -> None:
        """A call ended half way, so this rank is out of step with the others."""
        if not self.refusal:
            group = abbreviate(self.members)
            self.adopt(CollectiveError(f"a call in group {group} was cut short by {error!r}"))
            self.observed = True
            self.leave()

    def leave(self) -> None:
        if not self.has_left:
            self.has_left = True
            self.witnesses.leave(self)

    def mark_closed(self) -> None:
        self.refusal = self.refusal or ArgumentError(f"group {abbreviate(self.members)} is closed")

    def testify(self, number: int, *, own: bool = False) -> Testimony:
        journal = self.journal
        if not own and self._mismatch_at is not None:
            number = self._mismatch_at
        elif not own and number < 0:  # each rank numbers its sends and recvs by itself
            number = journal.current if journal.current < 0 else 0
        entry, last = journal.find(number), journal.recent(1, all_groups=True)
        return Testimony(
            as_record(entry) if entry else None,
            last[0] if last else None,
            journal.count,
            self.monitor.started if self.monitor else 0,
            self.has_left,
        )

    def wait(
        self,
        done: Callable[[], bool],
        absent: Callable[[], Iterable[int]] = tuple,
        *,
        deadline: bool = True,
    ) -> None:
        """Poll `done` until it holds, the group fails, or the deadline passes."""
        for waited in backoff():
            if done():
                return
            if waited > 1e-3:
                self.check()
                if deadline and waited > self.timeout:
                    self.give_up(Cause.DEADLINE, absent())

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Around a library call with no deadline. If it overstays, the watchdog ends the job."""
        self.blocked_since = time.monotonic()
        try:
            yield
        finally:
            self.blocked_since = None


def backoff() -> Iterator[float]:
    """Seconds waited so far, for ever, with pauses that stay a small share of them."""
    yield 0.0
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        if waited > 0.05:
            time.sleep(min(waited / 1000, 2e-3))
        elif waited > 2e-5:
            os.sched_yield()  # a peer may need this core
        yield waited
