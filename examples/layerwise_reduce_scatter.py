"""Reduce-scatter a gradient buffer layer by layer, with no copies in or out.

Each rank ends with its share of every layer's summed gradient, as a sharded optimiser needs.
"""

import numpy as np

import collectives as cc

LAYERS, SHARE = 6, 1024


def gradients_of(rank, ranks):
    """Whole numbers, so that the sums are exact in any order."""
    rng = np.random.default_rng(rank)
    return rng.integers(-99, 100, (LAYERS, ranks * SHARE)).astype(np.float32)


def main(world):
    xp = world.xp
    gradients = xp.asarray(gradients_of(world.rank, world.size))
    shares = xp.zeros((LAYERS, SHARE), "float32")

    # The windows read `layer` at each use. On a GPU it stays there, so the host never waits.
    layer = xp.asarray(LAYERS, "int32")
    source = cc.dynamic_slice(gradients, (layer, 0), (1, world.size * SHARE))
    target = cc.dynamic_slice(shares, (layer, 0), (1, SHARE))
    for _ in range(LAYERS):
        layer -= 1  # a backward pass finishes the last layer first
        world.reduce_scatter(source, axis=1, out=target)

    total = sum(gradients_of(rank, world.size) for rank in range(world.size))
    np.testing.assert_array_equal(shares.tolist(), np.hsplit(total, world.size)[world.rank])
    if world.rank == 0:
        print(f"{world.size} {world.backend} ranks hold their exact shares of {LAYERS} layers")


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
