"""The arguments of the kernel that packs and unpacks. This needs no GPU."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.memory.windows import Region

#: An extent, and the strides of the target and the source along it.
_Dimension = tuple[int, int, int]


def copy_arguments(
    target: Region, source: Region, address: Callable[[Any], int]
) -> Iterator[abi.Copy]:
    """For each launch. `address` gives an array's."""
    to, from_, shifts = address(target.view), address(source.view), target.shifts + source.shifts
    (run, _, _), *outer = _merged(target, source)
    steps = [stride for _, *strides in outer for stride in strides] + [s.stride for s in shifts]
    unit = math.gcd(PACKET, to, from_, run, *steps)
    dimensions = [(run // unit, unit, unit)] * (run > unit) + outer
    inner = dimensions[: abi.MAX_COPY_DIMENSIONS]

    origins = [(to, from_)]
    for extent, to_stride, from_stride in dimensions[abi.MAX_COPY_DIMENSIONS :]:
        origins = [
            (t + i * to_stride, f + i * from_stride) for t, f in origins for i in range(extent)
        ]
    count = math.prod(extent for extent, _, _ in inner)
    for output, input_ in origins:
        arguments = abi.Copy(input_, output, count, unit, len(inner), 0, tuple(inner))
        abi.pack_shifts(arguments, source.shifts, target.shifts, address=address)
        yield arguments


def _merged(target: Region, source: Region) -> list[_Dimension]:
    """Innermost first, with neighbours joined where both sides allow. The first is of bytes."""
    merged = [(target.view.itemsize, 1, 1)]
    axes = zip(target.view.shape, target.view.strides, source.view.strides, strict=True)
    for extent, to_stride, from_stride in reversed(list(axes)):
        inner, inner_to, inner_from = merged[-1]
        if (to_stride, from_stride) == (inner * inner_to, inner * inner_from):
            merged[-1] = inner * extent, inner_to, inner_from
        elif extent > 1:
            merged.append((extent, to_stride, from_stride))
    return merged
