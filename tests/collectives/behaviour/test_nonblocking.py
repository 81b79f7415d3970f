"""async_op=True, and cc.Work."""

import gc
import time

import numpy as np
import pytest

import collectives as cc
from tests.support.reference import exact_values, result_of
from tests.support.trials import Trials, algorithms, download, every_call, upload

pytestmark = pytest.mark.ranks(3)


def ones(world, length=4):
    return upload(world, np.ones(length, np.float32))


@pytest.mark.ranks(1, 2, 3, 4, 8)
def test_every_call_may_be_waited_for_in_any_order_and_twice(world):
    rng, length, pending = np.random.default_rng(0), 24 * world.size, []
    for kind, options in every_call(world.size, length):
        for algorithm in algorithms(world, kind):
            inputs = [exact_values(rng, length, "float32") for _ in range(world.size)]
            x, wanted = (
                upload(world, inputs[world.rank]),
                result_of(kind, inputs, world.rank, **options),
            )
            work = getattr(world, kind)(x, algorithm=algorithm, async_op=True, **options)
            pending.append((work, wanted, f"{kind} by {algorithm}"))
    pending.append((world.barrier(async_op=True), None, "barrier"))
    with Trials(world) as check:
        for index in np.random.default_rng(world.rank).permutation(len(pending)):
            work, wanted, label = pending[index]
            got = work.wait()
            check.expect(isinstance(work, cc.Work) and work.wait() is got, f"{label}: twice")
            if wanted is None:
                check.expect(got is None, f"{label}: a result")
            else:
                check.compare(download(got), wanted, label)


def test_a_call_returns_before_its_peers_have_come(world):
    x, token = ones(world), ones(world, 1)
    world.all_reduce(x)
    if world.rank == 0:
        work = world.all_reduce(x, async_op=True)
        assert not work.is_completed()
        world.send(token, 1)
    else:
        if world.rank == 1:
            world.recv(token, 0)
        work = world.all_reduce(x, async_op=True)
    assert download(work.wait()).tolist() == [3] * 4


def test_a_call_makes_progress_while_its_rank_does_something_else(world):
    x, token = ones(world, 300_000), ones(world, 1)
    world.all_reduce(x)
    work = world.all_reduce(x, async_op=True)
    if world.rank == 0:
        world.recv(token, 1)
    elif world.rank == 1:
        download(work.wait())
        world.send(token, 0)
    while not work.is_completed():
        pass
    assert download(work.wait())[-1] == 3


def test_blocking_and_non_blocking_calls_match_and_keep_their_order(world):
    x = ones(world)
    first = world.all_reduce(x, out=x, async_op=world.rank != 1)
    world.all_reduce(x, out=x, async_op=True)
    assert download(world.all_gather(x[:1])).tolist() == [9] * 3
    assert (first if world.rank == 1 else first.wait()) is x


@pytest.mark.parametrize("ending", ["synchronize", "close"])
def test_a_dropped_handle_still_completes(world, ending):
    group, total, received = world.split([range(3)]), ones(world), ones(world)
    time.sleep(0.02 * world.rank)
    group.all_reduce(upload(world, np.float32([5] * 4)), out=total, async_op=True)
    group.recv(received, (world.rank + 1) % 3, async_op=True)
    group.send(upload(world, np.float32([world.rank] * 4)), (world.rank - 1) % 3, async_op=True)
    gc.collect()
    getattr(group, ending)()
    assert [download(total)[0], download(received)[0]] == [15, (world.rank + 1) % 3]
    group.close()


@pytest.mark.parametrize("asking", ["wait", "is_completed", "synchronize"])
def test_simulated_ranks_write_a_result_only_when_asked(world, asking):
    if world.backend != "simulated":
        pytest.skip("on other back ends an early read is a race")
    out = np.zeros(4, np.float32)
    work = world.all_reduce(ones(world), out=out, async_op=True)
    world.barrier()
    assert not out.any()
    getattr(world if asking == "synchronize" else work, asking)()
    assert out.tolist() == [3] * 4


def test_tensors_windows_and_strides(world):
    torch = pytest.importorskip("torch")
    buffer = torch.from_dlpack(upload(world, np.arange(8, dtype=np.float32)))
    window = cc.dynamic_slice(buffer, (6,), (2,))
    works = [world.all_reduce(buffer[:4:2], out=out, async_op=True) for out in (None, window)]
    new, given = (work.wait() for work in works)
    assert (type(new), new.tolist(), buffer[6:].tolist()) == (torch.Tensor, [0, 6], [0, 6])
    assert given is window


def test_a_call_on_a_pending_result_is_issued_at_once(world):
    x, token = ones(world), ones(world, 1)
    world.all_reduce(x)
    if world.rank == 1:
        world.recv(token, 0)
    works = [world.all_reduce(x, out=x, async_op=True) for _ in range(3)]
    if world.rank == 0:
        world.send(token, 1)
    assert [download(work.wait()).tolist() for work in works[::-1]] == [[27] * 4] * 3


@pytest.mark.ranks(2)
def test_two_groups_may_be_called_in_opposite_orders(world):
    with world.split([[0, 1]]) as first, world.split([[0, 1]]) as second:
        groups = [first, second]
        if world.backend == "cuda":  # where a first call blocks the host, as on NCCL
            for group in groups:
                group.all_reduce(ones(world))
            if group.recent_calls(1)[0].algorithm == "nccl":
                pytest.skip("this back end gives NCCL all of a shared GPU's share")
        works = [g.all_reduce(ones(world), async_op=True) for g in groups[:: 1 - 2 * world.rank]]
        assert [download(work.wait())[0] for work in works] == [2, 2]
