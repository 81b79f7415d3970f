"""The real CUDA sources on CPU threads. This guards their logic; only a GPU tests its ordering."""

import ctypes
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from collectives_runtime.algorithms.catalog import CATALOG, TWO_SHOT, TWO_SHOT_PUSH
from collectives_runtime.backends.cuda.device.copies import copy_arguments
from collectives_runtime.backends.cuda.kernels import abi, launches
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.windows import Region, Window
from collectives_runtime.ops.numerics import reduce_in_order
from collectives_runtime.ops.specs import check_call
from tests.support.emulator import EmulatedGroup, EmulatedLaunch, load, on_device
from tests.support.gpu import KERNELS, RESERVED_WORDS


def random_inputs(call, seed=0):
    """Each rank's starts at another alignment."""
    rng, inputs = np.random.default_rng(seed), []
    for rank in range(call.group_size):
        memory = np.zeros(call.operand.nbytes + 32, np.uint8)
        start = -memory.ctypes.data % 16 + (seed % 2) * rank * call.operand.dtype.itemsize % 16
        x = (
            memory[start : start + call.operand.nbytes]
            .view(call.operand.dtype)
            .reshape(call.operand.shape)
        )
        values = rng.normal(0, 40, (2, *call.operand.shape))
        x[...] = values[0] + 1j * values[1] if call.operand.dtype.kind == "c" else values[0]
        inputs.append(x)
    return inputs


def wrong_all_reduces(group, algorithm, dtype="float32", op="sum", counts=(5000,), rounds=4):
    """Calls in which a rank got other bits than NumPy, over mapped, ordinary and mixed arrays."""
    wrong = 0
    for count in counts:
        call = check_call("all_reduce", (count,), dtype, group.size, op=op)
        run = group.prepare(call, algorithm)
        for seed in range(rounds):
            inputs = random_inputs(call, seed)
            expected = reduce_in_order(inputs, op).tobytes()
            mapped_ranks = [group.size, group.size, 0, 1][seed % 4]
            # They outlive all ranks' kernels, since one that lacks a barrier writes late.
            outs = [x if rank % 2 else np.full_like(x, 77) for rank, x in enumerate(inputs)]

            def work(rank, inputs=inputs, outs=outs, mapped_ranks=mapped_ranks, run=run):
                return run(rank, inputs[rank], outs[rank], mapped=rank < mapped_ranks).tobytes()

            wrong += group.on_each_rank(work) != [expected] * group.size
    return wrong


@pytest.mark.parametrize(
    ("algorithm", "size", "dtype", "op"),
    [
        *[(algorithm, 3, "float32", "sum") for algorithm in KERNELS],
        ("one-shot", 2, "complex128", "prod"),
        ("one-shot", 5, "float16", "avg"),
        ("two-shot-push", 4, "int8", "min"),
        ("two-shot-push", 6, "uint16", "prod"),
        ("two-shot", 7, "bfloat16", "sum"),
        ("two-shot", 8, "int64", "xor"),
    ],
)
def test_all_reduce_gives_the_reference_bits(algorithm, size, dtype, op):
    group = EmulatedGroup(size)
    with np.errstate(invalid="ignore"):
        assert wrong_all_reduces(group, algorithm, dtype, op, counts=(0, 1024, 1537)) == 0
    assert not any(status.fault for status in group.statuses)


def test_the_two_shot_for_long_calls_gives_the_reference_bits(monkeypatch):
    """It takes turns with the one for short calls, an odd number of times each."""
    monkeypatch.setitem(CATALOG, "two-shot", replace(TWO_SHOT, streams_input_from=10_000))
    counts = 9001, 700, 6000, 1500, 9001
    assert wrong_all_reduces(EmulatedGroup(3), "two-shot", counts=counts, rounds=3) == 0


def test_the_handshake_needs_no_peer_atomics():
    assert wrong_all_reduces(EmulatedGroup(3, peer_atomics=False), "two-shot") == 0


@pytest.mark.parametrize("size", [2, 3])
def test_pushed_reductions_share_their_slots_in_any_order(size, monkeypatch):
    """One exchange, two, or one and a post, each on more or fewer chunks than the last."""
    monkeypatch.setitem(CATALOG, "two-shot-push", replace(TWO_SHOT_PUSH, streams_from=10_000))
    group, rng = EmulatedGroup(size, by_position=size == 2), np.random.default_rng(size)
    kinds = [("one-shot", 1, 2500), ("two-shot-push", 1, 2500), ("two-shot-push", 2500, 6000)]
    for algorithm, *counts in (kinds[kind] for kind in rng.integers(3, size=40)):
        count = int(rng.integers(*counts))
        assert wrong_all_reduces(group, algorithm, counts=[count], rounds=1) == 0
    assert not any(status.fault for status in group.statuses)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        *[("bool", "sum"), ("int16", "max"), ("int32", "min"), ("uint8", "or")],
        *[("uint32", "and"), ("uint64", "max"), ("float64", "max"), ("complex64", "avg")],
    ],
)
def test_fold_gives_the_reference_bits(dtype, op):
    with np.errstate(invalid="ignore"):
        parts = np.stack(random_inputs(check_call("all_reduce", (99,), dtype, 3, op=op)))
    if parts.dtype.kind == "f":
        parts[[0, 1, 2], [0, 1, 2]] = np.nan
    out = np.empty_like(parts[0])
    columns = out.size * (2 if parts.dtype.kind == "c" else 1)
    values = parts.ctypes.data, out.ctypes.data, 3, columns, 3
    fold = load(KernelVariant.reducing("fold", parts.dtype, op))
    EmulatedLaunch(fold, 1, 32, *map(ctypes.c_uint64, values)).launch()
    np.testing.assert_array_equal(out, reduce_in_order(parts, op))


@pytest.mark.parametrize(("dtype", "op"), [("float8_e4m3fn", "avg"), ("float8_e5m2", "prod")])
def test_float8_rounds_as_numpy_does_for_every_pair(dtype, op):
    parts = np.indices((256, 256), np.uint8).reshape(2, -1).view(dtype)
    out = np.empty_like(parts[0])
    values = parts.ctypes.data, out.ctypes.data, 2, out.size, 2
    fold = load(KernelVariant.reducing("fold", parts.dtype, op))
    EmulatedLaunch(fold, 1, 32, *map(ctypes.c_uint64, values)).launch()
    np.testing.assert_array_equal(*(a.astype("f4") for a in (out, reduce_in_order(parts, op))))


@pytest.mark.parametrize("algorithm", ["one-shot", "pull"])
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("reduce_scatter", {}, lambda x, r: np.split(reduce_in_order(x, "sum"), 3)[r]),
        ("all_gather", {}, lambda x, r: np.concatenate(x)),
        ("all_to_all", {}, lambda x, r: np.concatenate([np.split(part, 3)[r] for part in x])),
        ("broadcast", {"root": 1}, lambda x, r: x[1]),
        ("permute", {"pairs": [(0, 2), (1, 1)]}, lambda x, r: [0 * x[0], x[1], x[0]][r]),
        (
            "all_gather_slice",
            {"offsets": [1, 2900, 0], "size": 3100},
            lambda x, r: np.concatenate(x)[[1, 2900, 0][r] :][:3100],
        ),
    ],
)
def test_the_other_collectives(algorithm, kind, options, expected, monkeypatch):
    monkeypatch.setattr(launches, "MAX_SPAN", 8192)  # so that long pieces take two launches
    group = EmulatedGroup(3)
    for seed, (count, mapped) in enumerate(
        [(3072, True), (3003, True), (3072, False), (3003, False)]
    ):
        call = check_call(kind, (count,), "float32", 3, **options)
        run, inputs = group.prepare(call, algorithm), random_inputs(call, seed)
        results = group.on_each_rank(lambda r: run(r, inputs[r], mapped=mapped))  # noqa: B023
        for rank, result in enumerate(results):
            np.testing.assert_array_equal(result, expected(inputs, rank))


def test_reserved_words_arrive_unchanged():
    group = EmulatedGroup(3)
    run = group.prepare(check_call("all_gather", (999,), "uint32", 3), "one-shot")
    for seed in range(3):
        data = np.random.default_rng(seed).choice(np.uint32([*RESERVED_WORDS, 0]), (3, 999))
        for result in group.on_each_rank(lambda r: run(r, data[r])):  # noqa: B023
            np.testing.assert_array_equal(result, data.ravel())


@pytest.mark.parametrize(
    ("start", "clamped"),
    [
        *[(np.int8(-1), 0), (np.uint8(255), 6), (np.int16(2), 2), (np.int32(-(2**31)), 0)],
        *[(np.uint32(2**31), 6), (np.int64(2**40), 6), (np.uint64(2**63), 6)],
    ],
)
def test_kernels_read_and_clamp_device_offsets(start, clamped):
    group, start = EmulatedGroup(3), np.array(start)
    run = group.prepare(check_call("all_reduce", (4,), "float32", 3), "one-shot")
    x = np.arange(10, dtype=np.float32)
    window = Window(on_device(x), (on_device(start),), (4,))
    for result in group.on_each_rank(lambda r: run(r, window)):
        np.testing.assert_array_equal(result, 3 * x[clamped : clamped + 4])
    assert [launch.from_python for (launch,) in group.launches] == [0, 1, 0]


@pytest.mark.parametrize(("op", "expected"), [("and", [1, 0]), ("sum", [1, 1]), ("xor", [1, 0])])
def test_any_byte_but_zero_is_true(op, expected):
    group, bytes_ = EmulatedGroup(3), np.uint8([[255, 0], [2, 128], [4, 1]])
    run = group.prepare(check_call("all_reduce", (2,), "bool", 3, op=op), "one-shot")
    for result in group.on_each_rank(lambda r: run(r, bytes_[r].view(bool))):
        assert result.view(np.uint8).tolist() == expected


def test_a_late_peer_does_not_write_to_the_output_of_a_call_that_has_failed():
    group = EmulatedGroup(2, timeout=0.05)
    run = group.prepare(check_call("all_reduce", (512,), "float32", 2), "two-shot")
    arrays = np.ones((2, 512), np.float32)
    for rank in (0, 1):
        run(rank, arrays[rank], arrays[rank], mapped=True)
    assert [status.fault for status in group.statuses] == [abi.DEADLINE] * 2
    assert (arrays == 1).all()


@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_the_sequence_number_wraps(boundary):
    group = EmulatedGroup(3)
    for counter in group.counters:
        counter.value = boundary - 5 << abi.SHARE_BITS
    assert [wrong_all_reduces(group, algorithm) for algorithm in KERNELS] == [0, 0, 0]
    assert group.counters[0].value == boundary + 7 << abi.SHARE_BITS


@pytest.mark.parametrize("theirs", KERNELS)
def test_ranks_in_different_calls_all_report_a_mismatch(theirs):
    group = EmulatedGroup(3)
    algorithms = ["two-shot", "two-shot", theirs]
    calls = [check_call("all_reduce", (count,), "float32", 3) for count in (8, 8, 900)]
    runs = list(map(group.prepare, calls, algorithms))
    group.on_each_rank(lambda r: runs[r](r, np.ones(calls[r].operand.shape, np.float32)))
    assert [status.fault for status in group.statuses] == [abi.MISMATCH] * 3


def test_a_rank_that_comes_after_a_mismatch_does_not_wait_for_its_deadline():
    group = EmulatedGroup(3, timeout=0.2)
    calls = [check_call("all_reduce", (count,), "float32", 3) for count in (8, 8, 900)]
    runs = [group.prepare(call, "two-shot") for call in calls]
    group.on_each_rank(lambda r: r != 1 and runs[r](r, np.ones(calls[r].operand.shape, "float32")))
    late = group.plan(calls[1], "two-shot", 1)
    group.statuses[1].timeout_ns = 3600 * 10**9
    rescue = threading.Timer(10, setattr, (group.statuses[1], "abort", 1))
    rescue.start()
    late(x := on_device(np.ones(8, np.float32)), out=x)
    rescue.cancel()
    assert (group.statuses[1].fault, group.statuses[1].abort) == (abi.MISMATCH, 0)


@pytest.mark.parametrize("algorithm", KERNELS)
def test_a_wait_ends_at_the_deadline_and_names_the_absent(algorithm):
    group = EmulatedGroup(3, timeout=0.05)
    run = group.prepare(check_call("all_reduce", (8,), "float32", 3), algorithm)
    run(2, np.ones(8, np.float32))
    assert (group.statuses[2].fault, group.statuses[2].absent) == (abi.DEADLINE, 0b011)


def test_the_host_can_end_a_wait():
    group = EmulatedGroup(3, timeout=3600)
    group.statuses[0].abort = 1
    run = group.prepare(check_call("all_reduce", (8,), "float32", 3), "one-shot")
    run(0, np.ones(8, np.float32))
    assert group.statuses[0].fault == abi.DEADLINE


def broadcasts_to_a_late_rank(group):
    run = group.prepare(check_call("broadcast", (8,), "int32", 3), "one-shot")

    def work(rank):
        time.sleep(0.3 * (rank == 2))
        return [int(run(rank, np.full(8, call, np.int32))[0]) for call in range(6)]

    return group.on_each_rank(work)[2]


def test_a_root_cannot_outrun_a_late_rank():
    assert broadcasts_to_a_late_rank(EmulatedGroup(3)) == [0, 1, 2, 3, 4, 5]


def test_a_root_outruns_a_late_rank_without_the_headers():
    edit = ("sync.cuh", "return !checks_headers() || hear_header(lane_id(), note);", "return true;")
    assert broadcasts_to_a_late_rank(EmulatedGroup(3, timeout=0.2, edit=edit)) != [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "edit",
    [
        ("two_shot.cu", "return sync.finish();", "return true;"),
        ("two_shot.cu", "if (!sync.barrier(step + 1, is_last(step + 1))) return false;", ""),
        ("sync.cuh", "    __syncthreads();\n", ""),
    ],
    ids=["after direct access", "between rounds", "within a block"],
)
def test_results_go_wrong_when_a_barrier_is_removed(edit):
    group = EmulatedGroup(3, edit=edit)
    assert any(wrong_all_reduces(group, "two-shot") for _ in range(50))


@pytest.mark.parametrize("seed", range(20))
def test_the_copy_kernel_follows_any_strides(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, rng.integers(0, 11))
    dtype = rng.choice(["int8", "int16", "float32", "complex128"])

    def scattered():
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1], len(shape))
        memory = rng.integers(0, 99, (shape * abs(steps))[order]).astype(dtype)
        return memory, lambda m: m.transpose(np.argsort(order))[(*(np.s_[::s] for s in steps), ...)]

    (source, source_view), (target, target_view) = scattered(), scattered()
    expected = target.copy()
    target_view(expected)[...] = source_view(source)
    to, from_ = target_view(target), source_view(source)
    for arguments in copy_arguments(Region(to), Region(from_), HostMemory().address):
        EmulatedLaunch(load(KernelVariant("copy")), 1, 4, arguments).launch()
    np.testing.assert_array_equal(target, expected)
