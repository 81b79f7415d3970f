"""Fault messages over MPI."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

from collectives_runtime.faults import clock
from collectives_runtime.faults.out_of_band import Departure, Departures

_MESSAGE, _TO_RELAY, _PUBLISHED = range(3)
#: Ranks that leave within this time of each other are told of in one message.
_BATCH_SECONDS = 0.2


@dataclass
class _Relay:
    """The departures from one group, which its first rank passes on."""

    ranks: Sequence[int]
    remaining: set[int]
    news: dict[int, Departure] = field(default_factory=dict)
    due: float = 0.0


class MpiOutOfBand:
    """Not locked. What a thread that may not call MPI sends goes with the next poll of one that
    may."""

    is_supervised, why_lost = True, None

    def __init__(self, comm: Any, *, can_relay: bool) -> None:
        """Ranks can relay if each has a thread that may call MPI at any time."""
        self._comm, self._can_relay = comm, can_relay
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._is_threaded: bool = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._owner = threading.get_ident()
        self._unsent: deque[tuple[int, Any]] = deque()
        self._sending: list[Any] = []
        self._arriving: dict[int, deque[Any]] = defaultdict(deque)
        self._relays: dict[Hashable, _Relay] = {}
        self._published: list[tuple[Hashable, Departures]] = []
        #: Begun when all that this rank will ever send has been received.
        self._barrier: Any = None

    @property
    def is_open(self) -> bool:
        return bool(self._comm) and (self._is_threaded or threading.get_ident() == self._owner)

    def why_silent(self, *, waits_on_host: bool) -> str | None:
        if self._is_threaded or (self.is_open and waits_on_host):
            return None
        return "without MPI_THREAD_MULTIPLE a rank answers only while it waits"

    def post(self, ranks: Iterable[int], message: Any, *, is_routine: bool = False) -> None:
        self._send((rank for rank in ranks if rank != self.rank), _MESSAGE, message)

    def expect(self) -> None:
        """Each poll asks MPI itself."""

    def poll(self) -> Iterator[tuple[int, Any]]:
        if not self.is_open:
            return
        for sender, (kind, content) in self._receive():
            if kind == _MESSAGE:
                yield sender, content
            elif kind == _TO_RELAY:
                self._collect(*content)
            else:
                self._published.append(content)
        self._pass_on()
        self._flush()
        self._sending = [request for request in self._sending if not _test(request)[0]]

    def publish(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        if self._can_relay:
            self._send(ranks[:1], _TO_RELAY, (topic, ranks, departures))
        else:
            self._send(ranks, _PUBLISHED, (topic, departures))

    def published(self) -> list[tuple[Hashable, Departures]]:
        news, self._published = self._published, []
        return news

    def detach(self) -> None:
        """MPI ends all ranks or none."""

    def close(self, gone: Callable[[], Set[int]]) -> bool:
        """MPI could deliver a stray message to a later communicator that reuses this one's id."""
        if self._barrier is None and not (self._unsent or self._sending):
            self._barrier = self._comm.Ibarrier()
        if self._barrier is None or any(self._arriving.values()) or not _test(self._barrier)[0]:
            return False
        self._comm.Free()
        return True

    def _send(self, ranks: Iterable[int], *message: Any) -> None:
        if self._barrier is None:
            self._unsent.extend((rank, message) for rank in ranks)
            self._flush()

    def _flush(self) -> None:
        while self._unsent and self.is_open:
            rank, message = self._unsent.popleft()
            with contextlib.suppress(MPI.Exception):
                self._sending.append(self._comm.issend(message, rank))

    def _receive(self) -> Iterator[tuple[int, Any]]:
        comm, status = self._comm, MPI.Status()
        with contextlib.suppress(MPI.Exception):
            # Open MPI may need one probe to take a message in, and another to match it.
            while match := comm.improbe(status=status) or comm.improbe(status=status):
                # The rest of a long message may never come, if its sender has stopped.
                self._arriving[status.source].append(match.irecv())
        for sender, requests in list(self._arriving.items()):
            while requests and (outcome := _test(requests[0]))[0]:
                requests.popleft()
                if outcome[1] is not None:
                    yield sender, outcome[1]

    def _collect(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        if topic not in self._relays:
            self._relays[topic] = _Relay(ranks, set(ranks))
        relay = self._relays[topic]
        if not relay.news:
            relay.due = clock.now() + _BATCH_SECONDS
        relay.news |= departures
        relay.remaining -= departures.keys()

    def _pass_on(self) -> None:
        for topic, relay in list(self._relays.items()):
            if relay.news and (not relay.remaining or clock.now() > relay.due):
                self._send(relay.ranks, _PUBLISHED, (topic, relay.news))
                relay.news = {}
            if not relay.remaining:
                del self._relays[topic]


def _test(request: Any) -> tuple[bool, Any]:
    try:
        return request.test()
    except MPI.Exception:
        return True, None
