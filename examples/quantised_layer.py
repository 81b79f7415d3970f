"""A quantised tensor-parallel layer: floor(x * scale), a product with int8 weights, ceil, a sum.

Each rank holds some columns of x and the matching rows of the weights. Compiled, all the
arithmetic is one kernel, and the all-reduce is a second.
"""

import numpy as np

import collectives as cc

BATCH, INPUTS_PER_RANK, OUTPUTS = 16, 256, 384
SCALE, STEP = 3.5, 1 / 32


def layer(x, weights):
    product = cc.ops.floor(x * SCALE) @ weights.astype(x.dtype)
    # Each rank rounds its own share, as written; to round the total, put ceil last.
    return cc.ops.all_reduce(cc.ops.ceil(product * STEP))


def shard(rank):
    rng = np.random.default_rng(rank)
    x = rng.standard_normal((BATCH, INPUTS_PER_RANK), np.float32)
    return x, rng.integers(-128, 128, (INPUTS_PER_RANK, OUTPUTS), np.int8)


def main(world):
    x, weights = map(world.xp.asarray, shard(world.rank))
    compiled = world.compile(cc.trace(layer, x, weights))
    (y,) = compiled(x, weights)

    shards = map(shard, range(world.size))
    expected = sum(np.ceil(np.floor(x * SCALE) @ weights * STEP) for x, weights in shards)
    np.testing.assert_array_equal(y.tolist(), expected)
    if world.rank == 0:
        print(f"{world.size} {world.backend} ranks match NumPy exactly")
        print(compiled.explain())


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
