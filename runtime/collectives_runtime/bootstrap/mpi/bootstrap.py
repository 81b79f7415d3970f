"""Agreement between the ranks of a group, over an MPI communicator of its own."""

import atexit
import math
import pickle
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI

from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause, init_timeout
from collectives_runtime.faults.exit import say
from collectives_runtime.faults.health import Health, Key, backoff
from collectives_runtime.faults.messenger import ANSWER_SECONDS
from collectives_runtime.faults.watchdog import Watchdog, exit_patience

from .out_of_band import MpiOutOfBand

#: The tags from the last one on are free for data.
_PRESENT, _CREATE_GROUP, FIRST_DATA_TAG = range(3)
#: Of the only messages that we send on the user's communicator. 32767 is the highest portable tag.
_ROLL_CALL = 32767
#: What rank 0 then says of a rank. One that came without MPI_THREAD_MULTIPLE has 0.
_ABSENT, _THREADED = -1, 1

#: MPI may still write to the buffers of requests that we gave up on, so those stay here.
_unfinished: dict[int, list[Any]] = {}


class MpiRequests:
    """Only ever polled, so that each wait has a deadline."""

    def __init__(
        self, health: Health, requests: list[Any], absent: Callable[[], Iterable[int]] = tuple
    ) -> None:
        self._health, self._requests, self._absent = health, requests, absent
        _unfinished[id(requests)] = requests

    def is_completed(self) -> bool:
        try:
            if not MPI.Request.Testall(self._requests):
                return False
        except MPI.Exception:
            self._health.give_up(Cause.CONNECTION)
        _unfinished.pop(id(self._requests), None)
        return True

    def wait(self) -> None:
        self._health.wait(self.is_completed, self._absent)


class MpiBootstrap:
    meets_for_subgroups = True

    def __init__(self, comm: Any, health: Health) -> None:
        self.comm, self.health = comm, health
        self.why_no_threads = None
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            self.why_no_threads = "MPI was started without MPI_THREAD_MULTIPLE"
        health.releases.append(self._free)

    @classmethod
    def for_world(cls, comm: Any, timeout: float) -> "MpiBootstrap":
        are_threaded = _roll_call(comm, timeout)
        copies = []
        for _ in range(2):
            copy, request = comm.Idup()
            _wait_during_init([request], timeout)
            copies.append(copy)
        watchdog = Watchdog(MpiOutOfBand(copies[1], can_relay=are_threaded))
        return cls(copies[0], Health(tuple(range(comm.size)), comm.rank, timeout, watchdog))

    def wait(self, requests: list[Any], absent: Callable[[], Iterable[int]] = tuple) -> None:
        """`absent` gives the positions that `requests` still wait for, where that is known."""
        MpiRequests(self.health, requests, absent).wait()

    def all_gather(self, fingerprint: int, value: Any = None) -> list[Any]:
        payload = b"" if value is None else pickle.dumps(value)
        headers = np.empty((self.comm.size, 2), np.int64)
        self.wait([self.comm.Iallgather(np.array([fingerprint, len(payload)], np.int64), headers)])
        fingerprints, lengths = headers.T.tolist()
        if fingerprints.count(fingerprint) < len(fingerprints):
            self.health.give_up(Cause.MISMATCH)
        if not any(lengths):
            return [None] * len(lengths)
        joined = np.empty(sum(lengths), np.uint8)
        self.wait([self.comm.Iallgatherv([payload, MPI.BYTE], [joined, lengths, MPI.BYTE])])
        parts = np.split(joined, np.cumsum(lengths[:-1], dtype=int))
        return [pickle.loads(part.data) if part.size else None for part in parts]

    def roll_call(self, fingerprint: int, positions: Sequence[int]) -> None:
        ours, theirs = np.array([fingerprint], np.int64), np.empty((len(positions), 1), np.int64)
        answers = {
            position: self.comm.Irecv(word, position, _PRESENT)
            for position, word in zip(positions, theirs, strict=True)
        }
        calls = [self.comm.Isend(ours, position, _PRESENT) for position in positions]
        self.wait(
            [*answers.values(), *calls], lambda: [p for p in answers if not answers[p].Test()]
        )
        if (theirs != fingerprint).any():
            self.health.give_up(Cause.MISMATCH)

    def subgroup(self, positions: Sequence[int], name: Key) -> "MpiBootstrap":
        health = self.health.child(positions, name)
        everyone = self.comm.Get_group()
        members = everyone.Incl(positions)
        try:
            with self.health.blocking():  # MPI has no way to make one that can be polled
                comm = self.comm.Create_group(members, _CREATE_GROUP)
        except MPI.Exception as error:
            health.close()
            raise CollectiveError(
                "MPI could not make another communicator; it has only so many, so close the "
                "groups that you no longer use"
            ) from error
        finally:
            members.Free()
            everyone.Free()
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        return MpiBootstrap(comm, health)

    def count_threads(self, change: int) -> None:
        """Only a deadline tells that processes are stuck."""

    def progress(self) -> None:
        self.comm.Iprobe()

    def flush(self) -> None:
        """No process ends before MPI_Finalize, unless the job does."""

    def _free(self) -> None:
        # MPI could deliver a stray message to a later communicator that reuses this one's id.
        if self.health.is_settled:
            self.comm.Free()


def _roll_call(comm: Any, timeout: float) -> bool:
    """By way of rank 0, because a collective cannot say who is missing.

    Returns whether all ranks have MPI_THREAD_MULTIPLE."""
    is_threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
    if comm.rank:
        verdicts = np.zeros(comm.size, np.int8)
        call = comm.Isend(np.array([timeout, is_threaded], float), 0, _ROLL_CALL)
        requests = [call, comm.Irecv(verdicts, 0, _ROLL_CALL)]
        _wait_during_init(requests, timeout, missing=[0], grace=ANSWER_SECONDS)
    else:
        verdicts, requests = _call_the_roll(comm, timeout, is_threaded)
    if missing := np.flatnonzero(verdicts == _ABSENT).tolist():
        _fail_init(requests, timeout, missing)
    return bool((verdicts == _THREADED).all())


def _call_the_roll(comm: Any, timeout: float, is_threaded: bool) -> tuple[np.ndarray, list[Any]]:
    """Until the earliest deadline of any rank that has come, so that each is told in time."""
    calls, verdicts = np.zeros((comm.size, 2)), np.full(comm.size, _ABSENT, np.int8)
    verdicts[0], others = is_threaded, range(1, comm.size)
    requests = [comm.Irecv(calls[rank], rank, _ROLL_CALL) for rank in others]
    deadline, pauses = clock.now() + timeout, backoff()
    while (arrived := MPI.Request.Testsome(requests)) is not None and clock.now() < deadline:
        for index in arrived:
            patience, verdicts[others[index]] = calls[others[index]]
            deadline = min(deadline, clock.now() + patience)
        next(pauses)
    present = [rank for rank in others if verdicts[rank] != _ABSENT]
    _wait_during_init([comm.Isend(verdicts, rank, _ROLL_CALL) for rank in present], timeout)
    return verdicts, requests


def _wait_during_init(
    requests: list[Any], timeout: float, missing: Sequence[int] = (), grace: float = 0.0
) -> None:
    for waited in backoff():
        if MPI.Request.Testall(requests):
            return
        if waited > timeout + grace:
            _fail_init(requests, timeout, missing)


def _fail_init(requests: list[Any], timeout: float, missing: Sequence[int]) -> NoReturn:
    _unfinished[id(requests)] = requests
    atexit.register(_limit_finalize, math.ceil(exit_patience(timeout)))
    raise init_timeout(timeout, missing)


def _limit_finalize(seconds: int) -> None:
    """MPI_Finalize may wait for ever for the ranks that init missed, and no thread outlives it."""
    say(f"collectives: init had failed, so SIGALRM ends the job unless it exits in {seconds} s.")
    signal.alarm(seconds)
