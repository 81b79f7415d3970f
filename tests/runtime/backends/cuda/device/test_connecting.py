"""Rank 0 is about to launch a collective, while a direction from rank 1 is connecting."""

import itertools
import time

import numpy as np
import pytest

from collectives_runtime.backends.cuda.device.connecting import Connecting, await_connections
from collectives_runtime.ops.calls import Link
from tests.support.trials import upload

pytestmark = pytest.mark.ranks(3)


def used_group(world):
    group = world.split([range(3)])
    group.all_reduce(upload(world, np.ones(1)))
    return group


def health_of(group):
    return group._communicator.bootstrap.health


def posted(group, has_ended=lambda: False):
    link = Link(1 - group.rank, is_send=bool(group.rank))
    return [Connecting(health_of(group), link, "test", has_ended)]


def is_held_back(group, connecting):
    """Rank 1 comes to the collective when rank 0 is through, or else after a while."""
    health, x, told = health_of(group), upload(group, np.ones(1)), []
    for _ in range(50 * (group.rank == 1)):
        if told := health.channel.heard(health, group.members[0], "through"):
            break
        time.sleep(0.01)
    work = group.all_reduce(x, async_op=True)
    if group.rank == 0:
        await_connections(connecting, health)
        health.tell(1, "through", None)
    elif group.rank == 1 and not told:
        health.hear(0, "through")
    work.wait()
    return group.broadcast_object(not told, root=1)


def test_collectives_wait_for_a_peer_that_may_need_the_connection_first(world):
    with used_group(world) as group:
        connecting = posted(group) if group.rank == 0 else []
        assert is_held_back(group, connecting)
        assert not is_held_back(group, connecting)  # it has passed the message by
        if group.rank == 1:
            posted(group)
            health_of(group).tell(0, "has posted", None)
        elif group.rank == 0:
            health_of(group).hear(1, "has posted")
        assert is_held_back(group, connecting) and is_held_back(group, connecting)


def test_they_wait_no_longer_than_the_connection_takes(world):
    with used_group(world) as group:
        polls = itertools.count()
        connecting = posted(group, lambda: next(polls) >= 5) if group.rank == 0 else []
        assert not is_held_back(group, connecting) and not connecting


def test_a_connection_to_a_rank_outside_the_group_holds_nothing_back(world):
    with used_group(world) as group, group.split([[0, 2], [1]]) as without:
        connecting = posted(group) if group.rank == 0 else []
        health_of(without).await_peer = lambda *_, **__: pytest.fail("it waited")
        await_connections(connecting, health_of(without))
        assert len(connecting) == (group.rank == 0)
