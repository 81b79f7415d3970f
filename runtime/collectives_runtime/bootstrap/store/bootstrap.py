"""Agreement between the ranks of a group, by messages through a store."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.health import Health, Key
from collectives_runtime.faults.uncaught import end_job_on_uncaught_exceptions
from collectives_runtime.faults.watchdog import Watchdog

from .connection import StoreConnection
from .inbox import Store
from .out_of_band import StoreOutOfBand

#: A wait sleeps for this long at a time. Spinning would keep the GIL from the connection's thread.
_NAP_SECONDS = 0.02


class Carrier(Protocol):
    """A library's own connections. Ranks compare every call, and the store is too slow for that."""

    def gather_word(self, word: int) -> list[int]: ...


class StoreBootstrap:
    why_no_threads: str | None = None
    meets_for_subgroups = False

    def __init__(self, connection: StoreConnection, health: Health) -> None:
        self._connection, self.health = connection, health
        #: Set on all ranks of the group together.
        self.carrier: Carrier | None = None

    @classmethod
    def for_world(
        cls, open_store: Callable[[], Store], rank: int, size: int, timeout: float
    ) -> "StoreBootstrap":
        connection = StoreConnection(open_store, rank, size, timeout)
        end_job_on_uncaught_exceptions()
        watchdog = Watchdog(StoreOutOfBand(connection))
        return cls(connection, Health(tuple(range(size)), rank, timeout, watchdog))

    def all_gather(self, fingerprint: int, value: Any = None) -> list[Any]:
        if self.carrier:
            words = self.carrier.gather_word(2 * fingerprint + (value is not None))
            self._compare(fingerprint, [word // 2 for word in words])
            if not any(word % 2 for word in words):
                return [None] * len(words)
        return self._gather_in_store(fingerprint, value)

    def roll_call(self, fingerprint: int, positions: Sequence[int]) -> None:
        health, topic = self.health, (self.health.key, "roll call")
        self._connection.send([health.members[p] for p in positions], topic, fingerprint)
        self._compare(fingerprint, self._receive(topic, positions))

    def subgroup(self, positions: Sequence[int], name: Key) -> "StoreBootstrap":
        return StoreBootstrap(self._connection, self.health.child(positions, name))

    def count_threads(self, change: int) -> None:
        """Only a deadline tells that processes are stuck."""

    def progress(self) -> None:
        """The connection's thread moves all messages."""

    def flush(self) -> None:
        self._connection.flush()

    def _compare(self, fingerprint: int, theirs: Sequence[int]) -> None:
        if theirs.count(fingerprint) < len(theirs):
            self.health.give_up(Cause.MISMATCH)

    def _gather_in_store(self, fingerprint: int, value: Any) -> list[Any]:
        """By way of position 0, so that the writes to the store grow only linearly."""
        health, size = self.health, len(self.health.members)
        topic = health.key, "all_gather"
        if health.position:
            self._connection.send(health.members[:1], topic, (fingerprint, value))
            [(fingerprints, values)] = self._receive(topic, [0], knows_absent=False)
        else:
            gathered = [(fingerprint, value), *self._receive(topic, range(1, size))]
            fingerprints = list({theirs for theirs, _ in gathered})
            values = {at: theirs for at, (_, theirs) in enumerate(gathered) if theirs is not None}
            self._connection.send(health.members, topic, (fingerprints, values))
            self._receive(topic, ())
        self._compare(fingerprint, fingerprints)
        return [values.get(position) for position in range(size)]

    def _receive(
        self, topic: Hashable, positions: Sequence[int], *, knows_absent: bool = True
    ) -> list[Any]:
        """A message from each of `positions`, once the store also has all that this rank sent."""
        connection, health = self._connection, self.health

        def absent() -> list[int]:
            senders = connection.senders(topic)
            return [position for position in positions if health.members[position] not in senders]

        def is_done() -> bool:
            return connection.is_flushed and not absent()

        connection.expect()
        health.wait(
            lambda: connection.wait_for(is_done, _NAP_SECONDS) and is_done(),
            lambda: absent() if knows_absent and not connection.trouble else (),
        )
        return [connection.take(topic, health.members[position]) for position in positions]
