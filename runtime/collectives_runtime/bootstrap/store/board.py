"""Who has left which group, in a few writes for each rank.

A rank that leaves appends to its group's key. The first tells the members to watch that key, and
the last deletes it and tells them all that it held. So no rank depends on any one other.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from collectives_runtime.faults import clock
from collectives_runtime.faults.out_of_band import Departure, Departures

from .inbox import Store, peek

#: A rank and its `Departure`.
_ENTRY = struct.Struct("<Iq??")
_MOST_KEYS_IN_A_POLL = 8
#: A rank that has left reads on only in case another dies, which may be hours later.
_LONGEST_PAUSE_SECONDS = 5.0

#: A topic, and its entries if they are complete.
Notice = tuple[Hashable, bytes | None]


@dataclass
class _Watch:
    since: float
    due: float
    has_left: bool = False
    #: The bytes that have been reported.
    known: int = 0


class Board:
    """For the connection's thread alone."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        pause: float,
        notify: Callable[[Sequence[int], Notice], None],
        report: Callable[[tuple[Hashable, Departures]], None],
    ) -> None:
        """`notify` sends what the other ranks give to `hear`."""
        self._store, self._prefix, self._pause = store, prefix, pause
        self._notify, self._report = notify, report
        self._watches: dict[Hashable, _Watch] = {}
        self._next_poll = 0.0

    def publish(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        own = b"".join(_ENTRY.pack(rank, *how) for rank, how in departures.items())
        self._store.append(self._key(topic), own)
        self._watch(topic).has_left = True
        entries = self._read(topic)
        is_last = entries.endswith(own) and len(entries) >= len(ranks) * _ENTRY.size
        if is_last and len(_unpack(entries)) == len(ranks):
            self._store.delete_key(self._key(topic))
            del self._watches[topic]
            self._notify(ranks, (topic, entries))
        elif entries.startswith(own):
            self._notify(ranks, (topic, None))

    def hear(self, notice: Notice) -> None:
        topic, entries = notice
        if entries is None:
            self._watch(topic)
        else:
            self._watches.pop(topic, None)
            self._report((topic, _unpack(entries)))

    def poll(self) -> None:
        now, watches = clock.now(), self._watches
        if now >= self._next_poll:
            self._next_poll = now + self._pause
            due = [topic for topic, watch in watches.items() if watch.due <= now]
            for topic in sorted(due, key=lambda topic: watches[topic].due)[:_MOST_KEYS_IN_A_POLL]:
                self._read(topic)

    def _watch(self, topic: Hashable) -> _Watch:
        return self._watches.setdefault(topic, _Watch(clock.now(), clock.now()))

    def _read(self, topic: Hashable) -> bytes:
        entries, watch, now = peek(self._store, self._key(topic)), self._watches[topic], clock.now()
        if not entries:  # the last rank has left
            del self._watches[topic]
        elif len(entries) > watch.known:
            self._report((topic, _unpack(entries[watch.known :])))
        watch.known = len(entries)
        watch.due = now + watch.has_left * min((now - watch.since) / 4, _LONGEST_PAUSE_SECONDS)
        return entries

    def _key(self, topic: Hashable) -> str:
        return f"{self._prefix}/left/{topic}"


def _unpack(entries: bytes) -> Departures:
    """A rank's first entry holds: it may have died after it left."""
    return {rank: Departure(*how) for rank, *how in list(_ENTRY.iter_unpack(entries))[::-1]}
