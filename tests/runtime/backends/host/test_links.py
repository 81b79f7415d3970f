"""Non-blocking sends and recvs between ranks that have rings."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import wait_for_failure
from tests.support.processes import on_processes


def connected(world):
    """A new group in which each pair has had a message."""
    group = world.split([range(world.size)])
    peers = [peer for peer in range(world.size) if peer != world.rank]
    group.exchange([(np.ones(1), p) for p in peers], [(np.ones(1), p) for p in peers])
    return group


def transfer(group, x, **options):
    """From position 0 to position 1."""
    return group.recv(x, 0, **options) if group.rank else group.send(x, 1, **options)


@on_processes(2)
def test_messages_keep_their_order_without_a_lane(world):
    group, threads = connected(world), set(threading.enumerate())
    grid = np.arange(300 * 50).reshape(300, 50) * (1 - world.rank)
    works = [transfer(group, column, async_op=True) for column in grid.T[:-1]]
    transfer(group, grid.T[-1])
    assert all(work.is_completed() for work in works)
    assert grid.reshape(-1).tolist() == list(range(grid.size))
    assert [t.name for t in set(threading.enumerate()) - threads] == ["collectives-progress"]


@on_processes(2)
def test_messages_behind_a_pair_s_first_keep_their_order(world):
    group, rows = world.split([[0, 1]]), np.arange(200).reshape(200, 1) * (1 - world.rank)
    works = []
    for row in rows:
        works.append(transfer(group, row, async_op=True))
        if len(works) > 3:  # so that the lane is never seen idle by waiting
            works[-4].wait()
    group.synchronize()
    assert rows.reshape(-1).tolist() == list(range(200))


@on_processes(2)
def test_a_message_that_nobody_waits_for_arrives_and_is_let_go(world):
    group = connected(world)
    for pause in (0, 0.3):  # after which the thread has parked
        time.sleep(pause)
        x = np.full(1 << 18, 1 - world.rank)
        transfer(group, x, async_op=True)
        while not x[-1]:
            time.sleep(0.001)
        assert x.all()
        alive = weakref.ref(x)
        del x
        while alive() is not None:
            time.sleep(0.001)
        world.barrier()


@on_processes(3)
def test_a_pending_recv_keeps_its_deadline_and_holds_up_no_other_peer(world):
    group, x = connected(world), np.ones(1)
    if world.rank == 0:
        group._communicator.health.timeout = 2
        work = group.recv(x.copy(), 2, async_op=True)
    if world.rank < 2:
        transfer(group, x)
    if world.rank == 0:
        while not work.is_completed():
            time.sleep(0.01)
        with pytest.raises(cc.CollectiveTimeout, match="rank 2 did not arrive"):
            work.wait()
    else:
        with pytest.raises(cc.CollectiveTimeout):
            wait_for_failure(group)
            group.barrier()
    world.barrier()


@on_processes(2)
def test_a_mismatch_reaches_both_handles_and_writes_nothing(world):
    group, x = connected(world), np.full(4 + world.rank, world.rank)
    work = transfer(group, x, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    with pytest.raises(cc.MismatchError, match=r"(?s)int64\[4\].*int64\[5\]"):
        work.wait()
    assert (x == world.rank).all()
    world.barrier()


@on_processes(2)
def test_threads_may_send_and_recv_side_by_side(world):
    group, peer = connected(world), 1 - world.rank
    got = np.zeros((20, 50_000), int)
    receiver = threading.Thread(target=lambda: [group.recv(row, peer) for row in got])
    receiver.start()
    for k in range(20):
        group.send(np.full(50_000, k + 100 * world.rank), peer)
    receiver.join()
    assert (np.arange(20) + 100 * peer == got.T).all()


@on_processes(2)
def test_closing_finishes_messages_and_ends_the_thread(world):
    group, threads = connected(world), set(threading.enumerate())
    x = np.full(1 << 18, 1 - world.rank)
    transfer(group, x, async_op=True)
    (thread,) = set(threading.enumerate()) - threads
    group.close()
    assert x.all()
    thread.join()
    links = weakref.ref(group._communicator.backends[0]._links)
    del group
    while links():  # until the peer has left too
        time.sleep(0.05)
        gc.collect()
