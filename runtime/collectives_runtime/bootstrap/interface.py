"""How a group's ranks agree on things outside the flow of data."""

from collections.abc import Sequence
from typing import Any, Protocol

from collectives_runtime.faults.health import Health, Key


class Bootstrap(Protocol):
    """Every method ends by the deadline, and raises through `health` if it cannot finish."""

    health: Health
    #: Why no thread of ours may communicate beside the user's.
    why_no_threads: str | None
    #: Whether `subgroup` waits for the other members.
    meets_for_subgroups: bool

    def all_gather(self, fingerprint: int, value: Any = None) -> list[Any]:
        """Every rank's `value` by position, or MismatchError if the fingerprints differ."""

    def roll_call(self, fingerprint: int, positions: Sequence[int]) -> None:
        """Wait for these other positions alone, and compare fingerprints. Each names this one."""

    def subgroup(self, positions: Sequence[int], name: Key) -> "Bootstrap":
        """Called by its members alone, once they have agreed. `name` is for `Health.child`."""

    def count_threads(self, change: int) -> None:
        """A thread of this rank starts (1) or stops (-1) being able to make progress."""

    def progress(self) -> None:
        """Move messages that peers may be waiting for, while this rank waits for something else."""

    def flush(self) -> None:
        """See that what this rank has said gets out even if it exits now. Waits for no rank."""
