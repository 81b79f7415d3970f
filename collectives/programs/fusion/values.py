"""What one block computes: a graph of tile-shaped values, for NumPy to run or Triton to compile.

Broadcasts, transposes, slices and reshapes leave no value behind; they only change the offsets
that are loaded. An instruction read at the same place twice is one value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from collectives.programs.fusion.indices import (
    Axis,
    Coordinates,
    Guard,
    Index,
    Start,
    axes_of,
    ravel,
    unravel,
)
from collectives.programs.fusion.reads import (
    ProductShape,
    Read,
    operand_reads,
    summed_axis,
    summed_reads,
)
from collectives.programs.ir import Computation, Instruction
from collectives_runtime.ops.pointwise import POINTWISE


@dataclass(eq=False)
class Value:
    dtype: np.dtype
    operands: tuple[Value, ...] = ()
    #: The axes along which it varies.
    axes: frozenset[Axis] = field(init=False)

    def __post_init__(self) -> None:
        self.axes = axes_of(self.indices()).union(*(x.axes for x in self.operands))
        if isinstance(self, Summed):
            self.axes -= {self.along}

    def indices(self) -> Sequence[Index]:
        return ()


@dataclass(eq=False, kw_only=True)
class Literal(Value):
    number: np.ndarray


@dataclass(eq=False, kw_only=True)
class Load(Value):
    """Elements of input number `slot`. Where a guard fails, nothing may be read."""

    slot: int
    offset: Index
    guards: tuple[Guard, ...]

    def indices(self) -> Sequence[Index]:
        return (self.offset, *(guard.index for guard in self.guards))


@dataclass(eq=False, kw_only=True)
class Position(Value):
    index: Index

    def indices(self) -> Sequence[Index]:
        return (self.index,)


@dataclass(eq=False, kw_only=True)
class Apply(Value):
    instruction: Instruction


@dataclass(eq=False, kw_only=True)
class Choose(Value):
    """The first operand where all the guards hold, else the second."""

    guards: tuple[Guard, ...]

    def indices(self) -> Sequence[Index]:
        return [guard.index for guard in self.guards]


@dataclass(eq=False, kw_only=True)
class Summed(Value):
    along: Axis


@dataclass(eq=False, kw_only=True)
class Reduce(Summed):
    """The first operand combined along an axis, and then with the second."""

    combiner: str


@dataclass(eq=False, kw_only=True)
class Product(Summed):
    """The matrix product of the operands."""


def reachable(roots: Iterable[Value]) -> Iterator[Value]:
    """The roots and all that they are computed from, once each."""
    pending, seen = list(roots), set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.operands
            yield value


class BlockProgram:
    """The values that give a fusion's root at the row-major `offset`, a function of `axes`."""

    def __init__(
        self, body: Computation, axes: Sequence[Axis], offset: Index, *, share_axes: bool = True
    ) -> None:
        """With `share_axes`, a reduce runs along one of `axes` where it can."""
        self.axes, self.offset = tuple(axes), offset
        self.product: Product | None = None
        self.starts: dict[Start, Value] = {}
        self.reads: dict[Read, Value] = {}
        self._shareable = self.axes if share_axes else ()
        self._slots = {x: slot for slot, x in enumerate(body.parameters)}
        (root,) = body.results
        self.result = self._value(Read(root, unravel(offset, root.shape)))

    def values(self) -> Iterator[Value]:
        return reachable([self.result, *self.starts.values()])

    def summed_axes(self) -> list[Axis]:
        """The axes that its reduces and its product run along."""
        return list(dict.fromkeys(x.along for x in self.values() if isinstance(x, Summed)))

    def _value(self, read: Read) -> Value:
        if read not in self.reads:
            self.reads[read] = self._build(*read)
        return self.reads[read]

    def _build(self, x: Instruction, at: Coordinates, guards: tuple[Guard, ...]) -> Value:
        match x.opcode:
            case "parameter":
                offset = ravel(at, x.shape)
                needed = guards if offset.terms else ()
                return Load(x.dtype, slot=self._slots[x], offset=offset, guards=needed)
            case "constant":
                return Literal(x.dtype, number=x.attributes["value"].reshape(()))
            case "iota":
                return Position(x.dtype, index=at[x.attributes["dimension"]])
            case "dot":
                return self.product or self._multiply(x)
            case "reduce":
                along = summed_axis(x, axes_of([*at, *(g.index for g in guards)]), self._shareable)
                terms, initial = summed_reads(x, at, along)
                operands = self._value(terms._replace(guards=guards)), self._value(initial)
                return Reduce(x.dtype, operands, along=along, combiner=x.attributes["combiner"])
            case "concatenate" | "pad":
                return self._assemble(operand_reads(x, at), guards)
        reads = operand_reads(x, at)
        if x.opcode in POINTWISE:
            values = [self._value(read._replace(guards=guards)) for read in reads]
            return Apply(x.dtype, tuple(values), instruction=x)
        for index in reads[0].coordinates:
            for leaf in index.leaves():
                if isinstance(leaf, Start) and leaf not in self.starts:
                    self.starts[leaf] = self._value(Read(leaf.source, ()))
        return self._value(reads[0]._replace(guards=guards))

    def _multiply(self, dot: Instruction) -> Product:
        """A fusion's dot is only ever read where its root is written."""
        batch, m, n = (Index(), *map(Index.of, self.axes))[-3:]
        shape = ProductShape.of(dot)
        along = Axis("k", shape.k)
        reads = summed_reads(dot, dot_coordinates(dot, batch, m, n), along)
        self.product = Product(dot.dtype, tuple(map(self._value, reads)), along=along)
        return self.product

    def _assemble(self, pieces: Sequence[Read], outer: tuple[Guard, ...]) -> Value:
        """In a block that lies within one piece, only that piece is read."""
        live = [piece for piece in pieces if not any(guard.never for guard in piece.guards)]
        if not live:  # the outer guards rule this place out
            dtype = pieces[0].instruction.dtype
            return Literal(dtype, number=np.zeros((), dtype))
        result = None
        for piece in reversed(live):
            own = tuple(guard for guard in piece.guards if not guard.always)
            value = self._value(piece._replace(guards=outer + own if piece.coordinates else ()))
            if result is not None and own:
                value = Choose(value.dtype, (value, result), guards=own)
            result = value
        assert result is not None
        return result


def dot_coordinates(dot: Instruction, batch: Index, m: Index, n: Index) -> Coordinates:
    """Row m and column n of product number `batch`, in the dot's own dimensions."""
    given = dot.attributes
    rows = len(given["lhs_batch"])
    columns = len(dot.operands[0].shape) - len(given["lhs_contracting"])
    shapes = dot.shape[:rows], dot.shape[rows:columns], dot.shape[columns:]
    return tuple(i for pair in zip((batch, m, n), shapes, strict=True) for i in unravel(*pair))
