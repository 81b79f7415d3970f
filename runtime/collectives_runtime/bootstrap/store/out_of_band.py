"""Fault messages through the store."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import Any

from collectives_runtime.faults.out_of_band import Departures

from .connection import ROUTINE, StoreConnection

_TOPIC = "fault"


class StoreOutOfBand:
    """Polling reads what the connection's thread has fetched, and costs the store nothing."""

    is_supervised = False

    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection
        self.rank, self.size = connection.rank, connection.size

    @property
    def is_open(self) -> bool:
        return self._connection.error is None

    @property
    def why_lost(self) -> str | None:
        return None if self.is_open else self._connection.trouble

    def why_silent(self, *, waits_on_host: bool) -> str | None:
        return self._connection.trouble

    def post(self, ranks: Iterable[int], message: Any, *, is_routine: bool = False) -> None:
        self._connection.send(ranks, ROUTINE if is_routine else _TOPIC, message)

    def expect(self) -> None:
        self._connection.expect()

    def poll(self) -> Iterator[tuple[int, Any]]:
        for topic in (ROUTINE, _TOPIC):
            while senders := self._connection.senders(topic):
                for sender in senders:
                    yield sender, self._connection.take(topic, sender)

    def publish(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        self._connection.publish(topic, ranks, departures)

    def published(self) -> Iterator[tuple[Hashable, Departures]]:
        while self._connection.published:
            yield self._connection.published.popleft()

    def detach(self) -> None:
        self._connection.is_detached = True

    def close(self, gone: Callable[[], Set[int]]) -> bool:
        self._connection.close(gone)
        return True
