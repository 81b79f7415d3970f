"""The threads in which a group's non-blocking calls make progress.

A lane runs blocking calls one after another. The group's collectives share one, so they keep their
order. Each direction to each peer has its own, so a pending send or recv holds up nothing else.
A back end that keeps messages pending by itself needs a lane only for those that must be staged.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.bootstrap.turns import letting_others_run
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.fork import is_forked_child
from collectives_runtime.faults.health import Health, backoff
from collectives_runtime.memory.streams import Request
from collectives_runtime.ops.calls import Link

#: A direction, or None for the collectives.
LaneKey = Link | None
RECV_SECONDS_AT_EXIT = 2.0


class NativeTransfers(Protocol):
    """Sends and recvs that a back end keeps pending by itself, outside any lane."""

    def finish(self) -> None:
        """Wait for all of them."""

    def finish_at_exit(self) -> None:
        """Wait for the sends, which peers need."""

    def leave(self) -> None:
        """The group refuses calls by now. Drop those that have not begun."""


class _Ending:
    """An Event that is set once. Ctrl-C could leave the lock of `threading`'s own held."""

    def __init__(self) -> None:
        self._is_set, self._until_then = False, threading.Lock()
        self._until_then.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._until_then.release()

    def wait(self) -> None:
        with self._until_then:
            pass


class Task:
    """A `Request` for a function in a lane."""

    def __init__(self, lanes: "Lanes", health: Health) -> None:
        self._lanes, self._health = lanes, health
        self.has_started = self.has_failed = False
        self.waiters = 0
        self.ended = _Ending()
        #: What the function has left under way.
        self.rest: Request | None = None

    def is_completed(self) -> bool:
        if not self.ended.is_set():
            with letting_others_run():
                time.sleep(0)  # a loop that polls must let the lane have the GIL
        return self.ended.is_set() and (not self.rest or self.rest.is_completed())

    def wait(self) -> None:
        self._lanes.block_on(self)
        if self.has_failed:
            self._health.check()
        if self.rest:
            self.rest.wait()


class _Lane(threading.Thread):
    """A daemon, so that an exiting rank decides for itself what to wait for."""

    def __init__(self) -> None:
        super().__init__(name="collectives-lane", daemon=True)
        #: None ends the thread.
        self.functions: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        #: Those that have not ended.
        self.tasks: deque[Task] = deque()
        self.start()

    def run(self) -> None:
        while function := self.functions.get():
            function()
            del function  # which holds the call's arrays


class Lanes:
    """One group's. Each is made by the first call that needs it."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._health, self._why_no_threads = bootstrap.health, bootstrap.why_no_threads
        self._count_threads, self.recorder = bootstrap.count_threads, bootstrap.health.recorder
        self._lanes: dict[LaneKey, _Lane] = {}
        self._lock = threading.Lock()
        #: How many tasks of each kind have not ended. The native dispatcher reads these.
        self.collectives, self.transfers = ctypes.c_int64(), ctypes.c_int64()
        #: Calls whose last step is taken only when they are waited for, oldest first.
        self.undelivered: dict[Request, None] = {}
        self.native: list[NativeTransfers] = []

    @property
    def has_threads(self) -> bool:
        return not self._why_no_threads

    def require_threads(self) -> None:
        if self._why_no_threads:
            raise ArgumentError(
                f"async_op=True needs a thread, but {self._why_no_threads}; ask for it with "
                "mpi4py.rc.thread_level, or use blocking calls and exchange"
            )

    def is_idle(self, key: LaneKey) -> bool:
        return not (key in self._lanes and self._lanes[key].tasks)

    def submit(self, key: LaneKey, function: Callable[[], Request | None]) -> Task:
        """`function` is the rest of the call that this thread works on."""
        health, pending = self._health, self.transfers if key else self.collectives
        task, number, forget = Task(self, health), health.current, health.recorder.keep_current()

        def run() -> None:
            task.has_started = True
            with health.serving(number, in_background=True):
                try:
                    health.check()
                    task.rest = function()
                except BaseException as error:
                    health.interrupted(error)
                    task.has_failed = health.has_lost_a_call = True
            forget()
            with self._lock:
                lane.tasks.popleft()
                pending.value -= 1
                task.ended.set()
                self._count_threads(task.waiters - (not lane.tasks))

        with self._lock:
            if key not in self._lanes:
                self._lanes[key] = _Lane()
            lane = self._lanes[key]
            self._count_threads(not lane.tasks)
            # Python looks for Ctrl-C only in calls and loops, so it cannot part these three.
            lane.tasks += (task,)
            pending.value += 1
            lane.functions.put(run)
        return task

    def block_on(self, task: Task) -> None:
        if task.ended.is_set():
            return
        if is_forked_child():  # which has no lanes
            self._health.check()
        with self._lock:
            if not task.ended.is_set():
                task.waiters += 1
                self._count_threads(-1)
        with letting_others_run():
            task.ended.wait()

    def drain(self, key: LaneKey) -> None:
        """Wait for all that is in one lane. A failure stays with the group."""
        for task in list(self._lanes[key].tasks) if key in self._lanes else ():
            self.block_on(task)

    def finish(self) -> None:
        """Wait for all calls."""
        for key in list(self._lanes):
            self.drain(key)
        for transfers in self.native:
            transfers.finish()
        for request in list(self.undelivered):
            if not self._health.observed:
                request.wait()

    def finish_at_exit(self) -> None:
        """Peers need this rank's collectives and sends. Nobody will read what it receives."""
        for key in list(self._lanes):
            if key is None or key.is_send:
                self.drain(key)
        for transfers in self.native:
            transfers.finish_at_exit()
        for waited in backoff():
            if waited > RECV_SECONDS_AT_EXIT or not self._tasks():
                break

    def leave(self) -> None:
        """The group refuses calls by now. Wait until none of its tasks can touch an array."""
        if is_forked_child():
            return
        for task in self._tasks():
            if task.has_started:
                self.block_on(task)
        for transfers in self.native:
            transfers.leave()
        self.undelivered.clear()
        with self._lock:
            while self._lanes:
                self._lanes.popitem()[1].functions.put(None)

    def _tasks(self) -> list[Task]:
        return [task for lane in list(self._lanes.values()) for task in list(lane.tasks)]
