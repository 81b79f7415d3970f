"""One rank's traffic with the store, on a thread of its own.

Any call to a store blocks for ever if its host has stopped, and cannot be interrupted. So no other
thread makes one: they queue messages here, and wait for them under their own deadlines.
"""

import atexit
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from functools import partial
from typing import Any

from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults import clock
from collectives_runtime.faults import exit as job_exit
from collectives_runtime.faults.diagnosis import init_timeout
from collectives_runtime.faults.fork import claim_rank, never_destroy_in_child
from collectives_runtime.faults.messenger import ANSWER_SECONDS
from collectives_runtime.faults.out_of_band import Departures
from collectives_runtime.faults.watchdog import TICK_SECONDS, leave_open_worlds
from collectives_runtime.faults.wording import headline

from .board import Board, Notice
from .inbox import Inbox, Store
from .rendezvous import Rendezvous

#: The polls that the store serves each second, for all ranks together, when they are idle and
#: when they all expect a message.
_IDLE_POLLS, _BUSY_POLLS = 2_000, 20_000
#: A call that takes this long means that the store has stopped.
_STUCK_SECONDS = 1.0
#: How long a rank that has finished with the store stays for the others to finish too.
_CLOSE_SECONDS = 10.0

#: The topic of messages that come all through a job, so that neither end polls faster for them.
ROUTINE = "routine"
_ABORT, _NOTICE, _CLOSING, _RELEASE, _CLOSED = "abort", "notice", "closing", "release", "closed"

#: Those whose threads may still run.
_connections: list["StoreConnection"] = []
_listing = threading.Lock()
os.register_at_fork(after_in_child=_connections.clear)


class StoreConnection:
    """Messages on any number of topics. Those of one sender and topic arrive in order."""

    def __init__(
        self, open_store: Callable[[], Store], rank: int, size: int, timeout: float
    ) -> None:
        """Waits for all ranks."""
        claim_rank()
        self.rank, self.size = rank, size
        #: What broke the connection.
        self.error: Exception | None = None
        #: Whether this rank goes on when another ends the job.
        self.is_detached = False
        #: What the board has said, by topic.
        self.published: deque[tuple[Hashable, Departures]] = deque()
        self._has_joined = False
        self._gone: Callable[[], Set[int]] = frozenset
        self._idle_pause = min(max(TICK_SECONDS, size / _IDLE_POLLS), ANSWER_SECONDS / 4)
        self._outgoing: deque[Callable[[Inbox, Board], None]] = deque()
        self._incoming: dict[Hashable, dict[int, deque[bytes]]] = {}
        self._changed = threading.Condition()
        self._wakeup, self._closing = threading.Event(), threading.Event()
        self._active_at = self._closing_at = clock.now()
        self._in_store_since: float | None = None
        self._was_aborted = self._has_ended = False
        self._thread = threading.Thread(
            target=self._run, args=(open_store, timeout), name="collectives-store", daemon=True
        )
        self._thread.start()
        with _listing:
            _connections[:] = [c for c in (*_connections, self) if c._thread.is_alive()]
        try:
            self._wait_for_rendezvous(timeout)
            job_exit.peers.insert(0, self)  # before MPI, whose abort does not return
        except BaseException:
            self.close()
            raise

    @property
    def trouble(self) -> str | None:
        """Why messages do not get through."""
        if self._was_aborted:
            return "another rank has ended the job"
        if self.error:
            return f"the store is lost: {headline(self.error)}"
        since = self._in_store_since
        if since is not None and clock.now() - since > _STUCK_SECONDS:
            return "the store has stopped answering"
        return None

    @property
    def is_flushed(self) -> bool:
        return not self._outgoing

    def send(self, ranks: Iterable[int], topic: Hashable, value: Any = None) -> None:
        """To those of `ranks` that are not this one."""
        if others := [rank for rank in ranks if rank != self.rank]:
            message = _encode(topic, value)
            self._submit(lambda inbox, _: inbox.send(others, message), topic == ROUTINE)

    def publish(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        self._submit(lambda _, board: board.publish(topic, ranks, departures))

    def flush(self) -> None:
        """Wait until the store has all that was sent, unless it has stopped."""
        if not self.trouble:
            self.wait_for(lambda: self.is_flushed, _STUCK_SECONDS)

    def expect(self) -> None:
        """Poll often for a while, because a message is due."""
        self._active_at = clock.now()
        self._wakeup.set()

    def senders(self, topic: Hashable) -> set[int]:
        """The ranks from which a message is waiting."""
        with self._changed:
            return set(self._incoming.get(topic, ()))

    def take(self, topic: Hashable, sender: int) -> Any:
        with self._changed:
            queues = self._incoming[topic]
            value = queues[sender].popleft()
            if not queues[sender]:
                del queues[sender]
            if not queues:
                del self._incoming[topic]
        return pickle.loads(value)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Sleep until `condition` holds or the connection breaks. False if neither has happened."""
        wait = partial(self._changed.wait_for, lambda: condition() or bool(self.error))
        with self._changed:
            return clock.wait_in_naps(wait, seconds)

    def abort(self, status: int) -> None:
        """There may be no launcher, and torchrun ends only the ranks of its own host."""
        if not self._was_aborted:
            self.send(range(self.size), _ABORT, status)
            self.flush()
        if self._was_aborted or not self.trouble:
            time.sleep(3 * self._idle_pause)  # the store may end with this process

    def close(self, gone: Callable[[], Set[int]] = frozenset) -> None:
        """Begin to close. The store's host must not exit before `join` has returned."""
        if not self._closing.is_set():
            self._closing_at, self._gone = clock.now(), gone
            self._closing.set()
            self.expect()
            if self in job_exit.peers:
                job_exit.peers.remove(self)

    def join(self) -> bool:
        """Whether the thread has ended, which it does unless the store has stopped."""

        def has_ended(seconds: float) -> bool:
            self._thread.join(seconds)
            return not self._thread.is_alive()

        deadline = self._closing_at + _CLOSE_SECONDS + _STUCK_SECONDS
        return clock.wait_in_naps(has_ended, deadline - clock.now())

    def _submit(self, request: Callable[[Inbox, Board], None], is_routine: bool = False) -> None:
        if not (self.error or self._has_ended):
            self._outgoing.append(request)
            (self._wakeup.set if is_routine else self.expect)()

    def _wait_for_rendezvous(self, timeout: float) -> None:
        if not self.wait_for(lambda: self._has_joined, timeout + ANSWER_SECONDS):
            raise _no_store(timeout)
        if self._has_joined:
            return
        if isinstance(self.error, CollectiveError):
            raise self.error
        raise CollectiveError(f"init failed, because {self.trouble}") from self.error

    def _run(self, open_store: Callable[[], Store], timeout: float) -> None:
        deadline = clock.now() + timeout
        try:
            while (store := open_store()) is None:
                if self._closing.wait(TICK_SECONDS) or clock.now() > deadline:
                    raise _no_store(timeout)
            client = _own_client(store)
            never_destroy_in_child(store)
            never_destroy_in_child(client)
            rendezvous = Rendezvous(client, self.rank, self.size, timeout, self._closing)
            prefix = rendezvous.join(deadline)
            inbox = Inbox(client, prefix, self.rank)
            notify = partial(_notify, inbox, self.rank)
            board = Board(client, prefix, self._idle_pause, notify, self.published.append)
            with self._changed:
                self._has_joined = True
                self._changed.notify_all()
            while not self._closing.is_set():
                self._exchange(inbox, board)
                self._pause()
            self._check_out(inbox, board)
        except Exception as error:
            with self._changed:
                self.error = error.with_traceback(None)
                self._changed.notify_all()
        finally:
            self._has_ended = True
            self._outgoing.clear()

    def _exchange(self, inbox: Inbox, board: Board) -> None:
        self._wakeup.clear()
        self._flush(inbox, board)
        self._in_store_since = clock.now()
        board.poll()
        messages = inbox.receive()
        self._in_store_since = None
        if messages:
            with self._changed:
                for sender, message in messages:
                    topic, value = pickle.loads(message)
                    if topic != ROUTINE:
                        self._active_at = clock.now()
                    if topic == _NOTICE:
                        board.hear(pickle.loads(value))
                    else:
                        queues = self._incoming.setdefault(topic, {})
                        queues.setdefault(sender, deque()).append(value)
                self._changed.notify_all()
        for sender in self.senders(_ABORT):
            self._was_aborted, status = True, self.take(_ABORT, sender)
            if not self.is_detached:
                job_exit.abort_job(status)
            self.abort(status)
            raise CollectiveError(self.trouble)

    def _flush(self, inbox: Inbox, board: Board) -> None:
        while self._outgoing:
            self._in_store_since = clock.now()
            self._outgoing[0](inbox, board)
            self._in_store_since = None
            with self._changed:
                self._outgoing.popleft()
                if self.is_flushed:
                    self._changed.notify_all()

    def _pause(self) -> None:
        quiet = clock.now() - self._active_at
        self._wakeup.wait(min(max(quiet / 8, self.size / _BUSY_POLLS), self._idle_pause))

    def _check_out(self, inbox: Inbox, board: Board) -> None:
        """No rank goes until all have finished with the store, because any of them may host it.
        Rank 0 usually does, so it goes last, and the others never see the store vanish."""

        def hear(topic: str, ranks: Iterable[int]) -> bool:
            awaited = set(ranks)
            while awaited := awaited - self.senders(topic) - self._gone():
                if clock.now() > self._closing_at + _CLOSE_SECONDS or self.rank in self._gone():
                    return False
                self._pause()
                self._exchange(inbox, board)
            return True

        others = range(1, self.size)
        if self.rank:
            self.send([0], _CLOSING)
            hear(_RELEASE, [0])
            self.send([0], _CLOSED)
        elif hear(_CLOSING, others):
            self.send(others, _RELEASE)
        self._flush(inbox, board)
        if not self.rank and hear(_CLOSED, others) and len(self.senders(_CLOSED)) == len(others):
            inbox.delete_all(self.size)


def _encode(topic: Hashable, value: Any) -> bytes:
    """The value is unpickled only by the thread that takes it."""
    return pickle.dumps((topic, pickle.dumps(value)))


def _notify(inbox: Inbox, own_rank: int, ranks: Sequence[int], notice: Notice) -> None:
    if others := [rank for rank in ranks if rank != own_rank]:
        inbox.send(others, _encode(_NOTICE, notice))


def _no_store(timeout: float) -> CollectiveError:
    return init_timeout(timeout, [], "the store did not answer; rank 0 usually hosts it")


def _own_client(store: Store) -> Store:
    """A client serves one call at a time, so another thread's wait would hold up a shared one."""
    try:
        return store.clone()
    except (RuntimeError, AttributeError):  # a store written in Python need not have it
        return store


@atexit.register
def _close_connections() -> None:
    """A thread that came back from PyTorch while Python shuts down would crash the process."""
    leave_open_worlds()
    closing = _connections.copy()
    for connection in closing:  # all first, because ranks need not have made them in one order
        connection.close()
    for connection in closing:
        if not connection.join():
            job_exit.say(
                f"collectives: rank {connection.rank} is exiting, and the store does not answer. "
                "Ending the job."
            )
            job_exit.abort_job()
