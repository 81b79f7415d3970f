"""Ranks and their stories, in few words however many there are."""

from collections.abc import Mapping, Sequence
from itertools import groupby

_MOST_PARTS = 16
_SHORTEST_RANGE = 5


def name_group(members: Sequence[int]) -> str:
    return f"group [{_numbers(members)}]"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_numbers(ranks)}"


def merge_alike(stories: Mapping[int, str]) -> list[tuple[str, str]]:
    """Each distinct story once, after the name of the ranks that tell it."""
    tellers: dict[str, list[int]] = {}
    for rank, story in sorted(stories.items()):
        tellers.setdefault(story, []).append(rank)
    return [(name_ranks(ranks), story) for story, ranks in tellers.items()]


def counts_differ(sender: int, receiver: int, sent: int, due: int) -> str:
    return f"rank {sender} sends {sent} row{'s' * (sent != 1)} where rank {receiver} expects {due}"


def bad_slice(
    sender: int, index: int, array: str, start: int, size: int, *, overlaps: bool = False
) -> str:
    trouble = "where it overlaps another slice" if overlaps else "out of range"
    return f"slice {index} of rank {sender} is rows {start} to {start + size} of {array}, {trouble}"


def bad_expert(rank: int, token: int, expert: int, count: int) -> str:
    return (
        f"token {token} of rank {rank} names expert {expert}; use 0 to {count - 1}, or -1 for none"
    )


def headline(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0].removesuffix(":")
    return type(error).__name__ + (f": {first_line}" if first_line else "")


def _numbers(ranks: Sequence[int]) -> str:
    parts: list[Sequence[int]] = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        parts += [run] if len(run) >= _SHORTEST_RANGE else [[rank] for rank in run]
    words = [f"{part[0]}-{part[-1]}" if part[1:] else str(part[0]) for part in parts[:_MOST_PARTS]]
    if more := sum(map(len, parts[_MOST_PARTS:])):
        words.append(f"and {more} more")
    return ", ".join(words)
