"""Diffuse heat through a grid whose rows are spread over the ranks.

A step needs one row from each neighbour. `all_gather_slice` fetches only those.
"""

import numpy as np

import collectives as cc

ROWS_PER_RANK, COLUMNS, STEPS = 16, 32, 20


def diffuse(grid):
    """One step along the columns. The first and last rows are held fixed."""
    result = grid.copy()
    result[1:-1] = 0.5 * grid[1:-1] + 0.25 * (grid[:-2] + grid[2:])
    return result


def main(world):
    rows = world.size * ROWS_PER_RANK
    grid = np.random.default_rng(0).random((rows, COLUMNS), np.float32)
    first = world.rank * ROWS_PER_RANK
    mine = world.xp.asarray(grid[first : first + ROWS_PER_RANK])

    # Offsets are clamped, so the window of a rank at an edge slides inward by a row.
    offsets = [rank * ROWS_PER_RANK - 1 for rank in range(world.size)]
    height = min(ROWS_PER_RANK + 2, rows)
    above = first - min(max(first - 1, 0), rows - height)
    for _ in range(STEPS):
        with_halo = world.all_gather_slice(mine, offsets, height)
        mine = diffuse(with_halo)[above : above + ROWS_PER_RANK]

    for _ in range(STEPS):
        grid = diffuse(grid)
    np.testing.assert_allclose(mine.tolist(), grid[first : first + ROWS_PER_RANK], rtol=1e-5)
    if world.rank == 0:
        print(f"{world.size} {world.backend} ranks match one process after {STEPS} steps")


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
