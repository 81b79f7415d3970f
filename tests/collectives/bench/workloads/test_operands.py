from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.calls.sweep import grids
from collectives.bench.harness.arrays import NativeArrays
from collectives.bench.harness.devices import HostDevice
from collectives.bench.harness.timing import RoundSchedule, Subject
from collectives.bench.workloads.array_kinds import make_operands
from collectives.bench.workloads.operands import Layout, Operands
from collectives.bench.workloads.reference import expected_result, input_pattern
from collectives.bench.workloads.workload import Workload
from collectives_runtime.ops.numerics import reduce_in_order

CACHE = 1 << 20


def problem(collective="all_reduce", size=1024, ranks=4, dtype="float32", **options):
    return Workload(collective, np.dtype(dtype), size, options=options).problem(ranks)


def operands(layout, rank=0):
    group = SimpleNamespace(members=range(layout.problem.ranks), rank=rank)
    made = Operands(
        HostDevice(), layout, np.empty(layout.nbytes, np.uint8), group, NativeArrays(np)
    )
    made.fill(draw=0)
    return made


@pytest.mark.parametrize(
    ("collective", "nbytes", "count", "factor", "traffic"),
    [
        ("all_reduce", 1000, 250, 1.5, 8000),
        ("all_gather", 960, 60, 0.75, 960 + 4 * 960),
        ("reduce_scatter", 960, 60, 0.75, 4 * 960 + 960),
        ("all_to_all", 960, 60, 0.75, 8 * 960),
        ("broadcast", 1000, 250, 1, 5000),
        ("reduce", 1000, 250, 1, 5000),
        ("permute", 1000, 250, 1, 8000),
        ("gather", 960, 60, 0.75, 2 * 960),
        ("scatter", 960, 60, 0.75, 2 * 960),
        ("scan", 1000, 250, 1, 8000),
        ("sendrecv", 1000, 250, 1, 8000),
        ("send", 1000, 250, 1, 4000),
        ("round_trip", 1000, 250, 2, 8000),
        ("ragged_all_to_all", 512, 32, 0.75, 8 * 512),
    ],
)
def test_sizes_and_factors_are_those_of_nccl_tests(collective, nbytes, count, factor, traffic):
    made = problem(collective, size=1000)
    assert (made.nbytes, made.count, made.bus_factor) == (nbytes, count, factor)
    assert made.least_traffic(in_place=False) == traffic


@pytest.mark.parametrize(
    ("dtype", "op"),
    [("float32", "sum"), ("bfloat16", "avg"), ("int8", "prod"), ("bool", "and"), ("int64", "max")],
)
def test_the_check_notices_one_element_a_missing_rank_and_stale_data(dtype, op):
    made = problem(size=600_000, dtype=dtype, op=op)
    layout = Layout(made, RoundSchedule(), CACHE, in_place=False)
    ranks = [operands(layout, rank) for rank in range(4)]
    inputs = [each.slots[0].input for each in ranks]
    expected, right = expected_result(made, (0, 1, 2, 3), 0, draw=0), reduce_in_order(inputs, op)
    assert ranks[0].count_wrong(right, expected) == 0
    many = right.size // 20
    assert ranks[0].count_wrong(reduce_in_order(inputs[:3], op), expected) > many
    assert ranks[0].count_wrong(right, expected_result(made, (0, 1, 2, 3), 0, draw=1)) > many
    assert ranks[0].count_wrong(ranks[0].slots[0].output, expected) > many
    right[-1] = not right[-1] if dtype == "bool" else right[-1] + 5
    assert ranks[0].count_wrong(right, expected) == 1


def test_a_write_beside_a_window_is_wrong():
    made = operands(
        Layout(problem(size=1000), RoundSchedule(), CACHE, in_place=False, margins=True)
    )
    slot = made.slots[-1]
    slot.output[:] = 1
    assert made.count_wrong(slot.output, None) == 0
    slot.output_buffer[[slot.output_start - 1, slot.output_start + slot.output.size]] = 1
    assert made.count_wrong(slot.output, None) == 2


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("schedule", [RoundSchedule("graph"), RoundSchedule("eager", calls=300)])
def test_a_round_in_place_stays_finite(schedule, dtype, ranks):
    made = operands(Layout(problem(ranks=ranks, dtype=dtype), schedule, CACHE, in_place=True))
    for slot in made.slots:
        slot.input[:] = np.abs(input_pattern(made.layout.problem, 0, 0)).max()
    arrays = Subject([slot.input for slot in made.slots])
    for array in arrays.batch(0, schedule.with_warmup(schedule.most_timed)):
        array[:] = reduce_in_order([array] * ranks, "sum")
    assert all(np.isfinite(slot.input).all() for slot in made.slots)


@pytest.mark.parametrize(("size", "slots"), [(1024, 40), (CACHE // 4, 8), (4 * CACHE, 2)])
def test_rotation_covers_twice_the_cache_or_never_repeats_an_input(size, slots):
    made = operands(Layout(problem(size=size), RoundSchedule("graph", rotate=True), CACHE, False))
    assert len(made.slots) == slots
    assert not np.shares_memory(made.slots[0].input, made.slots[1].input)
    np.testing.assert_array_equal(made.slots[0].input, made.slots[-1].input)


@pytest.mark.parametrize("size", [4, 1024, 1 << 20, 1 << 30])
@pytest.mark.parametrize("most_blocks", [1, 33, 132])
def test_a_sweep_is_short_and_stays_resident(size, most_blocks):
    names = grids("two-shot", problem(size=size), most_blocks)
    assert 1 <= len(names) <= 20
    assert max(int(name.split("@")[1].split("x")[0]) for name in names) <= most_blocks


def test_rewriting_restores_one_slot_s_input_and_touches_nothing_else():
    made = operands(Layout(problem(), RoundSchedule(rotate=True, calls=2), CACHE, in_place=False))
    first, second = made.slots[:2]
    written = second.input.copy()
    first.input[:] = second.input[:] = second.output[:] = 0
    made.rewriter(draw=0)(1)
    np.testing.assert_array_equal(second.input, written)
    assert (first.input.any(), second.output.any()) == (False, False)


def test_columns_lie_in_one_grid_and_a_write_beside_them_is_wrong():
    shift, group = problem("sendrecv", ranks=1), SimpleNamespace(members=[0], rank=0)
    layout = Layout(shift, RoundSchedule(), CACHE, in_place=False)
    made = make_operands("column", HostDevice(), layout, None, group, NativeArrays(np))
    made.fill(draw=1)
    (slot,), expected = made.slots, expected_result(shift, (0,), 0, draw=1)
    assert slot.input.base is slot.output.base and not slot.input.flags.contiguous
    assert made.count_wrong(slot.output, expected) == 256
    slot.output[:] = slot.input
    assert made.count_wrong(slot.output, expected) == 0
    slot.output_buffer[3, 2] = 0
    assert made.count_wrong(slot.output, expected) == 1


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_changing_counts_never_repeat_and_agree_between_ranks(ranks):
    workload = Workload("all_to_all", np.dtype("float32"), 1024, counts="changing")
    by_rank = [workload.successive_problems(ranks, position) for position in range(ranks)]
    assert len({each.options["send_counts"] for each in by_rank[0]}) == len(by_rank[0]) > 200
    assert by_rank[1][-1] == workload.problem(ranks, 1)
    for turn in zip(*by_rank, strict=True):
        sent, due = (
            np.array([p.options[key] for p in turn]) for key in ("send_counts", "recv_counts")
        )
        np.testing.assert_array_equal(sent, due.T)
        assert {*sent.sum(axis=1), *due.sum(axis=1)} == {turn[0].input_count}
