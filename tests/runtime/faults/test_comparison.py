"""Comparing calls beside a library that does not. Here a call only leaves its term."""

import contextlib
import sys
from unittest import mock

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.bootstrap.threads import Cluster
from collectives_runtime.faults import clock, comparison
from collectives_runtime.faults.comparison import CallComparison, Terms, weight_of
from collectives_runtime.faults.health import Health
from tests.support.fault_tools import error_from, health_of, wait_until


class Rank:
    def __init__(self, health):
        self.health, self._calls, self.replays = health, [], []
        health.comparison = self.comparison = CallComparison(health)
        self.comparison.start(self._take)

    def call(self, description="all_reduce()", balance=0, *, on_library=True):
        recorder = self.health.recorder
        activity = recorder.activity(description.partition("(")[0], description)
        number = recorder.record(activity, sys._getframe(1))
        if on_library:
            self._calls.append((number, activity.fingerprint, balance))

    def _take(self):
        calls, replays = ([terms.pop(0) for _ in terms[:]] for terms in (self._calls, self.replays))
        numbers, fingerprints, balances = np.array(calls, np.int64).reshape(-1, 3).T
        weight = float(weight_of(self.health.position, len(self.health.members)))
        parts = numbers, fingerprints * weight + balances, np.array(replays) * weight
        return Terms(*(part.tobytes() for part in parts))


@pytest.fixture
def ranks(monkeypatch):
    """Of a tree with several levels, on a clock that `tick` moves."""
    monkeypatch.setattr(comparison, "FAN_OUT", 3)
    monkeypatch.setattr(clock, "now", mock.Mock(return_value=1.0))
    cluster, members = Cluster(14), tuple(range(14))
    return [Rank(Health(members, position, 60, cluster)) for position in members]


def tick(ranks, times=8):
    """As the watchdogs do."""
    for _ in range(times):
        clock.now.return_value += 0.1
        for rank in ranks:
            rank.comparison.advance()


def errors_of(ranks):
    return {type(rank.health.refusal) for rank in ranks}, str(ranks[0].health.refusal)


def test_calls_are_confirmed_as_far_as_all_ranks_have_come(ranks):
    for rank in ranks:
        rank.call()
    first = [rank.comparison.pending() for rank in ranks]
    for rank in ranks[:-1]:
        rank.call("broadcast()")
    tick(ranks, 20)
    assert all(confirmation.is_completed() for confirmation in first)
    assert [bool(rank.comparison.pending()) for rank in ranks] == [True] * 13 + [False]
    ranks[-1].call("broadcast()")
    tick(ranks)
    assert not any(rank.comparison.pending() or rank.health.refusal for rank in ranks)


@pytest.mark.parametrize("odd", [[0], [1], [13], range(7)])
def test_the_first_call_that_differs_fails_all_ranks_and_earlier_ones_stay_good(ranks, odd):
    for position, rank in enumerate(ranks):
        for number in range(1, 50):
            rank.call(f"all_reduce({number}, {number >= 30 and position in odd})")
    tick(ranks)
    kinds, text = errors_of(ranks)
    assert kinds == {cc.MismatchError} and "(30, True)" in text and "(30, False)" in text
    assert {rank.comparison.first_in_doubt() for rank in ranks} == {30}


def test_counts_must_balance(ranks):
    for balances in ({2: 5, 9: -5}, {2: 5, 9: -4}):
        assert errors_of(ranks)[0] == {type(None)}
        for position, rank in enumerate(ranks):
            rank.call("all_to_all()", balances.get(position, 0))
        tick(ranks)
    assert errors_of(ranks)[0] == {cc.MismatchError} and "other counts" in errors_of(ranks)[1]


@pytest.mark.parametrize("on_library", [[0], [5], range(1, 14)])
def test_a_rank_that_took_another_transport_is_found(ranks, on_library):
    for position, rank in enumerate(ranks):
        rank.call(f"all_reduce({position in on_library})", on_library=position in on_library)
    tick(ranks, 10)
    kinds, text = errors_of(ranks)
    assert kinds == {cc.MismatchError} and "(True)" in text and "(False)" in text


@pytest.mark.parametrize("still_meets", [True, False])
def test_a_meeting_that_is_missed_is_a_mismatch_only_while_it_lasts(ranks, still_meets):
    ranks[0].call("first()", on_library=False)
    with contextlib.ExitStack() as meeting:
        meeting.enter_context(ranks[0].comparison.meeting())
        tick(ranks)
        if not still_meets:  # the call is refused, and its number goes to the next
            meeting.close()
            ranks[0].health.recorder.retract()
        ranks[1].call("second()", on_library=False)
        tick(ranks)
    assert bool(ranks[0].health.refusal) == still_meets


def test_a_step_of_a_graph_that_was_missed_is_confirmed_only_by_a_later_one(ranks):
    for position, rank in enumerate(ranks):
        rank.replays += [11, np.nan if position == 4 else 12]
    tick(ranks)
    assert ranks[0].comparison.pending()
    for rank in ranks:
        rank.replays.append(13)
    tick(ranks)
    assert not any(rank.comparison.pending() for rank in ranks)
    for position, rank in enumerate(ranks):
        rank.replays.append(14 + (position == 8))
    tick(ranks)
    assert errors_of(ranks)[0] == {cc.MismatchError} and "same capture" in errors_of(ranks)[1]


def test_a_batch_takes_two_messages_for_a_rank_and_an_idle_group_none(ranks):
    cluster = ranks[0].health.channel
    with mock.patch.object(cluster, "tell_routine", wraps=cluster.tell_routine) as tell:
        for rank in ranks:
            for _ in range(100):
                rank.call()
        tick(ranks[::-1], 4)
        assert not any(rank.comparison.pending() for rank in ranks)
        tick(ranks, 20)
    assert sum(len(call.args[1]) for call in tell.call_args_list) == 2 * (len(ranks) - 1)


@contextlib.contextmanager
def compared(world):
    """Of real ranks, whose watchdogs compare."""
    if world.backend != "host":
        pytest.skip("needs the host back end")
    with world.split([range(world.size)]) as group:
        rank = Rank(health_of(group))
        group._communicator.order.lanes.native.append(rank.comparison)
        world.barrier()
        yield group, rank
    world.barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("ending", ["synchronize", "close", "barrier", "async barrier", "nothing"])
def test_no_rank_gets_past_a_mismatch(world, ending):
    with compared(world) as (group, rank):
        rank.call(f"all_reduce({group.rank == 2})")
        ends = {
            "async barrier": lambda: group.barrier(async_op=True).wait(),
            "nothing": lambda: (wait_until(lambda: rank.health.refusal), group.synchronize()),
        }
        error = error_from(ends.get(ending) or getattr(group, ending))
    assert isinstance(error, cc.MismatchError) and "rank 2: all_reduce(True)" in str(error)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_is_busy_or_has_left_holds_up_nobody(world, leaver):
    with compared(world) as (group, rank):
        rank.call()
        if group.rank == leaver:
            group.close()
        world.barrier()
        group.close()
        assert not rank.comparison.pending()
