"""The kernels' protocols under strain, on the GPU."""

import random
import time
import warnings

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.backends.cuda.kernels import abi
from tests.support.fault_tools import count_descriptors
from tests.support.gpu import (
    KERNELS,
    RESERVED_WORDS,
    cupy_of,
    helper_kernel,
    occupy_stream,
    second_world,
)

DTYPES = [np.dtype(name) for name in ("int8", "bfloat16", "float32", "int64")]


class Checker:
    """Fills arrays with seeded values and checks sums of them, without the host waiting."""

    def __init__(self, cupy):
        self.tally, self.elements = cupy.asarray(np.zeros(2, np.uint64)), 0

    def fill(self, array, seed, rank):
        self._launch("fill", array, seed, [rank])

    def expect_sum(self, array, seed, ranks):
        self.elements += array.size
        self._launch("verify", array, seed, ranks, self.tally)

    def assert_all_right(self):
        right, wrong = self.tally.get().tolist()
        assert (right, wrong) == (self.elements, 0)

    def _launch(self, name, array, seed, ranks, *more):
        values = array.data.ptr, array.size, array.itemsize, seed, sum(1 << r for r in ranks)
        blocks = min(1 + array.size // 4096, 1024)
        helper_kernel(name)((blocks,), (256,), (*map(np.int64, values), *more))


@pytest.mark.ranks(4)
def test_100000_mixed_calls_on_overlapping_groups_and_two_streams(world):
    cupy, capacity = cupy_of(world), 4 << 20
    script, own_luck = random.Random(0), random.Random(world.rank)
    groups = [world, world.split([[2, 0], [1, 3]]), world.split([[3, 1, 0]])]
    lanes = []
    for stream in (cupy.cuda.Stream(non_blocking=True) for _ in range(2)):
        mapped = [group and group.empty((2, capacity), "uint8") for group in groups]
        lanes.append((stream, cupy.ndarray((2, capacity), "uint8"), mapped))
    counts = [1, 7, 256, 1000, 4096, 30_001, 65_536] * 3 + [500_000]
    checker = Checker(cupy)
    world.barrier()

    calls = 0
    for seed in range(110_000):
        which = script.choice([0, 0, 1, 1, 2])
        dtype, count, lane = script.choice(DTYPES), script.choice(counts), script.choice(lanes)
        is_broadcast, is_mapped = script.random() < 0.2, script.random() < 0.5
        algorithm = script.choice(["auto", *(("one-shot", "pull") if is_broadcast else KERNELS)])
        if script.random() < 0.005:
            algorithm = "nccl"
        group, (stream, ordinary, mapped) = groups[which], lane
        if group is None:
            continue
        memory = mapped[which] if is_mapped and own_luck.random() < 0.9 else ordinary
        skew = dtype.itemsize * (own_luck.random() < 0.2)
        x = cupy.ndarray((count,), dtype, memory.data + skew)
        out = (
            x if own_luck.random() < 0.5 else cupy.ndarray((count,), dtype, memory.data + capacity)
        )
        with stream:
            if own_luck.random() < 0.01:
                own_luck.choice([occupy_stream, time.sleep])(own_luck.random() * 3e-4)
            checker.fill(x, seed, world.rank)
            if is_broadcast:
                group.broadcast(x, root=1, out=out, algorithm=algorithm)
            else:
                group.all_reduce(x, out=out, algorithm=algorithm)
            checker.expect_sum(out, seed, group.members[1:2] if is_broadcast else group.members)
        calls += 1

    world.synchronize()
    assert calls >= 100_000 or groups[2] is None
    checker.assert_all_right()
    for group in filter(None, groups[1:]):
        group.close()
    for _, _, mapped in lanes:
        world.free(mapped[0])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_the_sequence_number_wraps(world, boundary):
    cupy = cupy_of(world)
    world.barrier()
    peers = world._communicator.backends[0].peer_memory.peers
    memory = cupy.cuda.UnownedMemory(peers.workspaces[peers.position], 8, None)
    counter = cupy.ndarray((), np.uint64, cupy.cuda.MemoryPointer(memory, 0))
    counter.set(np.array((boundary - 9) << abi.SHARE_BITS, np.uint64))
    world._communicator.bootstrap.all_gather(0)

    checker, x = Checker(cupy), cupy.ndarray((5000,), np.float32)
    for seed in range(20):
        checker.fill(x, seed, world.rank)
        checker.expect_sum(world.all_reduce(x, algorithm=KERNELS[seed % 3]), seed, world.members)
    checker.assert_all_right()
    assert int(counter.get()) >> abi.SHARE_BITS == boundary + 11


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", KERNELS)
def test_any_bit_pattern_gets_through(world, algorithm):
    cupy = cupy_of(world)
    patterns = np.array([*RESERVED_WORDS, 0, 2**32 - 1], np.uint32)
    for seed in range(4):
        data = patterns[np.random.default_rng(seed).integers(0, 4, (3, 3999))]
        x = cupy.asarray(data[world.rank])
        total = world.all_reduce(x, op="and", algorithm=algorithm)
        np.testing.assert_array_equal(total.get(), np.bitwise_and.reduce(data))
        np.testing.assert_array_equal(world.all_gather(x).get(), np.concatenate(data))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["one-shot", "pull"])
def test_a_root_cannot_outrun_a_rank_that_is_many_calls_behind(world, algorithm):
    cupy = cupy_of(world)
    checker, x = Checker(cupy), world.empty(3000, "float32")
    if world.rank == 2:
        occupy_stream(0.05)
    for seed in range(12):
        checker.fill(x, seed, world.rank)
        checker.expect_sum(world.broadcast(x, algorithm=algorithm), seed, [0])
    checker.assert_all_right()
    world.free(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["one-shot", "two-shot"])
def test_more_than_2_to_the_31_elements(world, algorithm):
    cupy = cupy_of(world)
    checker, x = Checker(cupy), cupy.ndarray((2**31 + 1029,), np.int8)
    checker.fill(x, 0, world.rank)
    checker.expect_sum(world.all_reduce(x, out=x, algorithm=algorithm), 0, world.members)
    checker.assert_all_right()

    before = x[-6:].get()
    window = cc.dynamic_slice(x, (cupy.asarray(np.int64(2**31 + 1024)),), (4,))
    for transport in (algorithm, "nccl"):
        world.all_reduce(
            window, op="max" if transport == "nccl" else "sum", out=window, algorithm=transport
        )
    np.testing.assert_array_equal(x[-6:].get(), before * [1, 2, 2, 2, 2, 1])
    del x, window
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.ranks(8)
def test_the_plans_for_nvlink_are_right(world):
    cupy = cupy_of(world)
    checker, ran = Checker(cupy), []
    with second_world(world, topology=cc.Topology()) as nvlink:
        for count in (1, 65_536, 65_540, 1 << 20, (1 << 20) + 1):
            x = cupy.ndarray((count,), np.float32)
            checker.fill(x, count, world.rank)
            checker.expect_sum(nvlink.all_reduce(x), count, world.members)
            ran.append(nvlink.recent_calls()[-1])
    checker.assert_all_right()
    assert [call.algorithm for call in ran] == ["one-shot"] * 2 + ["two-shot"] * 2 + ["nccl"]
    assert max(call.blocks or 0 for call in ran) == 32


@pytest.mark.ranks(2)
def test_all_ranks_fall_back_to_nccl_if_one_cannot_map(world, monkeypatch):
    cupy = cupy_of(world)
    if world.rank == 1:
        open_handle = cupy.cuda.runtime.ipcOpenMemHandle
        monkeypatch.setattr(cupy.cuda.runtime, "ipcOpenMemHandle", lambda _: open_handle(bytes(64)))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        group = world.split([[0, 1]])
        group.barrier()
    with group:
        assert group.all_reduce(cupy.asarray(np.ones(2, np.float32))).get().tolist() == [2, 2]
        assert group.recent_calls()[-1].algorithm == "nccl"
        assert any("falls back to NCCL" in str(w.message) for w in said) == (world.rank == 0)
        with pytest.raises(cc.ArgumentError, match="position 1 cannot map"):
            group.all_reduce(group.empty(2, "float32"), algorithm="one-shot")


@pytest.mark.ranks(2)
def test_closed_groups_give_back_their_memory_and_descriptors(world):
    cupy = cupy_of(world)

    def after_groups(count):
        for _ in range(count):
            with world.split([[1, 0]]) as group:
                x = group.empty(32 << 20, "int8")
                group.all_reduce(x, out=x)
        time.sleep(0.5)  # for the news that the peer has left them too
        world.barrier(), world.barrier()
        return cupy.cuda.runtime.memGetInfo()[0], count_descriptors()

    free, descriptors = after_groups(1)
    later_free, later_descriptors = after_groups(4)
    assert free - later_free < abi.WORKSPACE_BYTES
    assert later_descriptors <= descriptors
