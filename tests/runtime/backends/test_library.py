"""Arrays longer than one chunk or message, with the limits made small."""

import pytest

from collectives_runtime.backends import messages
from tests.support.reference import REDUCTIONS
from tests.support.trials import DENSE, Trials, every_call

pytestmark = pytest.mark.ranks(3)


def library_of(world):
    if world.backend == "simulated":
        pytest.skip("simulated ranks use no library")
    return ["nccl" if world.backend == "cuda" else "mpi"]


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_our_arithmetic_works_in_bounded_chunks(world, monkeypatch, kind):
    through, memory, leases = library_of(world), world._communicator.memory, []
    scratch = memory.scratch

    def recording(shape, dtype):
        leases.append(shape[0] * dtype.itemsize)
        return scratch(shape, dtype)

    monkeypatch.setattr(messages, "CHUNK_BYTES", 100)
    monkeypatch.setattr(memory, "scratch", recording)
    with Trials(world) as check:
        for length in (3, 48, 51, 300) if kind == "reduce_scatter" else (1, 2, 48, 49, 301):
            in_place = kind in ("all_reduce", "reduce")
            options = {"op": "xor", "out": DENSE, "one_buffer": in_place, "through": through}
            check(kind, (length,), "int16", **options)
    assert 30 < max(leases) <= 100


def test_mpi_takes_long_arrays_in_several_messages(world, monkeypatch):
    if world.backend != "host":
        pytest.skip("needs the host back end")
    monkeypatch.setattr("collectives_runtime.backends.host.carrier.MESSAGE_BYTES", 64)
    with Trials(world) as check:
        for kind, options in every_call(world.size, 153):
            check(kind, (153,), through=["mpi"], **options)
            check(kind, (153,), out=DENSE, one_buffer=True, through=["mpi"], **options)
