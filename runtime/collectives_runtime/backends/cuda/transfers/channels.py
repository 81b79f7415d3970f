"""A group's directions on one route. native/channel.h says when a message is launched."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from collectives_runtime.backends.cuda.device.connecting import Connecting, forget_ended
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.device.watch import Watch
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.lanes import RECV_SECONDS_AT_EXIT, Task
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause, Fault
from collectives_runtime.faults.health import backoff
from collectives_runtime.ops.calls import Call, Link
from collectives_runtime.ops.transfers import link_of

from .scheduler import OnChannels


class Connection(Protocol):
    """What a channel runs on."""

    def drop(self) -> None:
        """End a recv that nobody will read."""

    def close(self) -> None:
        """Local, with the channel idle."""


#: Meets the peer, which does the same for its end, and sets the channel's route. It runs in a lane.
Connect = Callable[[DeviceOrder, Link, Any], Connection]


class Channels(Watch):
    """Each is connected by its first message. This is also one of its lanes' `native`."""

    def __init__(self, order: DeviceOrder, route: str, connect: Connect) -> None:
        self._order, self._health = order, order.health
        self._route, self._connect = route, connect
        self._channels: dict[Link, Any] = {}
        self._connecting: dict[Link, Task] = {}
        self._connections: dict[Link, Connection] = {}
        #: For each channel that waits for its peer: where, and since when.
        self._stalls: dict[Link, tuple[object, float]] = {}
        order.lanes.native.append(self)
        order.monitor.watches.append(self)

    def schedule(self, calls: Sequence[Call]) -> Scheduler:
        messages = ((self._channel(link_of(c)), c.operand.nbytes, c.fingerprint) for c in calls)
        return OnChannels(native.for_transfers(self._order.queue, tuple(messages)), self._order)

    def finish(self) -> None:
        self._finish(list(self._channels))

    def finish_at_exit(self) -> None:
        with contextlib.suppress(CollectiveError), self._health.serving(0, in_background=True):
            self._finish([link for link in self._channels if link.is_send])
        for waited in backoff():
            if self.is_idle() or waited > RECV_SECONDS_AT_EXIT:
                break
        for link, connection in list(self._connections.items()):
            if not self._channels[link].is_idle():
                self._channels[link].leave()
                connection.drop()

    def leave(self) -> None:
        for channel in self._channels.values():
            channel.leave()

    def close(self) -> None:
        self.leave()
        while self._connections:
            self._connections.popitem()[1].close()

    def is_idle(self) -> bool:
        return all(channel.is_idle() for channel in list(self._channels.values()))

    def trouble(self) -> Fault | None:
        health = self._health
        for link, channel in list(self._channels.items()):
            if not (stall := channel.stalled()):
                continue
            if self._stalls.get(link, (None,))[0] != stall:
                self._stalls[link] = stall, clock.now()
            peer = health.members[link.peer]
            # A peer leaves only after its last kernel, so what it says then is final.
            if peer in health.channel.departures(health) and channel.stalled() == stall:
                cause = Cause.DEPARTURE
            elif clock.now() - self._stalls[link][1] > health.timeout:
                cause = Cause.DEADLINE
            else:
                continue
            self.was_cut = True
            return Fault(cause, stall[0], (peer,))
        return None

    def _channel(self, link: Link) -> Any:
        if link not in self._channels:
            ends = (self._health.position, link.peer)[:: 1 if link.is_send else -1]
            self._channels[link] = native.Channel(
                queue=self._order.queue,
                peer=link.peer,
                is_send=link.is_send,
                rank_pair=ends[0] * len(self._health.members) + ends[1],
                connect=partial(self._start_connecting, link),
            )
        return self._channels[link]

    def _start_connecting(self, link: Link, waits: bool) -> None:
        def connect() -> None:
            with self._order.memory.streams.setting_up():
                self._connections[link] = self._connect(self._order, link, self._channels[link])

        if link not in self._connecting:
            self._connecting[link] = task = self._order.lanes.submit(link, connect)
            on_device = self._order.memory.streams.native.connecting
            forget_ended(on_device)
            on_device.append(Connecting(self._health, link, self._route, task.ended.is_set))
        if waits:
            # Polling lets this thread pass the lane's messages on, where no other may call MPI.
            self._health.wait(self._connecting[link].ended.is_set, deadline=False)
            self._connecting[link].wait()

    def _finish(self, links: Iterable[Link]) -> None:
        if self._health.refusal:
            return
        channels = [self._channels[link] for link in links]
        for channel in channels:
            channel.flush()
        self._health.wait(lambda: all(channel.is_idle() for channel in channels), deadline=False)
