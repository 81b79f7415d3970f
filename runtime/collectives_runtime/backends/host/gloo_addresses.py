"""How the ranks of a Gloo connection learn each other's addresses."""

import hashlib
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import Store

from collectives_runtime.backends.interface import sharing
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.faults.health import Health

#: By Gloo's key.
Addresses = dict[str, bytes]

#: An address ends with a number of this size for each rank.
_PAIR_BYTES = 8


class AddressBook(Store):
    """Gloo publishes an address and then reads the others'. This makes that a step of ours, which
    has a deadline and leaves no keys behind."""

    def __init__(self, exchange: Callable[[Addresses], Addresses]) -> None:
        super().__init__()
        self._exchange = exchange
        self._unshared: Addresses = {}
        self._known: Addresses = {}

    def share(self) -> None:
        if self._unshared:
            self._known |= self._exchange(self._unshared)
            self._unshared = {}

    def set(self, key: str, value: bytes) -> None:
        self._unshared[key] = value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.share()

    def get(self, key: str) -> bytes:
        self.share()
        return self._known[key]


def swap_addresses(health: Health, peer: int, own: Addresses) -> Addresses:
    health.tell(peer, "gloo", own)
    return own | health.hear(peer, "gloo")


def gather_addresses(bootstrap: Bootstrap, own: Addresses) -> Addresses:
    """Gloo numbers its pairs alike on all ranks. So the ends of the addresses, which together grow
    with the square of the ranks, travel only if their digests differ."""
    share, length = sharing(bootstrap), _PAIR_BYTES * len(bootstrap.health.members)
    heads = {key: address[:-length] for key, address in own.items()}
    tails = [address[-length:] for address in own.values()]
    digest = hashlib.blake2b(repr(tails).encode(), digest_size=16).digest()
    gathered = share((heads, digest))
    if any(theirs != digest for _, theirs in gathered):
        return {key: address for theirs in share(own) for key, address in theirs.items()}
    return {
        key: head + tail
        for theirs, _ in gathered
        for (key, head), tail in zip(theirs.items(), tails, strict=True)
    }
