"""What the watchdog needs from a bootstrap."""

from collections.abc import Iterable
from typing import Any, Protocol


class Mailbox(Protocol):
    """Small Python messages between the ranks of a world, beside the collectives.

    No method blocks or raises: a rank that cannot be reached shows up as one that does not answer.
    """

    rank: int
    size: int

    @property
    def is_open(self) -> bool:
        """Whether the calling thread can post and poll."""

    @property
    def why_lost(self) -> str | None:
        """Why no message will ever get through again."""

    def why_silent(self, *, waits_on_host: bool) -> str | None:
        """Why even a sound rank may not answer the calling thread. None if it would."""

    def post(self, ranks: Iterable[int], message: Any) -> None:
        """To those of `ranks` that are not this one."""

    def expect(self) -> None:
        """A message is due, so fetch it without delay."""

    def poll(self) -> Iterable[tuple[int, Any]]:
        """The senders and messages that have come, each sender's in the order sent."""

    def close(self) -> None:
        """All ranks have closed the world."""
