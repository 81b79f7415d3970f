"""The body of a GEMM fusion's kernel: the prologues inside the loop over k, the epilogue after it.

One block sums all of k, so an epilogue's floor or ceil sees the total.
"""

from typing import NamedTuple

import numpy as np

from collectives.programs.array_type import F32, S32
from collectives.programs.fusion.gpu.expressions import converted, type_name
from collectives.programs.fusion.gpu.scope import Lines, Scope
from collectives.programs.fusion.indices import Axis
from collectives.programs.fusion.operands import (
    Matrix,
    before_widening,
    multiplied_dtype,
    stored_matrices,
)
from collectives.programs.fusion.plan import FusionPlan
from collectives.programs.fusion.values import BlockProgram, Load, Value
from collectives_runtime.ops.numerics import kind_of

#: Blocks that run together take this many rows of tiles, so that they share operands in L2.
_BAND = 8
# Triton 3.6.0 lets the next step overwrite an operand's registers while the tensor cores are still
# reading them (github.com/triton-lang/triton/issues/9433). Ending each step with this wait leaves
# nothing in flight to overwrite.
_WAIT_FOR_TENSOR_CORES = (
    'tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], '
    "tl.int32, is_pure=False, pack=1)"
)


class Descriptor(NamedTuple):
    """A kernel parameter through which the tensor memory accelerator loads tiles of a matrix."""

    name: str
    matrix: Matrix
    tile: tuple[int, int]


def write_gemm(lines: Lines, plan: FusionPlan, *, hopper: bool) -> list[Descriptor]:
    tiled = plan.tiled
    program = tiled.program(tiled.regions[0])
    product, dtype = program.product, multiplied_dtype(tiled.dot) if tiled.dot else None
    assert product is not None and dtype is not None
    (*batch, m, n), k = program.axes, product.along
    sizes = dict(zip(program.axes, tiled.tile_sizes, strict=True)) | {k: plan.depth}
    firsts = _write_corner(lines, program, tiled.tile_counts, sizes)
    descriptors = _descriptors(program, sizes) if plan.tma and hopper else {}

    def scope(*layout: Axis) -> Scope:
        outer = [axis for axis in (*batch, *layout) if axis != k]
        return Scope(lines, program, layout, sizes).at({axis: firsts[axis] for axis in outer})

    operands = dict(zip((m, n), map(before_widening, product.operands), strict=True))
    rows, columns = (n, m) if plan.transposed else (m, n)
    scopes = {rows: scope(rows, k), columns: scope(k, columns)}
    for axis, value in operands.items():
        scopes[axis].hoist(value, k)
    wide = F32 if kind_of(product.dtype) == "f" else S32
    total = lines.assign(f"tl.zeros({(sizes[rows], sizes[columns])}, {type_name(wide)})", "total")
    with lines.loop(k.extent, plan.depth) as first:
        left, right = (
            _described(descriptors[axis], scopes[axis], firsts | {k: first}, dtype)
            if axis in descriptors
            else _computed(operands[axis], scopes[axis].at({k: first}), k, dtype)
            for axis in (rows, columns)
        )
        if dtype == F32:
            lines.add(f"{total} += device.float32_dot({left}, {right})")
        else:
            lines.add(f"{total} = tl.dot({left}, {right}, {total}, out_dtype={type_name(wide)})")
        if hopper and _passes_through_registers(program, plan, dtype):
            lines.add(_WAIT_FOR_TENSOR_CORES)

    epilogue = scope(rows, columns)
    epilogue.names[product] = lines.assign(converted(total, wide, product.dtype))
    epilogue.store_result()
    return list(descriptors.values())


def _write_corner(
    lines: Lines, program: BlockProgram, counts: tuple[int, ...], sizes: dict[Axis, int]
) -> dict[Axis, str]:
    """Name the first position of this block's tile along each axis."""
    (*batch, m, n), (*_, down, across) = program.axes, counts
    place = lines.assign(f"block % {down * across}", "place")
    top = lines.assign(f"{place} // {_BAND * across} * {_BAND}", "top")
    height = lines.assign(f"tl.minimum({down} - {top}, {_BAND})", "height")
    within = lines.assign(f"{place} % {_BAND * across}", "within")
    firsts = dict.fromkeys(batch, f"block // {down * across}")
    firsts[m] = f"({top} + {within} % {height}) * {sizes[m]}"
    firsts[n] = f"{within} // {height} * {sizes[n]}"
    return {axis: lines.assign(first, "first") for axis, first in firsts.items()}


def _descriptors(program: BlockProgram, sizes: dict[Axis, int]) -> dict[Axis, Descriptor]:
    """None at all beside a prologue: Triton 3.6.0 miscompiles that combination."""
    matrices = [x for x in stored_matrices(program) if x]
    if len(matrices) < 2 or len(program.axes) > 2:
        return {}
    descriptors = {}
    for name, axis, x in zip(("lhs", "rhs"), program.axes, matrices, strict=True):
        fits = max(x.lines.extent, x.within_line.extent) < 1 << 31 and x.dtype.kind != "b"
        if x.aligned and fits:
            descriptors[axis] = Descriptor(name, x, (sizes[x.lines], sizes[x.within_line]))
    return descriptors


def _passes_through_registers(program: BlockProgram, plan: FusionPlan, dtype: np.dtype) -> bool:
    first = stored_matrices(program)[plan.transposed]
    return dtype.itemsize != 2 or first is None or first.dtype != dtype or not first.aligned


def _described(x: Descriptor, scope: Scope, firsts: dict[Axis, str], dtype: np.dtype) -> str:
    """The accelerator fills what lies beyond the matrix with zeros."""
    order = x.matrix.lines, x.matrix.within_line
    corner = ", ".join(f"tl.cast({firsts[axis]}, tl.int32)" for axis in order)
    tile = converted(f"{x.name}.load([{corner}])", x.matrix.dtype, dtype)
    return scope.lines.assign(tile if order == tuple(scope.layout) else f"tl.trans({tile})")


def _computed(value: Value, scope: Scope, k: Axis, dtype: np.dtype) -> str:
    """Past the end of k a masked load gives zeros, but a prologue may turn those into anything."""
    tile = converted(scope.value(value), value.dtype, dtype)
    if not (isinstance(value, Load) and k in value.axes):
        tile = scope.padded(tile, k, f"tl.full((), 0, {type_name(dtype)})")
    return scope.lines.assign(scope.spread(tile, scope.layout))
