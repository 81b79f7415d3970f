"""Programs of our own, compiled and run by JAX on four CPU devices.

JAX fixes its device count when it starts, so this runs as a process of its own:
`python -m tests.support.jax_programs OUT` pickles {name: (HLO, arguments, results)}, by rank.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support.jax_cases import AUTOMATIC, PER_RANK

ALL = ("x", "y")


def _array(rng, dtype, shape):
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(-9, 10, shape).astype(dtype)
    return (rng.integers(-64, 65, shape) / 16).astype(dtype)


def _record(mesh, fn, arguments):
    compiled = jax.jit(fn, keep_unused=True).lower(*arguments).compile()

    def by_rank(arrays):
        shards = [{s.device: np.asarray(s.data) for s in x.addressable_shards} for x in arrays]
        return [[shard[device] for shard in shards] for device in mesh.devices.flat]

    return compiled.as_text(), by_rank(arguments), by_rank(jax.tree.leaves(compiled(*arguments)))


def main(path):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)  # LLVM's; the HLO is the same
    mesh, rng = Mesh(np.reshape(jax.devices(), (2, 2)), ALL), np.random.default_rng(0)

    def placed(dtype, shape, spec):
        return jax.device_put(_array(rng, jnp.dtype(dtype), shape), NamedSharding(mesh, spec))

    records = {}
    for name, (fn, types) in PER_RANK.items():
        arguments = [placed(dtype, (4 * rows, *rest), P(ALL)) for dtype, rows, *rest in types]

        def with_rows(*arrays, fn=fn):
            return jax.tree.map(jnp.atleast_1d, fn(jnp, lax, *arrays))

        spread = jax.shard_map(
            with_rows, mesh=mesh, in_specs=P(ALL), out_specs=P(ALL), check_vma=False
        )
        records[name] = _record(mesh, spread, arguments)
    for name, (fn, types) in AUTOMATIC.items():
        arguments = [placed("float32", shape, P(*spec)) for shape, spec in types]
        records[name] = _record(mesh, lambda *arrays, fn=fn: fn(jax, jnp, *arrays), arguments)
    Path(path).write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    main(sys.argv[1])
