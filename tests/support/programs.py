"""Running programs in tests."""

import textwrap

import numpy as np

from collectives.programs import explanation
from collectives.programs.planning import plan_program
from collectives.programs.target import Target
from collectives_runtime.algorithms.topology import Topology


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def run(world, program, arguments_by_rank, **options):
    """This rank's results, as NumPy arrays."""
    arguments = [world.xp.asarray(x) for x in arguments_by_rank[world.rank]]
    return [on_host(x) for x in world.compile(program, **options)(*arguments)]


def assert_same(got, expected, tolerance=0.0):
    """Integers must be equal; floats too, unless there is a `tolerance`."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in expected]
    for number, (x, y) in enumerate(zip(got, expected, strict=True)):
        message = f"result {number}"
        if x.dtype.kind in "biu":
            np.testing.assert_array_equal(x, y, message)
        else:
            wide = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
            np.testing.assert_allclose(
                wide, y.astype(wide.dtype), tolerance, tolerance, err_msg=message
            )


def explained(program, ranks=None, *, optimize=True):
    target = Target("cuda", Topology())
    planned = plan_program(program, ranks or program.ranks, target, optimize=optimize)
    return explanation.explain(planned)


def kinds(report):
    return [thunk["kind"] for thunk in report["thunks"]]


def hlo(body, header="num_partitions=2", before=""):
    """A module around the entry's instructions, with a scalar `%sum` to reduce with."""
    return (
        f"HloModule test, {header}\n"
        "%sum { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }\n"
        f"{before}ENTRY %main {{\n{textwrap.dedent(body).strip()}\n}}\n"
    )
