"""The kernels for ragged calls and for lists, on CPU threads."""

import ctypes

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.windows import info_of
from collectives_runtime.ops.buckets import buckets_of
from collectives_runtime.ops.specs import COLLECTIVES, check_call, check_list
from collectives_runtime.ops.uneven import COUNTED, check_ragged
from tests.support.emulator import EmulatedGroup, EmulatedLaunch, load, on_device
from tests.support.reference import exact_values, ragged_problem, result_of


def run_ragged(group, problem):
    """Each rank's out."""
    plans = []
    for rank, (x, out, indices, _) in enumerate(problem):
        x, out, *indices = (info_of(array, "") for array in (x, out, *indices))
        plans.append(group.plan_uneven(check_ragged(x, out, indices, group.size, "auto"), rank))

    def work(rank):
        x, out, indices, _ = problem[rank]
        return plans[rank]([x, *indices], out=out.copy())

    return group.on_each_rank(work)


def wrong_ragged_calls(group, per_peer=2, most=40, row=(16,), dtype="float32"):
    wrong = 0
    for seed in range(3):
        problem = ragged_problem(
            np.random.default_rng(seed), group.size, per_peer, most, row, dtype
        )
        wanted = [after.tobytes() for *_, after in problem]
        wrong += [out.tobytes() for out in run_ragged(group, problem)] != wanted
    return wrong


@pytest.mark.parametrize(
    ("size", "per_peer", "most", "row", "dtype"),
    [(3, 1, 90, (16,), "float32"), (3, 37, 9, (3,), "int8"), (1, 2, 900, (), "int16")],
)
def test_slices_arrive_over_several_rounds(size, per_peer, most, row, dtype):
    group = EmulatedGroup(size)
    assert wrong_ragged_calls(group, per_peer, most, row, dtype) == 0
    assert not any(status.fault for status in group.statuses)


def test_rounds_go_wrong_without_their_barrier():
    group = EmulatedGroup(3, timeout=0.2, edit=("ragged.cu", " || !sync_.barrier(round + 1)", ""))
    assert any(wrong_ragged_calls(group, most=200) for _ in range(10))


@pytest.mark.parametrize(
    ("column", "value", "rank", "fault"),
    [
        (0, -1, 1, abi.OUTSIDE_INPUT),
        (0, 2**62, 1, abi.OUTSIDE_INPUT),
        (1, -1, 1, abi.OUTSIDE_INPUT),
        (2, -1, 1, abi.OUTSIDE_OUTPUT),
        (2, 2**40, 1, abi.OUTSIDE_OUTPUT),
        (2, 10**6, 0, abi.OUTSIDE_OUTPUT),
        (3, 99, 1, abi.OTHER_COUNT),
    ],
)
def test_a_bad_slice_fails_the_call_with_the_output_untouched(column, value, rank, fault):
    group = EmulatedGroup(3, timeout=0.1)
    problem = ragged_problem(np.random.default_rng(0), 3, 1, 90, (16,), "float32")
    assert problem[1][2][1, 0]
    problem[1][2][column, 0] = value
    outs = run_ragged(group, problem)
    assert group.statuses[rank].fault == fault
    assert outs[rank].tobytes() == problem[rank][1].tobytes()


@pytest.mark.parametrize("per_peer", [1, 37])
def test_any_two_slices_that_share_a_row_of_the_output_fail_the_call(per_peer):
    rng = np.random.default_rng(0)
    for _ in range(4):
        group = EmulatedGroup(3, timeout=0.5)
        problem = ragged_problem(rng, 3, per_peer, 1, (3,), "int8")
        for _, _, (starts, sizes, _, due), _ in problem:
            starts[:], sizes[:], due[:] = 0, 2, 2
        problem = [(x, np.zeros((6 * per_peer, 3), "int8"), *rest) for x, _, *rest in problem]
        places = 2 * rng.permutation(3 * per_peer)
        for rank, (_, _, indices, _) in enumerate(problem):
            indices[2] = np.tile(places.reshape(3, -1)[rank], 3)
        run_ragged(group, problem)
        assert not any(status.fault for status in group.statuses)
        sender, index = divmod(rng.choice(np.flatnonzero(places)), per_peer)
        problem[sender][2][2, per_peer + index] -= 1
        run_ragged(group, problem)
        assert [status.fault for status in group.statuses] == [0, abi.OVERLAPPING, 0]


def test_counts_become_a_table():
    group, counts, whole = EmulatedGroup(3), [700, 0, 3], np.arange(703, dtype=np.int32)
    call = check_call(COUNTED["gather"], (703,), "int32", 3, counts=counts, root=1)
    plans, pieces = (
        [group.plan_uneven(call, rank) for rank in range(3)],
        np.split(whole, [700, 700]),
    )
    results = group.on_each_rank(lambda rank: plans[rank](pieces[rank], out=None))
    assert results[0] is results[2] is None
    np.testing.assert_array_equal(results[1], whole)


def list_problem(kind):
    rng, lengths = np.random.default_rng(0), [3, 300, 12, 6, 999]
    inputs = [[exact_values(rng, length, "float32") for _ in range(3)] for length in lengths]
    infos = [info_of(arrays[0], "") for arrays in inputs]
    return inputs, check_list(COLLECTIVES[kind], infos, 3, "auto")


def test_one_shot_takes_the_members_of_a_list():
    group, (inputs, call) = EmulatedGroup(3), list_problem("all_reduce")
    plans = [group.plan_list(call, "one-shot", rank) for rank in range(3)]
    group.memories[1].context += 1  # so that it takes the slow path

    def work(rank):
        outs = [np.ones(*info) for info in call.results(rank)]
        plans[rank]([on_device(arrays[rank]) for arrays in inputs], out=[*map(on_device, outs)])
        return outs

    for rank, outs in enumerate(group.on_each_rank(work)):
        for arrays, out in zip(inputs, outs, strict=True):
            np.testing.assert_array_equal(out, result_of("all_reduce", arrays, rank))
    assert [launch.from_python for (launch,) in group.launches] == [0, 1, 0]


def test_the_pack_kernel_lays_out_a_bucket_as_the_host_does():
    inputs, call = list_problem("reduce_scatter")
    (bucket,), members = buckets_of(call, range(5)), [arrays[0] for arrays in inputs]
    got, wanted = np.zeros((2, *bucket.call.operand.shape), np.float32)
    HostMemory.kernels.pack(bucket, members, wanted)
    table = abi.List.of(bucket)
    table.inputs[:5] = [member.ctypes.data for member in members]
    rest = ctypes.c_uint64(got.ctypes.data), ctypes.c_uint32(got.nbytes), ctypes.c_uint32(0)
    EmulatedLaunch(load(KernelVariant("pack")), 2, 32, table, *rest).launch()
    np.testing.assert_array_equal(got, wanted)
