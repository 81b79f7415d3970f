"""Python numbers and objects."""

import enum
import math

import numpy as np
import pytest

from tests.support.gpu import on_one_host_and_apart

pytestmark = pytest.mark.ranks(1, 2, 3, 4, 8)


def typed(*values):
    return [(type(value), value) for value in values]


def test_numbers_and_objects(world):
    me, size, last = world.rank, world.size, world.size - 1
    for group in on_one_host_and_apart(world):
        assert typed(
            group.all_reduce(2.5),
            group.all_reduce(2**70 + me, op="max"),
            group.all_reduce(me, op="avg"),
            group.all_reduce(me == last),
            group.all_reduce(2j, op="prod"),
            group.reduce(me, root=last),
            group.broadcast(me + 0.5, root=last),
            group.scan(me + 1, op="prod"),
            group.scan(3, exclusive=True),
        ) == typed(
            2.5 * size,
            2**70 + last,
            last / 2,
            True,
            2j**size,
            sum(range(size)) if me == last else None,
            last + 0.5,
            math.factorial(me + 1),
            3 * me,
        )
        sent = [None, "text", {"bytes": bytes(range(256)) * 999}, "x" * 97, "x" * 98] * 2
        assert group.all_gather_object(sent[me]) == sent[:size]
        for obj in sent[:3]:
            assert group.broadcast_object(obj if me == last else print, root=last) == obj


@pytest.mark.ranks(3)
def test_numbers_keep_the_numeric_contract(world):
    assert world.all_reduce([1e16, 1.0, -1e16][world.rank]) == 0
    assert math.isnan(world.all_reduce([1.0, math.nan, 0.0][world.rank], op="min"))
    assert world.all_reduce([1, 2.5, True][world.rank]) == 4.5
    assert world.scan(5.0, op="min", exclusive=True) == [math.inf, 5, 5][world.rank]


@pytest.mark.ranks(2)
def test_every_rank_gets_a_copy(world):
    own = {"array": np.arange(3)}
    got = world.all_gather_object(own)[world.rank]
    got["array"] += 1
    assert own["array"].tolist() == [0, 1, 2]
    assert "all_gather_object(own)" in world.recent_calls(1)[0].source


class Colour(enum.IntEnum):
    RED, GREEN = 1, 2


@pytest.mark.ranks(2)
def test_a_subclass_of_a_number_may_meet_a_plain_one(world):
    own = Colour.GREEN if world.rank else 1.5
    assert world.all_reduce(own, op="max") is Colour.GREEN
    assert world.all_reduce(own) == 3.5
