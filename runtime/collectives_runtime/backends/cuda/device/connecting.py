"""Keeps a collective from blocking a connection that its peer is waiting for.

Connecting calls CUDA, which may wait for a kernel of this process that spins. If that kernel waits
for the peer, and the peer for the connection, neither goes on. So the host holds a collective back
until each connection to one of its ranks is made, or that rank has come to the collective without.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from collectives_runtime.faults.health import Health


class Connecting(NamedTuple):
    """A direction whose first message has been posted."""

    health: Health
    position: int
    has_ended: Callable[[], bool]


def await_connections(connecting: list[Connecting], health: Health) -> None:
    """Before the latest collective of `health`'s group. Each connection holds back at most one."""
    for connection in connecting.copy():
        theirs, position, has_ended = connection
        if not has_ended():
            rank = theirs.members[position]
            if theirs.channel is not health.channel or rank not in health.members:
                continue
            health.await_peer(health.members.index(rank), unless=has_ended)
        with contextlib.suppress(ValueError):  # another thread was first
            connecting.remove(connection)
