"""Sends and recvs over MPI or Gloo. Each is a generator of the requests that it waits for."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import as_bytes
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call, Link
from collectives_runtime.ops.transfers import link_of

from .carrier import HostLibrary, Tag, spans


class Conversation:
    """The transfers of one call."""

    def __init__(self, library: HostLibrary, health: Health) -> None:
        self._library, self._health = library, health
        #: A peer for each greeting that has no answer yet.
        self.unanswered: list[int] = []

    def greet(self, call: Call) -> Iterator[Request]:
        """Compare `call` with the peer's."""
        link, tags = link_of(call), (Tag.GREETING, Tag.GREETING + 1)
        ours, theirs = np.array([call.fingerprint], np.int64), np.empty(1, np.int64)
        self.unanswered.append(link.peer)
        yield self._library.exchange(
            [(link.peer, ours)], [(link.peer, theirs)], tags if link.is_send else (tags[1], tags[0])
        )
        self.unanswered.remove(link.peer)
        if theirs.item() != call.fingerprint:
            self._health.give_up(Cause.MISMATCH, [link.peer])

    def carry(self, link: Link, data: np.ndarray) -> Iterator[Request]:
        """Bytes, once the two have agreed on how many."""
        tags = Tag.MESSAGE, Tag.MESSAGE
        for span in spans(data.size):
            if link.is_send:
                yield self._library.exchange([(link.peer, data[span])], [], tags)
            else:
                buffer = np.empty_like(data[span])
                yield self._library.exchange([], [(link.peer, buffer)], tags)
                data[span] = buffer

    def run(self, generators: Iterable[Iterator[Request]]) -> None:
        """All at once, until they have ended."""
        awaited = {steps: next(steps, None) for steps in generators}

        def advance() -> bool:
            for steps, request in awaited.items():
                while request and request.is_completed():
                    request.wait()
                    request = awaited[steps] = next(steps, None)
            return not any(awaited.values())

        self._health.wait(advance, lambda: sorted(set(self.unanswered)))


class LibraryTransfers(Thunk):
    def __init__(self, calls: Sequence[Call], library: HostLibrary, health: Health) -> None:
        self._calls, self._library, self._health = calls, library, health

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        talk = Conversation(self._library, self._health)
        by_link: dict[Link, list[Iterator[Request]]] = {}
        for call, (array, _) in zip(self._calls, (*inputs, *outputs), strict=True):
            by_link.setdefault(link_of(call), []).append(self.steps(talk, call, as_bytes(array)))
        talk.run(chain(*steps) for steps in by_link.values())

    def steps(self, talk: Conversation, call: Call, data: np.ndarray) -> Iterator[Request]:
        """Of one message."""
        yield from talk.greet(call)
        yield from talk.carry(link_of(call), data)
