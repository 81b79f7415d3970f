"""A feed-forward layer, tanh(x @ up) @ down, on a 2 x 2 mesh of ranks.

The batch is split along the mesh's `data` axis and the hidden units along its `model` axis.
"""

import numpy as np

import collectives as cc

BATCH, WIDTH, HIDDEN = 8, 32, 128
MESH = "mesh['data'=2,'model'=2]"


def main(world):
    if world.size != 4:
        raise SystemExit(f"a 2 x 2 mesh needs 4 ranks, not {world.size}")
    rng = np.random.default_rng(0)
    shapes = (BATCH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    x, up, down = (0.2 * rng.standard_normal(shape, np.float32) for shape in shapes)

    xp = world.xp
    with world.split(MESH + " {'data'}") as data, world.split(MESH + " {'model'}") as model:
        my_x = xp.asarray(np.vsplit(x, 2)[data.rank])
        my_up = xp.asarray(np.hsplit(up, 2)[model.rank])
        my_down = xp.asarray(np.vsplit(down, 2)[model.rank])

        # Each hidden unit is whole on one rank, so only the last product needs a sum.
        my_rows = model.all_reduce(xp.tanh(my_x @ my_up) @ my_down)
        y = data.all_gather(my_rows).tolist()

    np.testing.assert_allclose(y, np.tanh(x @ up) @ down, atol=1e-5)
    if world.rank == 0:
        print(f"4 {world.backend} ranks on a 2 x 2 mesh match one process")


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
