import pytest

import collectives as cc
from tests.support.jobs import run_job, run_python


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "CUDA"}, "did you mean 'cuda'"),
        ({"timeout": -1}, "timeout must be positive"),
        ({"device": -1}, "device must be at least 0"),
        ({"backend": "host", "device": 0}, "names a GPU"),
        ({"backend": "simulated", "comm": object()}, "comm= needs MPI"),
        ({"store": object()}, "add rank= and size="),
        ({"rank": 0, "size": 1}, "add store="),
        ({"store": {}, "rank": 0, "size": 1}, "must be a torch.distributed.Store"),
        ({"store": {}, "rank": 2, "size": 2}, "rank 2 is not in a world of size 2"),
        ({"store": {}, "comm": object()}, "not both"),
        ({"backend": "simulated", "size": 2}, "use no store="),
        ({"topology": "nvlink"}, "cc.Topology"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, cause):
    with pytest.raises(cc.ArgumentError, match=cause):
        cc.init(**options)


def test_without_a_launcher_a_script_is_a_world_of_one():
    source = """
        import collectives as cc

        for backend in ("host", "simulated", "host"):
            with cc.init(backend=backend) as world:
                total = world.all_reduce(world.xp.arange(2))
                print(world.backend, world.rank, world.size, total)
    """
    lines = run_python(source).check().stdout.splitlines()
    assert lines == [f"{backend} 0 1 [0 1]" for backend in ("host", "simulated", "host")]


def test_a_communicator_of_the_user_s_own():
    source = """
        import numpy as np
        from mpi4py import MPI

        import collectives as cc

        rank = MPI.COMM_WORLD.rank
        comm = MPI.COMM_WORLD.Split(color=rank == 1, key=-rank)
        with cc.init(backend="host", comm=comm) as world:
            assert world.members == tuple(range(world.size))
            gathered = world.all_gather(np.array([rank])).tolist()
        everyone = MPI.COMM_WORLD.gather((gathered, comm.allreduce(1)))
        if rank == 0:
            print(everyone)
    """
    assert run_job(source, 3).check().stdout.strip() == "[([2, 0], 2), ([1], 1), ([2, 0], 2)]"
