"""Non-blocking sends and recvs over the rings, when nobody waits for them."""

import contextlib
import itertools
import threading
import time
from typing import Any

from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.lanes import RECV_SECONDS_AT_EXIT
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.flight_recorder import Entry
from collectives_runtime.faults.health import Health

#: For which the thread waits on one direction. `Health.wait` looks up several times in that.
_TURN_SECONDS = 0.1


class Progress:
    """One group's `NativeTransfers`. A thread moves the messages that stay pending, and keeps their
    deadlines. A message's starts when it is the first of its direction."""

    def __init__(self, health: Health, links: Any) -> None:
        self._health, self._links = health, links
        #: By call number, peer and side: when the thread first saw a message first.
        self._since: dict[tuple[int, int, bool], float] = {}

    def start(self) -> None:
        self._health.recorder.pending_elsewhere = self._entries
        threading.Thread(target=self._run, name="collectives-progress", daemon=True).start()

    def finish(self) -> None:
        with self._health.serving(self._health.current, in_background=True):
            for request in self._links.pending():
                with contextlib.suppress(CollectiveError):  # which stays with the group
                    request.wait()

    def finish_at_exit(self) -> None:
        while any(is_send for request, _, is_send in self._links.firsts() if request.entry):
            time.sleep(1e-3)
        deadline = clock.now() + RECV_SECONDS_AT_EXIT
        while self._links.pending() and clock.now() < deadline:
            time.sleep(1e-3)

    def leave(self) -> None:
        self._health.has_lost_a_call |= bool(self._links.pending())
        self._links.close()
        self._health.recorder.pending_elsewhere = list

    def _entries(self) -> list[Entry]:
        return [request.entry for request in self._links.pending()]

    def _run(self) -> None:
        try:
            for turn in itertools.count():
                if not self._links.await_stale():
                    break
                self._take_turn(turn)
        finally:
            self.leave()

    def _take_turn(self, turn: int) -> None:
        """All messages move in each. Only one direction's peer is watched."""
        health, now = self._health, clock.now()
        self._links.pending()  # lets go of those that have finished
        firsts = {
            (request.entry[0], peer, is_send): request
            for request, peer, is_send in self._links.firsts()
            if request.entry
        }
        self._since = {key: self._since.get(key, now) for key in firsts}
        if not firsts:
            return
        key = min(firsts, key=self._since.__getitem__)
        if now - self._since[key] <= health.timeout:
            key = sorted(firsts)[turn % len(firsts)]
        with health.serving(key[0], in_background=True):
            try:
                self._attend(firsts[key], key)
            except BaseException as error:
                health.interrupted(error)
                self.leave()

    def _attend(self, request: Any, key: tuple[int, int, bool]) -> None:
        health, end, (_, peer, is_send) = self._health, clock.now() + _TURN_SECONDS, key

        def absent() -> list[int]:
            request.is_completed()  # a peer may have done its part before it left
            return [peer] if (request, peer, is_send) in self._links.firsts() else []

        health.wait(lambda: request.attend() or clock.now() > end, absent, deadline=False)
        if request.differing_peer >= 0:
            health.give_up(Cause.MISMATCH, [request.differing_peer])
        if request.left:
            health.check()
        if clock.now() - self._since[key] > health.timeout and absent():
            health.give_up(Cause.DEADLINE, [peer])
