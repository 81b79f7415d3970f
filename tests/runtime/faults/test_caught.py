"""Errors that the user catches, alike on simulated ranks and over every transport of `host`."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import collectives as cc
from tests.support import fault_cases
from tests.support.fault_cases import CASES, MISMATCHES, WAITS
from tests.support.jobs import run_job

SUM = [3.0] * 4
SOURCE_LINE = r" at \S+\.py:\d+: "
TRANSPORTS = ["shared-memory", "mpi", "gloo"]


@pytest.fixture(scope="module")
def real_outcomes(tmp_path_factory):
    """By transport, rank and case. The jobs mostly wait for deadlines, so they run together."""

    def run(transport, folder):
        launcher = "bare" if transport == "gloo" else "mpirun"
        script = Path(fault_cases.__file__)
        run_job(script, 3, folder, transport, launcher=launcher, timeout=300).check()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(3)]

    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(run, name, tmp_path_factory.mktemp(name)) for name in TRANSPORTS}


@pytest.fixture(params=["simulated", *TRANSPORTS])
def outcomes(request):
    """A function from the name of a case to what each rank returned."""
    if request.param == "simulated":
        return lambda name: cc.simulate(CASES[name], 3)
    by_rank = request.getfixturevalue("real_outcomes")[request.param].result()
    return lambda name: [cases[name] for cases in by_rank]


def story(error, ranks):
    return str(error).partition(f"\n  {ranks}: ")[2].partition("\n  rank")[0]


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_shows_each_call_and_its_line(outcomes, name):
    for error, _, _ in outcomes(f"mismatch in {name}"):
        assert isinstance(error, cc.MismatchError)
        for ranks, words in zip(("ranks 0, 2", "rank 1"), MISMATCHES[name][2], strict=True):
            call, line = re.split(SOURCE_LINE, story(error, ranks))
            assert words in call
            assert line.startswith("lambda g: g.")


def test_a_failed_group_refuses_calls_and_closes(outcomes):
    for first, second, closed in outcomes("mismatch in call"):
        assert (type(second), str(second)) == (type(first), str(first))
        assert "failed earlier" in second.__notes__[0]
        assert closed is None


def test_a_send_must_match_its_recv(outcomes):
    for error in outcomes("send_differs_from_recv"):
        assert isinstance(error, cc.MismatchError)
        assert story(error, "rank 0").startswith("send(float32[4], peer=2)")
        assert story(error, "rank 2").startswith("recv(int32[4], peer=0)")


@pytest.mark.parametrize("name", WAITS)
def test_a_late_rank_is_named_with_its_last_call(outcomes, name):
    for error in outcomes(f"late for {name}"):
        assert isinstance(error, cc.CollectiveTimeout)
        assert error.missing_ranks == (1,)
        assert str(error).startswith(
            f"{name} in group [0, 1, 2] did not finish within 0.5 s: rank 1 did not arrive\n"
        )
        assert re.search(r"last called.* all_gather\(.*" + SOURCE_LINE, story(error, "rank 1"))


def test_ranks_must_compile_the_same_program(outcomes):
    for error in outcomes("different_programs"):
        assert isinstance(error, cc.MismatchError)
        assert story(error, "rank 1").startswith("compile(program")


def test_a_late_rank_is_named_from_inside_a_program(outcomes):
    for error in outcomes("late_for_a_program"):
        assert error.missing_ranks == (1,)
        assert re.match(r"all_reduce\(float32\[4\].*" + SOURCE_LINE, story(error, "ranks 0, 2"))


def test_two_sends_wait_for_each_other(outcomes):
    for error in outcomes("both_send")[:2]:
        assert isinstance(error, cc.CollectiveTimeout)
        assert "send(float32[4], peer=1)" in story(error, "rank 0")
        assert "send(float32[4], peer=0)" in story(error, "rank 1")


def test_a_rank_that_waits_in_another_group_is_shown_there(outcomes):
    first, second, _ = outcomes("groups_in_different_orders")
    assert (first.missing_ranks, second.missing_ranks) == ((1,), (0,))
    assert re.search(r"in group \[1, 0\].* barrier\(\)", story(first, "rank 1"))
    assert re.search(r"in group \[0, 1\].* barrier\(\)", story(second, "rank 0"))


def test_a_failed_subgroup_names_world_ranks_and_spares_the_world(outcomes):
    errors, sums = zip(*outcomes("late_in_a_subgroup"), strict=True)
    assert [error and error.missing_ranks for error in errors] == [(2,), None, (2,)]
    assert sums == (SUM,) * 3


def test_leaving_a_with_block_fails_the_others_before_the_deadline(outcomes):
    errors, sums = zip(*outcomes("exception_in_a_with_block"), strict=True)
    assert isinstance(errors[1], LookupError)
    for error in errors[::2]:
        assert error.missing_ranks == (1,)
        assert story(error, "rank 1").startswith("has left the group")
    assert sums == (SUM,) * 3


def test_close_does_not_need_a_rank_that_has_left(outcomes):
    assert outcomes("one_rank_does_not_close") == [SUM] * 3


def test_close_waits_for_nobody_and_all_have_left_only_with_the_last(outcomes):
    assert outcomes("closing_before_the_others") == [False] * 3


def test_a_call_that_needs_a_rank_which_has_closed_names_it(outcomes):
    for errors in outcomes("calls_that_need_a_rank_which_closed")[::2]:
        assert [error.missing_ranks for error in errors] == [(1,)] * 3
        assert all(story(error, "rank 1").startswith("has left the group") for error in errors)


def test_a_refused_argument_leaves_the_ranks_in_step(outcomes):
    errors, sums = zip(*outcomes("refused_argument"), strict=True)
    assert isinstance(errors[1], cc.ArgumentError)
    assert sums == (SUM,) * 3


def test_closing_twice_is_harmless_and_later_calls_are_refused(outcomes):
    for errors in outcomes("closing_twice"):
        for error in errors:
            assert isinstance(error, cc.ArgumentError)
            assert "group [0, 1, 2] is closed" in str(error)
