"""Splitting a reduction that would leave most of the GPU idle."""

from collections.abc import Mapping

from collectives.programs.fusion.groups import obstacle
from collectives.programs.fusion.loop_choice import COALESCED_ELEMENTS, MAX_RESIDENT_ELEMENTS
from collectives.programs.ir import Computation, Instruction, cast, constant, reshape, rewrite
from collectives.programs.reductions import identity_of
from collectives_runtime.arguments import ceil_div
from collectives_runtime.ops.numerics import arithmetic_dtype

_BLOCKS_PER_MULTIPROCESSOR = 8


def split_long_reductions(computation: Computation, multiprocessors: int) -> Computation:
    """Reduce in two kernels: many blocks give partial results, and then those are combined.

    Whatever follows the reduce, floor and ceil included, sees only the total.
    """

    def rule(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        return _split(new[old], parts[old]) if old in parts else None

    reduces = (x for x in computation.instructions if x.opcode == "reduce" and not obstacle(x))
    parts = {x: count for x in reduces if (count := _part_count(x, multiprocessors)) > 1}
    return rewrite(computation, rule) if parts else computation


def _part_count(reduce: Instruction, multiprocessors: int) -> int:
    source, dimensions = reduce.operands[0], reduce.attributes["dimensions"]
    by_rows = len(source.shape) - 1 in dimensions
    blocks = ceil_div(reduce.type.size, 1 if by_rows else COALESCED_ELEMENTS)
    if not dimensions or blocks >= 2 * multiprocessors:
        return 1
    return min(
        _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks,
        source.type.size // blocks // MAX_RESIDENT_ELEMENTS,
        max(source.shape[d] for d in dimensions) // 2,
    )


def _split(reduce: Instruction, parts: int) -> Instruction:
    combiner, dimensions = reduce.attributes["combiner"], reduce.attributes["dimensions"]
    wide = arithmetic_dtype(reduce.dtype)
    source, initial = (cast(x, wide, x.name) for x in reduce.operands)
    shape, identity = source.shape, constant(identity_of(combiner, wide))
    cut = max(dimensions, key=lambda d: shape[d])
    length = ceil_div(shape[cut], parts)
    if length > COALESCED_ELEMENTS:  # let each part start on an aligned address
        length += -length % COALESCED_ELEMENTS
    parts = ceil_div(shape[cut], length)
    if missing := parts * length - shape[cut]:
        padding = tuple((0, missing * (d == cut), 0) for d in range(len(shape)))
        source = Instruction("pad", [source, identity], padding=padding)
    source = reshape(source, (*shape[:cut], parts, length, *shape[cut + 1 :]))
    inner = tuple(d + (d >= cut) for d in dimensions)
    partial = reduce.changed([source, identity], dimensions=inner)
    total = reduce.changed([partial, initial], dimensions=(cut - sum(d < cut for d in inner),))
    return cast(total, reduce.dtype, reduce.name)
