import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.catalog import kernels_for
from collectives_runtime.algorithms.launch_dimensions import Traffic
from collectives_runtime.algorithms.profiles import Choice, Profile
from collectives_runtime.ops.specs import COLLECTIVES, check_call

MiB = 1 << 20


def choose(count, size, dtype="float32", **options):
    chosen = cc.launch_dimensions(count, dtype, [range(size)], **options)
    return chosen.algorithm, chosen.blocks, chosen.threads


def shared(ranks):
    return cc.Topology(ranks_per_gpu=ranks, link="shared")


@pytest.mark.parametrize(
    ("count", "size", "wanted"),
    [
        (600, 4, ("one-shot", 1, 256)),
        (65_536, 8, ("one-shot", 32, 512)),
        (65_568, 8, ("two-shot", 5, 512)),
        (131_072, 2, ("one-shot", 32, 512)),
        (MiB + 1, 8, ("nccl", None, None)),
    ],
)
def test_xla_s_rule(count, size, wanted):
    assert choose(count, size, algorithm="xla") == wanted


@pytest.mark.parametrize("size", [2, 3, 8])
def test_nvlink_keeps_to_xla_s_size_limits(size):
    small, large = 2 * MiB // size, 32 * MiB // size
    chosen = [choose(count, size, "int8")[0] for count in (small, small + 1, large, large + 1)]
    assert chosen == ["one-shot", "two-shot", "two-shot", "nccl"]


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("size", "topology"),
    [(2, cc.Topology(link="pcie")), (2, cc.Topology(hosts=(0, 1))), (9, None), (2, shared(133))],
    ids=["pcie", "two hosts", "nine ranks", "no room"],
)
def test_auto_leaves_other_hardware_to_nccl(collective, size, topology):
    assert choose(72, size, topology=topology, collective=collective) == ("nccl", None, None)


def test_each_group_is_judged_by_its_own_size_and_hosts():
    groups, topology = [[0, 1], [2, 3, 4], [5]], cc.Topology(hosts=(0, 0, 0, 1, 1, 1))
    chosen = [cc.launch_dimensions(8, "int8", groups, topology=topology, rank=r) for r in (1, 2, 5)]
    assert [c.algorithm for c in chosen] == ["one-shot", "nccl", "local"]


@pytest.mark.parametrize(
    ("kib", "wanted"),
    [
        (1280, ("two-shot-push", 33, 640)),
        (2304, ("two-shot-push", 33, 640)),  # two sweeps, of blocks too large to pair up
        (3072, ("two-shot", 33, 768)),
        (8704, ("two-shot", 33, 1024)),
    ],
)
def test_a_few_sweeps_each_fill_the_grid(kib, wanted):
    assert choose(kib << 10, 4, "int8", topology=shared(4)) == wanted


def test_the_grid_grows_with_the_array_unless_it_is_fixed():
    sizes = (1, 10_000, 16 * MiB)
    computed = [choose(count, 2, topology=shared(2)) for count in sizes]
    threads = [blocks * threads for _, blocks, threads in computed]
    assert threads[0] < threads[1] < threads[2] == 66 * 1024
    fixed = [choose(count, 2, topology=shared(2), algorithm="fixed-8x512") for count in sizes]
    assert fixed == [(algorithm, 8, 512) for algorithm, _, _ in computed]


def test_random_plans_are_resident_and_equal_on_all_ranks():
    rng, kernels = np.random.default_rng(0), 0
    for _ in range(300):
        group = rng.permutation(12)[: rng.integers(2, 9)].tolist()
        link = rng.choice(["nvlink", "pcie", "shared"])
        crowd = int(rng.integers(len(group), 17) if link == "shared" else rng.choice([1, 1, 2]))
        topology = cc.Topology(
            multiprocessors=rng.integers(16, 200), ranks_per_gpu=crowd, link=link
        )
        collective = rng.choice(list(COLLECTIVES))
        count, dtype = int(2 ** rng.uniform(0, 34)) - 1, rng.choice(["int8", "bfloat16", "float64"])
        options = {"topology": topology, "collective": collective}
        serving = kernels_for(COLLECTIVES[collective])
        options["algorithm"] = rng.choice(["auto", "xla", *(kernel.name for kernel in serving)])

        (plan,) = {cc.launch_dimensions(count, dtype, [group], rank=r, **options) for r in group}
        if plan.algorithm != "nccl":
            kernels += 1
            assert plan.kernel in serving
            assert plan.threads in range(32, 1025, 32)
            assert 0 < plan.blocks * crowd <= topology.multiprocessors
            assert plan.blocks <= 32 or crowd > 1
    assert kernels > 150


def test_a_profile_decides_only_for_auto_and_only_where_it_measured():
    profile = Profile(
        (Choice("all_reduce", 64, "nccl"), Choice("all_reduce", 400, "two-shot@2x64"))
    )
    assert choose(16, 2, profile=profile) == ("nccl", None, None)
    assert choose(17, 2, profile=profile) == ("two-shot", 2, 64)
    assert choose(101, 2, profile=profile) == choose(101, 2)
    assert choose(16, 2, profile=profile, algorithm="one-shot") == choose(16, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"count": -1}, "num_elements"),
        ({"dtype": "int32", "op": "avg"}, "not defined on int32"),
        ({"collective": "allreduce"}, "did you mean 'all_reduce'"),
        ({"rank": 2}, "rank 2 is in none"),
        ({"topology": "nvlink"}, "cc.Topology"),
        ({"topology": cc.Topology(hosts=(0,))}, "one host number for each rank"),
        ({"algorithm": "mpi"}, "host back end"),
        ({"algorithm": "one-shot", "size": 9}, "9 ranks"),
        ({"algorithm": "one-shot@34x32", "topology": shared(4)}, "deadlock: only 33"),
        ({"algorithm": "fixed-8x512", "topology": cc.Topology(multiprocessors=3)}, "only 3"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(cc.ArgumentError, match=cause):
        choose(**{"count": 8, "size": 2, **options})


@pytest.mark.parametrize("rows", [1, 100, 4096, 8192])
def test_a_slice_is_planned_for_what_the_runtime_moves(rows):
    call = check_call("all_gather_slice", (4096, 256), "float32", 4, offsets=[0] * 4, size=rows)
    moved = Traffic.of(call, call.spec.routing(call, 0)).num_elements
    planned = choose(4096 * 256, 4, collective="all_gather_slice", slice_elements=rows * 256)
    assert planned == choose(moved, 4, collective="all_gather_slice")


@pytest.mark.parametrize("algorithm", ["auto", "one-shot", "xla", "one-shot@2x64"])
def test_no_kernel_pushes_without_peer_atomics(algorithm):
    topology = cc.Topology(peer_atomics=False)
    assert choose(8, 2, algorithm=algorithm, topology=topology)[0] == "two-shot"
