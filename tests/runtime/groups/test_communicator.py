"""When a group lets go of what a GPU's graphs and peers may still point to."""

import gc
import weakref
from unittest import mock

import pytest

import collectives as cc
from tests.support.fault_tools import FakeGpu


def test_graphs_are_dropped_at_every_free_and_at_close():
    drop = mock.Mock()
    with cc.init(backend="simulated") as world:
        world._communicator.before_teardown.append(drop)
        for freed in (1, 2):
            world.free(world.empty(4, "float32"))
            assert drop.call_count == freed
    assert drop.call_count > 2


def test_close_tells_the_others_only_once_the_back_ends_have_let_go():
    world = cc.init(backend="simulated")
    communicator, seen = world._communicator, []
    health = communicator.health

    def note(step):
        return lambda: seen.append((step, health.monitor is None, health.has_left))

    FakeGpu(world).is_idle = lambda: note("calls")() or True
    communicator.before_teardown.append(note("graphs"))
    communicator.backends[0].close = note("back end")
    world.close()
    assert seen[:3] == [
        ("calls", False, False),
        ("graphs", False, False),
        ("back end", True, False),
    ]
    assert health.have_all_left()


def test_a_failed_child_does_not_keep_its_parent_from_closing():
    world = cc.init(backend="simulated")
    FakeGpu(world), FakeGpu(world.split([[0]])).give_up()
    with pytest.raises(cc.CollectiveTimeout):
        world.close()
    assert world._communicator.health.have_all_left()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_memory_that_peers_may_write_outlives_an_abandoned_group(on_gpu):
    with cc.init(backend="simulated") as world:
        communicator = world.split([[0]])._communicator
        mapped = weakref.ref(communicator.empty(4, "uint8").base)
        communicator.health.monitor = mock.Mock() if on_gpu else None
        communicator.abandon()
        assert communicator.health.have_all_left() != on_gpu
        del communicator
        gc.collect()
        assert (mapped() is not None) == on_gpu
