"""What an all-gather or all-reduce becomes when only a slice of it is used."""

import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.interpreter import interpret
from tests.support.programs import assert_same, explained, kinds, run

GROUP = [[2, 0, 1]]
MOVING = ("all-gather", "all-reduce", "reduce-scatter", "collective-permute", "piecewise-transfer")


def at(whole, offsets, size):
    return ops.dynamic_slice(whole, [ops.constant(offsets)[ops.partition_id()]], [size])


def checked_report(fn, shape=(4,), ranks=3):
    """The report, once the compiled program has given the interpreter's results."""
    ramp = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    arguments = [[ramp + 100 * rank] for rank in range(ranks)]
    program = cc.trace(fn, ramp, ranks=ranks)
    results = cc.simulate(lambda world: run(world, program, arguments), ranks)
    for got, expected in zip(results, interpret(program, arguments), strict=True):
        assert_same(got, expected)
    report = explained(program)
    report["moving"] = [kind for kind in kinds(report) if kind in MOVING]
    return report


@pytest.mark.parametrize(
    ("offsets", "size", "moving", "elements_received"),
    [
        ([4, 8, 0], 4, [], [0, 0, 0]),
        ([4, 99, -7], 4, [], [0, 0, 0]),
        ([5, 10, 0], 2, [], [0, 0, 0]),
        ([0, 8, 4], 4, ["collective-permute"], [4, 0, 4]),
        ([1, 6, 8], 2, ["collective-permute"], [2, 2, 2]),
        ([4, 4, 4], 4, ["piecewise-transfer"], [0, 4, 4]),
        ([3, 7, -1], 6, ["piecewise-transfer"], [2, 2, 2]),
    ],
)
def test_gather_and_slice(offsets, size, moving, elements_received):
    report = checked_report(lambda x: at(ops.all_gather(x, groups=GROUP), offsets, size))
    assert report["moving"] == moving
    assert report["bytes_received"] == {
        "before": [32] * 3,
        "after": [4 * n for n in elements_received],
    }


def test_two_ranks_swap_shards_by_a_permute():
    report = checked_report(lambda x: at(ops.all_gather(x), [4, 0], 4), ranks=2)
    assert report["moving"] == ["collective-permute"]


@pytest.mark.parametrize(
    ("between", "offsets", "size", "elements_received"),
    [
        (lambda g: g.reshape(-1), [4, 8, 0], 4, [4, 4, 4]),
        (lambda g: ops.pad(g.reshape(-1), [(1, 1)], 7) * 2, [0, 4, 8], 6, [2, 2, 2]),
        (lambda g: ops.pad(g.reshape(-1), [(0, 24)]), [12, 0, 24], 12, [0, 8, 0]),
        (lambda g: (g.T + ops.arange(6)).T.reshape(-1), [0, 4, 8], 4, [0, 0, 0]),
    ],
    ids=["reshape", "halo of a pad", "one reader of a pad", "transpose and bias"],
)
def test_gather_and_slice_across_other_ops(between, offsets, size, elements_received):
    report = checked_report(lambda x: at(between(ops.all_gather(x)), offsets, size), (2, 2))
    assert "all-gather" not in report["moving"]
    assert report["bytes_received"]["after"] == [4 * n for n in elements_received]


@pytest.mark.parametrize(
    ("offsets", "groups"),
    [([0, 2, 4], ((0, 1, 2),)), ([4, 0, 2], ((1, 2, 0),)), ([1, 5, 3], ((0, 2, 1),))],
)
def test_reduce_and_slice(offsets, groups):
    report = checked_report(lambda x: at(ops.all_reduce(x), offsets, 2), (7,))
    assert report["moving"] == ["reduce-scatter"]
    assert report["thunks"][-1]["replica_groups"] == groups


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: ops.all_gather(x)[x[0]], "depends on %arg0"),
        (lambda x: ((g := ops.all_gather(x))[:2], g), "is a result"),
        (lambda x: (g := ops.all_gather(x))[:2] + g.sum(), "%reduce needs all"),
        (lambda x: (g := ops.all_gather(x))[:9] + g[3:], "as many bytes"),
        (lambda x: ops.all_gather(x).reshape(2, 6)[:, :2], "no dimension of whole shards"),
        (lambda x: at(ops.all_reduce(x), [0, 1, 2], 2), "overlap or leave gaps"),
    ],
)
def test_a_rewrite_that_declines_says_why(fn, reason):
    report = checked_report(fn)
    (rewrite,) = report["rewrites"]
    assert not rewrite["applied"]
    assert reason in rewrite["detail"]
    assert report["moving"] == [rewrite["opcode"]]


def test_a_reduction_read_as_a_grid_is_scattered():
    def tile(x):
        rank = ops.partition_id()
        return ops.dynamic_slice(ops.all_reduce(x), [rank % 2 * 2, 0, rank // 2 * 3], [2, 2, 3])

    assert checked_report(tile, (4, 2, 6), ranks=4)["moving"] == ["reduce-scatter"]


@pytest.mark.parametrize(
    ("trips", "moving"), [(3, ["collective-permute"] * 2), (17, ["all-gather"])]
)
def test_a_short_loop_is_unrolled_to_learn_its_offsets(trips, moving):
    def step(i, x):
        return x + ops.dynamic_slice(ops.all_gather(x), [(ops.partition_id() + i) % 3 * 4], [4])

    assert checked_report(lambda x: ops.fori_loop(0, trips, step, x))["moving"] == moving


def test_a_slice_of_two_gathers_narrows_both():
    report = checked_report(lambda x: at(ops.all_gather(x) * ops.all_gather(-x), [0, 4, 8], 4))
    assert report["moving"] == []


def test_one_reader_among_thousands_keeps_its_gather():
    def first_reads_all(x):
        padded = ops.pad(ops.all_gather(x), [(0, 4096)])
        return ops.dynamic_slice(padded, [ops.partition_id() * 4096], [4096])

    (rewrite,) = explained(cc.trace(first_reads_all, np.zeros(1), ranks=4096))["rewrites"]
    assert "would need 4096 permutes" in rewrite["detail"]


def test_thousands_of_partitions():
    def halo(x):
        return ops.dynamic_slice(ops.all_gather(x), [ops.partition_id() * 4 - 1], [6])

    report = explained(cc.trace(halo, np.zeros(4, np.float32), ranks=4096))
    assert report["bytes_received"]["after"] == [8] * 4096
