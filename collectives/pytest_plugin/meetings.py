"""Lets the processes of a test job compare notes, apart from the groups under test."""

import math
import time
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")

_LONGEST_NAP_SECONDS = 0.002


class Meeting(Generic[Note]):
    """Those that wait for a meeting sleep, where MPI itself would spin."""

    def __init__(self, comm: Any, note: Note | None) -> None:
        self._comm, self._note = comm, note
        self._own, self._has_note = bytearray([note is not None]), bytearray(comm.size)
        self._request = comm.Iallgather(self._own, self._has_note)

    def wait(self, seconds: float = math.inf) -> bool:
        """Say whether every process has come within `seconds`."""
        started = time.monotonic()
        while not self._request.Test():
            waited = time.monotonic() - started
            if waited > seconds:
                return False
            time.sleep(min(waited / 4, _LONGEST_NAP_SECONDS))
        return True

    def notes(self) -> dict[int, Note]:
        """Wait for all, and return by rank each note that is not None."""
        self.wait()
        notes = self._comm.allgather(self._note) if any(self._has_note) else []
        return {rank: note for rank, note in enumerate(notes) if note is not None}


class Meetings:
    """Every process joins every meeting, in the same order."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm.Dup()
        self.rank: int = comm.rank

    def join(self, note: Note | None) -> Meeting[Note]:
        return Meeting(self._comm, note)

    def meet(self, note: Note | None) -> dict[int, Note]:
        return self.join(note).notes()
