"""Integer expressions that say which element of an array a position in a tile stands for.

An index is a sum of scaled terms. It is kept in a normal form, so that equal reads compare equal
and a reshape followed by its inverse leaves no division behind.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from collectives.programs.ir import Instruction


@dataclass(frozen=True)
class Axis:
    """A position that runs over `range(extent)`: a tiled dimension, or one that is summed over."""

    name: str
    extent: int


@dataclass(frozen=True)
class Start:
    """A dynamic slice's start: the scalar instruction `source`, clamped to `range(extent)`."""

    source: Instruction
    extent: int

    def clamp(self, value: int) -> int:
        return min(max(value, 0), self.extent - 1)


@dataclass(frozen=True)
class Quotient:
    """The dividend is never negative, so rounding down and towards zero agree."""

    dividend: Index
    divisor: int

    @property
    def extent(self) -> int:
        return self.dividend.highest // self.divisor + 1


@dataclass(frozen=True)
class Remainder:
    dividend: Index
    divisor: int

    @property
    def extent(self) -> int:
        return self.divisor


Term = Axis | Start | Quotient | Remainder


@dataclass(frozen=True, eq=False)
class Index:
    """`constant + sum(scale * term)`, where every term lies in `range(term.extent)`."""

    constant: int = 0
    terms: tuple[tuple[Term, int], ...] = ()

    @staticmethod
    def of(term: Term) -> Index:
        return Index(0, ((term, 1),)) if term.extent > 1 else Index()

    @cached_property
    def _identity(self) -> tuple[int, frozenset[tuple[Term, int]]]:
        # Terms keep their order, so that generated source is the same in every process.
        return self.constant, frozenset(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def lowest(self) -> int:
        return self.constant + sum(min(scale, 0) * (term.extent - 1) for term, scale in self.terms)

    @cached_property
    def highest(self) -> int:
        return self.constant + sum(max(scale, 0) * (term.extent - 1) for term, scale in self.terms)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(leaf for leaf in self.leaves() if isinstance(leaf, Axis))

    def leaves(self) -> Iterator[Axis | Start]:
        for term, _ in self.terms:
            if isinstance(term, Axis | Start):
                yield term
            else:
                yield from term.dividend.leaves()

    def evaluate(self, known: Mapping[Axis | Start, Any]) -> Any:
        """The index's value, given a number or an array for each leaf."""
        total = self.constant
        for term, scale in self.terms:
            match term:
                case Quotient(dividend, divisor):
                    value = dividend.evaluate(known) // divisor
                case Remainder(dividend, divisor):
                    value = dividend.evaluate(known) % divisor
                case _:
                    value = known[term]
            total = total + scale * value
        return total

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        scales = dict(self.terms)
        for term, scale in other.terms:
            scales[term] = scales.get(term, 0) + scale
        terms = tuple((term, scale) for term, scale in scales.items() if scale)
        return Index(self.constant + other.constant, terms)._rejoined()

    def __mul__(self, factor: int) -> Index:
        terms = tuple((term, scale * factor) for term, scale in self.terms if factor)
        return Index(self.constant * factor, terms)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        exact = tuple(
            (term, scale // divisor) for term, scale in self.terms if scale % divisor == 0
        )
        rest = Index(self.constant, tuple(pair for pair in self.terms if pair[1] % divisor))
        carried = rest.lowest // divisor
        quotient, rest = Index(carried, exact), rest + -carried * divisor
        if rest.highest < divisor:
            return quotient, rest
        return quotient + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    def _rejoined(self) -> Index:
        """Replace `(x // n) * n + x % n` by `x`."""
        for term, scale in self.terms:
            if isinstance(term, Remainder):
                partner = (Quotient(term.dividend, term.divisor), scale * term.divisor)
                if partner in self.terms:
                    others = tuple(p for p in self.terms if p not in ((term, scale), partner))
                    return Index(self.constant, others) + term.dividend * scale
        return self


Coordinates = tuple[Index, ...]


@dataclass(frozen=True)
class Guard:
    """Holds where `0 <= index < limit`: the part of a tile that one piece of an array serves."""

    index: Index
    limit: int

    @property
    def always(self) -> bool:
        return self.index.lowest >= 0 and self.index.highest < self.limit

    @property
    def never(self) -> bool:
        return self.index.highest < 0 or self.index.lowest >= self.limit or self.limit == 0

    def holds(self, known: Mapping[Axis | Start, Any]) -> Any:
        value = self.index.evaluate(known)
        return (value >= 0) & (value < self.limit)

    def edges(self, axis: Axis) -> list[int]:
        """The positions along `axis` at which the guard changes, wherever the other leaves are."""
        scale = dict(self.index.terms).get(axis)
        if scale is None:
            return []
        rest = self.index + Index.of(axis) * -scale
        edges = []
        for bound in (0, self.limit):
            ends = {
                -((other - bound) // scale) if scale > 0 else (other - bound) // -scale + 1
                for other in (rest.lowest, rest.highest)
            }
            if len(ends) == 1:
                edges += [edge for edge in ends if 0 < edge < axis.extent]
        return edges


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major offset of an element."""
    offset = Index()
    for coordinate, extent in zip(coordinates, shape, strict=True):
        offset = offset * extent + coordinate
    return offset


def unravel(offset: Index, shape: Sequence[int]) -> Coordinates:
    """The coordinates of the element at a row-major offset."""
    if not shape or math.prod(shape) == 0:
        return (Index(),) * len(shape)
    inner = []
    for extent in reversed(shape[1:]):
        offset, coordinate = divmod(offset, extent)
        inner.append(coordinate)
    return (offset, *reversed(inner))


def axes_of(indices: Iterable[Index]) -> frozenset[Axis]:
    return frozenset().union(*(index.axes for index in indices))
