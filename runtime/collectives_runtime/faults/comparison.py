"""Compares the ranks' calls on a library that does not, while those calls run.

Each call gives a rank one term, and the terms of all ranks add up to 0 if they agree. The sums go
up a tree in batches, beside the collectives, and its root tells back how many were 0. So a rank
sends one number for a call however large the group, and the watchdog does that for a busy one.

Terms stay in bytes where they can: each of NumPy's operations hands over the GIL, and so costs a
thread that is making calls far more than the operation itself.
"""

import contextlib
import itertools
import threading
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from collectives_runtime.errors import CollectiveError, MismatchError

from . import clock
from .diagnosis import Cause, Fault
from .health import NAP_SECONDS, Health
from .out_of_band import DEAD

FAN_OUT = 32
#: A rank that waits for nothing sends a batch at most this often.
BATCH_SECONDS = 0.15
#: A call that is not confirmed for this long may have taken another transport on some rank.
_STALLED_SECONDS = 0.4
_EAGER_POLLS = 16
_TERM_BYTES = 8
_SUMS, _AGREED, _QUESTION, _ANSWER = "sums", "agreed", "question", "answer"
_COUNTS = "Some rank expects other counts than it is sent, or the ranks differ in an earlier call."


class Terms(NamedTuple):
    """What a rank has done since it was last asked. A term is an integer in a float64: a value on
    which ranks must agree, times the rank's `weight_of`."""

    #: Of the calls, as int64.
    numbers: bytes
    #: A call's value is its fingerprint. Its term also has a balance of what it sends and expects.
    calls: bytes
    #: For each step of a graph, from a digest of all steps so far. It is NaN for one that was not
    #: read in time, for which a later one stands.
    replays: bytes


def weight_of(position: int, size: int) -> int:
    """They add up to 0."""
    return 1 if position else 1 - size


class _Series:
    """Terms that come in the same order on all ranks."""

    def __init__(self, children: int) -> None:
        #: Those not yet added: this rank's own, and then the sums of each child's subtree.
        self._waiting = [bytearray() for _ in range(1 + children)]
        #: How many terms this rank has had, how many sums it has made, and how many are known good.
        self.count = self.added = self.agreed = 0

    def extend(self, source: int, terms: bytes) -> None:
        self._waiting[source] += terms
        self.count += 0 if source else len(terms) // _TERM_BYTES

    @property
    def is_ready(self) -> bool:
        return all(self._waiting)

    def add_up(self) -> bytes:
        """As far as all sources have come."""
        length, sources = min(map(len, self._waiting)), len(self._waiting)
        sums = b"".join(terms[:length] for terms in self._waiting)
        if length and sources > 1:
            sums = np.frombuffer(sums).reshape(sources, -1).sum(axis=0).tobytes()
        for terms in self._waiting:
            del terms[:length]
        self.added += length // _TERM_BYTES
        return sums

    def judge(self) -> bool:
        """At the root. Whether all new sums are good."""
        start, packed = self.added, self.add_up()
        if packed and packed == bytes(len(packed)):
            self.agreed = self.added
        elif packed:
            wrong = np.flatnonzero(np.abs(sums := np.frombuffer(packed)) > 0)
            if (good := np.flatnonzero(sums[: wrong[0] if wrong.size else None] == 0)).size:
                self.agreed = start + int(good[-1]) + 1
            return not wrong.size
        return True


class CallComparison:
    """One group's. It sends nothing until it is started."""

    def __init__(self, health: Health) -> None:
        self._health, position, size = health, health.position, len(health.members)
        self._parent = (position - 1) // FAN_OUT if position else None
        self._children = range(size)[position * FAN_OUT + 1 :][:FAN_OUT]
        self._series = self._calls, self._replays = [_Series(len(self._children)) for _ in range(2)]
        self._sources = {health.members[c]: at for at, c in enumerate(self._children, 1)}
        self._take: Callable[[], Terms | None] | None = None
        #: Of the calls that are not yet known to agree, and since when the first has been first.
        self._numbers, self._stalled_since = array("q"), 0.0
        #: That of a call which waits on the host, before it can leave a term.
        self._meeting: int | None = None
        #: The call about which this rank has asked the next one, and that rank's fingerprint of it.
        self._asked, self._answer = 0, None
        #: The calls about which the rank before has asked, until this one has made them.
        self._questions: list[int] = []
        self._next_batch, self._has_found = 0.0, False
        self._lock = threading.RLock()

    def start(self, take: Callable[[], Terms | None]) -> None:
        """On all ranks, or on none."""
        self._take = take

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Around the current call's wait for all hosts, to which only its own transport comes."""
        self._meeting, self._stalled_since = self._health.current, clock.now()
        try:
            yield
        finally:
            self._meeting = None

    def advance(self, *, is_awaited: bool = False) -> None:
        """Pass on what has come, and fail the group if ranks differ."""
        with self._lock:
            self._collect()
            fault = (self._take and self._pass_on(is_awaited)) or self._other_transport()
        if fault:
            self._health.fail(fault)

    def pending(self) -> "Confirmation | None":
        """Of the calls that this rank has made, and the graphs that its GPU has begun."""
        with self._lock:
            self._collect()
            is_due = any(series.count > series.agreed for series in self._series)
            counts = [series.count for series in self._series]
        return Confirmation(self, counts, self._health) if is_due else None

    def has_confirmed(self, counts: list[int]) -> bool:
        """Or never will, because a rank has died."""
        health = self._health
        health.channel.listen()
        self.advance(is_awaited=True)
        return DEAD.finished in health.channel.departures(health).values() or all(
            series.agreed >= count for series, count in zip(self._series, counts, strict=True)
        )

    def await_confirmation(self, counts: list[int]) -> None:
        def has_come() -> bool:
            if not (is_confirmed := self.has_confirmed(counts)) and next(polls) > _EAGER_POLLS:
                time.sleep(NAP_SECONDS)  # spinning would keep the GIL from a store's thread
            return is_confirmed

        health, polls = self._health, itertools.count()
        health.channel.expect()
        with health.serving(next(iter(self._numbers), health.recorder.count)):
            health.wait(has_come)

    def first_in_doubt(self) -> int | None:
        """After a mismatch: the number from which on this rank's results may be wrong."""
        if not isinstance(self._health.refusal, MismatchError):
            return None
        with self._lock:
            self._collect()
            if self._replays.count > self._replays.agreed:
                return 0
            return next(iter(self._numbers), None)

    def finish(self) -> None:
        if not self._health.refusal and (pending := self.pending()):
            pending.wait()

    def finish_at_exit(self) -> None:
        with contextlib.suppress(CollectiveError), self._health.serving(0, in_background=True):
            self.finish()

    def leave(self) -> None:
        """The others may still need this rank to pass on their sums."""

    def _collect(self) -> None:
        if terms := self._take and self._take():
            self._calls.extend(0, terms.calls)
            self._replays.extend(0, terms.replays)
            if terms.numbers and not self._numbers:
                self._stalled_since = clock.now()
            self._numbers.frombytes(terms.numbers)
        for sender, (kind, content) in self._health.channel.take_routine(self._health):
            if kind == _SUMS:
                for series, packed in zip(self._series, content, strict=True):
                    series.extend(self._sources[sender], packed and zlib.decompress(packed))
            elif kind == _AGREED:
                self._calls.agreed, self._replays.agreed = content
                self._tell_children()
            elif kind == _QUESTION:
                self._questions.append(content)
            elif content[0] == self._asked:
                self._answer = content[1]

    def _pass_on(self, is_awaited: bool) -> Fault | None:
        now = clock.now()
        if self._has_found or not any(series.is_ready for series in self._series):
            return None
        if self._parent is None:
            return self._judge()
        if is_awaited or self._children or now > self._next_batch:
            sums = (series.add_up() for series in self._series)
            self._tell([self._parent], _SUMS, [part and zlib.compress(part, 1) for part in sums])
            self._next_batch = now + BATCH_SECONDS
        return None

    def _judge(self) -> Fault | None:
        before = self._agreed()
        calls_agree, replays_agree = (series.judge() for series in self._series)
        if self._agreed() != before:
            self._tell_children()
        self._has_found = not (calls_agree and replays_agree)
        if not calls_agree:
            return Fault(Cause.MISMATCH, self._numbers[0], detail=_COUNTS)
        return None if replays_agree else Fault(Cause.OTHER_GRAPH, self._health.recorder.count)

    def _tell_children(self) -> None:
        if (done := len(self._numbers) - (self._calls.count - self._calls.agreed)) > 0:
            self._numbers, self._stalled_since = self._numbers[done:], clock.now()
        self._tell(self._children, _AGREED, self._agreed())

    def _other_transport(self) -> Fault | None:
        """If ranks differ in their transports, then so do two that follow each other."""
        health, size = self._health, len(self._health.members)
        for number in [number for number in self._questions if number <= health.recorder.count]:
            self._questions.remove(number)
            self._tell([(health.position - 1) % size], _ANSWER, (number, self._fingerprint(number)))
        stalled = self._numbers[0] if self._numbers else self._meeting
        if stalled is None or clock.now() < self._stalled_since + _STALLED_SECONDS:
            return None
        if stalled != self._asked:
            self._asked, self._answer = stalled, None
            self._tell([(health.position + 1) % size], _QUESTION, stalled)
        theirs, self._answer = self._answer, None
        differs = theirs is not None and self._fingerprint(stalled) not in (theirs, None)
        return Fault(Cause.MISMATCH, stalled) if differs else None

    def _fingerprint(self, number: int) -> int | None:
        entry = self._health.recorder.find(number)
        return entry[1].fingerprint if entry else None

    def _agreed(self) -> list[int]:
        return [series.agreed for series in self._series]

    def _tell(self, positions: Iterable[int], *message: object) -> None:
        health = self._health
        if ranks := [health.members[position] for position in positions]:
            health.channel.tell_routine(health, ranks, message)


class Confirmation(NamedTuple):
    """A `Request` that ends once all ranks are known to agree so far."""

    comparison: CallComparison
    counts: list[int]
    health: Health

    def is_completed(self) -> bool:
        return self.comparison.has_confirmed(self.counts) or bool(self.health.refusal)

    def wait(self) -> None:
        self.comparison.await_confirmation(self.counts)
