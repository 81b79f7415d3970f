"""The smallest job: each rank adds its number to a sum.

collectives run -n 4 examples/sum.py
"""

import collectives as cc

with cc.init() as world:  # GPUs if every rank has one, else CPUs
    x = world.xp.full(4, world.rank + 1.0)
    print(world.rank, world.all_reduce(x))
