"""Keeps a collective from blocking a connection that its peer is waiting for.

Connecting calls CUDA, which may wait for a kernel of this process that spins. If that kernel waits
for the peer, and the peer for the connection, neither goes on. So the host holds a collective back
until each connection to one of its ranks is made, or that rank has issued the collective too.
"""

from collections.abc import Callable

from collectives_runtime.faults.health import Health
from collectives_runtime.ops.calls import Link


class Connecting:
    """A direction whose first message has just been posted."""

    def __init__(
        self, health: Health, link: Link, route: str, has_ended: Callable[[], bool]
    ) -> None:
        self._health, self._rank, self.has_ended = health, health.members[link.peer], has_ended
        self._topic = "posted", route, not link.is_send
        self._has_peer_posted = self._was_passed = False
        health.tell(link.peer, ("posted", route, link.is_send), None)

    def hold_back(self, group: Health) -> None:
        """The latest collective of `group`."""
        channel = self._health.channel
        if self.has_ended() or group.channel is not channel or self._rank not in group.members:
            return
        # Asking a peer is slow, and one that has passed the message by may never come to it.
        self._has_peer_posted |= bool(channel.heard(self._health, self._rank, self._topic))
        if self._has_peer_posted or not self._was_passed:
            group.await_peer(group.members.index(self._rank), unless=self.has_ended)
            self._was_passed = True


def await_connections(connecting: list[Connecting], group: Health) -> None:
    for connection in connecting.copy():
        connection.hold_back(group)
    forget_ended(connecting)


def forget_ended(connecting: list[Connecting]) -> None:
    connecting[:] = [connection for connection in connecting if not connection.has_ended()]
