"""Fault messages over MPI."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

from mpi4py import MPI


class MpiMailbox:
    """Not locked. In a thread that may not call MPI it sends and receives nothing."""

    #: The launcher ends the job instead.
    why_lost = None

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._is_threaded: bool = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._owner = threading.get_ident()
        self._sending: list[Any] = []
        self._arriving: dict[int, deque[Any]] = defaultdict(deque)
        self._was_used = False

    @property
    def is_open(self) -> bool:
        return self._is_threaded or threading.get_ident() == self._owner

    def why_silent(self, *, waits_on_host: bool) -> str | None:
        if self._is_threaded or (self.is_open and waits_on_host):
            return None
        return "without MPI_THREAD_MULTIPLE a rank answers only while it waits"

    def post(self, ranks: Iterable[int], message: Any) -> None:
        for rank in ranks if self.is_open else ():
            if rank != self.rank:
                self._was_used = True
                with contextlib.suppress(MPI.Exception):
                    self._sending.append(self._comm.isend(message, rank))

    def expect(self) -> None:
        """Each poll asks MPI itself."""

    def poll(self) -> Iterator[tuple[int, Any]]:
        if not self.is_open:
            return
        comm, status = self._comm, MPI.Status()
        with contextlib.suppress(MPI.Exception):
            # Open MPI may need one probe to take a message in, and another to match it.
            while match := comm.improbe(status=status) or comm.improbe(status=status):
                self._was_used = True
                # The rest of a long message may never come, if its sender has stopped.
                self._arriving[status.source].append(match.irecv())
        for sender, requests in list(self._arriving.items()):
            while requests and (outcome := _test(requests[0]))[0]:
                requests.popleft()
                if outcome[1] is not None:
                    yield sender, outcome[1]
        self._sending = [request for request in self._sending if not _test(request)[0]]

    def close(self) -> None:
        # MPI could deliver a stray message to a later communicator that reuses this one's id.
        if not self._was_used:
            self._comm.Free()


def _test(request: Any) -> tuple[bool, Any]:
    try:
        return request.test()
    except MPI.Exception:
        return True, None
