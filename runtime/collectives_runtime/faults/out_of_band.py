"""What the watchdog needs from a bootstrap."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol


class Departure(NamedTuple):
    """How a rank has left a group."""

    #: It takes part in no collective after the one of this number.
    finished: int = 0
    #: Whether all its calls had ended well, so that none of its messages is still on the way.
    is_settled: bool = True
    #: Whether its GPU may still touch its peers' memory.
    maps_peers: bool = False


#: Nobody knows how far such a rank got.
DEAD = Departure(-1, is_settled=False)

#: By world rank.
Departures = Mapping[int, Departure]


class OutOfBand(Protocol):
    """Small Python messages between the ranks of a world, beside the collectives.

    No method blocks or raises: a rank that cannot be reached shows up as one that does not answer.
    """

    rank: int
    size: int
    #: Whether a launcher ends the job when a rank dies.
    is_supervised: bool

    @property
    def is_open(self) -> bool:
        """Whether the calling thread can send and poll."""

    @property
    def why_lost(self) -> str | None:
        """Why no message will ever get through again."""

    def why_silent(self, *, waits_on_host: bool) -> str | None:
        """Why even a sound rank may not answer the calling thread. None if it would."""

    def post(self, ranks: Iterable[int], message: Any, *, is_routine: bool = False) -> None:
        """To those of `ranks` that are not this one. Nobody hurries for what `is_routine`, unless
        told to `expect` it, and it may overtake the rest."""

    def expect(self) -> None:
        """A message is due, so fetch it without delay."""

    def poll(self) -> Iterable[tuple[int, Any]]:
        """The senders and messages that have come, each sender's in the order sent."""

    def publish(self, topic: Hashable, ranks: Sequence[int], departures: Departures) -> None:
        """Let all of `ranks` know. They all will publish, so this must not go from each to each."""

    def published(self) -> Iterable[tuple[Hashable, Departures]]:
        """What has become known, by topic. It may repeat."""

    def detach(self) -> None:
        """This rank has finished with the world, so that no other's failure need end it."""

    def close(self, gone: Callable[[], Set[int]]) -> bool:
        """All ranks have finished with the world, or are `gone`. Call it until it returns True."""
