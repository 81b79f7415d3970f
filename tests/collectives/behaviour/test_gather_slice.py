"""all_gather_slice gives what gathering everything and slicing would."""

import numpy as np
import pytest

import collectives as cc
from tests.support.trials import DENSE, Trials, download, upload

pytestmark = pytest.mark.ranks(4)

#: Offsets and size, for shards of 6.
PATTERNS = {
    "own shard": ([0, 6, 12, 18], 6),
    "swap": ([6, 0, 18, 12], 6),
    "shared offset": ([12, 12, 12, 12], 6),
    "halo": ([-2, 4, 10, 16], 10),
    "clamped": ([-(2**40), 2**40, 23, -1], 5),
    "everything": ([0, 3, 0, 99], 24),
    "part of one shard": ([19, 20, 21, 22], 1),
    "nothing": ([0, 6, 24, 3], 0),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_along_each_axis(world, pattern):
    offsets, size = PATTERNS[pattern]
    with Trials(world) as check:
        for shape, axis in (((6,), 0), ((6, 1001), 0), ((3, 6, 5), 1), ((2, 6), -1)):
            check("all_gather_slice", shape, offsets=offsets, size=size, axis=axis, out=DENSE)


def test_random_tables(world):
    rng = np.random.default_rng(3)
    with Trials(world) as check:
        for _ in range(30):
            shape = tuple(rng.integers(1, 8, rng.integers(1, 4)).tolist())
            axis = int(rng.integers(len(shape)))
            extent = world.size * shape[axis]
            offsets = rng.integers(-3, extent + 3, world.size).tolist()
            size, dtype = int(rng.integers(extent + 1)), rng.choice(["uint8", "float32"])
            check("all_gather_slice", shape, dtype, offsets=offsets, size=size, axis=axis)


def test_it_equals_our_own_gather_then_slice(world):
    x = upload(world, np.arange(12, dtype=np.float32).reshape(6, 2) + 100 * world.rank)
    offsets, size = PATTERNS["halo"]
    window = cc.dynamic_slice(world.all_gather(x), (offsets[world.rank], 0), (size, 2))
    direct, seen = world.all_gather_slice(x, offsets, size), []
    cc.call(lambda piece, out: seen.append(download(piece)), window, out=x)
    np.testing.assert_array_equal(download(direct), seen[0])
