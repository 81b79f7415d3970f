"""Whether a group can still be used, and the one road by which it fails."""

import contextlib
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from collectives_runtime.errors import ArgumentError, CollectiveError
from collectives_runtime.ops.calls import Link

from . import clock
from .diagnosis import Cause, Fault, Question, RankStatus, diagnose
from .flight_recorder import FlightRecorder, as_record
from .fork import never_destroy_in_child, refusal_in_child
from .neighbours import Process
from .out_of_band import DEAD, Departure
from .wording import headline, name_group

if TYPE_CHECKING:
    from .comparison import CallComparison

#: Names a group on all its ranks: its parent's key, and what tells it from its siblings.
Key = tuple[int, ...]

#: How often a waiting rank looks up from its wait, to hear news of the others.
_LISTEN_SECONDS = 0.02
NAP_SECONDS = 1e-4
ISSUED = "issued"

_in_this_process: weakref.WeakSet["Health"] = weakref.WeakSet()


class _Serving(threading.local):
    """The call that this thread works on, if it is not the one issued last."""

    number: int | None = None
    #: Whether the user will hear of its failure only later, in another thread.
    in_background = False


_serving = _Serving()


def is_in_background() -> bool:
    return _serving.in_background


class FaultChannel(Protocol):
    """The other ranks, as far as they can be reached outside any collective."""

    def why_silent(self, health: "Health") -> str | None:
        """Why a rank that waits in a call of this group may not answer. None if it would."""

    def register(self, health: "Health") -> None: ...

    def watch(self, processes: Sequence[Process | None]) -> None:
        """Those of the world's ranks, to notice when one dies."""

    def retire(self, health: "Health") -> None:
        """This rank has closed the group. Answer for it until all have left, and then forget it."""

    def listen(self) -> None:
        """Take in what the others have said."""

    def expect(self) -> None:
        """A peer is about to say something."""

    def ask(self, health: "Health", question: Question) -> dict[int, RankStatus]:
        """What the ranks that answer in time, and this one, say.

        If another rank is already asking, this waits for that one to fail the group."""

    def announce(
        self, health: "Health", error: CollectiveError, statuses: Mapping[int, RankStatus]
    ) -> None:
        """Show the report, and fail the group on its other ranks."""

    def tell(self, health: "Health", rank: int, topic: Hashable, value: Any) -> None: ...

    def heard(self, health: "Health", rank: int, topic: Hashable) -> list[Any]:
        """Take the oldest value that `rank` has told, if there is one."""

    def tell_routine(self, health: "Health", ranks: Sequence[int], value: Any) -> None:
        """What is said all through a job, so that nobody hurries for it."""

    def take_routine(self, health: "Health") -> Sequence[tuple[int, Any]]:
        """The senders and values that have been listened to."""

    def ask_count(self, health: "Health", rank: int) -> None:
        """Have `rank` tell, as ISSUED, how many collectives it has issued. It may be busy."""

    def leave(self, health: "Health", departure: Departure) -> None:
        """Tell the group."""

    def departures(self, health: "Health") -> Mapping[int, int]:
        """The other ranks that have left or died, each with its `Departure.finished`. What they
        sent before has had time to arrive."""


class Monitor(Protocol):
    """A view of the work that a GPU runs after the call that issued it has returned."""

    def poll(self) -> Fault | None: ...

    def abort(self) -> None:
        """End all waits, without blocking."""

    def is_idle(self) -> bool: ...

    def may_be_waiting(self) -> bool:
        """Whether a collective may be unfinished. It does not block, and any thread may ask."""

    @property
    def started(self) -> int: ...

    @property
    def lost_results(self) -> bool:
        """Whether a call gave up, and so left garbage in its output."""

    def has_lost(self, number: int) -> bool:
        """Whether a collective that has ended may be such a call."""


class PendingCalls(Protocol):
    """A group's non-blocking calls, as far as its host works on them."""

    def finish_at_exit(self) -> None: ...

    def leave(self) -> None:
        """Stop them, once the group refuses calls."""


class Health:
    def __init__(
        self,
        members: tuple[int, ...],
        position: int,
        timeout: float,
        channel: FaultChannel,
        key: Key = (),
        parent: "Health | None" = None,
    ) -> None:
        self.members, self.position, self.rank = members, position, members[position]
        self.timeout, self.channel, self.key = timeout, channel, key
        self.recorder: FlightRecorder = FlightRecorder(
            members, parent.recorder if parent else None, key
        )
        self.monitor: Monitor | None = None
        #: Outlasts the monitor, because the other ranks' calls are compared by way of this one.
        self.comparison: CallComparison | None = None
        self.pending: PendingCalls | None = None
        #: Whether one of those has failed.
        self.has_lost_a_call = False
        #: Why calls are refused: a failure, or that the group is closed.
        self.refusal: CollectiveError | None = None
        self.failed_at: float | None = None
        #: Whether the failure has been raised to the user.
        self.observed = False
        #: When a call that Python cannot interrupt began.
        self.blocked_since: float | None = None
        self.has_left = False
        self.is_closed = False
        #: Whether all ranks have left or died.
        self.is_deserted = False
        #: Whether all ranks have left with no message on its way.
        self.is_settled = False
        self._is_unmapped = False
        #: Holds GPU memory of a group that was left, to which peers may write until the world ends.
        self.still_mapped: object = None
        #: Each frees what peers need until the group has failed, or all of them have left it.
        self.releases: list[Callable[[], None]] = []
        self._mismatch_at: int | None = None
        self._failing = threading.RLock()
        _in_this_process.add(self)
        never_destroy_in_child(self)
        channel.register(self)

    def child(self, positions: Sequence[int], name: Key) -> "Health":
        """`name` is equal on its members, and no other child's starts with it."""
        members, key = tuple(self.members[position] for position in positions), self.key + name
        return Health(members, members.index(self.rank), self.timeout, self.channel, key, self)

    @property
    def current(self) -> int:
        """The number of the call that this thread works on."""
        return self.recorder.current if _serving.number is None else _serving.number

    @contextlib.contextmanager
    def serving(self, number: int, *, in_background: bool = False) -> Iterator[None]:
        """Around work on an earlier call, to which any failure then belongs."""
        before = _serving.number, _serving.in_background
        _serving.number, _serving.in_background = number, in_background or before[1]
        try:
            yield
        finally:
            _serving.number, _serving.in_background = before

    @property
    def can_fail(self) -> bool:
        """A group that this rank has left still can, through the calls that its GPU has queued."""
        return self.failed_at is None and (self.refusal is None or self.monitor is not None)

    @property
    def hides_garbage(self) -> bool:
        """Whether an output is wrong, and the user has not been told."""
        monitor = self.monitor
        unobserved = self.failed_at is not None and not self.observed
        return unobserved and monitor is not None and monitor.lost_results

    def poll(self) -> None:
        """Take note of a fault on the GPU."""
        monitor = self.monitor
        if monitor and self.failed_at is None and (fault := monitor.poll()):
            self.fail(fault)

    def check(self) -> None:
        """Raise if the group has failed or is closed."""
        self.poll()
        if self.refusal:
            error = copy.copy(self.refusal)
            if self.observed:
                error.add_note("The group failed earlier, and refuses all further calls.")
            elif self.failed_at is not None and not _serving.in_background:
                self.observed = True
                self.leave()  # so that exiting ranks do not take this one for stalled
            raise error

    def raise_unobserved(self) -> None:
        """Raise a failure that the user has not seen, and would want to."""
        self.poll()
        is_news = self.failed_at is not None and not self.observed
        if is_news and (not self.has_left or self.hides_garbage):
            self.check()

    def give_up(self, cause: Cause, absent: Iterable[int] = (), detail: str = "") -> None:
        """Fail the current call and raise. `absent` are the positions known to be missing."""
        ranks = tuple(self.members[position] for position in absent)
        self.fail(Fault(cause, self.current, ranks, detail=detail))
        self.check()

    def fail(self, fault: Fault) -> None:
        """Ask the other ranks what they did, report it, and refuse further calls."""
        with self._failing:
            if not self.can_fail:
                return
            if fault.cause is Cause.MISMATCH:
                self._mismatch_at = fault.number
            involved, entry = self.members, self.recorder.find(fault.number)
            links = (entry and entry[1].links) or ()
            statuses = self.channel.ask(self, Question(fault.number, self.position, links))
            statuses[self.rank] = replace(statuses[self.rank], call=entry and as_record(entry))
            if entry and (peers := sorted({self.members[k.peer] for k in links} - {self.rank})):
                absent = fault.absent or tuple(peers)
                if entry[1].collective == "subgroup" and fault.cause is not Cause.MISMATCH:
                    # Its members wait only for the first of them, which may be waiting too.
                    came = {r for r in statuses if statuses[r].fingerprint == entry[1].fingerprint}
                    absent = tuple(rank for rank in peers if rank not in came) or absent
                fault, involved = replace(fault, absent=absent), (self.rank, *absent)
            why_silent, gone = self.channel.why_silent(self), self.channel.departures(self)
            error = diagnose(fault, involved, self.rank, statuses, gone, self.timeout, why_silent)
            if self.can_fail:  # or else another rank's verdict came while we were asking
                self.channel.announce(self, error, statuses)
                self.adopt(error)

    def adopt(self, error: CollectiveError) -> None:
        """Fail the group on this rank."""
        if self.can_fail:
            self.failed_at, self.refusal = clock.now(), error
            self.recorder.note_failure(error)
            if monitor := self.monitor:
                monitor.abort()

    def interrupted(self, error: BaseException) -> None:
        """A call ended half way, so this rank is out of step with the others."""
        if not self.refusal:
            what = f"a call in {name_group(self.members)}"
            self.adopt(CollectiveError(f"{what} was cut short by {headline(error)}"))
            if not _serving.in_background:
                self.observed = True
                self.leave(unfinished=self.current >= 0)

    def leave(self, *, unfinished: int = 0) -> None:
        """This rank will not finish the last `unfinished` collectives that it has issued."""
        if not self.has_left:
            self.has_left = True
            is_cut = self.recorder.oldest_pending() or self.has_lost_a_call
            is_settled = self.failed_at is None and not is_cut
            finished = max(self.recorder.count - unfinished, 0)
            self.channel.leave(self, Departure(finished, is_settled, self.monitor is not None))

    def close(self, *, unfinished: int = 0) -> None:
        """Leave, refuse further calls, and stop those that are pending on the host."""
        if not self.is_closed:
            self.refusal = self.refusal or ArgumentError(
                f"{name_group(self.members)} is closed; make a new one"
            )
            self.leave(unfinished=unfinished)
            if self.pending:
                self.pending.leave()
            self.is_closed = True
            self.channel.retire(self)

    def note_all_left(self, departures: Collection[Departure]) -> None:
        """From the channel."""
        self.is_settled = all(how.is_settled for how in departures)
        self._is_unmapped = not any(how.maps_peers for how in departures)
        self.is_deserted = True

    def have_all_left(self) -> bool:
        """After which no peer touches this rank's memory. Dead ranks have left. It never holds if
        one has left with work on its GPU."""
        if not self.is_deserted:
            self.channel.listen()
        return self._is_unmapped

    def tell(self, position: int, topic: Hashable, value: Any) -> None:
        """Send one peer a small value, from any thread and without waiting."""
        self.channel.tell(self, self.members[position], topic, value)

    def hear(self, position: int, topic: Hashable) -> Any:
        """Wait for the oldest value that one peer has told this rank about `topic`."""
        heard = []

        def has_come() -> bool:
            heard.extend(self.channel.heard(self, self.members[position], topic))
            if not heard:
                time.sleep(NAP_SECONDS)  # spinning would keep the GIL from a store's thread
            return bool(heard)

        self.channel.expect()
        self.wait(has_come, lambda: [position])
        return heard[0]

    def await_peer(self, position: int, unless: Callable[[], bool]) -> None:
        """Wait until one peer has issued this rank's latest collective, or `unless` holds."""
        rank, channel = self.members[position], self.channel

        def has_come() -> bool:
            time.sleep(NAP_SECONDS)
            for count in channel.heard(self, rank, ISSUED):
                if count >= self.recorder.count:
                    return True
                channel.ask_count(self, rank)
            return unless()

        channel.ask_count(self, rank)
        self.wait(has_come, lambda: [position])

    def release(self) -> None:
        while self.releases:
            self.releases.pop()()

    def disown(self) -> None:
        """In a forked child: refuse all calls, and let `close` tell nobody."""
        self.still_mapped = self.still_mapped, self.monitor, self.comparison
        self.refusal = refusal_in_child()
        self.has_left = self.is_closed = self.is_deserted = True
        self.monitor, self.comparison, self.failed_at, self.observed = None, None, None, False

    def notice_departures(self) -> None:
        """Fail if this rank has issued a collective that a rank which left will never join."""
        if not (self.can_fail and (departures := self.channel.departures(self))):
            return
        issued, monitor = self.recorder.count, self.monitor
        # A dead rank may have finished them all. On the host, `wait` finds out.
        is_stuck = DEAD.finished in departures.values() and monitor and monitor.may_be_waiting()
        of_dead = issued - bool(is_stuck)
        finished = {r: of_dead if n == DEAD.finished else n for r, n in departures.items()}
        if gone := {r: n for r, n in finished.items() if n < issued}:
            self.fail(Fault(Cause.DEPARTURE, min(gone.values()) + 1, tuple(gone)))

    def status(self, question: Question) -> RankStatus:
        recorder, monitor = self.recorder, self.monitor
        if self._mismatch_at is not None:
            entry = recorder.find(self._mismatch_at)
        elif question.number < 0:
            theirs = (link for link in question.links if link.peer == self.position)
            entry = recorder.find_transfer({Link(question.asker, not t.is_send) for t in theirs})
        else:
            entry = recorder.find(question.number)
        call, fingerprint = (as_record(entry), entry[1].fingerprint) if entry else (None, None)
        last = next(iter(recorder.recent(1, all_groups=True)), None)
        started = monitor.started if monitor else 0
        pending = recorder.oldest_pending()
        return RankStatus(call, last, recorder.count, started, self.has_left, fingerprint, pending)

    def wait(
        self,
        done: Callable[[], bool],
        absent: Callable[[], Iterable[int]] = tuple,
        *,
        deadline: bool = True,
    ) -> None:
        """Poll `done` until it holds, the group fails, or the deadline passes.

        `absent` gives the positions that `done` still waits for, where that is known."""
        if done():
            return
        next_look = _LISTEN_SECONDS
        for waited in backoff():
            if done():
                return
            if waited > next_look:
                next_look = waited + _LISTEN_SECONDS
                self.channel.listen()
                self.notice_departures()
                self.check()
                gone = self._gone_among(absent, may_need_all=deadline and self.current >= 0)
                if gone or (deadline and waited > self.timeout):
                    if done():
                        return
                    self.give_up(Cause.DEPARTURE if gone else Cause.DEADLINE, gone or absent())

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Around a library call with no deadline. If it overstays, the watchdog ends the job."""
        was_sound = self.failed_at is None
        self.blocked_since = clock.now()
        try:
            yield
        finally:
            self.blocked_since = None
            if was_sound and self.failed_at is not None:
                self.check()  # the call came back only because it was aborted, or too late

    def _gone_among(self, absent: Callable[[], Iterable[int]], *, may_need_all: bool) -> list[int]:
        """A rank that left has said which collectives it finished. A dead one has not."""
        departures, members = self.channel.departures(self), self.members
        if not departures:
            return []
        if (awaited := list(absent())) or not may_need_all:
            return [position for position in awaited if members[position] in departures]
        return [p for p, rank in enumerate(members) if departures.get(rank) == DEAD.finished]


def _disown_all() -> None:
    for health in _in_this_process:
        health.disown()


os.register_at_fork(after_in_child=_disown_all)


def backoff() -> Iterator[float]:
    """Seconds waited so far, for ever, with pauses that stay a small share of them."""
    start = clock.now()
    while True:
        waited = clock.now() - start
        if waited > 0.05:
            time.sleep(min(waited / 1000, 2e-3))
        elif waited > 2e-5:
            os.sched_yield()  # a peer may need this core
        yield waited
