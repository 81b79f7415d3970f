"""Threads that meet as ranks would, and know at once when none of them can go on."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.clock import wait_in_naps
from collectives_runtime.faults.diagnosis import Cause, Fault, Question, RankStatus
from collectives_runtime.faults.health import ISSUED, Health, Key, is_in_background
from collectives_runtime.faults.neighbours import Process
from collectives_runtime.faults.out_of_band import Departure
from collectives_runtime.ops.calls import Link

from .turns import Turns, letting_others_run


class RankThread(threading.Thread):
    """The thread of one simulated rank."""

    def __init__(self, run: Callable[[int], None], rank: int, turns: Turns) -> None:
        """`turns` are shared by the ranks of a simulation, which need not take them."""
        super().__init__(target=run, args=(rank,), name=f"rank {rank}", daemon=True)
        self.turns = turns


@dataclass
class _Meeting:
    #: World ranks, in the order in which their values are combined.
    ranks: Sequence[int]
    arrivals: dict[int, tuple[int, Any]] = field(default_factory=dict)
    result: Any = None
    is_over: bool = False

    @property
    def absent(self) -> tuple[int, ...]:
        return tuple(rank for rank in self.ranks if rank not in self.arrivals)


@dataclass(eq=False)
class _Wait:
    health: Health
    meeting: _Meeting
    number: int
    in_background: bool
    wakeup: threading.Condition

    def can_go_on(self) -> bool:
        return self.meeting.is_over or self.health.refusal is not None


class Cluster:
    """The simulated ranks of one world. It is also their `FaultChannel`."""

    def __init__(self, size: int) -> None:
        self._lock = threading.RLock()
        #: The threads that wait here or could come: each rank's own, and those of its lanes.
        self._threads = size
        self._meetings: dict[Hashable, _Meeting] = {}
        self._waits: list[list[_Wait]] = [[] for _ in range(size)]
        #: Those that have not been woken.
        self._asleep: set[_Wait] = set()
        self._healths: dict[tuple[Key, int], Health] = {}
        self._departures: dict[Key, dict[int, Departure]] = {}
        self._told: dict[Key, dict[Hashable, deque[Any]]] = defaultdict(lambda: defaultdict(deque))

    def meet(
        self,
        health: Health,
        place: Hashable,
        ranks: Sequence[int],
        fingerprint: int,
        value: Any,
        combine: Callable[[list[Any]], Any],
    ) -> Any:
        """Wait for `ranks`. The last to come runs `combine` on their values, for all of them."""
        with letting_others_run(), self._lock:
            health.check()
            meeting = self._meetings.setdefault((health.key, place), _Meeting(ranks))
            meeting.arrivals[health.rank] = fingerprint, value
            if len(meeting.arrivals) < len(ranks):
                self._wait(health, meeting)
                return meeting.result
            del self._meetings[health.key, place]
            if any(theirs != fingerprint for theirs, _ in meeting.arrivals.values()):
                health.give_up(Cause.MISMATCH)
            meeting.result = combine([meeting.arrivals[rank][1] for rank in ranks])
            meeting.is_over = True
            for rank in ranks:
                self._wake(rank)
            return meeting.result

    def count_threads(self, change: int) -> None:
        with self._lock:
            self._threads += change
            self._break_deadlock()

    def cancel(self, error: CollectiveError) -> None:
        """Make every rank's current or next call raise."""
        with self._lock:
            for health in list(self._healths.values()):
                health.adopt(error)
                self._wake(health.rank)

    def _wait(self, health: Health, meeting: _Meeting) -> None:
        wakeup = threading.Condition(self._lock)
        wait = _Wait(health, meeting, health.current, is_in_background(), wakeup)
        self._waits[health.rank].append(wait)
        self._asleep.add(wait)
        try:
            self._break_deadlock()
            if not wait_in_naps(partial(wakeup.wait_for, wait.can_go_on), health.timeout):
                self._fail(wait, Cause.DEADLINE)
        finally:
            self._waits[health.rank].remove(wait)
            self._asleep.discard(wait)
        if not meeting.is_over:
            health.check()

    def _wake(self, rank: int) -> None:
        for wait in self._waits[rank]:
            if wait.can_go_on():
                self._asleep.discard(wait)
                wait.wakeup.notify()

    def _break_deadlock(self) -> None:
        if len(self._asleep) < self._threads or any(wait.can_go_on() for wait in self._asleep):
            return
        # A call that blocks its rank tells more than one that is only pending.
        stuck = sorted(self._asleep, key=lambda wait: (wait.in_background, wait.health.rank))
        # Ranks that wait for one that has left may, once they are told so, release the others.
        forsaken = [w for w in stuck if self.departures(w.health).keys() & set(w.meeting.absent)]
        for wait in forsaken or stuck:
            self._fail(wait, Cause.DEADLOCK)

    def _fail(self, wait: _Wait, cause: Cause) -> None:
        wait.health.fail(Fault(cause, wait.number, wait.meeting.absent))
        self._wake(wait.health.rank)

    def register(self, health: Health) -> None:
        with self._lock:
            self._healths[health.key, health.rank] = health

    def watch(self, processes: Sequence[Process | None]) -> None:
        """A thread that ends says so."""

    def retire(self, health: Health) -> None:
        with self._lock:
            departures, members = self._departures.get(health.key, {}), health.members
            if len(departures) < len(members):
                return
            healths = self._members_of(health)
            if all(theirs.is_closed and not theirs.monitor for theirs in healths):
                for theirs in healths:
                    del self._healths[health.key, theirs.rank]
                del self._departures[health.key]
                self._told.pop(health.key, None)

    def listen(self) -> None:
        """Threads hear at once."""

    def expect(self) -> None:
        """Threads hear at once."""

    def why_silent(self, health: Health) -> str | None:
        return None

    def ask(self, health: Health, question: Question) -> dict[int, RankStatus]:
        statuses = {}
        with self._lock:
            for theirs in self._members_of(health):
                said = theirs.status(question)
                if said.last and any(not wait.in_background for wait in self._waits[theirs.rank]):
                    said = replace(said, location=said.last.source)
                statuses[theirs.rank] = said
        return statuses

    def announce(
        self, health: Health, error: CollectiveError, statuses: Mapping[int, RankStatus]
    ) -> None:
        """Nothing is printed, because `simulate` raises the error."""
        with self._lock:
            for theirs in self._members_of(health):
                theirs.adopt(error)
                self._wake(theirs.rank)

    def tell(self, health: Health, rank: int, topic: Hashable, value: Any) -> None:
        self._told[health.key][health.rank, rank, topic].append(value)

    def heard(self, health: Health, rank: int, topic: Hashable) -> list[Any]:
        values = self._told[health.key][rank, health.rank, topic]
        return [values.popleft()] if values else []

    def tell_routine(self, health: Health, ranks: Sequence[int], value: Any) -> None:
        for rank in ranks:
            self._told[health.key][rank, rank, None].append((health.rank, value))

    def take_routine(self, health: Health) -> list[tuple[int, Any]]:
        values = self._told[health.key][health.rank, health.rank, None]
        return [values.popleft() for _ in range(len(values))]

    def ask_count(self, health: Health, rank: int) -> None:
        theirs = self._healths.get((health.key, rank))
        count = theirs.recorder.count if theirs else 0
        self._told[health.key][rank, health.rank, ISSUED].append(count)

    def leave(self, health: Health, departure: Departure) -> None:
        with self._lock:
            self._wake(health.rank)
            departures = self._departures.setdefault(health.key, {})
            departures[health.rank] = departure
            if len(departures) == len(health.members):
                for theirs in self._members_of(health):
                    theirs.note_all_left(departures.values())

    def departures(self, health: Health) -> Mapping[int, int]:
        heard = self._departures.get(health.key, {}).copy()
        return {rank: how.finished for rank, how in heard.items() if rank != health.rank}

    def _members_of(self, health: Health) -> list[Health]:
        found = (self._healths.get((health.key, rank)) for rank in health.members)
        return [theirs for theirs in found if theirs]


class ThreadBootstrap:
    why_no_threads: str | None = None
    meets_for_subgroups = True

    def __init__(self, cluster: Cluster, health: Health) -> None:
        self._cluster, self.health = cluster, health

    def meet(self, fingerprint: int, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        health = self.health
        return self._cluster.meet(health, (), health.members, fingerprint, value, combine)

    def all_gather(self, fingerprint: int, value: Any = None) -> list[Any]:
        return self.meet(fingerprint, value, list)

    def roll_call(self, fingerprint: int, positions: Sequence[int]) -> None:
        health = self.health
        for peer in sorted(health.members[position] for position in positions):
            pair = sorted([health.rank, peer])
            self._cluster.meet(health, frozenset(pair), pair, fingerprint, None, list)

    def carry(self, link: Link, fingerprint: int, array: Any) -> None:
        """Copy the sender's array into the receiver's, once both are here."""
        health = self.health
        ranks = (health.rank, health.members[link.peer])[:: 1 if link.is_send else -1]
        self._cluster.meet(health, ranks, ranks, fingerprint, array, _carry)

    def subgroup(self, positions: Sequence[int], name: Key) -> "ThreadBootstrap":
        child = ThreadBootstrap(self._cluster, self.health.child(positions, name))
        child.all_gather(0)  # so that a fault in the new group finds all its members registered
        return child

    def count_threads(self, change: int) -> None:
        self._cluster.count_threads(change)

    def progress(self) -> None:
        """Threads have no messages on their way."""

    def flush(self) -> None:
        """Threads hear at once."""


def _carry(arrays: list[Any]) -> None:
    source, target = arrays
    target[...] = source
