"""The errors that users see."""

from collections.abc import Iterable


class CollectiveError(Exception):
    """Base of every error that this library raises."""


class ArgumentError(CollectiveError, ValueError):
    """A call was refused before anything was sent, so the group is still usable."""


class MismatchError(CollectiveError):
    """Ranks disagree on a call."""


class CollectiveTimeout(CollectiveError):
    """A wait reached its deadline, or can never end.

    `missing_ranks` holds the world ranks that did not arrive, or None when that is unknown.
    """

    def __init__(self, message: str, missing_ranks: Iterable[int] | None = None) -> None:
        super().__init__(message)
        self.missing_ranks = None if missing_ranks is None else tuple(missing_ranks)
