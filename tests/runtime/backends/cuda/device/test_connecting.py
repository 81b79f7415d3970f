"""Rank 0 is about to launch a collective, while a direction is connecting."""

import itertools
import time

import numpy as np
import pytest

from collectives_runtime.backends.cuda.device.connecting import Connecting, await_connections
from tests.support.trials import upload

pytestmark = pytest.mark.ranks(3)


def health_of(group):
    return group._communicator.bootstrap.health


def test_it_waits_until_the_peer_has_come_to_the_collective(world):
    health = health_of(world)
    x = world.all_reduce(upload(world, np.ones(1)))
    time.sleep(0.3 * (world.rank == 1))
    issued_at = time.time()
    work = world.all_reduce(x, async_op=True)
    connecting = [Connecting(health, 1, lambda: False)] * (world.rank == 0)
    await_connections(connecting, health)
    times = world.all_gather_object((issued_at, time.time()))
    work.wait()
    assert times[0][1] >= times[1][0] and not connecting


def test_it_waits_no_longer_than_the_connection_takes(world):
    health, polls = health_of(world), itertools.count()
    x = world.all_reduce(upload(world, np.ones(1)))
    if world.rank == 0:
        work = world.all_reduce(x, async_op=True)
        connecting = [Connecting(health, 1, lambda: next(polls) >= 5)]
        await_connections(connecting, health)
        health.tell(1, "go", None)
        work.wait()
        assert not connecting and next(polls) == 6
    else:
        if world.rank == 1:
            health.hear(0, "go")
        world.all_reduce(x)


def test_a_connection_to_a_rank_outside_the_group_holds_nothing_back(world):
    with world.split([[0, 2], [1]]) as group:
        connecting = [Connecting(health_of(world), 1, lambda: False)] * (world.rank == 0)
        await_connections(connecting, health_of(group))
        assert len(connecting) == (world.rank == 0)
