"""The life of shared memory."""

import gc
import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest

import collectives as cc
from collectives_runtime.backends.host.segments import NoSegment, Offer, map_segment
from tests.support.fault_tools import count_descriptors, wait_until
from tests.support.processes import on_processes


def our_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "collectives-" in line and "rw-s" in line]


def held():
    return len(our_mappings()), count_descriptors()


def wait_until_no_more_is_held(than):
    """A thread that is ending may be the last to let go of a mapping."""
    gc.collect()
    wait_until(lambda: np.less_equal(held(), than).all())


def map_alone(share):
    return map_segment(4096, (7,), 0, share)


def test_a_segment_is_private_and_has_no_name_to_leave_behind():
    seen = []

    def share(value):
        if isinstance(value, Offer):
            seen.append(os.stat(value.path))
        return [value]

    segment = map_alone(share)
    assert [(status.st_mode & 0o777, status.st_nlink) for status in seen] == [(0o600, 0)]
    assert np.asarray(segment[0]).tolist() == [0] * 4096


def test_another_file_at_a_peers_path_is_left_alone(tmp_path):
    with open(tmp_path / "bystander", "wb") as file:

        def share(value):
            elsewhere = f"/proc/self/fd/{file.fileno()}"
            return [value._replace(path=elsewhere) if isinstance(value, Offer) else value]

        with pytest.raises(NoSegment, match=r"rank 7 .* do not see each other's processes"):
            map_alone(share)
    assert (tmp_path / "bystander").read_bytes() == b""


@on_processes(2)
def test_running_out_is_an_error_on_every_rank_and_the_group_goes_on(world):
    world.barrier()
    before = held()
    for nbytes in (psutil.virtual_memory().total, 2**62):
        with pytest.raises(cc.CollectiveError, match=r"bytes are available.*ask for less"):
            world.empty(nbytes, np.uint8)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if world.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    with pytest.raises(cc.CollectiveError, match="rank 1 could not map 1000000 bytes"):
        world.empty(1_000_000, np.uint8)
    with world.split([[0, 1]]) as group:  # no room for a workspace either
        assert group.all_reduce(np.ones(1)) == 2
        assert group.recent_calls(1)[0].algorithm == "mpi"
        with pytest.raises(cc.ArgumentError, match="rank 1 could not map"):
            group.all_reduce(np.ones(1), algorithm="shared-memory")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert world.all_reduce(np.ones(1)) == 2
    wait_until_no_more_is_held(before)


@on_processes(3)
def test_a_group_maps_only_what_its_calls_need(world):
    world.barrier()
    before, x = len(our_mappings()), np.ones(1)
    group = world.split([[0, 1, 2]])
    assert len(our_mappings()) == before
    if world.rank < 2:  # without the third rank
        group.recv(x, 0) if world.rank else group.send(x, 1)
    pairs = 4 * (world.rank < 2)  # a doorbell and a ring on each side
    assert len(our_mappings()) == before + pairs
    group.all_reduce(x)
    assert len(our_mappings()) == before + pairs + 3
    group.close()


@on_processes(2)
def test_unused_groups_may_be_called_in_opposite_orders(world):
    groups = [world.split([[0, 1]]) for _ in range(2)]
    order = [1, 0] if world.rank else [0, 1]
    works = {k: groups[k].all_reduce(np.full(2, k + 1), async_op=True) for k in order}
    assert [works[k].wait().tolist() for k in range(2)] == [[2, 2], [4, 4]]


@on_processes(2)
def test_an_array_outlives_free_and_close(world):
    world.barrier()
    before = len(our_mappings())
    with world.split([[1, 0]]) as group:
        freed, kept = (group.empty(5000, np.int64) for _ in range(2))
        freed[...], kept[...] = 1, 2
        group.free(freed)
        group.all_reduce(kept, out=kept)
        group.all_reduce(freed, out=freed)
    view = kept[10:]
    del kept
    assert len(our_mappings()) == before + 2
    assert (freed == 2).all()
    assert (world.all_reduce(view) == 8).all()
    del freed, view
    assert len(our_mappings()) == before


@on_processes(2)
def test_many_groups_leave_memory_and_descriptors_flat(world):
    def memory_after(count):
        for _ in range(count):
            with world.split([[0, 1]]) as group:
                x = group.empty(10_000, np.float32)
                group.all_reduce(x, out=x)
                for _ in range(3):
                    peer = 1 - group.rank
                    group.exchange([(x[:1], peer)], [(x[1:2], peer)], async_op=True).wait()
        del x
        gc.collect()
        return psutil.Process().memory_info().rss

    memory, before = memory_after(50), held()
    later_memory = memory_after(150)
    wait_until_no_more_is_held(before)
    assert later_memory - memory < 2 << 20


def test_a_segment_beyond_a_container_s_limit_is_refused(monkeypatch):
    monkeypatch.setattr("collectives_runtime.backends.host.segments.available_bytes", lambda: 1)
    with pytest.raises(NoSegment, match="only 1 bytes are available"):
        map_alone(lambda value: [value])
