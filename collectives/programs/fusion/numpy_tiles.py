"""Running a tiled computation block by block with NumPy: the host's way, and the tiling's test."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from collectives.programs.array_type import F32, S32
from collectives.programs.fusion.indices import Axis, Guard, Index, Start
from collectives.programs.fusion.tiling import TiledComputation
from collectives.programs.fusion.values import (
    Apply,
    BlockProgram,
    Choose,
    Literal,
    Load,
    Position,
    Product,
    Reduce,
    Summed,
    Value,
)
from collectives.programs.reductions import UFUNCS
from collectives_runtime.ops.numerics import arithmetic_dtype, kind_of
from collectives_runtime.ops.pointwise import apply_pointwise, as_bits, convert

_FEW_BLOCKS = 16
_CACHE_SIZED_TILE = 1 << 17


class NumpyTiles:
    """A thunk that runs every block of `tiled` in turn."""

    def __init__(self, tiled: TiledComputation) -> None:
        self._tiled = tiled
        self._programs = [tiled.program(region) for region in tiled.regions]
        self._axes = [list(dict.fromkeys([*x.axes, *x.summed_axes()])) for x in self._programs]

    def __call__(self, *inputs: np.ndarray, out: np.ndarray) -> None:
        flat = [x.reshape(-1) for x in inputs]
        target = as_bits(out.reshape(-1))
        regions = zip(self._tiled.regions, self._programs, self._axes, strict=True)
        with np.errstate(all="ignore"):
            for region, program, axes in regions:
                for number in region.blocks:
                    ranges = zip(program.axes, self._tiled.positions(region, number), strict=True)
                    block = _Block(program, flat, axes, dict(ranges))
                    block.view(target, program.offset)[...] = as_bits(block.value(program.result))


def coarsened(tiled: TiledComputation) -> TiledComputation:
    """Merge neighbouring tiles of a large array: a block costs Python far more than a GPU."""
    if tiled.num_blocks > _FEW_BLOCKS and tiled.dot:
        return replace(tiled, tile_sizes=tiled.shape)  # BLAS has better tiles of its own
    for d in reversed(range(len(tiled.shape))):
        while (
            tiled.num_blocks > _FEW_BLOCKS
            and math.prod(tiled.tile_sizes) < _CACHE_SIZED_TILE
            and tiled.tile_counts[d] > len(tiled.segments[d])
        ):
            sizes = tiled.tile_sizes
            tiled = replace(tiled, tile_sizes=(*sizes[:d], 2 * sizes[d], *sizes[d + 1 :]))
    return tiled


class _Block(Mapping[Axis | Start, Any]):
    """The values of one block, each with a dimension for every axis. It maps leaves to theirs."""

    def __init__(
        self,
        program: BlockProgram,
        inputs: Sequence[np.ndarray],
        axes: list[Axis],
        ranges: dict[Axis, range],
    ) -> None:
        self._program, self._inputs, self._axes, self._ranges = program, inputs, axes, ranges
        self._values: dict[Value, np.ndarray] = {}

    def __getitem__(self, leaf: Axis | Start) -> Any:
        if isinstance(leaf, Start):
            return leaf.clamp(self.value(self._program.starts[leaf]).item())
        span = self._ranges[leaf]
        return np.arange(span.start, span.stop).reshape(self._shape({leaf}))

    def __iter__(self) -> Any:
        return iter([*self._ranges, *self._program.starts])

    def __len__(self) -> int:
        return len(self._ranges) + len(self._program.starts)

    def view(self, flat: np.ndarray, offset: Index) -> np.ndarray:
        """The elements at an offset that holds no division."""
        corner = {
            leaf: self._ranges[leaf].start if isinstance(leaf, Axis) else self[leaf]
            for leaf in offset.leaves()
        }
        strides = [dict(offset.terms).get(axis, 0) * flat.strides[0] for axis in self._axes]
        return as_strided(flat[offset.evaluate(corner) :], self._shape(offset.axes), strides)

    def value(self, value: Value) -> np.ndarray:
        if value not in self._values:
            result = np.asarray(self._compute(value))
            self._values[value] = result if result.ndim else result.reshape(self._shape(set()))
        return self._values[value]

    def _shape(self, axes: set[Axis] | frozenset[Axis]) -> list[int]:
        return [len(self._ranges[axis]) if axis in axes else 1 for axis in self._axes]

    def _inside(self, guards: Sequence[Guard]) -> Any:
        return functools.reduce(np.logical_and, (guard.holds(self) for guard in guards), True)

    def _compute(self, value: Value) -> np.ndarray:
        match value:
            case Literal():
                return value.number
            case Load():
                return self._load(value)
            case Position():
                return convert(np, np.asarray(value.index.evaluate(self)), value.dtype)
            case Reduce():
                return self._reduce(value)
            case Product():
                return self._multiply(value)
        operands = [self.value(x) for x in value.operands]
        if isinstance(value, Choose):
            return np.where(self._inside(value.guards), *map(as_bits, operands)).view(value.dtype)
        assert isinstance(value, Apply)
        x = value.instruction
        return apply_pointwise(np, x.opcode, operands, x.attributes, x.dtype)

    def _load(self, load: Load) -> np.ndarray:
        flat = as_bits(self._inputs[load.slot])
        if not load.guards and all(isinstance(t, Axis | Start) for t, _ in load.offset.terms):
            return self.view(flat, load.offset).view(load.dtype)
        offsets = np.where(self._inside(load.guards), load.offset.evaluate(self), 0)
        return np.asarray(flat[offsets]).view(load.dtype)

    def _spanning(self, value: Summed, operand: Value) -> np.ndarray:
        """The operand at every position of the summed axis."""
        block, whole = self, range(value.along.extent)
        if self._ranges.get(value.along) != whole:
            ranges = self._ranges | {value.along: whole}
            block = _Block(self._program, self._inputs, self._axes, ranges)
        return np.broadcast_to(block.value(operand), block._shape(operand.axes | {value.along}))

    def _reduce(self, value: Reduce) -> np.ndarray:
        wide = arithmetic_dtype(value.dtype)
        terms = convert(np, self._spanning(value, value.operands[0]), wide)
        dimension = self._axes.index(value.along)
        total = UFUNCS[value.combiner].reduce(terms, dimension, wide, keepdims=True)
        initial = convert(np, self.value(value.operands[1]), wide)
        return convert(
            np, apply_pointwise(np, value.combiner, [initial, total], {}, wide), value.dtype
        )

    def _multiply(self, value: Product) -> np.ndarray:
        wide = F32 if kind_of(value.dtype) == "f" else S32
        lhs, rhs = (convert(np, self._spanning(value, x), wide) for x in value.operands)
        # The dimensions are (batch,) m, n, k; the left operand has one n, and the right one m.
        product = lhs[..., 0, :] @ rhs[..., 0, :, :].swapaxes(-1, -2)
        return convert(np, product[..., None], value.dtype)
