import threading

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import wait_until
from tests.support.gpu import KERNELS, captured, cupy_of, occupy_stream, own_stream


@pytest.mark.ranks(4)
@pytest.mark.parametrize("algorithm", [*KERNELS, "nccl"])
@pytest.mark.parametrize("columns", [1025, 700], ids=["contiguous", "strided"])
def test_one_graph_follows_new_device_offsets_on_each_of_100_replays(world, algorithm, columns):
    cupy = cupy_of(world)
    data = np.random.default_rng(0).integers(-99, 99, (world.size, 9, 1025)).astype(np.float32)
    offsets = np.random.default_rng(1).integers(-3, 12, (100, world.size, 2), dtype=np.int32)
    source, target = cupy.asarray(data[world.rank]), cupy.asarray(np.zeros_like(data[0]))
    starts = cupy.asarray(np.zeros(2, np.int32))
    x = cc.dynamic_slice(source, (starts[0], 0), (2, columns))
    out = cc.dynamic_slice(target, (starts[1], 0), (2, columns))
    with own_stream(cupy) as stream:
        graph = captured(stream, lambda: world.all_reduce(x, out=out, algorithm=algorithm))
        expected = target.get()
        for step, clamped in zip(offsets, offsets.clip(0, 7), strict=True):
            starts.set(step[world.rank])
            graph.launch(stream)
            row = clamped[world.rank, 1]
            rows = [
                part[at : at + 2, :columns] for part, at in zip(data, clamped[:, 0], strict=True)
            ]
            expected[row : row + 2, :columns] = sum(rows)
            np.testing.assert_array_equal(target.get(), expected)


@pytest.mark.ranks(2)
def test_graphs_share_no_scratch_memory_until_one_is_gone(world):
    cupy, memory, addresses = cupy_of(world), world._communicator.memory, []

    def work():
        with memory.scratch((12_347,), np.dtype("u1")) as array:
            memory.kernels.zero(array)
            addresses.extend([array.data.ptr] * stream.is_capturing())

    with own_stream(cupy) as stream:
        graphs = [captured(stream, work) for _ in range(2)]
        graphs[0].launch(stream)
        stream.synchronize()
        first, second = addresses
        assert first != second
        del graphs[0]
        wait_until(lambda: graphs.append(captured(stream, work)) or addresses[-1] == first)
        assert addresses.count(second) == 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["one-shot", "pull", "nccl"])
def test_a_graph_of_the_other_collectives_replays_on_new_data(world, algorithm):
    cupy, me = cupy_of(world), world.rank
    x = cupy.asarray(np.zeros((3, 6), np.int16))
    results = []

    def work():
        results[:] = [
            world.all_gather(x, axis=1, algorithm=algorithm),
            world.reduce_scatter(x, algorithm=algorithm),
            world.all_to_all(x, algorithm=algorithm),
            world.broadcast(x, root=2, algorithm=algorithm),
            world.permute(x, [(0, 1)], algorithm=algorithm),
        ]

    with own_stream(cupy) as stream:
        graph = captured(stream, work)
        # Would take the graph's scratch memory, had that gone back to the pool.
        bystanders = [cupy.asarray(np.full(54, 7, np.int16)) for _ in range(20)]
        for seed in range(3):
            data = np.random.default_rng(seed).integers(-99, 99, (3, 3, 6), dtype=np.int16)
            x.set(data[me])
            graph.launch(stream)
            expected = np.hstack(data), data.sum(0)[[me]], data[:, me], data[2], data[0] * (me == 1)
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result.get(), wanted)
        assert all((array.get() == 7).all() for array in bystanders)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["auto", "nccl"])
def test_the_host_does_not_wait_for_a_device_offset(world, algorithm):
    cupy = cupy_of(world)
    buffer, start = cupy.asarray(np.arange(8, dtype=np.float32)), cupy.asarray(np.int64(6))
    window = cc.dynamic_slice(buffer, (start,), (2,))
    with own_stream(cupy) as stream:
        world.all_reduce(window, out=window, algorithm=algorithm)
        occupy_stream(0.3)
        earlier_work = stream.record()
        world.all_reduce(window, out=window, algorithm=algorithm)
        assert not earlier_work.done
    assert buffer.get().tolist() == [0, 1, 2, 3, 4, 5, 24, 28]


@pytest.mark.ranks(2)
def test_calls_on_two_streams_run_in_issue_order(world):
    cupy = cupy_of(world)
    x = cupy.asarray(np.ones(5, np.float32))
    with own_stream(cupy):
        occupy_stream(0.05)
        world.all_reduce(x, out=x)
        with cupy.cuda.Stream(non_blocking=True):
            assert world.all_reduce(x).get().tolist() == [4] * 5


@pytest.mark.ranks(2)
def test_a_new_thread_uses_the_ranks_gpu(world):
    cupy = cupy_of(world)
    x = cupy.asarray(np.ones(5, np.float32))
    world.all_reduce(x, out=x)
    thread = threading.Thread(target=lambda: world.all_reduce(x, out=x))
    thread.start()
    thread.join()
    world.synchronize()
    assert x.get().tolist() == [4] * 5


@pytest.mark.ranks(2)
def test_pytorch_can_capture_a_call_that_needs_scratch_memory(world):
    cupy_of(world)
    torch = pytest.importorskip("torch")
    device = torch.device("cuda", world._communicator.memory.device)
    x, out = torch.zeros(3, 5, device=device), torch.zeros(5, 3, device=device)
    world.all_reduce(x.T, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        world.all_reduce(x.T, out=out)
    x.copy_(torch.arange(15.0).reshape(3, 5))
    graph.replay()
    assert torch.equal(out, 2 * x.T)


@pytest.mark.ranks(2)
def test_a_program_forgets_its_graph_when_a_mapped_argument_is_freed(world):
    cupy_of(world)
    values = np.arange(1 << 20, dtype=np.float32)
    executable = world.compile(cc.trace(cc.ops.all_reduce, values))
    for _ in range(2):
        x = world.empty(values.shape, values.dtype)
        x.set(values)
        for _ in range(4):
            np.testing.assert_array_equal(executable(x)[0].get(), 2 * values)
        assert any(executable._run._graphs.values())
        world.free(x)
        del x
        assert not executable._run._graphs


@pytest.mark.ranks(2)
def test_the_stream_that_the_user_chose_stays_current(world):
    cupy, torch = cupy_of(world), pytest.importorskip("torch")
    x = cupy.asarray(np.ones(4, np.float32))
    program = world.compile(cc.trace(cc.ops.all_reduce, np.ones(4, np.float32)))
    chosen = cupy.cuda.Stream().use()
    try:
        for _ in range(4):
            program(x)
        world.all_reduce(torch.ones(8, device="cuda")[::2])
        assert program.graph_replays and cupy.cuda.get_current_stream().ptr == chosen.ptr
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.ranks(2)
def test_calls_on_two_threads_own_default_streams_keep_their_order(world):
    cupy, device = cupy_of(world), world.xp.cuda.Device()
    x = cupy.asarray(np.ones(4, np.float32))
    world.all_reduce(x), world.all_gather(x), world.barrier()
    results, second_is_issued = [], threading.Event()

    def second():
        with device, cupy.cuda.Stream.ptds:
            results.append(world.all_gather(x))
            second_is_issued.set()
            cupy.cuda.Stream.ptds.synchronize()

    with cupy.cuda.Stream.ptds:
        occupy_stream(0.2)
        world.all_reduce(x, out=x)
        thread = threading.Thread(target=second)
        thread.start()
        assert second_is_issued.wait(30)
        thread.join()
    world.synchronize()
    assert results[0].get().tolist() == [2] * 8


@pytest.mark.ranks(2)
def test_too_many_device_starts_are_refused_before_the_launch(world):
    cupy = cupy_of(world)
    x, start = cupy.asarray(np.ones([1] * 17, np.int8)), cupy.asarray(np.int32(0))
    out = cc.dynamic_slice(cupy.ndarray([2] * 17, np.int8), [start] * 17, x.shape)
    if world.rank == 0:
        with pytest.raises(cc.ArgumentError, match="17 starts on the GPU"):
            world.all_reduce(x, out=out)
    assert world.all_reduce(x).get().item() == 2
