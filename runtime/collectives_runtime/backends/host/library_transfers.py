"""Sends and recvs over MPI or Gloo. Each is a generator of the requests that it waits for."""

from collections.abc import Generator, Iterable, Iterator, Sequence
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

    def greet(self, call: Call, flag: bool = False) -> Generator[Request, None, bool]:
        """Compare `call` with the peer's, and learn its `flag`."""
        link = link_of(call)
        self.unanswered.append(link.peer)
        theirs = yield from self.swap(link, 2 * call.fingerprint + flag, Tag.GREETING)
        self.unanswered.remove(link.peer)
        if theirs // 2 != call.fingerprint:
            self._health.give_up(Cause.MISMATCH, [link.peer])
        return bool(theirs % 2)

    def swap(self, link: Link, word: int, tag: Tag) -> Generator[Request, None, int]:
        ours, theirs = np.array([word], np.int64), np.empty(1, np.int64)
        tags = (tag, tag + 1) if link.is_send else (tag + 1, tag)
        yield self._library.exchange([(link.peer, ours)], [(link.peer, theirs)], tags)
        return theirs.item()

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
            link = link_of(call)
            by_link.setdefault(link, []).extend(
                (talk.greet(call), talk.carry(link, as_bytes(array)))
            )
        talk.run(chain(*steps) for steps in by_link.values())
