import numpy as np
import pytest

from collectives_runtime.algorithms.topology import (
    Gpu,
    Placement,
    Topology,
    rank_on_host,
    topology_of,
)
from collectives_runtime.errors import ArgumentError

A = Gpu("a", "H100", 132, frozenset("b"))
B = Gpu("b", "H100", 114, frozenset("a"))
C = Gpu("c", "H100", 132)
PLACEMENTS = [Placement("n1", gpu) for gpu in (A, A, B, C)] + [Placement("n0", Gpu("d", "A", 108))]


@pytest.mark.parametrize(
    ("members", "link", "ranks_per_gpu", "multiprocessors", "hosts"),
    [
        ([0, 1], "shared", 2, 132, 1),
        ([2, 0], "nvlink", 2, 114, 1),  # rank 1 crowds the GPU from outside the group
        ([0, 1, 2], "nvlink", 2, 114, 1),
        ([2, 3], "pcie", 1, 114, 1),
        ([0, 2, 3, 4], "pcie", 2, 108, 2),
    ],
)
def test_a_group_sees_its_worst_hardware(members, link, ranks_per_gpu, multiprocessors, hosts):
    topology = topology_of(PLACEMENTS, members)
    assert (topology.link, topology.ranks_per_gpu) == (link, ranks_per_gpu)
    assert (topology.multiprocessors, topology.host_count(members)) == (multiprocessors, hosts)


def test_hosts_without_gpus_are_numbered():
    assert topology_of([Placement(host) for host in "xyx"], [0, 2]).hosts == (0, 1, 0)


@pytest.mark.parametrize(
    ("announced", "expected"),
    [
        ([None] * 4, [0, 0, 1, 1]),
        ([4, 6, 5, 2], [4, 6, 5, 2]),  # a world of some of the job's ranks
        ([0, 0, 0, 0], [0, 0, 1, 1]),  # inherited from a batch script
        ([3, 3, None, 2], [0, 3, 1, 2]),
    ],
)
def test_ranks_of_a_host_get_different_numbers(announced, expected):
    assert [rank_on_host(rank, "xyxy", announced) for rank in range(4)] == expected


def test_equal_topologies_print_alike():
    given = Topology(multiprocessors=np.int64(132), link=np.str_("nvlink"), hosts=np.arange(2))
    assert repr(given) == repr(Topology(hosts=(0, 1)))


@pytest.mark.parametrize(
    "field", [{"multiprocessors": 0}, {"ranks_per_gpu": 1.5}, {"link": "NVL"}, {"hosts": 2}]
)
def test_bad_fields_are_named(field):
    with pytest.raises(ArgumentError, match=next(iter(field))):
        Topology(**field)


def test_every_pair_on_a_host_needs_peer_atomics():
    def has_atomics(*of_a):
        gpus = (
            Gpu("a", "", 1, atomic_peers=frozenset(of_a)),
            Gpu("b", "", 1, atomic_peers=frozenset("a")),
        )
        return topology_of([Placement("n", gpu) for gpu in gpus], [0, 1]).peer_atomics

    assert (has_atomics("b"), has_atomics()) == (True, False)
    assert topology_of(PLACEMENTS, [0, 1, 4]).peer_atomics
