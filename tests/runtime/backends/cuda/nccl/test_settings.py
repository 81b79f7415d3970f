import os
from types import SimpleNamespace

import pytest

from collectives_runtime.algorithms.topology import Gpu, Placement, Topology
from collectives_runtime.backends.cuda.nccl import settings

NEW, OLD = settings.SHARES_GPUS_SINCE, settings.SHARES_GPUS_SINCE - 1
ON_ONE_GPU = {"SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    """The home folder, which also has the system's file. No variable is set."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(settings, "SYSTEM_FILE", tmp_path / "system")
    monkeypatch.setattr(settings.pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=tmp_path))
    return tmp_path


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
def test_ranks_with_a_gpu_each_set_no_variable(configure, places):
    assert configure(places) == {} and not settings.uses_loopback()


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


def test_no_variable_hides_a_line_of_nccls_files(configure, files):
    (files / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME==eth0\n")
    (files / "system").write_text("NCCL_MULTI_RANK_GPU_ENABLE=0\n")
    assert configure([("a", "0")] * 2).keys() == {"HOSTID", "IB_DISABLE"}


@pytest.mark.parametrize(
    ("given", "forbids"),
    [
        ({"NCCL_P2P_DISABLE": "1"}, True),
        ({"NCCL_P2P_DISABLE": "10"}, False),
        ({"NCCL_P2P_LEVEL": "loc"}, True),
        ({"NCCL_P2P_LEVEL": "NVL"}, False),
        ({"system": "NCCL_DEBUG=WARN\nNCCL_P2P_DISABLE=1 # ACS is on"}, True),
        ({"system": "#NCCL_P2P_DISABLE=1"}, False),
        ({"system": "NCCL_P2P_DISABLE=0\nNCCL_P2P_DISABLE=1"}, False),
        ({"system": "NCCL_P2P_DISABLE=1", ".nccl.conf": "NCCL_P2P_DISABLE=0"}, False),
        ({"system": "NCCL_P2P_DISABLE=1", "NCCL_P2P_DISABLE": "0"}, False),
        ({".nccl.conf": "NCCL_P2P_LEVEL=0"}, True),
        ({".nccl.conf": "NCCL_P2P_DISABLE=1", "NCCL_CONF_FILE": "missing"}, False),
        ({"named": "NCCL_P2P_DISABLE=1", "NCCL_CONF_FILE": "named"}, True),
    ],
)
def test_nccls_switches_for_peer_access_are_ours_too(monkeypatch, files, given, forbids):
    monkeypatch.chdir(files)
    for name, text in given.items():
        if name.startswith("NCCL_"):
            os.environ[name] = text
        else:
            (files / name).write_text(text)
    assert bool(settings.why_no_peer_access()) == forbids
