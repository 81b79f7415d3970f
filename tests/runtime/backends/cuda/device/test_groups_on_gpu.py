"""Groups are independent on a GPU, and take nothing from it until they are used."""

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels import abi
from tests.support.gpu import captured, cupy_of, occupy_stream, own_stream

pytestmark = pytest.mark.ranks(2)


def test_a_call_does_not_wait_for_another_group_s(world):
    x, y = (cupy_of(world).asarray(np.ones(64, np.float32)) for _ in range(2))
    with world.split([[0, 1]]) as slow, world.split([[0, 1]]) as quick:
        slow.all_reduce(x), quick.all_reduce(y)
        if quick.recent_calls(1)[0].algorithm == "nccl":
            pytest.skip("this back end gives NCCL all of a shared GPU's share")
        work = None if world.rank else slow.all_reduce(x, async_op=True)
        assert quick.all_reduce(y).get()[0] == 2
        assert (work or slow.all_reduce(x, async_op=True)).wait().get()[0] == 2


def test_a_call_does_not_wait_for_computation_behind_the_previous_one(world):
    cupy = cupy_of(world)
    x, beside = cupy.asarray(np.ones(64, np.float32)), cupy.cuda.Stream(non_blocking=True)
    world.all_reduce(x), occupy_stream(0)
    with own_stream(cupy) as busy:
        world.all_reduce(x, out=x)
        occupy_stream(0.5)
        with beside:
            assert world.all_reduce(x, out=x).get()[0] == 4
        assert not busy.done


def test_an_unused_group_takes_no_memory(world):
    cupy = cupy_of(world)
    world.barrier()
    free = cupy.cuda.runtime.memGetInfo()[0]
    groups = [world.subgroup([0, 1]) for _ in range(8)]
    assert free - cupy.cuda.runtime.memGetInfo()[0] < abi.WORKSPACE_BYTES
    for group in groups:
        group.close()


@pytest.mark.parametrize("algorithm", ["auto", "nccl"])
def test_a_group_s_first_call_may_be_in_a_capture(world, algorithm):
    cupy = cupy_of(world)
    x, warm = cupy.asarray(np.ones(64, np.float32)), [world]
    with world.split([[0, 1]]) as new, own_stream(cupy) as stream:
        graph = captured(
            stream, lambda: (warm.pop() if warm else new).all_reduce(x, out=x, algorithm=algorithm)
        )
        graph.launch(stream)
        assert x.get()[0] == 4
        del graph


@pytest.mark.ranks(2)
def test_a_call_follows_one_whose_stream_has_been_destroyed(world):
    cupy = cupy_of(world)
    x = world.all_reduce(cupy.asarray(np.float32([0.5])))
    occupy_stream(0), world.synchronize()
    for seconds in (0.2, 0, 0):  # a new stream may get the handle of the last
        with cupy.cuda.Stream(non_blocking=True):
            occupy_stream(seconds)
            world.all_reduce(x, out=x)
    world.synchronize()
    assert x.get() == 8
