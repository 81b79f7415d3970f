"""How two ranks of a host get their rings, in their first message and without the others."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from collectives_runtime.faults.health import NAP_SECONDS, Health

from .extension import kernels
from .segments import Offer, SharedMapping, exported, map_offer

#: Small enough for a ring to stay in a core's own cache.
_SLOT_BYTES = 32 << 10
#: Of all rings that may lead to one rank.
_MOST_BYTES = 1 << 20
_TOPIC = "rings"


def slot_bytes(ranks: int) -> int:
    line = kernels.LINE_BYTES
    fitting = _MOST_BYTES // (ranks * kernels.RING_SLOTS) // line * line
    return min(_SLOT_BYTES, max(fitting, 2 * line))


class Mappings(NamedTuple):
    """Each rank has one doorbell for all its peers, and owns the ring that leads to it."""

    bell: SharedMapping
    ring: SharedMapping
    peers_bell: SharedMapping
    peers_ring: SharedMapping


class Handshakes:
    """One group's. Any thread may use it."""

    def __init__(self, health: Health, connect: Callable[[int, Mappings], None]) -> None:
        self._health, self._connect = health, connect
        #: By peer, once both ranks know: why they have no rings, or None if they have.
        self.obstacles: dict[int, str | None] = {}
        self._under_way: dict[int, Iterator[None]] = {}
        self._bell: tuple[SharedMapping, Offer] | None = None
        self._files, self._lock = contextlib.ExitStack(), threading.RLock()

    def is_settled(self, peer: int) -> bool:
        """Takes the handshake as far as it goes without waiting."""
        with self._lock:
            if peer not in self.obstacles and not self._health.refusal:
                next(self._under_way.setdefault(peer, self._handshake(peer)), None)
        return peer in self.obstacles

    def close(self) -> None:
        with self._lock:
            self._under_way.clear()
            self._files.close()
            self._bell = None

    def _handshake(self, peer: int) -> Iterator[None]:
        """Each rank tells its offers, and then whether it has mapped the other's; or why not."""
        health, own, theirs = self._health, [], []
        said: Any = None
        sizes = mmap.PAGESIZE, self._ring_bytes()
        with contextlib.ExitStack() as files:
            try:
                self._bell = self._bell or self._files.enter_context(exported(sizes[0]))
                own = [self._bell, files.enter_context(exported(sizes[1]))]
            except OSError as error:
                said = f"it could not be had ({error})"
            offers = said or [offer for _, offer in own]
            health.tell(peer, _TOPIC, offers)
            heard = yield from self._hear(peer)
            try:
                if not (said or isinstance(heard, str)):
                    theirs = list(map(map_offer, heard, sizes))
            except OSError as error:
                said = f"it could not be mapped ({error})"
            health.tell(peer, _TOPIC, said)
            heard = yield from self._hear(peer)
        if said or heard:
            rank = health.rank if said else health.members[peer]
            self.obstacles[peer] = f"on rank {rank}, {said or heard}"
        else:
            self._connect(peer, Mappings(own[0][0], own[1][0], *theirs))
            self.obstacles[peer] = None
        if len(self.obstacles) == len(health.members) - 1:
            self._files.close()

    def _hear(self, peer: int) -> Generator[None, None, Any]:
        """As `Health.hear`, which would keep this thread from its other peers."""
        health = self._health
        health.channel.expect()
        while not (values := health.channel.heard(health, health.members[peer], _TOPIC)):
            time.sleep(NAP_SECONDS)
            yield
        return values[0]

    def _ring_bytes(self) -> int:
        return kernels.LINE_BYTES + kernels.RING_SLOTS * slot_bytes(len(self._health.members))
