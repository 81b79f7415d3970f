"""Launch dimensions of an all-reduce that has an epilogue."""

from dataclasses import astuple
from itertools import product

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.catalog import KERNEL_ALGORITHMS, NCCL_ALGORITHMS
from collectives_runtime.algorithms.choice import (
    KERNELS,
    Transport,
    choose_algorithm,
    parts_on_gpus,
)
from collectives_runtime.algorithms.launch_dimensions import Traffic, resident_blocks
from collectives_runtime.algorithms.profiles import Choice, Profile
from collectives_runtime.ops.calls import ArrayInfo
from collectives_runtime.ops.fused import check_rms_norm


def call_on(rows, width, size, dtype="bfloat16", algorithm="auto"):
    x, weight = (ArrayInfo(shape, np.dtype(dtype)) for shape in ((rows, width), (width,)))
    return check_rms_norm(x, x, weight, 1e-6, size, algorithm)


def traffic_of(call):
    return Traffic.of(call, call.spec.routing(call, 0))


def dimensions_of(call, group, topology):
    (dimensions,) = parts_on_gpus(call, group, topology)
    return dimensions


def shared(size):
    return cc.Topology(ranks_per_gpu=size, link="shared")


@pytest.mark.parametrize(
    ("rows", "width", "topology", "wanted"),
    [
        (1, 4096, shared(4), ("one-shot", 2, 512)),  # a block for the row, and one for the headers
        (1, 8192, shared(4), ("one-shot", 9, 128)),
        (32, 8192, shared(4), ("one-shot", 33, 1024)),
        (256, 4096, shared(4), ("two-shot-push", 33, 1024)),
        (1024, 4096, shared(4), ("two-shot-push", 33, 1024)),  # in two launches
        (1025, 4096, shared(4), ("two-shot", 33, 1024)),
        (40, 576, cc.Topology(), ("one-shot", 21, 192)),  # two rows of three warps in each
        (256, 4096, cc.Topology(), ("two-shot", 32, 512)),
        (1, 4096, cc.Topology(peer_atomics=False), ("two-shot", 2, 512)),
        (1, 4096, cc.Topology(hosts=(0, 0, 1, 1)), ("nccl", None, None)),
    ],
)
def test_dimensions_follow_rows_width_and_topology(rows, width, topology, wanted):
    assert astuple(dimensions_of(call_on(rows, width, 4), (0, 1, 2, 3), topology)) == wanted


@pytest.mark.parametrize("size", [2, 3, 8])
def test_every_grid_of_a_row_up_to_128_kib_fuses_within_the_budget(size):
    widths = 1, 7, 100, 576, 4095, 5120, 8200, 20_000, 32_768
    for rows, width, topology in product((1, 3, 29), widths, (shared(size), cc.Topology())):
        call = call_on(rows, width, size, "float32")
        dimensions = dimensions_of(call, tuple(range(size)), topology)
        assert traffic_of(call).fuses_on(dimensions), (rows, width, dimensions)
        assert dimensions.blocks <= min(resident_blocks(topology), 66)
        assert dimensions.threads <= 1024 and dimensions.threads % 32 == 0


@pytest.mark.parametrize(("width", "algorithm"), [(65_537, "auto"), (4096, "one-shot@1x256")])
def test_a_row_that_no_team_covers_takes_two_kernels(width, algorithm):
    call = call_on(2, width, 2, algorithm=algorithm)
    assert not traffic_of(call).fuses_on(dimensions_of(call, (0, 1), shared(2)))


def test_a_profile_gives_it_the_all_reduce_s_kernel_on_a_grid_for_rows():
    profile = Profile((Choice("all_reduce", 1 << 20, "two-shot-push@1x32"),))
    transports = [Transport(KERNELS, KERNEL_ALGORITHMS), Transport("nccl", NCCL_ALGORITHMS)]
    traffic, pcie = traffic_of(call_on(4, 4096, 2)), cc.Topology(link="pcie")
    _, dimensions = choose_algorithm(traffic, "auto", transports, pcie, profile)
    assert astuple(dimensions) == ("two-shot-push", 3, 512)
