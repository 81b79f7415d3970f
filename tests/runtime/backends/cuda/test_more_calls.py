"""Non-blocking calls, lists, ragged calls and transfers, among streams and in graphs."""

import numpy as np
import pytest

import collectives as cc
from tests.support.gpu import captured, cupy_of, occupy_stream, own_stream
from tests.support.reference import ragged_problem


@pytest.mark.ranks(1, 2, 3, 4, 8)
def test_a_graph_of_a_ragged_call_follows_new_indices(world):
    cupy, rng = cupy_of(world), np.random.default_rng(0)
    problems = [
        ragged_problem(rng, world.size, 2, 30, (999,), "int16")[world.rank] for _ in range(9)
    ]
    x, indices = cupy.asarray(problems[0][0]), cupy.asarray(problems[0][2])
    out = cupy.asarray(np.zeros((31 * 2 * world.size, 999), np.int16))
    with own_stream(cupy) as stream:
        graph = captured(stream, lambda: world.ragged_all_to_all(x, out, *indices))
        for rows, before, table, after in problems:
            x.set(rows), out[: len(before)].set(before), indices.set(table)
            graph.launch(stream)
            np.testing.assert_array_equal(out[: len(after)].get(), after)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["auto", "nccl"])
def test_a_graph_of_lists_counts_and_an_exchange_replays_on_new_data(world, algorithm):
    cupy, me, results = cupy_of(world), world.rank, []
    x, shifted = (cupy.asarray(np.zeros(6, np.float32)) for _ in range(2))

    def work():
        pending = world.all_reduce([x, x[:1]], algorithm=algorithm, async_op=True)
        results[:] = pending.wait()
        results.append(world.all_gather(x[:me], counts=[0, 1, 2], algorithm=algorithm))
        results.append(world.scan(x, op="max", exclusive=True, algorithm=algorithm))
        sends, recvs = [(x, (me + 1) % 3)], [(shifted, (me - 1) % 3)]
        results.extend(world.exchange(sends, recvs, algorithm=algorithm))

    with own_stream(cupy) as stream:
        graph = captured(stream, work)
        for seed in range(3):
            data = np.random.default_rng(seed).integers(-99, 99, (3, 6)).astype(np.float32)
            x.set(data[me])
            graph.launch(stream)
            gathered, highest = [data[1, 0], *data[2, :2]], data[:me].max(0, initial=-np.inf)
            expected = data.sum(0), data.sum(0)[:1], gathered, highest, data[me - 1]
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result.get(), wanted)


@pytest.mark.ranks(2)
def test_what_a_graph_cannot_hold_is_refused_by_name(world):
    cupy = cupy_of(world)
    x, table = cupy.asarray(np.ones(2, np.float32)), cupy.asarray(np.zeros((4, 2), np.int32))
    with own_stream(cupy) as stream:
        stream.begin_capture()
        with pytest.raises(cc.ArgumentError, match="outside the graph"):
            world.all_reduce(1)
        with pytest.raises(cc.ArgumentError, match="outside the graph"):
            world.ragged_all_to_all(x[:1], x[1:], *table, algorithm="nccl")
        stream.end_capture()
    assert world.all_reduce(1) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["all_reduce", "nccl", "ragged", "exchange"])
def test_a_call_follows_the_caller_s_stream_and_wait_does_not_block_the_host(world, call):
    cupy, me = cupy_of(world), world.rank
    source, x, out = (cupy.asarray(np.full(2, value, np.float32)) for value in (me + 1, 0, 0))
    table = cupy.asarray(np.int32([[0, 1], [1, 1], [me, me], [1, 1]]))
    start, wanted = {
        "all_reduce": (lambda: world.all_reduce(x, out=out, async_op=True), [3, 3]),
        "nccl": (lambda: world.all_reduce(x, out=out, algorithm="nccl", async_op=True), [3, 3]),
        "ragged": (lambda: world.ragged_all_to_all(x, out, *table, async_op=True), [1, 2]),
        "exchange": (
            lambda: world.exchange([(x, 1 - me)], [(out, 1 - me)], async_op=True),
            [2 - me] * 2,
        ),
    }[call]
    start().wait(), occupy_stream(0)
    world.barrier()
    waiting = cupy.cuda.Stream(non_blocking=True)
    with own_stream(cupy) as stream:
        occupy_stream(0.1 + 0.2 * me)
        x.data.copy_from_async(source.data, x.nbytes)
        work = start()
        with waiting:
            work.wait()
            assert not (stream.done or waiting.done or work.is_completed())
            assert out.get().tolist() == wanted
