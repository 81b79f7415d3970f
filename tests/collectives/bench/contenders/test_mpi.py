"""The work that mpi4py's side is charged with."""

from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.contenders.mpi import _through_buffers
from collectives.bench.harness.devices import HostDevice
from collectives.bench.workloads.workload import Workload


@pytest.mark.parametrize(
    ("collective", "position", "copies"),
    [
        ("sendrecv", 0, ["pack", "unpack"]),
        ("send", 0, ["pack"]),
        ("send", 1, ["unpack"]),
        ("broadcast", 1, ["unpack"]),
        ("reduce", 1, ["pack"]),
        ("reduce", 0, ["pack", "unpack"]),
    ],
)
def test_a_rank_copies_only_the_columns_that_the_call_uses(collective, position, copies):
    log = []

    class Column:
        def __array__(self, dtype, copy=None):
            log.append("pack")
            return np.zeros(4, dtype)

        def __setitem__(self, where, values):
            log.append("unpack")

    problem = Workload(collective, np.dtype("float32"), 16).problem(2)
    setup = SimpleNamespace(
        job=SimpleNamespace(device=HostDevice()),
        problem=problem,
        group=SimpleNamespace(rank=position),
        turns=lambda: [(problem, SimpleNamespace(input=Column(), output=Column()))],
    )
    (call,) = _through_buffers(setup, lambda *_, in_place: lambda: None)
    call()
    assert log == copies
