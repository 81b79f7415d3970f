"""Writing the values of a block program as lines of Triton."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from collectives.programs.array_type import DTYPES, PRED
from collectives.programs.fusion.gpu import expressions
from collectives.programs.fusion.gpu.expressions import converted, type_name
from collectives.programs.fusion.indices import Axis, Guard, Index, Quotient, Start, Term
from collectives.programs.fusion.values import (
    Apply,
    BlockProgram,
    Choose,
    Literal,
    Load,
    Position,
    Reduce,
    Summed,
    Value,
)
from collectives.programs.ir import Computation
from collectives.programs.reductions import identity_of
from collectives_runtime.ops.numerics import arithmetic_dtype


class Lines:
    """The body of a kernel, as it is written."""

    def __init__(self, body: Computation) -> None:
        self.text: list[str] = []
        # Masked lanes reach a little beyond an array, so 32 bits serve only well below 2^31.
        fits = all(x.type.size <= 1 << 30 for x in body.instructions)
        self.index_dtype = DTYPES["s32" if fits else "s64"]
        self._depth = 1
        self._numbers = itertools.count()

    def add(self, line: str) -> None:
        self.text.append("    " * self._depth + line)

    def assign(self, expression: str, stem: str = "v") -> str:
        name = f"{stem}{next(self._numbers)}"
        self.add(f"{name} = {expression}")
        return name

    @contextmanager
    def nested(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, extent: int, step: int) -> Iterator[str]:
        """Yields the name of the first position of each step."""
        name = f"first{next(self._numbers)}"
        with self.nested(f"for {name} in range(0, {extent}, {step})"):
            yield name


class Scope:
    """Values as tensors with one dimension for each axis of `layout`, or as scalars.

    Along an axis that a value does not vary with, its tensor has length 1.
    """

    def __init__(
        self, lines: Lines, program: BlockProgram, layout: Sequence[Axis], sizes: Mapping[Axis, int]
    ) -> None:
        self.lines, self.program, self.layout, self.sizes = lines, program, layout, sizes
        self.names: dict[Value, str] = {}
        self._positions: dict[Axis, str] = {}
        self._masks: dict[Axis, str] = {}

    def at(self, firsts: Mapping[Axis, str]) -> Scope:
        """The scope in which the tile starts at `firsts`; what those axes do not affect is kept."""
        inner = copy.copy(self)
        inner.names = {v: name for v, name in self.names.items() if v.axes.isdisjoint(firsts)}
        inner._positions, inner._masks = dict(self._positions), dict(self._masks)
        for axis, first in firsts.items():
            if axis in self.layout:
                spread = ", ".join(":" if other == axis else "None" for other in self.layout)
                first += f" + tl.arange(0, {self.sizes[axis]})[{spread}]"
            position = f"tl.cast({first}, {type_name(self.lines.index_dtype)})"
            inner._positions[axis] = name = self.lines.assign(position, f"{axis.name}_")
            if axis.extent % self.sizes[axis]:
                inner._masks[axis] = self.lines.assign(f"{name} < {axis.extent}", "inside")
        return inner

    def shape(self, axes: Collection[Axis]) -> tuple[int, ...]:
        return tuple(self.sizes[axis] if axis in axes else 1 for axis in self.layout)

    def spread(self, expression: str, axes: Collection[Axis]) -> str:
        return f"tl.broadcast_to({expression}, {self.shape(axes)})" if self.layout else expression

    def padded(self, expression: str, along: Axis, filler: str) -> str:
        """With `filler` at the positions beyond the end of an axis."""
        mask = self._masks.get(along)
        return f"tl.where({mask}, {expression}, {filler})" if mask else expression

    def value(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = self.lines.assign(self._expression(value))
        return self.names[value]

    def hoist(self, value: Value, along: Axis) -> None:
        """Write now the parts of `value` that a loop over `along` would only repeat."""
        pending, seen = [value], set()
        while pending:
            if (part := pending.pop()) in seen:
                continue
            seen.add(part)
            if along not in part.axes:
                self.value(part)
            elif not isinstance(part, Summed):
                leaves = (leaf for index in part.indices() for leaf in index.leaves())
                pending += [self.program.starts[x] for x in leaves if isinstance(x, Start)]
                pending += part.operands

    def store_result(self) -> None:
        result, axes = self.program.result, self.program.axes
        stored = self.value(result) + ".to(tl.uint8)" * (result.dtype == PRED)
        pointers = self.spread(f"out + ({self._index(self.program.offset)})", axes)
        mask = self._mask(axes, ())
        self.lines.add(f"tl.store({pointers}, {self.spread(stored, axes)}{mask and f', {mask}'})")

    def _expression(self, value: Value) -> str:
        match value:
            case Literal():
                return expressions.literal(value.number)
            case Load():
                return self._load(value)
            case Position():
                dtype = self.lines.index_dtype
                index = f"tl.cast({self._index(value.index)}, {type_name(dtype)})"
                return converted(index, dtype, value.dtype)
            case Reduce():
                return self._reduce(value)
        operands = [self.value(x) for x in value.operands]
        if isinstance(value, Choose):
            return f"tl.where({self._mask((), value.guards)}, {', '.join(operands)})"
        assert isinstance(value, Apply)
        return expressions.pointwise(value.instruction, operands)

    def _load(self, load: Load) -> str:
        pointers = f"in{load.slot} + ({self._index(load.offset)})"
        if load.guards:
            pointers = self.spread(pointers, load.axes)
        mask = self._mask(load.axes, load.guards)
        loaded = f"tl.load({pointers}, {mask}, other=0)" if mask else f"tl.load({pointers})"
        return f"{loaded} != 0" if load.dtype == PRED else loaded

    def _reduce(self, value: Reduce) -> str:
        (terms, initial), along = value.operands, value.along
        wide, axes = arithmetic_dtype(value.dtype), terms.axes | {along}
        combine = expressions.combiner_function(value.combiner, wide)
        identity = self.lines.assign(expressions.literal(identity_of(value.combiner, wide)))

        def step(scope: Scope) -> str:
            term = converted(scope.value(terms), value.dtype, wide)
            return scope.spread(scope.padded(term, along, identity), axes)

        if self.sizes[along] >= along.extent:
            partial = self.lines.assign(step(self))
        else:
            self.hoist(terms, along)
            partial = self.lines.assign(self.spread(identity, axes), "partial")
            with self.lines.loop(along.extent, self.sizes[along]) as first:
                self.lines.add(f"{partial} = {combine}({partial}, {step(self.at({along: first}))})")
        dimension = self.layout.index(along)
        total = f"tl.reduce({partial}, {dimension}, {combine}, keep_dims=True)"
        start = converted(self.value(initial), value.dtype, wide)
        return converted(f"{combine}({start}, {total})", wide, value.dtype)

    def _mask(self, axes: Collection[Axis], guards: Sequence[Guard]) -> str:
        conditions = [mask for axis, mask in self._masks.items() if axis in axes]
        for guard in guards:
            index = self.lines.assign(self._index(guard.index))
            conditions += [f"({index} >= 0)"] * (guard.index.lowest < 0)
            conditions += [f"({index} < {guard.limit})"] * (guard.index.highest >= guard.limit)
        return " & ".join(conditions)

    def _index(self, index: Index) -> str:
        terms = [self._term(term) + f" * {scale}" * (scale != 1) for term, scale in index.terms]
        return " + ".join(terms + [str(index.constant)] * (index.constant != 0 or not terms))

    def _term(self, term: Term) -> str:
        if isinstance(term, Axis):
            return self._positions[term]
        if isinstance(term, Start):
            start = self.program.starts[term]
            wide = "tl.uint64" if start.dtype.kind == "u" else "tl.int64"
            clamped = (
                f"tl.minimum(tl.maximum({self.value(start)}.to({wide}), 0), {term.extent - 1})"
            )
            return f"{clamped}.to({type_name(self.lines.index_dtype)})"
        operator = "//" if isinstance(term, Quotient) else "%"
        return f"(({self._index(term.dividend)}) {operator} {term.divisor})"
