"""A rank's recent calls, and counters of all of them. Their times are in its `Record`."""

import ctypes
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from collectives_runtime import extensions
from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.ops.calls import Link, fingerprint_of

from .callers import describe_source
from .record import JobPlace, Parties, Record, compact, join, proposed_place
from .record_layout import are_later, recent_parts

#: execution/native/record.h's. It times nothing until it is attached to a record.
Timer = extensions.load("timing").Timer

#: More than the launches that CUDA queues, so the call that the GPU is stuck in is still here.
CAPACITY = 2048

#: Of one activity. Any others are looked up in Python at each call.
_MOST_KNOWN_LINES = 64

#: Stands for the algorithm of a call that moves no arrays.
CONTROL = LaunchDimensions("control")


@dataclass(slots=True)
class Counter:
    calls: int = 0
    #: Of this rank's inputs.
    bytes: int = 0
    #: How many have finished, with each replay of a graph, and their waits and transfers together.
    finished: int = field(default=0, compare=False)
    seconds: float = field(default=0.0, compare=False)


class Tally(ctypes.Structure):
    """A `Counter` that the native dispatcher can add to. The record's `counter` has its times."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("calls", "bytes", "counter"))


class _Numbers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("count", "transfer_count", "current"))


@dataclass(slots=True, eq=False)
class Activity:
    """What is the same each time that one call is repeated."""

    recorder: "FlightRecorder"
    collective: str
    description: str
    dimensions: LaunchDimensions
    nbytes: int
    counter: Tally
    #: None where the whole group takes part.
    links: tuple[Link, ...] | None
    #: Equal on ranks that agree on the call.
    fingerprint: int
    #: Gives the activity of the same call with other counts, as the native dispatcher records them.
    with_counts: "Callable[[bytes], Activity] | None" = None
    #: The instructions that have made it, each with its site in the record.
    sites: list[tuple[CodeType, int, int]] = field(default_factory=list)

    def site_at(self, code: CodeType, instruction: int) -> int:
        site = self.recorder.site_of(self, code, instruction)
        if len(self.sites) < _MOST_KNOWN_LINES:
            self.sites.append((code, instruction, site))
        return site


class CallRecord(NamedTuple):
    #: Collectives of a group count up from 1 on all its ranks. Transfers count down from -1.
    number: int
    members: tuple[int, ...]
    collective: str
    description: str
    algorithm: str
    blocks: int | None
    threads: int | None
    #: "file:line: code"
    source: str
    #: When this rank arrived, by `time.monotonic`, and its wait and transfer together. Both are
    #: None until it has finished. In a graph they are those of the latest replay.
    started: float | None = None
    seconds: float | None = None

    def __str__(self) -> str:
        return f"{self.description} at {self.source}"


#: A call's number, what it was, and the instruction that made it. Lines are looked up only on need.
Entry = tuple[int, Activity, CodeType, int]
#: As it is stored. Counts that follow replace the activity's own, and are spelt out only on need.
StoredEntry = Entry | tuple[int, Activity, CodeType, int, bytes]


class RecorderHooks(NamedTuple):
    """What the native dispatcher needs in order to record, as native/recorder.h reads it."""

    append: Callable[[StoredEntry], None]
    activity: Activity
    sites: list[tuple[CodeType, int, int]]
    timer: Any
    #: Two addresses.
    numbers: int
    tally: int
    nbytes: int
    is_transfer: bool


class FlightRecorder:
    """One group's part of the record. All groups of a world share `entries`."""

    def __init__(
        self, members: tuple[int, ...], parent: "FlightRecorder | None" = None, key: object = ()
    ) -> None:
        """`key` tells the group from the others of its world, and is equal on its members."""
        self.members = members
        self.entries: deque[StoredEntry] = parent.entries if parent else deque(maxlen=CAPACITY)
        self.counters: dict[tuple[str, str], Tally] = {}
        self._numbers = _Numbers()
        #: The call that made the group, which is its call 0.
        self._origin: Entry | None = parent.find(parent.current) if parent else None
        #: Calls in lanes that have not finished, oldest first. They may outlast `entries`.
        self._pending: dict[object, StoredEntry] = {}
        #: Gives such calls that a back end keeps outside any lane.
        self.pending_elsewhere: Callable[[], list[Entry]] = list
        self.timer = Timer()
        self.kept_in: Record | None = None
        if parent and parent.kept_in:
            self.keep_in(parent.kept_in, parent._job_ranks, parent._world, key)

    def proposal(self, rank: int, size: int) -> tuple[JobPlace, int]:
        """What each rank of a new world tells the others."""
        return proposed_place(rank, size), secrets.randbits(32)

    def join_job(self, proposals: Sequence[tuple[JobPlace, int]], rank: int) -> None:
        if joined := join([place for place, _ in proposals], rank):
            self.keep_in(*joined, world=proposals[0][1])

    def keep_in(
        self, record: Record, job_ranks: Sequence[int], world: int, key: object = ()
    ) -> None:
        """Before the first call. `job_ranks` are those of the world's ranks."""
        self.kept_in, self._job_ranks, self._world = record, job_ranks, world
        self._id = fingerprint_of(f"{world} {key}") % 0xFFFFFFFF + 1
        self._everyone = Parties(compact(job_ranks[rank] for rank in self.members))
        self._taken: list[int] = []
        weakref.finalize(self, record.give_back, self._taken).atexit = False
        self.timer.attach(record.times_address, self._id, record.memory)

    def site_of(self, activity: Activity, code: CodeType, instruction: int) -> int:
        assert self.kept_in
        parties = self._everyone
        if activity.links is not None:
            peers = [(self._job_ranks[self.members[peer]], sends) for peer, sends in activity.links]
            sides = ({peer for peer, sends in peers if sends == side} for side in (True, False))
            # With this rank, the peers of a `subgroup` are the same on all, and most often a range.
            own = {self.kept_in.place.rank} if activity.collective == "subgroup" else set()
            parties = Parties((), *(compact(side | own) for side in sides))
        return self.kept_in.site(
            parties, activity.collective, activity.description, code, instruction
        )

    def timed(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """A part of the call just recorded, for another thread to run."""
        return partial(self.timer.run, self.timer.take_label(self.current), function, *arguments)

    def note_failure(self, error: BaseException) -> None:
        if self.kept_in:
            self.kept_in.note_failure(f"{type(error).__name__}: {error}")

    def totals(self) -> dict[tuple[str, str], Counter]:
        times, totals = self.kept_in.current_times() if self.kept_in else None, {}
        for key, tally in self.counters.items():
            finished = ns = 0
            if times is not None and tally.counter:
                finished, ns = times["counters"][tally.counter].item()
            if tally.calls:
                totals[key] = Counter(tally.calls, tally.bytes, finished, ns / 1e9)
        return totals

    @property
    def count(self) -> int:
        """Of the collectives issued so far."""
        return self._numbers.count

    @property
    def transfer_count(self) -> int:
        """Of the sends, recvs and exchanges issued so far."""
        return self._numbers.transfer_count

    @property
    def current(self) -> int:
        """The number of the latest call of any kind."""
        return self._numbers.current

    def activity(
        self,
        collective: str,
        description: str,
        dimensions: LaunchDimensions = CONTROL,
        nbytes: int = 0,
        links: tuple[Link, ...] | None = None,
        fingerprint: int | None = None,
        with_counts: Callable[[bytes], Activity] | None = None,
    ) -> Activity:
        counter = self._tally(collective, dimensions)
        fingerprint = fingerprint_of(description) if fingerprint is None else fingerprint
        return Activity(
            self,
            collective,
            description,
            dimensions,
            nbytes,
            counter,
            links,
            fingerprint,
            with_counts,
        )

    def hooks(self, activity: Activity) -> RecorderHooks:
        numbers, tally = map(ctypes.addressof, (self._numbers, activity.counter))
        is_transfer = activity.links is not None
        return RecorderHooks(
            self.entries.append,
            activity,
            activity.sites,
            self.timer,
            numbers,
            tally,
            activity.nbytes,
            is_transfer,
        )

    def record(self, activity: Activity, caller: FrameType) -> int:
        """Returns the call's number."""
        numbers = self._numbers
        if activity.links is None:
            numbers.current = numbers.count = number = numbers.count + 1
        else:
            numbers.transfer_count += 1
            numbers.current = number = -numbers.transfer_count
        self.entries.append((number, activity, caller.f_code, caller.f_lasti))
        counter = activity.counter
        counter.calls += 1
        counter.bytes += activity.nbytes
        self.timer.issue(activity, activity.sites, caller, number, counter.counter, activity.nbytes)
        return number

    def skip(self, calls: int) -> None:
        """A graph has made so many collectives, which other ranks may be recording one by one."""
        self._numbers.count += calls

    def retract(self) -> None:
        """Forget the call just recorded, which was refused before anything was sent."""
        numbers, entries = self._numbers, self.entries
        # Most often no other thread has recorded since, and nothing needs to be searched.
        if entries and entries[-1][0] == numbers.current and entries[-1][1].recorder is self:
            stored: StoredEntry | None = entries.pop()
        elif stored := self._find(numbers.current):
            entries.remove(stored)
        self.timer.expect_no_end(numbers.current)
        if numbers.current > 0:
            numbers.count -= 1
        else:
            numbers.transfer_count -= 1
        numbers.current = numbers.count
        if stored:
            activity = _spelt_out(stored)[1]
            activity.counter.calls -= 1
            activity.counter.bytes -= activity.nbytes

    def relabel(self, number: int, dimensions: LaunchDimensions) -> None:
        """A call has found that its transport cannot be had, and takes another."""
        entry = self._find(number)
        if entry and (activity := entry[1]).dimensions not in (dimensions, CONTROL):
            counter = self._tally(activity.collective, dimensions)
            for tally, calls in ((activity.counter, -1), (counter, 1)):
                tally.calls += calls
                tally.bytes += calls * activity.nbytes
            activity.dimensions, activity.counter = dimensions, counter

    def find(self, number: int) -> Entry | None:
        return _spelt_out(stored) if (stored := self._find(number)) else None

    def keep_current(self) -> Callable[[], object]:
        """Note the call just recorded as pending, until the function returned is called."""
        token, latest = object(), self.entries[-1]
        if entry := latest if latest[1].recorder is self else self._find(self.current):
            self._pending[token] = entry
        return partial(self._pending.pop, token, None)

    def oldest_pending(self) -> CallRecord | None:
        return next((as_record(_spelt_out(stored)) for stored in self._all_pending()), None)

    def find_transfer(self, links: Set[Link]) -> Entry | None:
        """The oldest that is pending on one of `links`, or else the latest that was."""
        entries = chain(self._all_pending(), reversed(self.entries.copy()))
        own = (entry for entry in entries if entry[1].recorder is self)
        return next((_spelt_out(e) for e in own if links & set(e[1].links or ())), None)

    def latest_first(self, *, all_groups: bool) -> Iterator[Entry]:
        entries = reversed(self.entries.copy())
        return (_spelt_out(e) for e in entries if all_groups or e[1].recorder is self)

    def recent(self, limit: int, *, all_groups: bool) -> list[CallRecord]:
        """Oldest first."""
        return list(map(as_record, islice(self.latest_first(all_groups=all_groups), limit)))[::-1]

    def recent_with_times(self, limit: int) -> list[CallRecord]:
        """This group's, oldest first."""
        calls = self.recent(limit, all_groups=False)
        if not self.kept_in:
            return calls
        parts, times = recent_parts(self.kept_in.current_times()), dict[int, tuple[int, int]]()
        parts = parts[parts["call"] >> 32 == self._id]
        for (_, _, call, start, ns), is_later in zip(parts.tolist(), are_later(parts), strict=True):
            start, before = times.get(call % 2**32, (start, 0)) if is_later else (start, 0)
            times[call % 2**32] = start, before + ns
        return [
            call._replace(started=found[0] / 1e9, seconds=found[1] / 1e9)
            if (found := times.get(call.number % 2**32))
            else call
            for call in calls
        ]

    def _tally(self, collective: str, dimensions: LaunchDimensions) -> Tally:
        if (key := (collective, dimensions.algorithm)) not in self.counters:
            self.counters[key] = tally = Tally()
            if self.kept_in:
                tally.counter = self.kept_in.take_counter()
                self._taken.append(tally.counter)
        return self.counters[key]

    def _find(self, number: int) -> StoredEntry | None:
        if number == 0:
            return self._origin
        # The copies are atomic, which matters to the watchdog's thread.
        entries = chain(reversed(self.entries.copy()), self._all_pending())
        return next((e for e in entries if e[0] == number and e[1].recorder is self), None)

    def _all_pending(self) -> list[StoredEntry]:
        return [*self.pending_elsewhere(), *self._pending.copy().values()]


def _spelt_out(stored: StoredEntry) -> Entry:
    if len(stored) == 4:
        return stored
    number, activity, code, instruction, counts = stored
    assert activity.with_counts
    return number, activity.with_counts(counts), code, instruction


def as_record(entry: Entry) -> CallRecord:
    number, activity, code, instruction = entry
    dimensions = activity.dimensions
    return CallRecord(
        number,
        activity.recorder.members,
        activity.collective,
        activity.description,
        dimensions.algorithm,
        dimensions.blocks,
        dimensions.threads,
        describe_source(code, instruction),
    )
