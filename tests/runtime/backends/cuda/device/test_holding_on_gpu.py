"""Arrays live until the GPU is done with them, and no longer."""

import time
import weakref

import numpy as np
import pytest

import collectives as cc
from tests.support.gpu import cupy_of, occupy_stream, own_stream

pytestmark = pytest.mark.ranks(2)


class Exported:
    """An array whose library reuses its memory at once when it is dropped, as JAX does."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def ways_to_use(world):
    double = world.compile(cc.trace(lambda x: cc.ops.all_reduce(x), np.ones(1024, np.float32)))

    def ring(x):
        out = world.xp.empty(1024, np.float32)
        for sender in (0, 1):
            world.send(x, 1 - sender) if world.rank == sender else world.recv(out, sender)
        return out + out

    return {
        "kernel": world.all_reduce,
        "nccl": lambda x: world.all_reduce(x, algorithm="nccl"),
        "send": ring,
        "program": lambda x: double(x)[0],
    }


@pytest.mark.parametrize("way", ["kernel", "nccl", "send", "program"])
@pytest.mark.parametrize("wrap", [lambda x: x, Exported], ids=["cupy", "dlpack"])
def test_a_dropped_input_is_not_reused_while_a_call_on_another_stream_needs_it(world, way, wrap):
    cupy = cupy_of(world)
    use, home = ways_to_use(world)[way], cupy.cuda.Stream(non_blocking=True)
    ones, hundreds = np.ones(1024, np.float32), np.full(1024, 100, np.float32)
    with own_stream(cupy):
        use(cupy.asarray(ones))
        world.barrier()
        with home:
            x = cupy.asarray(ones)
            home.synchronize()
        occupy_stream(0.2)
        total = use(wrap(x))
        del x
        with home:
            others = [cupy.asarray(hundreds) for _ in range(4)]
        assert total.get().tolist() == [2] * 1024 and len(others) == 4


@pytest.mark.parametrize("length", [4, 8 << 20], ids=["at synchronize", "by itself if large"])
def test_a_finished_call_lets_go(world, length):
    x = cupy_of(world).asarray(np.ones(length, np.float32))
    world.all_reduce(x, out=x).get()
    alive = weakref.ref(x)
    del x
    if length == 4:
        world.synchronize()
    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_small_views_do_not_pile_up_their_large_arrays(world):
    cupy, arrays = cupy_of(world), []
    for _ in range(5):
        large = cupy.asarray(np.ones(1 << 20, np.float32))
        world.all_reduce(large[:1]).get()
        arrays.append(weakref.ref(large))
        time.sleep(0.01)
    assert sum(ref() is not None for ref in arrays) <= 2


def test_a_host_that_runs_ahead_holds_a_bounded_amount(world, monkeypatch):
    cupy = cupy_of(world)
    monkeypatch.setattr(world._communicator.memory.streams.native, "most_held_bytes", 64 << 20)
    inputs = []
    world.all_reduce(cupy.ndarray(8 << 20, np.float32))
    occupy_stream(0.3)
    for _ in range(20):
        x = cupy.ndarray(8 << 20, np.float32)
        world.all_reduce(x)
        inputs.append(weakref.ref(x))
        assert sum(ref() is not None for ref in inputs) <= 5


def test_a_tensor_is_held_only_until_wait(world):
    cupy_of(world)
    torch = pytest.importorskip("torch")
    world.all_reduce(torch.ones(4, device="cuda"))
    torch.cuda._sleep(200_000_000)
    for async_op in (False, True):
        alive = weakref.ref(x := torch.ones(4, device="cuda"))
        result = world.all_reduce(x, async_op=async_op)
        del x
        if async_op:
            assert alive() is not None
            result.wait()
        assert alive() is None and not torch.cuda.current_stream().query()


def test_nothing_is_freed_during_a_capture(world):
    cupy, torch = cupy_of(world), pytest.importorskip("torch")
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    world.all_reduce(x)
    with cupy.cuda.using_allocator(None):  # so that dropping an array calls cudaFree
        occupy_stream(0.02)
        world.all_reduce(cupy.ndarray(4, np.float32))
    with torch.cuda.graph(graph):
        time.sleep(0.1)
        total = world.all_reduce(x)
    graph.replay()
    assert total.tolist() == [2] * 4
