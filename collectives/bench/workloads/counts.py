"""Unequal lengths that every rank works out alike: of pieces, of a list's arrays, of routes."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, cycle, islice, pairwise

import numpy as np

#: Rows that each position sends to each, by sender and then by receiver.
Routes = tuple[tuple[int, ...], ...]

# Like a model's biases and norm weights: powers of two, in no order.
_LIST_WEIGHTS = (2, 4, 1, 32, 8, 16)
# So many that a library gains little by remembering counts, and fewer in a large group.
_MOST_ROUTINGS, _MOST_COUNTS = 1000, 100_000


def in_proportion(total: int, weights: Sequence[int]) -> tuple[int, ...]:
    """
    >>> in_proportion(13, [1, 2, 3])
    (2, 4, 7)
    """
    whole = sum(weights)
    ends = (total * end // whole for end in accumulate(weights, initial=0))
    return tuple(stop - start for start, stop in pairwise(ends))


def list_lengths(total: int, arrays: int) -> tuple[int, ...]:
    """
    >>> list_lengths(78, 4)
    (4, 8, 2, 64)
    """
    return in_proportion(total, list(islice(cycle(_LIST_WEIGHTS), arrays)))


def rotations(counts: tuple[int, ...]) -> Routes:
    """Routes on which every position sends and receives the same total."""
    return tuple(counts[first:] + counts[:first] for first in range(len(counts)))


@lru_cache(4)
def changing_routes(total: int, ranks: int) -> list[Routes]:
    """Routings that all differ, and on which every position sends and receives `total`."""
    draws = min(_MOST_ROUTINGS, max(3, _MOST_COUNTS // ranks**2))
    cuts = np.sort(np.random.default_rng(0).integers(total, size=(draws, ranks - 1), endpoint=True))
    pieces = np.diff(cuts, prepend=0, append=total).tolist()
    return list(map(rotations, dict.fromkeys(map(tuple, pieces))))


def random_routes(tokens: int, ranks: int) -> Routes:
    """Each token goes to any position, its own included, with equal chances."""
    drawn = np.random.default_rng(0).multinomial(tokens, [1 / ranks] * ranks, size=ranks)
    return tuple(map(tuple, drawn.tolist()))


def received(routes: Routes, position: int) -> tuple[int, ...]:
    return tuple(sent[position] for sent in routes)


def ragged_indices(routes: Routes, position: int) -> tuple[tuple[int, ...], ...]:
    """The four index arrays that pack each receiver's rows in the order of their senders.

    >>> ragged_indices(((1, 3), (2, 2)), 1)
    ((0, 2), (2, 2), (1, 3), (3, 2))
    """
    sent = routes[position]
    places = tuple(sum(received(routes, target)[:position]) for target in range(len(routes)))
    return tuple(accumulate(sent[:-1], initial=0)), sent, places, received(routes, position)
