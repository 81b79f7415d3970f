"""Sends and recvs within one host, through the rings of native/links.h."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import ArgumentError, CollectiveError
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.flight_recorder import Entry
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.transfers import link_of

from .carrier import HostLibrary
from .extension import kernels
from .handshakes import Handshakes, Mappings, slot_bytes
from .library_transfers import Conversation, LibraryTransfers
from .progress import Progress


class SharedLinks:
    """A ring in each direction between any two ranks of a group that have had a message."""

    def __init__(self, bootstrap: Bootstrap, lanes: Lanes, library: HostLibrary) -> None:
        self._bootstrap, self.health = bootstrap, bootstrap.health
        self._lanes, self._library = lanes, library
        self.handshakes = Handshakes(self.health, self._connect)
        self._progress: Progress | None = None

    def is_settled(self, call: Call) -> bool:
        """Whether each of its pairs has rings, or knows that it cannot."""
        return all(peer in self.handshakes.obstacles for peer in self._peers(call))

    def why_not(self, call: Call) -> str | None:
        """A message to a peer that has rings uses them, whatever goes with it."""
        obstacles = [self.handshakes.obstacles.get(peer) for peer in self._peers(call)]
        is_ruled_out = all(obstacles) if call.algorithm == "auto" else any(obstacles)
        return _no_rings(next(filter(None, obstacles))) if obstacles and is_ruled_out else None

    def prepare(self, calls: Sequence[Call]) -> Thunk:
        """Runs them together. Sends come first."""
        if all(self.is_settled(call) and not self.why_not(call) for call in calls):
            return _OverRings(calls, self)
        return _PairByPair(calls, self._library, self)

    def post(self, calls: Sequence[Call], arrays: Sequence[Any], entry: Entry | None = None) -> Any:
        """With an `entry`, the messages go on whether or not anyone waits for the request."""
        addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
        return self.native.post(_envelopes(calls), addresses.tobytes(), arrays, entry)

    def wait(self, request: Any) -> None:
        """The rest of a wait that has grown long. In Python, Ctrl-C and failures can end it."""
        health, entry = self.health, request.entry

        def absent() -> list[int]:
            request.is_completed()  # a peer may have done its part before it left
            return sorted({peer for first, peer, _ in self.native.firsts() if first is request})

        try:
            with health.serving(entry[0] if entry else health.current):
                health.wait(lambda: self.move(request, True), absent, deadline=not entry)
                if request.differing_peer >= 0:
                    health.give_up(Cause.MISMATCH, [request.differing_peer])
                if request.left:
                    health.check()
                    raise CollectiveError("another thread's transfer in this group was cut short")
        except BaseException:
            if health.refusal or not entry:
                self.drop_messages()
            raise

    def move(self, request: Any, may_sleep: bool) -> bool:
        if not (is_over := request.move(may_sleep)):
            self._bootstrap.progress()
        return is_over

    def drop_messages(self) -> None:
        """For good. No array is touched after that."""
        if self._progress:
            self._progress.leave()

    def close(self) -> None:
        self.handshakes.close()
        self.drop_messages()

    @cached_property
    def native(self) -> Any:
        def start_thread() -> None:
            progress.start()

        size = len(self.health.members)
        links = kernels.Links(
            size=size,
            slot_bytes=slot_bytes(size),
            wait=self.wait,
            start_thread=start_thread,
            timer=self.health.recorder.timer,
        )
        self._progress = progress = Progress(self.health, links)
        self._lanes.native.append(progress)
        return links

    def _connect(self, peer: int, mappings: Mappings) -> None:
        self.native.connect(peer, *(mapping.address for mapping in mappings), mappings)

    def _peers(self, call: Call) -> set[int]:
        return {link.peer for link in call.links or ()} - {self.health.position}


class _OverRings(Thunk):
    def __init__(self, calls: Sequence[Call], links: SharedLinks) -> None:
        self._calls, self._links = calls, links
        self.native = links.native.launcher(_envelopes(calls))

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._links.post(self._calls, [region.view for region in (*inputs, *outputs)]).wait()

    def begin(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Request:
        health, arrays = self._links.health, [region.view for region in (*inputs, *outputs)]
        return self._links.post(self._calls, arrays, health.recorder.find(health.current))


class _PairByPair(LibraryTransfers):
    """Each message waits until its pair is settled, and takes the library if that has no rings."""

    def __init__(self, calls: Sequence[Call], library: HostLibrary, links: SharedLinks) -> None:
        super().__init__(calls, library, links.health)
        self._links = links

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        try:
            super().launch(inputs, outputs, stream)
        except BaseException as error:
            if not isinstance(error, ArgumentError):
                self._links.drop_messages()
            raise
        health, obstacles = self._health, self._links.handshakes.obstacles
        entry = health.recorder.find(health.current)
        if entry and all(obstacles.get(link.peer) for link in entry[1].links or ()):
            health.recorder.relabel(health.current, LaunchDimensions(self._library.name))

    def steps(self, talk: Conversation, call: Call, data: np.ndarray) -> Iterator[Request]:
        links, peer = self._links, link_of(call).peer
        talk.unanswered.append(peer)
        yield _Polled(lambda: links.handshakes.is_settled(peer))
        if not (obstacle := links.why_not(call)):
            request = links.post([call], [data])
            yield _Polled(lambda: links.move(request, False))
            request.wait()
        talk.unanswered.remove(peer)
        if obstacle and call.algorithm != "auto":
            # Only a call of one message is sure to have sent nothing.
            kind = ArgumentError if len(self._calls) == 1 else CollectiveError
            raise kind(f"algorithm {call.algorithm!r} cannot run: {obstacle}; use 'auto'")
        if obstacle:
            yield from super().steps(talk, call, data)


class _Polled:
    """For a conversation, which waits only for what has completed."""

    def __init__(self, is_completed: Callable[[], bool]) -> None:
        self._is_completed = is_completed

    def is_completed(self) -> bool:
        return self._is_completed()

    def wait(self) -> None:
        pass


def _envelopes(calls: Sequence[Call]) -> bytes:
    """A `struct envelope` for each."""
    rows = [(*link_of(call), call.fingerprint, call.operand.nbytes) for call in calls]
    return np.array(rows, np.int64).tobytes()


def _no_rings(obstacle: str) -> str:
    return f"the two ranks have no shared memory ({obstacle})"
