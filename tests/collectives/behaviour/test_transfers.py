"""Non-blocking send and recv, and exchange."""

import time

import numpy as np
import pytest

import collectives as cc
from tests.support.trials import download, transfer_algorithms, upload

pytestmark = pytest.mark.ranks(2, 3, 4, 8)

LENGTHS = [0, 16, 1_200_001]


def held_by(rank, length):
    return np.arange(length, dtype=np.float32) + 10**rank


def blank(world, length):
    return upload(world, np.zeros(length, np.float32))


def neighbours(world):
    return (world.rank - 1) % world.size, (world.rank + 1) % world.size


@pytest.mark.parametrize("first", ["recv", "send", "exchange"])
def test_a_ring_finishes_whatever_it_posts_first(world, first):
    left, right = neighbours(world)
    for algorithm in transfer_algorithms(world):
        for length in LENGTHS:
            x, out = upload(world, held_by(world.rank, length)), blank(world, length)
            if first == "recv":
                work = world.recv(out, left, algorithm=algorithm, async_op=True)
                assert world.send(x, right, algorithm=algorithm) is None
                assert work.wait() is out
            elif first == "send":
                work = world.send(x, right, algorithm=algorithm, async_op=True)
                assert world.recv(out, left, algorithm=algorithm) is out
                assert work.wait() is None
            else:
                (got,) = world.exchange([(x, right)], [(out, left)], algorithm=algorithm)
                assert got is out
            assert np.array_equal(download(out), held_by(left, length))


@pytest.mark.parametrize("async_op", [False, True])
def test_everyone_exchanges_with_everyone_and_with_itself(world, async_op):
    me, peers = world.rank, [*range(world.size)] * 2
    for algorithm in transfer_algorithms(world):
        sends = [(upload(world, np.int32([me, index])), p) for index, p in enumerate(peers)]
        recvs = [(upload(world, np.int32([-1, -1])), p) for p in peers]
        got = world.exchange(sends, recvs, algorithm=algorithm, async_op=async_op and me != 1)
        outs = got.wait() if isinstance(got, cc.Work) else got
        wanted = [[p, me + index // world.size * world.size] for index, p in enumerate(peers)]
        assert [download(out).tolist() for out in outs] == wanted


@pytest.mark.ranks(1, 2)
def test_an_exchange_with_no_peer(world):
    x, out = upload(world, held_by(0, 3)), blank(world, 3)
    assert world.exchange() == world.exchange(async_op=True).wait() == []
    world.exchange([(x, world.rank)], [(out, world.rank)], async_op=True).wait()
    assert download(out).tolist() == [1, 2, 3]


@pytest.mark.ranks(2)
def test_messages_match_in_order_however_they_are_posted(world):
    for algorithm in transfer_algorithms(world):
        arrays = [upload(world, np.float32([n + 1]) * (world.rank == 0)) for n in range(40)]
        post = world.recv if world.rank else world.send
        works = [
            post(x, 1 - world.rank, algorithm=algorithm, async_op=bool(n % (3 + world.rank)))
            for n, x in enumerate(arrays)
        ]
        for work in reversed(works):
            if isinstance(work, cc.Work):
                work.wait()
        assert [download(x).item() for x in arrays] == list(range(1, 41))


@pytest.mark.ranks(3)
def test_a_pending_transfer_holds_up_no_other_direction_peer_or_collective(world):
    for algorithm in transfer_algorithms(world):
        options = {"algorithm": algorithm}
        late, other = (upload(world, held_by(world.rank, 300_000)) for _ in range(2))
        out = blank(world, 300_000)
        if world.rank == 0:
            works = [world.recv(out, 1, async_op=True, **options)]
            works.append(world.send(late, 2, async_op=True, **options))
            world.send(other, 1, **options)
            world.recv(other, 2, **options)
            assert not works[0].is_completed()
        else:
            (world.recv if world.rank == 1 else world.send)(other, 0, **options)
        total = download(world.all_reduce(other))
        world.barrier()
        if world.rank:
            (world.send if world.rank == 1 else world.recv)(
                late if world.rank == 1 else out, 0, **options
            )
        world.synchronize()
        assert (total[0], download(out)[0]) == (201, [10, 0, 1][world.rank])


@pytest.mark.ranks(3)
def test_an_exchange_serves_one_peer_while_another_waits_for_that_one(world):
    for algorithm in transfer_algorithms(world):
        x, out = upload(world, held_by(0, 500_000)), blank(world, 500_000)
        if world.rank == 0:
            world.exchange([(x, 1)], [(out, 2)], algorithm=algorithm)
        else:
            download(world.recv(out, world.rank - 1, algorithm=algorithm))
            world.send(out, (world.rank + 1) % 3, algorithm=algorithm)
        assert np.array_equal(download(out), held_by(0, 500_000))


@pytest.mark.ranks(2)
def test_an_exchange_reads_before_it_writes_on_any_layout(world):
    peer, values = 1 - world.rank, np.arange(12, dtype=np.int32).reshape(3, 4)
    for algorithm in transfer_algorithms(world):
        grid = upload(world, values + 100 * world.rank)
        corner = cc.dynamic_slice(grid, (upload(world, np.int32(7)), 1), (1, 2))
        messages = [(grid[:, 0], peer), (grid[:, 3], peer), (corner, peer)]
        swapped = [messages[1], messages[0], messages[2]]
        world.exchange(messages, swapped, algorithm=algorithm)
        wanted = values + 100 * world.rank
        wanted[:, [3, 0]], wanted[2, 1:3] = (
            values[:, [0, 3]] + 100 * peer,
            values[2, 1:3] + 100 * peer,
        )
        assert download(grid).tolist() == wanted.tolist()


@pytest.mark.ranks(2)
def test_a_sender_may_reuse_its_array_and_polling_delivers(world):
    for algorithm in transfer_algorithms(world):
        x, got = blank(world, 70_000), []
        for step in range(12):
            if world.rank == 0:
                world.exchange([(upload(world, held_by(0, 70_000) + step), 0)], [(x, 0)])
                world.send(x, 1, algorithm=algorithm)
            else:
                work = world.recv(x, 0, algorithm=algorithm, async_op=True)
                while not work.is_completed():
                    time.sleep(0.001)
                got.append(download(x)[0])
        assert got == list(range(1, 13)) * world.rank


@pytest.mark.ranks(2)
def test_the_later_of_two_messages_stays_in_an_array(world):
    for algorithm in transfer_algorithms(world):
        out = blank(world, 1)
        if world.rank:
            first = world.recv(out, 0, algorithm=algorithm, async_op=True)
            world.recv(out, 0, algorithm=algorithm)
            assert download(first.wait()) == 10
        else:
            for rank in range(2):
                world.send(upload(world, held_by(rank, 1)), 1, algorithm=algorithm)
