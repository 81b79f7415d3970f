"""What a rank does by itself around an exchange of tokens. row_steps.cu is the same for GPUs.

`places[i, k]` is a row that belongs to row i, or -1.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .calls import ArrayInfo
from .numerics import FLOAT32


class RowStep(NamedTuple):
    """One of the functions below, for dense arrays of these shapes and types."""

    function: Callable[..., None]
    arrays: tuple[ArrayInfo, ...]
    #: Its arguments after the arrays.
    numbers: tuple[int, ...] = ()


def scatter_rows(rows: np.ndarray, places: np.ndarray, target: np.ndarray) -> None:
    """Copy each row to its places."""
    has_place = places >= 0
    target[places[has_place]] = rows[has_place.nonzero()[0]]


def sum_rows(rows: np.ndarray, places: np.ndarray, weights: np.ndarray, target: np.ndarray) -> None:
    """A row of `target` that has places becomes the weighted sum of the rows there, from first to
    last. Products and sums are float32."""
    filled = np.flatnonzero((places >= 0).any(axis=1))
    totals = np.zeros((len(filled), *target.shape[1:]), FLOAT32)
    with np.errstate(all="ignore"):
        for place, weight in zip(places[filled].T, weights[filled].T, strict=True):
            adds = place >= 0
            totals[adds] += weight[adds, None] * rows[place[adds]].astype(FLOAT32)
        target[filled] = totals


def count_by_expert(ids: np.ndarray, counts: np.ndarray, first_expert: int) -> None:
    """How many rows of `ids` name each expert."""
    counts[:] = [(ids == first_expert + index).any(axis=1).sum() for index in range(len(counts))]


def place_by_expert(
    ids: np.ndarray,
    counts: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    first_expert: int,
    align: int,
) -> None:
    """Give each of those rows a place with each of its experts, keeping their order."""
    padded = counts + -counts % align
    offsets[:], places[:] = padded.cumsum() - padded, -1
    for expert, offset in enumerate(offsets, first_expert):
        names_it = ids == expert
        np.copyto(places, offset + names_it.any(axis=1).cumsum()[:, None] - 1, where=names_it)
