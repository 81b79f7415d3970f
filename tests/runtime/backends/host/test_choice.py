"""When a group takes shared memory, and when MPI."""

import os
import tempfile

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.profiles import Choice, save_profile
from tests.support.jobs import run_job
from tests.support.processes import on_processes


def algorithm_of_a_sum(group, length):
    assert (group.all_reduce(np.ones(length, np.uint8)) == group.size).all()
    return group.recent_calls(1)[0].algorithm


def test_one_rank_without_shared_memory_puts_all_on_mpi():
    job = """
    import os
    import numpy as np, pytest
    import collectives as cc
    from mpi4py import MPI

    def refuse(name):
        raise OSError("a sandbox forbids it")

    if MPI.COMM_WORLD.rank == 1:
        os.memfd_create = refuse
    with cc.init(backend="host") as world:
        x = world.empty(3, "int32")
        x[...] = world.rank
        assert world.all_reduce(x).tolist() == [3, 3, 3]
        assert world.recent_calls(1)[0].algorithm == "mpi"
        world.free(x)
        with pytest.raises(cc.ArgumentError, match="rank 1 .*a sandbox forbids it"):
            world.all_reduce(x, algorithm="shared-memory")
        others = [peer for peer in range(3) if peer != world.rank]
        for async_op in (False, True, False):  # ranks 0 and 2 have rings, and each mixes the two
            sends = [(np.full(70_000, world.rank), peer) for peer in others]
            recvs = [(np.full(70_000, -1), peer) for peer in others]
            got = world.exchange(sends, recvs, async_op=async_op)
            assert [set(a) for a in (got.wait() if async_op else got)] == [{p} for p in others]
        wanted = "mpi" if world.rank == 1 else "shared-memory"
        assert world.recent_calls(1)[0].algorithm == wanted
        if pair := world.split([[0, 1]]):
            transfer = pair.recv if pair.rank else pair.send
            with pytest.raises(cc.ArgumentError, match="on rank 1, .*a sandbox forbids it"):
                transfer(x, 1 - pair.rank, algorithm="shared-memory")
            transfer(x, 1 - pair.rank)
            assert (x.tolist(), pair.recent_calls(1)[0].algorithm) == ([0] * 3, "mpi")
        if group := world.split([[0, 2]]):
            assert group.all_reduce(x).tolist() == [2, 2, 2]
            assert group.recent_calls(1)[0].algorithm == "shared-memory"
    """
    run_job(job, 3).check()


@on_processes(3)
def test_only_groups_within_a_host_take_shared_memory(_):
    with cc.init(backend="host", topology=cc.Topology(hosts=(0, 1, 0))) as world:
        assert algorithm_of_a_sum(world, 1) == "mpi"
        with pytest.raises(cc.ArgumentError, match="several hosts"):
            world.all_reduce(np.ones(1), algorithm="shared-memory")
        group = world.split([[2, 0], [1]])
        assert algorithm_of_a_sum(group, 1) == ("local" if world.rank == 1 else "shared-memory")


@on_processes(2)
def test_a_profile_decides_unless_it_names_a_gpu_algorithm(world):
    key = world._communicator.profile_key
    with tempfile.TemporaryDirectory() as os.environ["COLLECTIVES_PROFILE_DIR"]:
        save_profile(
            key, [Choice("all_reduce", 9, "shared-memory"), Choice("all_reduce", 99, "mpi")]
        )
        with cc.init(backend="host") as tuned, tuned.split([[0, 1]]) as group:
            chosen = [algorithm_of_a_sum(group, length) for length in (9, 10, 100)]
            assert chosen == ["shared-memory", "mpi", "shared-memory"]

        save_profile(key, [Choice("all_reduce", 99, "mpi"), Choice("all_reduce", 999, "nccl")])
        if world.rank == 0:
            with pytest.warns(UserWarning, match="'nccl' is not on the host back end"):
                tuned = cc.init(backend="host")
        else:
            tuned = cc.init(backend="host")
        with tuned:
            assert algorithm_of_a_sum(tuned, 10) == "shared-memory"
