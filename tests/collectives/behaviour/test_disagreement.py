"""What ranks are told when their counts, lists or messages differ, on every back end."""

import time

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.trials import download, transfer_algorithms, upload

pytestmark = pytest.mark.ranks(3)


def failure_of(world, fault):
    """Of a group of its own. A rank that was not involved hears of it too."""
    with world.split([range(3)]) as group:

        def run():
            fault(group)
            wait_for_failure(group)
            group.synchronize()

        error = error_from(run)
    world.barrier()
    return error


def runs_on_nccl(world):
    world.all_reduce(ones(world, 1))
    return world.recent_calls(1)[0].algorithm == "nccl"


def ones(group, *shape):
    return upload(group, np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda g, odd: g.all_gather(ones(g, 1), counts=[1 + odd, 1, 1]),
            ["counts=[1, 1, 1]", "counts=[2, 1, 1]"],
        ),
        (
            lambda g, odd: g.all_to_all(
                ones(g, 3, 2), send_counts=[1] * 3, recv_counts=[1 + odd, 1, 1]
            ),
            ["rank 0 sends 1 row where rank 1 expects 2", "recv_counts=[2, 1, 1]"],
        ),
        (
            lambda g, odd: g.all_to_all(ones(g, 3), send_counts=[1] * 3, out=ones(g, 3 + odd)),
            ["rank 1 is sent [1, 1, 1] rows, but its out has 4"],
        ),
        (
            lambda g, odd: g.all_reduce([ones(g, 2), ones(g, 1 + odd), ones(g, 3 - odd)]),
            ["[float32[2], float32[1], float32[3]]", "[float32[2], float32[2], float32[2]]"],
        ),
        (
            lambda g, odd: g.all_reduce(1.0, op="max" if odd else "sum"),
            ["a number, op='sum'", "a number, op='max'"],
        ),
        (
            lambda g, odd: g.all_reduce_rms_norm(*[ones(g, 64)] * 3, eps=[1e-6, 1e-5][odd]),
            ["eps=1e-06", "eps=1e-05"],
        ),
    ],
    ids=["counts", "recv_counts", "rows of out", "lists", "numbers", "eps"],
)
def test_ranks_and_lines_are_named(world, call, words):
    if runs_on_nccl(world):  # whose ranks add up their counts, and so show only their own
        words = [word for word in words if " sends " not in word]
    error = failure_of(world, lambda group: call(group, int(group.rank == 1)))
    assert isinstance(error, cc.MismatchError)
    assert all(word in str(error) for word in [*words, "test_disagreement.py:"]), error


@pytest.mark.parametrize(
    ("column", "value", "kind", "words"),
    [
        (2, 3, cc.CollectiveError, "slice 0 of rank 1 is rows 3 to 4 of out"),
        (3, 2, cc.MismatchError, "rank 0 sends 1 row where rank 1 expects 2"),
        (0, 3, cc.CollectiveError, "slice 0 of rank 1 is rows 3 to 4 of x"),
        (2, -1, cc.CollectiveError, "slice 0 of rank 1 is rows -1 to 0 of out"),
        (2, 2, cc.CollectiveError, "is rows 2 to 3 of out, where it overlaps another slice"),
    ],
    ids=["past out", "recv_sizes", "past x", "before out", "overlap"],
)
def test_a_bad_slice_is_an_error_and_never_a_stray_write(world, column, value, kind, words):
    if (world.backend != "cuda" or runs_on_nccl(world)) and words.endswith(("x", "0 of out")):
        pytest.skip("the host refuses it at once on this back end")
    indices = np.array([[0, 1, 2], [1, 1, 1], [world.rank] * 3, [1, 1, 1]])
    if world.rank == 1:
        indices[column, 0] = value
    buffer = upload(world, np.zeros(9, np.float32))
    error = failure_of(
        world, lambda g: g.ragged_all_to_all(ones(g, 3), buffer[3:6], *upload(g, indices))
    )
    assert isinstance(error, kind) and words in str(error), error
    assert not download(buffer).reshape(3, 3)[::2].any()


def test_an_error_belongs_to_the_call_that_caused_it(world):
    kept = []

    def fault(group):
        sound = group.all_reduce(ones(group, 4), async_op=True)
        odd = group.all_reduce(ones(group, 5 + (group.rank == 1)), async_op=True)
        wait_for_failure(group)
        kept.append(download(sound.wait()).tolist())
        while not odd.is_completed():  # a lane hears of the failure a moment after the group
            time.sleep(0.001)
        odd.wait()

    error = failure_of(world, fault)
    assert isinstance(error, cc.MismatchError) and str(error).count("odd = group.all_reduce") == 2
    assert kept == [[3] * 4]


@pytest.mark.parametrize("async_op", [False, True])
def test_messages_that_differ_are_named_on_both_sides(world, async_op):
    for algorithm in transfer_algorithms(world):

        def fault(group, algorithm=algorithm):
            options = {"algorithm": algorithm, "async_op": async_op}
            if group.rank == 0:
                group.exchange([(ones(group, 4), 2)], **options)
            elif group.rank == 2:
                group.recv(ones(group, 2, 2), 0, **options)

        error = failure_of(world, fault)
        assert isinstance(error, cc.MismatchError)
        assert "rank 0: exchange(sends=[(float32[4], 2)]" in str(error), error
        assert "rank 2: recv(float32[2,2], peer=0" in str(error), error


def test_a_pending_recv_has_a_deadline(world):
    for algorithm in transfer_algorithms(world):

        def fault(group, algorithm=algorithm):
            if group.rank == 0:
                group.timeout = 0.3
                group.recv(ones(group, 4), 2, algorithm=algorithm, async_op=True)
                group.synchronize()

        error = failure_of(world, fault)
        assert error.missing_ranks == (2,) and "rank 0: recv(float32[4], peer=2" in str(error)
