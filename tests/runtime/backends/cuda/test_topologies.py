"""What a group does to its peers' memory on other machines, through an injected topology."""

from dataclasses import replace

import numpy as np
import pytest

import collectives as cc
from tests.support.gpu import cupy_of, second_world
from tests.support.trials import Trials, every_call

pytestmark = pytest.mark.ranks(3)


def last_algorithm(group):
    return group.recent_calls(1)[0].algorithm


def exchanged_by(group, x):
    group.exchange([(x, (group.rank + 1) % 3)], [(x, (group.rank - 1) % 3)])
    return last_algorithm(group)


def test_on_pcie_no_peer_is_mapped_until_a_call_asks(world, monkeypatch):
    cupy, opened = cupy_of(world), []
    open_handle = cupy.cuda.runtime.ipcOpenMemHandle
    monkeypatch.setattr(
        cupy.cuda.runtime, "ipcOpenMemHandle", lambda h: opened.append(h) or open_handle(h)
    )
    with second_world(
        world, topology=replace(world.topology, link="pcie", peer_atomics=False)
    ) as pcie:
        x = pcie.empty(4, "float32")
        x.set(np.ones(4, np.float32))
        pcie.split([range(3)]).barrier()
        pcie.all_reduce(x, out=x)
        assert (last_algorithm(pcie), exchanged_by(pcie, x), opened) == ("nccl", "nccl", [])
        assert pcie.all_reduce(x, algorithm="one-shot").get().tolist() == [9] * 4
        assert (last_algorithm(pcie), len(opened)) == ("two-shot", 2)
        with pytest.raises(cc.ArgumentError, match="no native atomics"):
            pcie.all_gather(x, counts=[4] * 3, algorithm="ragged")
        pcie.free(x)


def test_without_peer_atomics_every_call_shakes_hands(world):
    cupy_of(world)
    topology = replace(world.topology, link="nvlink", peer_atomics=False)
    with second_world(world, topology=topology) as linked, Trials(linked) as check:
        for kind, options in every_call(3, 6):
            check(kind, (6,), through=["auto"], **options)
            check.expect(last_algorithm(linked) in ("two-shot", "pull"), kind)
        linked.barrier()


def test_one_rank_s_nccl_p2p_disable_holds_for_all(world, monkeypatch):
    x = cupy_of(world).asarray(np.ones(4, np.float32))
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(world.rank == 1)))
    with second_world(world) as group:
        assert group.all_reduce(x).get().tolist() == [3] * 4
        assert (last_algorithm(group), exchanged_by(group, x)) == ("nccl", "nccl")
        with pytest.raises(cc.ArgumentError, match="NCCL_P2P_DISABLE=1"):
            group.all_reduce(x, algorithm="one-shot")
