"""Take a JAX function to HLO, and run it on our ranks.

JAX only compiles, on as many CPU devices as we have ranks, so it needs no GPU of its own. The
function is a layer that sums over the ranks and then keeps a slice: we run it as a reduce-scatter.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import collectives as cc

ROWS_PER_RANK, HIDDEN_PER_RANK, COLUMNS = 2, 8, 16


def layer(x, w):
    total = jax.lax.psum(jnp.tanh(x) @ w, "ranks")
    first = jax.lax.axis_index("ranks") * ROWS_PER_RANK
    return jax.lax.dynamic_slice_in_dim(total, first, ROWS_PER_RANK)


def compile_with_jax(ranks):
    """The HLO text, the whole arguments, and JAX's own result."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", ranks)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ranks * ROWS_PER_RANK, ranks * HIDDEN_PER_RANK), np.float32)
    w = rng.standard_normal((ranks * HIDDEN_PER_RANK, COLUMNS), np.float32)
    specs = {"in_specs": (P(None, "ranks"), P("ranks")), "out_specs": P("ranks")}
    sharded = jax.shard_map(layer, mesh=Mesh(jax.devices(), "ranks"), **specs)
    compiled = jax.jit(sharded).lower(x, w).compile()
    return compiled.as_text(), x, w, np.asarray(compiled(x, w))


def main(world, text, x, w, expected):
    def mine(array, axis):
        return np.split(array, world.size, axis)[world.rank]

    executable = world.compile(cc.Program.from_hlo(text))
    (y,) = executable(world.xp.asarray(mine(x, 1)), world.xp.asarray(mine(w, 0)))
    np.testing.assert_allclose(y.tolist(), mine(expected, 0), rtol=1e-4, atol=1e-4)
    if world.rank == 0:
        print(f"{world.size} {world.backend} ranks match JAX\n\n{executable.explain()}")


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world, *compile_with_jax(world.size))
        else:
            case = compile_with_jax(4)
            cc.simulate(lambda simulated: main(simulated, *case), ranks=4)
