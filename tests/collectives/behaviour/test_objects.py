"""Python numbers and objects."""

import enum
import math

import ml_dtypes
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
            1,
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


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("truth", "count"), [(True, int), (np.True_, np.int64)])
def test_bools_count_unless_they_are_an_array(world, truth, count):
    assert typed(
        world.all_reduce(truth),
        world.scan(truth, exclusive=True),
        world.all_reduce(truth, op="and"),
        world.all_reduce(truth, op="max"),
    ) == typed(count(world.size), count(world.rank), truth, truth)
    assert world.all_reduce(truth & (world.rank == 0), op="avg") == 1 / world.size
    assert world.all_reduce(world.xp.asarray(np.array([truth]))).tolist() == [True]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("numbers", "op", "total"),
    [
        ([np.float32(0.5)] * 3, "sum", np.float32(1.5)),
        ([0, np.float64(1), np.float32(2)], "sum", np.float64(3)),
        ([np.int8(1), 0.5, True], "sum", np.float64(2.5)),
        ([np.uint8(7), 2, np.uint8(3)], "min", np.uint8(2)),
        ([np.int8(100)] * 3, "sum", 300),
        ([np.int32(1), np.int32(2), np.int32(0)], "avg", np.float64(1)),
        ([np.float16(6e4), np.float16(6e4), np.float16(-6e4)], "sum", np.float16(6e4)),
        ([ml_dtypes.bfloat16(2)] * 3, "prod", ml_dtypes.bfloat16(8)),
        ([ml_dtypes.bfloat16(2), np.float16(1), 1j], "sum", np.complex128(3 + 1j)),
    ],
    ids=range(9),
)
def test_numpys_scalars_are_numbers(world, numbers, op, total):
    own = numbers[world.rank]
    world.all_reduce(world.xp.asarray(np.zeros((), np.float32)))  # whose plan is not a scalar's
    assert typed(world.all_reduce(own, op=op), world.broadcast(own)) == typed(total, numbers[0])


@pytest.mark.ranks(2)
def test_a_numpy_scalar_is_an_array_where_a_call_needs_one(world):
    if world.backend == "cuda":
        pytest.skip("needs a back end that takes NumPy's arrays")
    assert world.all_reduce(np.float32(2), async_op=True).wait() == 4
    assert world.broadcast(np.int8(world.rank), root=1, out=np.zeros((), np.int8)) == 1


@pytest.mark.ranks(1)
@pytest.mark.parametrize("obj", [None, {"a": 1}, "text", ["text"]], ids=range(4))
def test_an_object_is_pointed_to_the_calls_that_take_one(world, obj):
    with pytest.raises(ValueError, match="with broadcast_object"):
        world.broadcast(obj)
