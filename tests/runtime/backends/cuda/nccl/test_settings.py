import os

import pytest

from collectives_runtime.algorithms.topology import Gpu, Placement, Topology
from collectives_runtime.backends.cuda.nccl import settings

NEW, OLD = settings.SHARES_GPUS_SINCE, settings.SHARES_GPUS_SINCE - 1
EVERYWHERE = {"RUNTIME_CONNECT": "0", "GRAPH_REGISTER": "0"}
ON_ONE_GPU = {**EVERYWHERE, "SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}


@pytest.fixture
def configure(monkeypatch):
    """Gives NCCL's variables afterwards. It takes and gives them without their prefix."""

    def configure(places, version=NEW, hosts=(), **given):
        monkeypatch.setattr(os, "environ", {f"NCCL_{name}": v for name, v in given.items()})
        placements = [Placement(host, uuid and Gpu(uuid, "", 132)) for host, uuid in places]
        settings.configure(placements, Topology(ranks_per_gpu=len(places), hosts=hosts), version)
        return {name.removeprefix("NCCL_"): value for name, value in os.environ.items()}

    return configure


@pytest.mark.parametrize(
    "places", [[("a", "0"), ("a", "1")], [("a", "0"), ("b", "0")], [("a", "0"), ("a", None)]]
)
def test_ranks_with_a_gpu_each_keep_nccls_transports(configure, places):
    assert configure(places) == EVERYWHERE and not settings.uses_loopback()


def test_ranks_that_share_a_gpu_divide_its_blocks(configure):
    sharing = {"MULTI_RANK_GPU_ENABLE": "1", "MAX_CTAS": "32", "NVLS_ENABLE": "0"}
    assert configure([("a", "0")] * 4) == ON_ONE_GPU | sharing and not settings.uses_loopback()


@pytest.mark.parametrize(
    ("options", "given"),
    [({"version": OLD}, {}), ({"hosts": (0, 1)}, {}), ({}, {"MULTI_RANK_GPU_ENABLE": "0"})],
)
def test_otherwise_each_passes_for_a_host(configure, options, given):
    found = configure([("a", "0")] * 2, **options, **given)
    assert str(os.getpid()) in found.pop("HOSTID") and settings.uses_loopback()
    assert found == ON_ONE_GPU | given


def test_what_the_user_has_set_stays(configure):
    given = dict.fromkeys([*ON_ONE_GPU, "MAX_CTAS", "NVLS_ENABLE"], "theirs")
    assert configure([("a", "0")] * 2, **given) == {**given, "MULTI_RANK_GPU_ENABLE": "1"}
