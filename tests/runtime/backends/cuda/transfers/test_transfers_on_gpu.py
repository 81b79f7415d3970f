"""Sends and recvs are ordered by streams, on both routes."""

import time
import warnings

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.backends.cuda.kernels import abi
from tests.support.fault_tools import error_from
from tests.support.gpu import captured, cupy_of, occupy_stream, own_stream, second_world

pytestmark = pytest.mark.ranks(2)
routes = pytest.mark.parametrize("algorithm", ["auto", "nccl"])
#: Elements of float32 that a ring holds at once, and that it does not.
lengths = pytest.mark.parametrize("length", [300, abi.RING_BYTES // 2 + 1])


def pair_of(world, length, algorithm):
    """This rank's number plus 1, and zeros, once both directions are connected."""
    x, out = (cupy_of(world).asarray(np.full(length, v, np.float32)) for v in (world.rank + 1, 0))
    peer, token = 1 - world.rank, cupy_of(world).ndarray(1, np.float32)
    world.exchange([(token, peer)], [(token, peer)], algorithm=algorithm)
    occupy_stream(0), world.barrier()
    return x, out


def on_hosts(world):
    world._communicator.bootstrap.all_gather(0)


@routes
@lengths
def test_data_lands_although_nobody_waits(world, algorithm, length):
    (x, out), peer = pair_of(world, length, algorithm), 1 - world.rank
    world.recv(out, peer, algorithm=algorithm, async_op=True)
    world.send(x, peer, algorithm=algorithm, async_op=True)
    deadline = time.monotonic() + 20
    while (out.get() != peer + 1).any():
        assert time.monotonic() < deadline
    world.synchronize()


@routes
@lengths
def test_the_host_does_not_wait_for_its_peer(world, algorithm, length):
    x, out = pair_of(world, length, algorithm)
    for first in (0, 1):
        for turn in (first, 1 - first):
            if turn == world.rank == 0:
                world.send(x, 1, algorithm=algorithm)
            elif turn == world.rank:
                world.recv(out, 0, algorithm=algorithm, async_op=True).wait()
            on_hosts(world)
        assert (out.get() == world.rank).all()


@lengths
def test_a_pending_message_in_peer_memory_keeps_no_kernel_waiting(world, length):
    (x, out), cupy = pair_of(world, length, "auto"), cupy_of(world)
    if world.recent_calls(2)[0].algorithm != "peer-memory":
        pytest.skip("on NCCL, this back end launches it at once")
    post = (lambda: world.recv(out, 0, async_op=True), lambda: world.send(x, 1, async_op=True))
    for first in (0, 1):
        for turn in (first, 1 - first):
            if turn == world.rank:
                work = post[world.rank == 0]()
                time.sleep(0.02)
                cupy.cuda.runtime.deviceSynchronize()
            on_hosts(world)
        work.wait()
        assert (out.get() == world.rank).all()


@routes
@lengths
def test_a_graph_holds_pending_messages_and_mixes_with_eager_ones(world, algorithm, length):
    (x, out), cupy, peer = pair_of(world, length, algorithm), cupy_of(world), 1 - world.rank

    def swap():
        works = [world.recv(out[::2], peer, algorithm=algorithm, async_op=True)]
        works.append(world.send(x[::2], peer, algorithm=algorithm, async_op=True))
        for work in works:
            work.wait()

    with own_stream(cupy) as stream:
        graph = captured(stream, swap)
        for step in range(4):
            x.set(np.full(length, 10 * step + world.rank, np.float32))
            swap() if step == 2 else graph.launch(stream)
            assert (out.get()[::2] == 10 * step + peer).all()
        assert not out.get()[1::2].any()


def test_a_host_that_runs_far_ahead_takes_no_more_memory(world):
    (x, out), cupy = pair_of(world, 16 << 20, "auto"), cupy_of(world)
    free = cupy.cuda.runtime.memGetInfo()[0]
    occupy_stream(0.2 * world.rank)
    for _ in range(30):
        world.recv(out, 0) if world.rank else world.send(x, 1)
    assert free - cupy.cuda.runtime.memGetInfo()[0] < x.nbytes
    assert out[-1:].get() == world.rank


@routes
@pytest.mark.parametrize("theirs", [(300, "int32"), (900_000, "float32")], ids=["type", "size"])
def test_another_message_than_the_one_expected_fails_the_group(world, algorithm, theirs):
    cupy = cupy_of(world)

    def disagree():
        if world.rank:
            doomed.recv(cupy.ndarray(*theirs), 0, algorithm=algorithm)
        else:
            doomed.send(cupy.ndarray(300, "float32"), 1, algorithm=algorithm)
        doomed.barrier()

    with second_world(world) as doomed:
        error = error_from(disagree)
    assert isinstance(error, cc.MismatchError) and f"{theirs[1]}[{theirs[0]}]" in str(error)


@routes
def test_a_collective_does_not_block_the_connection_that_a_late_peer_waits_for(world, algorithm):
    x, out = (cupy_of(world).asarray(np.float32([value])) for value in (world.rank + 1, 0))
    with world.split([[0, 1]]) as group:
        group.all_reduce(x).get()
        if world.rank:
            time.sleep(0.5)
            group.send(x, 0, algorithm=algorithm)
        else:
            group.recv(out, 1, algorithm=algorithm, async_op=True)
        assert group.all_reduce(x).get() == 3
        group.synchronize()
    assert out.get() == (0 if world.rank else 2)


@routes
@pytest.mark.parametrize("async_op", [False, True])
def test_a_sender_that_has_left_is_named(world, algorithm, async_op):
    cupy_of(world)
    with second_world(world) as doomed:
        _, out = pair_of(doomed, 300, algorithm)
        if world.rank:
            work = doomed.recv(out, 0, algorithm=algorithm, async_op=async_op)
            while async_op and not work.is_completed():
                time.sleep(0.01)
            assert error_from(doomed.synchronize).missing_ranks == (0,)


def test_a_direction_falls_back_to_nccl_if_its_receiver_cannot_map(world, monkeypatch):
    cupy = cupy_of(world)
    with world.split([[0, 1]]) as group, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if world.rank == 1:
            opening = cupy.cuda.runtime.ipcOpenMemHandle
            monkeypatch.setattr(cupy.cuda.runtime, "ipcOpenMemHandle", lambda _: opening(bytes(64)))
        x, out = (cupy.asarray(np.float32([value])) for value in (world.rank + 1, 0))
        group.exchange([(x, 1 - world.rank)], [(out, 1 - world.rank)])
        assert out.get() == 2 - world.rank
        if group.recent_calls(1)[0].algorithm == "peer-memory":
            assert any("fall back to NCCL" in str(w.message) for w in said) == (world.rank == 0)
