"""When a group lets go of what a GPU's graphs and peers may still point to."""

import gc
import weakref
from unittest import mock

import pytest

import collectives as cc


def test_graphs_are_dropped_at_every_free_and_at_close():
    drop = mock.Mock()
    with cc.init(backend="simulated") as world:
        world._communicator.before_teardown.append(drop)
        for freed in (1, 2):
            world.free(world.empty(4, "float32"))
            assert drop.call_count == freed
    assert drop.call_count > 2


@pytest.mark.parametrize("on_gpu", [False, True])
def test_memory_that_peers_may_write_outlives_an_abandoned_group(on_gpu):
    with cc.init(backend="simulated") as world:
        communicator = world.split([[0]])._communicator
        mapped = weakref.ref(communicator.empty(4, "uint8").base)
        communicator.health.monitor = mock.Mock() if on_gpu else None
        communicator.abandon()
        del communicator
        gc.collect()
        assert (mapped() is not None) == on_gpu
