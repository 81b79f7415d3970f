"""Messages about faults, which travel beside the collectives and never wait for them."""

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

from ..errors import CollectiveError
from ..faults.diagnosis import Testimony, abbreviate, recent_activity
from ..faults.health import Health, Key
from .startup import say

#: How long ranks get to answer a question.
ANSWER_SECONDS = 1.0
#: A rank that leaves by an exception gets this long to show it, before others add their own.
LEAVING_SECONDS = 1.0


@dataclass(frozen=True)
class Departure:
    heard_at: float
    #: Collectives that the rank had issued in the group.
    issued: int


class Messenger:
    """One rank's `Witnesses`. Any thread may use it, if MPI allows threads."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.groups: dict[Key, Health] = {}
        self.departures: dict[Key, dict[int, Departure]] = {}
        #: Ranks whose processes are ending.
        self.exiting: set[int] = set()
        self._owner = None if MPI.Query_thread() == MPI.THREAD_MULTIPLE else threading.get_ident()
        self._lock = threading.RLock()
        self._sending: list[Any] = []
        self._answers: dict[Key, dict[int, Testimony]] = {}
        self._has_sent = False

    @property
    def may_use_mpi(self) -> bool:
        return self._owner in (None, threading.get_ident())

    def register(self, health: Health) -> None:
        self.groups[health.key] = health

    def unregister(self, health: Health) -> None:
        del self.groups[health.key]

    def ask(self, key: Key, number: int, ranks: Sequence[int]) -> dict[int, Testimony] | None:
        if not self.may_use_mpi:
            return None
        answers = self._answers[key] = {}
        self.send(ranks, "question", key, number)
        end = time.monotonic() + ANSWER_SECONDS
        while len(answers) < len(ranks) and time.monotonic() < end and not self.groups[key].refusal:
            self.pump()
            time.sleep(0.002)
        # Without threads only waiting ranks answer, so silence proves nothing.
        return dict(answers) if self._owner is None or len(answers) == len(ranks) else None

    def announce(self, health: Health, error: CollectiveError, report: str) -> None:
        say(f"collectives, rank {health.rank}: {report}")
        self.send(health.members, "failure", health.key, error)

    def leave(self, health: Health) -> None:
        self.send(health.members, "departure", health.key, health.journal.count)

    def has_left(self, key: Key, rank: int) -> bool:
        departure = self.departures.get(key, {}).get(rank)
        return departure is not None and time.monotonic() - departure.heard_at > LEAVING_SECONDS

    def send(self, ranks: Iterable[int], *message: Any) -> None:
        if not self.may_use_mpi:
            return
        with self._lock:
            self._has_sent = True
            for rank in ranks:
                if rank != self.comm.rank:
                    with contextlib.suppress(MPI.Exception):  # it will be reported as silent
                        self._sending.append(self.comm.isend(message, rank))

    def pump(self) -> None:
        """Handle the messages that have come."""
        if not self.may_use_mpi:
            return
        with self._lock, contextlib.suppress(MPI.Exception):
            status = MPI.Status()
            # Open MPI may need one probe to take a message in, and another to match it.
            while message := self.comm.improbe(status=status) or self.comm.improbe(status=status):
                self._handle(status.source, *message.recv())
            self._sending = [request for request in self._sending if not request.Test()]

    def close(self) -> None:
        # MPI could deliver a stray message to a later communicator that reuses this one's id.
        if not self._has_sent and not self.departures:
            self.comm.Free()

    def _handle(self, sender: int, kind: str, key: Key, content: Any) -> None:
        health = self.groups.get(key)
        match kind:
            case "question" if health:
                self.send([sender], "answer", key, health.testify(content))
            case "answer":
                self._answers.get(key, {})[sender] = content
            case "failure" if health and not health.refusal:
                news = f"group {abbreviate(health.members)} failed on rank {sender}"
                record = recent_activity(health.journal, health.rank)
                say(f"collectives, rank {health.rank}: {news}; {record}")
                health.adopt(content)
            case "departure":
                self.departures.setdefault(key, {})[sender] = Departure(time.monotonic(), content)
            case "exit":
                self.exiting.add(sender)
