"""Gives scratch buffers their memory: those never live together share a slot."""

import bisect
from collections.abc import Iterator, Sequence

from collectives.programs.lowering.schedule import (
    Buffer,
    Home,
    Loop,
    Step,
    buffers_of,
    inner_steps,
    operands_of,
)


def _moments(steps: Sequence[Step]) -> Iterator[list[Buffer]]:
    """The scratch buffers touched at each moment, in order."""
    for step in steps:
        touched = [b for x in operands_of(step) for b in buffers_of(x) if b.home is Home.SCRATCH]
        yield touched
        for inner in inner_steps(step):
            yield from _moments(inner)
        if isinstance(step, Loop):  # the next iteration needs what the loop carries
            yield touched


def assign_slots(steps: Sequence[Step]) -> list[int]:
    """Number each scratch buffer's slot, and return the slots' sizes in bytes."""
    moments = list(_moments(steps))
    last_use = {buffer: now for now, touched in enumerate(moments) for buffer in touched}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []  # (size, slot), sorted
    for now, touched in enumerate(moments):
        for buffer in touched:
            if buffer.number >= 0:
                continue
            if free:  # the smallest slot that fits, or else the largest, grown
                at = min(bisect.bisect_left(free, (buffer.nbytes, 0)), len(free) - 1)
                buffer.number = free.pop(at)[1]
                sizes[buffer.number] = max(sizes[buffer.number], buffer.nbytes)
            else:
                buffer.number = len(sizes)
                sizes.append(buffer.nbytes)
        for buffer in dict.fromkeys(touched):
            if last_use[buffer] == now:
                bisect.insort(free, (sizes[buffer.number], buffer.number))
    return sizes
