"""A bounded record of a rank's recent calls, and counters of all of them."""

import ctypes
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from types import CodeType, FrameType
from typing import NamedTuple

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.ops.calls import Link, fingerprint_of

from .callers import describe_source

#: More than the launches that CUDA queues, so the call that the GPU is stuck in is still here.
CAPACITY = 2048

#: Stands for the algorithm of a call that moves no arrays.
CONTROL = LaunchDimensions("control")


@dataclass(slots=True)
class Counter:
    calls: int = 0
    #: Of this rank's inputs.
    bytes: int = 0


class Tally(ctypes.Structure):
    """A `Counter` that the native dispatcher can add to."""

    _fields_ = (("calls", ctypes.c_int64), ("bytes", ctypes.c_int64))


class _Numbers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("count", "transfer_count", "current"))


@dataclass(frozen=True, slots=True, eq=False)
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

    def __str__(self) -> str:
        return f"{self.description} at {self.source}"


#: A call's number, what it was, and the instruction that made it. Lines are looked up only on need.
Entry = tuple[int, Activity, CodeType, int]


class RecorderHooks(NamedTuple):
    """What the native dispatcher needs in order to record, as native/recorder.h reads it."""

    append: Callable[[Entry], None]
    activity: Activity
    #: Two addresses.
    numbers: int
    tally: int
    nbytes: int
    is_transfer: bool


class FlightRecorder:
    """One group's part of the record. All groups of a world share `entries`."""

    def __init__(self, members: tuple[int, ...], parent: "FlightRecorder | None" = None) -> None:
        self.members = members
        self.entries: deque[Entry] = parent.entries if parent else deque(maxlen=CAPACITY)
        self.counters: dict[tuple[str, str], Tally] = {}
        self._numbers = _Numbers()
        #: The call that made the group, which is its call 0.
        self._origin: Entry | None = parent.find(parent.current) if parent else None
        #: Calls in lanes that have not finished, oldest first. They may outlast `entries`.
        self._pending: dict[object, Entry] = {}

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
    ) -> Activity:
        counter = self.counters.setdefault((collective, dimensions.algorithm), Tally())
        fingerprint = fingerprint_of(description) if fingerprint is None else fingerprint
        return Activity(
            self, collective, description, dimensions, nbytes, counter, links, fingerprint
        )

    def hooks(self, activity: Activity) -> RecorderHooks:
        numbers, tally = map(ctypes.addressof, (self._numbers, activity.counter))
        is_transfer = activity.links is not None
        return RecorderHooks(
            self.entries.append, activity, numbers, tally, activity.nbytes, is_transfer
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
        return number

    def retract(self) -> None:
        """Forget the call just recorded, which was refused before anything was sent."""
        entry, numbers = self.find(self.current), self._numbers
        if numbers.current > 0:
            numbers.count -= 1
        else:
            numbers.transfer_count -= 1
        numbers.current = numbers.count
        if entry:
            self.entries.remove(entry)
            entry[1].counter.calls -= 1
            entry[1].counter.bytes -= entry[1].nbytes

    def find(self, number: int) -> Entry | None:
        if number == 0:
            return self._origin
        # The copies are atomic, which matters to the watchdog's thread.
        entries = chain(reversed(self.entries.copy()), self._pending.copy().values())
        return next((e for e in entries if e[0] == number and e[1].recorder is self), None)

    def keep_current(self) -> Callable[[], object]:
        """Note the call just recorded as pending, until the function returned is called."""
        token, latest = object(), self.entries[-1]
        if entry := latest if latest[1].recorder is self else self.find(self.current):
            self._pending[token] = entry
        return partial(self._pending.pop, token, None)

    def oldest_pending(self) -> CallRecord | None:
        return next(map(as_record, self._pending.copy().values()), None)

    def find_transfer(self, links: Set[Link]) -> Entry | None:
        """The oldest that is pending on one of `links`, or else the latest that was."""
        entries = chain(self._pending.copy().values(), reversed(self.entries.copy()))
        own = (entry for entry in entries if entry[1].recorder is self)
        return next((entry for entry in own if links & set(entry[1].links or ())), None)

    def recent(self, limit: int, *, all_groups: bool) -> list[CallRecord]:
        """Oldest first."""
        entries = (e for e in reversed(self.entries.copy()) if all_groups or e[1].recorder is self)
        return [as_record(entry) for entry in islice(entries, limit)][::-1]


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
