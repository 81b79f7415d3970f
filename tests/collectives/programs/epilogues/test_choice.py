"""What joins an all-reduce, what stays outside, and what `explain` says of it."""

import ml_dtypes
import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.explanation import render
from collectives.programs.interpreter import interpret
from collectives_runtime.ops.epilogues import Varies
from tests.support.programs import assert_same, explained, hlo, kinds, run
from tests.support.random_epilogues import epilogue_of

FUSED, PLAIN = "all-reduce-fusion", "all-reduce"


def traced(function, *shapes, dtype=np.float32):
    return cc.trace(function, *(np.zeros(shape, dtype) for shape in shapes), ranks=2)


def checked(program):
    """Its explanation, once it has run on small whole numbers, which no order of a sum changes."""
    rng = np.random.default_rng(0)
    arguments = [
        [np.asarray(rng.integers(-4, 5, t.shape)).astype(t.dtype) for t in program.parameter_types]
        for _ in range(2)
    ]
    results = cc.simulate(lambda world: run(world, program, arguments), 2)
    for got, expected in zip(results, interpret(program, arguments), strict=True):
        assert_same(got, expected)
    return explained(program)


def reasons(report):
    return [rewrite["detail"] for rewrite in report["rewrites"] if rewrite["opcode"] == FUSED]


def forms_of_inputs(program):
    epilogue = epilogue_of(program)
    return [epilogue.varies[index] for index in epilogue.inputs[1:]]


def repeat(step, times, x):
    for _ in range(times):
        x = step(x)
    return x


def test_explain_gives_the_all_reduce_s_fields_and_the_ops():
    report = checked(traced(lambda x, b: ops.floor(ops.all_reduce(x) + b), (4, 64), 64))
    (thunk,) = report["thunks"]
    assert (thunk["kind"], thunk["op"], thunk["ops"]) == (FUSED, "sum", ["add", "floor"])
    assert thunk["replica_groups"] == ((0, 1),)
    assert thunk["bytes_received"] == report["bytes_received"]["after"] == [1024, 1024]
    assert thunk["algorithm"]
    assert min(thunk["blocks"], thunk["threads"]) > 0
    assert "receives 1,024 bytes; add floor" in render(report)


def test_without_optimising_nothing_fuses():
    program = traced(lambda x: -ops.all_reduce(x), 8)
    assert kinds(explained(program, optimize=False)) == [PLAIN, "negate"]


def test_side_operands_are_read_in_their_smallest_form():
    def function(x, weight, by_row, scalar):
        total = ops.all_reduce(x)
        spread = ops.broadcast_to(weight, x.shape)
        return total * (spread + 1) + by_row - scalar * 2 + total * spread

    program = traced(function, (2, 3, 6), 6, (2, 3, 1), ())
    assert kinds(checked(program)) == [FUSED]
    assert forms_of_inputs(program) == [Varies.BY_COLUMN, Varies.BY_ROW, Varies.NOWHERE]


@pytest.mark.parametrize(("is_result", "expected"), [(False, [FUSED]), (True, ["fusion", FUSED])])
def test_it_computes_a_side_operand_that_nothing_else_needs(is_result, expected):
    def function(x, y):
        total, gate = ops.all_reduce(x), y * 3
        return (total * gate + abs(gate), gate)[: 1 + is_result]

    assert kinds(checked(traced(function, (3, 4), (3, 4)))) == expected


def test_an_operand_for_each_batch_is_written_once_for_each_row():
    program = traced(lambda x, scale: ops.all_reduce(x) * scale, (2, 3, 6), (2, 1, 1))
    assert [thunk["result"] for thunk in checked(program)["thunks"]] == ["f32[2,3,1]", "f32[2,3,6]"]
    assert forms_of_inputs(program) == [Varies.BY_ROW]


def test_a_mask_of_iotas_is_read_as_two_vectors():
    text = """
        x = f32[4,4] parameter(0)
        total = f32[4,4] all-reduce(x), replica_groups={}, to_apply=%sum
        i = s32[4,4] iota(), iota_dimension=0
        j = s32[4,4] iota(), iota_dimension=1
        mask = pred[4,4] compare(i, j), direction=GE
        y = f32[4,4] select(mask, total, x)
    """
    program = cc.Program.from_hlo(hlo(text, "replica_count=2"))
    assert kinds(checked(program))[-1] == FUSED
    assert forms_of_inputs(program) == [Varies.BY_ROW, Varies.BY_COLUMN, Varies.EVERYWHERE]


def test_local_work_is_hoisted_and_collectives_keep_their_order():
    def function(x, w):
        total = ops.all_reduce(x)
        gathered = ops.all_gather(x[:2])
        return (total + x @ w) * gathered

    report = checked(traced(function, (4, 4), (4, 4)))
    order = ["gemm-fusion", FUSED, "address-computation", "all-gather", "fusion"]
    assert kinds(report) == order
    assert reasons(report) == ["%multiply stays outside: it needs %all-gather.1, which runs later"]
    assert "fusing all-reduce %all-reduce.0 stops: %multiply stays outside" in render(report)


def test_a_row_s_number_is_stored_once_however_it_is_used_outside():
    def function(x, y):
        largest = ops.broadcast_to(ops.all_reduce(x).max(-1, keepdims=True), x.shape)
        return largest, -largest, ops.all_reduce(y) - largest

    report = checked(traced(function, (3, 5), (3, 5)))
    fused = [thunk["result"] for thunk in report["thunks"] if thunk["kind"] == FUSED]
    assert fused == ["f32[3], f32[3]", "f32[3,5]"]
    assert reasons(report) == []


def test_a_product_reads_the_narrow_result():
    def function(x, w):
        total = ops.all_reduce(x)
        return (total - total.max(-1, keepdims=True)).astype(np.float32) @ w.astype(np.float32)

    first, second = checked(traced(function, (4, 8), (8, 8), dtype=ml_dtypes.bfloat16))["thunks"]
    assert (first["kind"], first["result"], second["kind"]) == (FUSED, "bf16[4,8]", "gemm-fusion")


def test_rows_may_be_those_of_a_reshape():
    program = traced(lambda x: ops.all_reduce(x).reshape(3, 2, 4).sum(-1), (3, 8))
    assert kinds(checked(program)) == [FUSED]
    assert epilogue_of(program).width == 4


def test_calls_and_keepdims_as_jax_lowers_them_and_a_wide_initial_value():
    before = """
        %add16 { a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }
        %centre {
          t = bf16[2,3,16] parameter(0)
          start = bf16[] constant(513)
          s = bf16[2,3] reduce(t, start), dimensions={2}, to_apply=%add16
          kept = bf16[2,3,1] reshape(s)
          same = bf16[2,3,1] broadcast(kept), dimensions={0,1,2}
          squeezed = bf16[2,3] reshape(same)
          spread = bf16[2,3,16] broadcast(squeezed), dimensions={0,1}
          ROOT y = bf16[2,3,16] subtract(t, spread)
        }
    """
    text = """
        x = bf16[2,3,16] parameter(0)
        total = bf16[2,3,16] all-reduce(x), replica_groups={}, to_apply=%add16
        y = bf16[2,3,16] call(total), to_apply=%centre
    """
    (thunk,) = checked(cc.Program.from_hlo(hlo(text, "replica_count=2", before)))["thunks"]
    assert thunk["ops"] == ["convert", "reduce", "convert", "add", "convert", "subtract"]


#: What follows the total of x, which is f32[4,4]; whether some of it fuses; the reason.
STOPS = [
    (lambda t, x: t.astype(np.float16), False, "only a convert"),
    (lambda t, x: ops.maximum(t, 0) @ x, False, "prologue of %dot"),
    (lambda t, x: t @ x, False, "an epilogue has no dot"),
    (lambda t, x: t.T + x, False, "an epilogue has no transpose"),
    (lambda t, x: ops.broadcast_to(t, (2, 4, 4)) + 1, False, "does not repeat a row's number"),
    (lambda t, x: t.sum(0), False, "another axis than the last"),
    (lambda t, x: (t * t).sum(), True, "another axis than the last"),
    (lambda t, x: (t + 1) * t.max(0), True, "is computed from the total"),
    (lambda t, x: t.sum(-1) + t, True, "does not repeat a row's number"),
    (lambda t, x: (-t).astype(np.int32) << 2, True, "no shift-left of s32"),
    (lambda t, x: (-t).astype(np.int32).sum(-1), True, "does not reduce s32"),
    (lambda t, x: (-t).astype(np.complex64), True, "does not compute in c64"),
    (lambda t, x: t.reshape(4, 2, 2) + x[:, None, :2], False, "would be written in full"),
    (lambda t, x: repeat(lambda y: y + 1, 100, t), True, "at most 96 ops"),
    (lambda t, x: repeat(lambda y: y - y.max(-1)[:, None], 9, t), True, "at most 8 reductions"),
    (lambda t, x: sum((x[i % 4, i // 4] for i in range(8)), t), True, "reads at most 7 more"),
    (lambda t, x: tuple(t + i for i in range(1, 10)), True, "writes at most 8 arrays"),
]


@pytest.mark.parametrize(("follows", "fuses", "reason"), STOPS, ids=[row[2] for row in STOPS])
def test_explain_says_why_arithmetic_stays_outside(follows, fuses, reason):
    report = checked(traced(lambda x: follows(ops.all_reduce(x), x), (4, 4)))
    assert [kind for kind in kinds(report) if kind in (FUSED, PLAIN)] == [FUSED if fuses else PLAIN]
    assert any(reason in given for given in reasons(report)), reasons(report)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((4, 4), np.int32, "an all-reduce of s32 takes no epilogue"),
        ((0, 4), np.float32, "it has no elements"),
        ((1, 200_000), np.float32, "rows of at most 131,072 elements"),
    ],
)
def test_some_totals_take_no_reduction(shape, dtype, reason):
    report = checked(traced(lambda x: ops.all_reduce(x).sum(-1), shape, dtype=dtype))
    assert kinds(report)[0] == PLAIN
    assert reason in reasons(report)[0]


def test_a_large_product_would_repeat_its_prologue_so_that_fuses():
    program = traced(lambda x, w: ops.tanh(ops.all_reduce(x)) @ w, (1024, 1024), (1024, 1024))
    report = explained(program)
    assert (kinds(report)[0], reasons(report)) == (FUSED, [])


def test_nothing_is_said_where_no_arithmetic_follows():
    report = checked(traced(lambda x: ops.broadcast_to(ops.all_reduce(x), (3, 4)), 4))
    assert (kinds(report), report["rewrites"]) == ([PLAIN, "fusion"], [])


def test_a_slice_still_narrows_the_all_reduce():
    def function(x):
        return ops.dynamic_slice(ops.all_reduce(x) * 2, [ops.partition_id() * 4], [4])

    reducing = [kind for kind in kinds(checked(traced(function, 8))) if "reduce" in kind]
    assert reducing == ["reduce-scatter"]


@pytest.mark.parametrize(
    ("between", "expected", "why"),
    [
        ("", [FUSED], []),
        (
            "x = f32[8] negate(b)",
            [PLAIN, "fusion", "async-done", "fusion"],
            ["other work overlaps it, between its start and its done"],
        ),
    ],
)
def test_a_started_all_reduce_fuses_unless_it_overlaps_work(between, expected, why):
    text = f"""
        a = f32[8] parameter(0)
        b = f32[8] parameter(1)
        start = f32[8] all-reduce-start(a), replica_groups={{}}, to_apply=%sum
        {between}
        total = f32[8] all-reduce-done(start)
        y = f32[8] add(total, {"x" if between else "b"})
        both = (f32[8], f32[8]) tuple(y, total)
    """
    report = checked(cc.Program.from_hlo(hlo(text, "replica_count=2")))
    assert (kinds(report), reasons(report)) == (expected, why)


def test_a_tuple_stays_one_call():
    text = """
        a = f32[8] parameter(0)
        b = f32[8] parameter(1)
        both = (f32[8], f32[8]) all-reduce(a, b), replica_groups={}, to_apply=%sum
        first = f32[8] get-tuple-element(both), index=0
        second = f32[8] get-tuple-element(both), index=1
        y = f32[8] add(first, second)
    """
    report = checked(cc.Program.from_hlo(hlo(text, "replica_count=2")))
    assert kinds(report) == [PLAIN, "fusion"]
    assert set(reasons(report)) == {"it is part of a tuple, which travels as one call"}


def test_writing_in_place_does_not_move_it_past_another_collective():
    def function(x, target):
        negated, gathered = -ops.all_reduce(x), ops.all_gather(x)
        return ops.dynamic_update_slice(target, negated, [2]), gathered

    assert kinds(checked(traced(function, 4, 8)))[:2] == [FUSED, "all-gather"]
