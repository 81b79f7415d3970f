"""Which calls a soak makes. All ranks draw the same ones from the seed."""

import random
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from collectives.soak.kinds import KINDS
from collectives_runtime.algorithms.launch_dimensions import KiB, MiB
from collectives_runtime.ops.numerics import BFLOAT16

#: The bytes of all steps of a pass. Once they are used up, each step has one element.
PASS_BYTES = 24 * MiB
_STEPS = 500
#: Passes of a stretch: on the host, and on a GPU without and with a graph.
_HOST_PASSES, _EAGER_PASSES, _GRAPH_PASSES = 100, 20, 1000
#: Few, because a GPU compiles each kernel for each. Both operators show any one wrong input.
_REDUCTIONS = (np.dtype("float32"), "sum"), (BFLOAT16, "sum"), (np.dtype("uint8"), "xor")
#: Ranges of bytes, and how often each is drawn.
_SIZES = {(1, 2 * KiB): 0.93, (2 * KiB, 64 * KiB): 0.068, (64 * KiB, 16 * MiB): 0.002}


class SoakStep(NamedTuple):
    """One call, by all members of one group."""

    kind: str
    members: tuple[int, ...]
    dtype: np.dtype
    op: str
    #: Roughly those of its largest array.
    elements: int
    algorithm: str
    is_mapped: bool
    #: How many steps later it is waited for, or None if it blocks.
    lag: int | None
    #: Of its data, root and counts.
    seed: int

    def __str__(self) -> str:
        return (
            f"{self.kind} on ranks {list(self.members)}, about {self.elements} elements of "
            f"{self.dtype}, algorithm {self.algorithm!r}, "
            f"{'blocking' if self.lag is None else 'non-blocking'}"
        )


class Stretch(NamedTuple):
    """A list of steps that is run several times, each time on other data."""

    steps: list[SoakStep]
    passes: int
    is_graph: bool


def groups_of(size: int) -> list[tuple[int, ...]]:
    """The world first, and then groups that overlap it and each other."""
    world = tuple(range(size))
    return [world, world[::-1]] if size == 2 else [world, world[:0:-1], (0, size - 1)]


def stretches(
    seed: int, calls: int, size: int, *, on_gpu: bool, has_kernels: bool
) -> Iterator[Stretch]:
    """Exactly `calls` calls. A shorter script is the start of a longer one, pass for pass."""
    uncapturable = () if has_kernels else ("ragged_all_to_all", "dispatch and combine")
    for number in count():
        if not calls:
            return
        is_graph = on_gpu and number % 2 == 1
        kinds = [kind for kind in KINDS if not (is_graph and kind in uncapturable)]
        luck = random.Random(f"{seed} {number}")
        steps = list(_steps(luck, min(calls, _STEPS), kinds, groups_of(size), has_kernels))
        most = _GRAPH_PASSES if is_graph else _EAGER_PASSES if on_gpu else _HOST_PASSES
        passes = min(most, calls // len(steps))
        yield Stretch(steps, passes, is_graph)
        calls -= passes * len(steps)


def _steps(
    luck: random.Random,
    length: int,
    kinds: Sequence[str],
    groups: Sequence[tuple[int, ...]],
    has_kernels: bool,
) -> Iterator[SoakStep]:
    room = PASS_BYTES
    for kind in luck.choices(kinds, [KINDS[kind].weight for kind in kinds], k=length):
        dtype, op = luck.choice(_REDUCTIONS)
        ((least, most),) = luck.choices(list(_SIZES), list(_SIZES.values()))
        nbytes = min(room, int(least * (most / least) ** luck.random()))
        room -= nbytes
        # "auto" alone would keep the protocols for large arrays to the few large calls.
        names_kernel = has_kernels and KINDS[kind].kernels and luck.random() < 0.25
        yield SoakStep(
            kind=kind,
            members=luck.choice([groups[0], *groups]),
            dtype=dtype,
            op=op,
            elements=max(1, nbytes // dtype.itemsize),
            algorithm=luck.choice(KINDS[kind].kernels) if names_kernel else "auto",
            is_mapped=luck.random() < 0.5,
            lag=luck.randrange(4)
            if luck.random() < 0.05 and not KINDS[kind].always_blocks
            else None,
            seed=luck.getrandbits(64),
        )
