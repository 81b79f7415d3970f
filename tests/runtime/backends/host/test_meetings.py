"""Ranks that disagree, come late or are interrupted, in a group that has shared memory."""

import _thread
import contextlib
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import wait_for_failure
from tests.support.processes import on_processes


def used_group(world, members=(0, 1)):
    """One that has its workspace."""
    group = world.split([members])
    group.barrier()
    return group


@on_processes(2)
def test_ranks_that_disagree_are_told_whatever_path_each_took(world):
    small, large = np.ones(8, np.float32), np.ones(100_000, np.float32)
    rivals = {
        "float32[100000]": lambda group: group.all_reduce(large),
        "float32[0]": lambda group: group.all_reduce(small[:0]),
        "int32[8]": lambda group: group.all_reduce(small.view(np.int32)),
        "op='max'": lambda group: group.all_reduce(small, op="max"),
        "algorithm='mpi'": lambda group: group.all_reduce(small, algorithm="mpi"),
        "broadcast": lambda group: group.broadcast(small),
        "barrier": lambda group: group.barrier(),
        "split": lambda group: group.split([[0], [1]]),
        "empty": lambda group: group.empty(8, "float32"),
    }
    for (shown, rival), is_used in itertools.product(rivals.items(), (False, True)):
        group, out = used_group(world) if is_used else world.split([[0, 1]]), np.zeros_like(small)
        with pytest.raises(cc.MismatchError) as caught:
            rival(group) if group.rank else group.all_reduce(small, out=out)
        assert shown in str(caught.value)
        assert "all_reduce(float32[8], op='sum')" in str(caught.value)
        assert not out.any()
        world.barrier()


@on_processes(3)
def test_the_deadline_names_the_absent_rank_and_a_late_call_fails_too(world):
    group = used_group(world, (2, 0, 1))
    group._communicator.health.timeout = 0.5
    x = np.ones(8)
    if world.rank != 2:
        with pytest.raises(cc.CollectiveTimeout, match="rank 2 did not arrive") as caught:
            group.all_reduce(x)
        assert caught.value.missing_ranks == (2,)
    world.barrier()
    with pytest.raises(cc.CollectiveTimeout):
        group.all_reduce(x)


@on_processes(2)
def test_ctrl_c_ends_a_wait_and_the_peer_gets_no_result(world):
    group, x = used_group(world), np.ones(8)
    if world.rank == 0:
        # The timer's thread runs only if the wait lets go of the GIL.
        threading.Timer(0.2, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            group.all_reduce(x)
    world.barrier()
    if world.rank == 1:
        with pytest.raises(cc.CollectiveTimeout, match="can never finish") as caught:
            group.all_reduce(x)
        assert caught.value.missing_ranks == (0,)


@on_processes(2)
def test_a_waiting_rank_leaves_its_core_to_others(world):
    world.barrier()
    if world.rank == 1:
        time.sleep(1)
    used = time.thread_time()
    world.barrier()
    assert time.thread_time() - used < 0.2


@on_processes(2)
def test_a_second_thread_is_refused_while_a_call_waits(world):
    group = used_group(world)
    if world.rank == 0:
        errors = []

        def wait_for_the_peer():
            with pytest.raises(cc.CollectiveError) as caught:
                group.barrier()
            errors.append(str(caught.value))

        threads = [threading.Thread(target=wait_for_the_peer) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(errors) == 2
        assert all("give each thread a group of its own" in error for error in errors)
    world.barrier()


@on_processes(2)
def test_no_peer_writes_to_an_array_after_its_call_has_raised(world):
    stalled = int(world.all_gather(np.array([os.getpid()]))[1])
    for how in ("mapped", "mpi", "recv"):
        group = world.split([[0, 1]])
        x = group.empty(1 << 16, "float32")
        x[:] = 1
        group.exchange([(x[:1], 1 - world.rank)], [(x[1:2], 1 - world.rank)])
        group.barrier()
        health = group._communicator.health
        health.timeout = 60 if world.rank else 0.5
        with contextlib.suppress(cc.CollectiveTimeout):
            if world.rank == 0:
                time.sleep(0.3)  # until the peer waits inside the call
                os.kill(stalled, signal.SIGSTOP)
            if how == "recv":
                group.send(x, 0) if world.rank else group.recv(x, 1)
            else:
                group.all_reduce(x, out=x, algorithm="mpi" if how == "mpi" else "auto")
        if world.rank == 0:
            assert health.failed_at, how
            x[:] = 7
            os.kill(stalled, signal.SIGCONT)
        world.barrier()
        world.all_reduce(np.ones(1), algorithm="mpi")  # lets MPI deliver what is on its way
        assert world.rank or (x == 7).all(), how
        with contextlib.suppress(cc.CollectiveTimeout):  # news to a peer whose own call finished
            wait_for_failure(group)
            group.close()
