import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.interpreter import interpret
from tests.support.fault_tools import wait_until
from tests.support.gpu import cupy_of, second_world
from tests.support.programs import assert_same, explained, kinds, on_host, run

ROWS = np.arange(24, dtype=np.float32).reshape(8, 3)


def chunked_sum(x):
    def add_chunk(i, total):
        chunk = ops.all_reduce(ops.dynamic_slice(x, [2 * i, 0], [2, 3]))
        return ops.dynamic_update_slice(total, chunk, [2 * i, 0])

    return ops.fori_loop(0, 4, add_chunk, ops.zeros(x.shape))


@pytest.mark.ranks(2, 3)
def test_results_outlive_later_calls_and_arguments_are_left_alone(world):
    executable = world.compile(cc.trace(lambda x: (y := chunked_sum(x), y, x), ROWS))
    arguments = [world.xp.asarray(ROWS * call) for call in range(3)]
    results = [executable(x) for x in arguments]
    results[1][0].fill(-1)
    for call, (total, again, same) in enumerate(results):
        assert_same(list(map(on_host, (again, same))), [ROWS * call * world.size, ROWS * call])
        assert not any(map(world.xp.may_share_memory, (total, same), (again, arguments[call])))
        assert_same([on_host(arguments[call])], [ROWS * call])


@pytest.mark.ranks(2)
def test_a_counted_loop_replays_as_a_graph_on_new_data(world):
    executable, x = world.compile(cc.trace(chunked_sum, ROWS)), world.xp.asarray(ROWS.copy())
    for call in range(5):
        x[...] = world.xp.asarray(ROWS + call)
        assert_same([on_host(executable(x)[0])], [(ROWS + call) * 2])
    assert (
        executable.graph_replays >= 3 if world.backend == "cuda" else not executable.graph_replays
    )


@pytest.mark.ranks(2)
def test_a_program_replays_although_its_arguments_never_repeat_an_address(world):
    executable = world.compile(cc.trace(chunked_sum, ROWS))
    arguments = [world.xp.asarray(ROWS + call) for call in range(12)]
    results = [executable(x)[0] for x in arguments]
    assert_same(list(map(on_host, results)), [(ROWS + call) * 2 for call in range(12)])
    # On NCCL it stages from the second call on.
    due = 10 if world.recent_calls(1)[0].algorithm == "nccl" else 7
    assert executable.graph_replays == (due if world.backend == "cuda" else 0)


@pytest.mark.ranks(4)
def test_a_program_replays_when_only_one_subgroup_straddles_hosts(world):
    cupy = cupy_of(world)
    program = cc.trace(lambda x: ops.all_reduce(x + 1, groups=[[0, 1], [2, 3]]), ROWS)
    with second_world(world, topology=replace(world.topology, hosts=[0, 0, 0, 1])) as apart:
        executable = apart.compile(program)
        for call in range(5):
            assert_same([on_host(executable(cupy.asarray(ROWS * call))[0])], [ROWS * call * 2 + 2])
        assert executable.graph_replays == 3


def test_a_loop_over_windows_copies_nothing():
    report = explained(cc.trace(chunked_sum, ROWS), 4)
    device = [kind for kind in kinds(report) if not kind.startswith("host")]
    assert device == ["fusion", "while", "address-computation", "all-reduce"]
    assert report["scratch_bytes"] == 0
    assert report["bytes_received"]["after"] == [4 * 36] * 4


@pytest.mark.parametrize(("first", "limit", "trips"), [(3, 10**9, 10**9 - 3), (5, 2, 0)])
def test_traffic_counts_every_trip(first, limit, trips):
    program = cc.trace(
        lambda x: ops.fori_loop(first, limit, lambda i, y: ops.all_reduce(y), x), ROWS
    )
    assert explained(program, 2)["bytes_received"] == dict.fromkeys(
        ("before", "after"), [trips * ROWS.nbytes] * 2
    )


def test_a_carried_sum_is_updated_in_place():
    def add_up(x):
        return ops.fori_loop(0, 9, lambda i, total: ops.all_reduce(total + x), x * 2)

    assert "copy" not in kinds(explained(cc.trace(add_up, ROWS), 2))


def test_a_long_chain_reuses_two_buffers():
    def chain(x):
        for _ in range(50):
            x = ops.all_reduce(x * 2)
        return x

    assert explained(cc.trace(chain, ROWS), 2)["scratch_bytes"] == 2 * ROWS.nbytes


@pytest.mark.ranks(3)
@pytest.mark.parametrize("optimize", [True, False])
def test_data_decides_trips_and_offsets(world, optimize):
    def shift(x, offsets, trips):
        def move(i, x):
            moved = ops.permute(
                ops.dynamic_slice(x, [offsets[i], 1], [2, 2]), pairs=[(0, 1), (1, 2)]
            )
            return ops.dynamic_update_slice(x, moved, [offsets[i] + 1, 0])

        return ops.fori_loop(0, trips, move, x)

    arguments = [[ROWS + 50 * r, np.int32([r, 9, -2, 3]), np.int32(3)] for r in range(3)]
    program = cc.trace(shift, *arguments[0])
    got = run(world, program, arguments, optimize=optimize)
    assert_same(got, interpret(program, arguments)[world.rank])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("optimize", [True, False])
def test_halves_of_the_group_may_loop_a_different_number_of_times(world, optimize):
    def swap_within_halves(i, x):
        both = ops.all_gather(x, groups=[[0, 1], [2, 3]])
        other = ops.dynamic_slice(both, [(1 - ops.partition_id() % 2) * 8, 0], [8, 3])
        return other + ops.permute(x, pairs=[(0, 1), (3, 2)])

    program = cc.trace(
        lambda x: ops.fori_loop(0, 1 + ops.partition_id() // 2, swap_within_halves, x), ROWS
    )
    arguments = [[ROWS * rank] for rank in range(4)]
    got = run(world, program, arguments, optimize=optimize)
    assert_same(got, interpret(program, arguments)[world.rank])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimize", [True, False])
def test_bfloat16_rounds_after_every_op(world, optimize):
    x = np.array([[256, 1], [1, 1]], ml_dtypes.bfloat16)
    program = cc.trace(lambda x: (x + 1 + 1, ops.all_reduce(x @ x).T), x)
    expected = [np.array(rows, x.dtype) for rows in ([[256, 3], [3, 3]], [[2**17, 512], [512, 4]])]
    assert_same(run(world, program, [[x], [x]], optimize=optimize), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimize", [True, False])
def test_empty_and_scalar_arrays(world, optimize):
    def fn(empty, s):
        return ops.all_gather(empty + s), empty.sum(0), empty.T @ empty, ops.all_reduce(s)

    arguments = [[np.zeros((0, 2), np.float32), np.float32(r + 1)] for r in range(2)]
    expected = [np.zeros(shape, np.float32) for shape in ((0, 2), 2, (2, 2))] + [np.float32(3)]
    program = cc.trace(fn, *arguments[0], ranks=2)
    assert_same(run(world, program, arguments, optimize=optimize), expected)


@pytest.mark.ranks(2)
def test_strided_arguments_windows_and_python_numbers(world):
    executable = world.compile(
        cc.trace(lambda a, b, s: (a + b) * s, ROWS[:3], ROWS[:3], np.float32(0))
    )
    x = world.xp.asarray(ROWS)
    (y,) = executable(x[:3].T, cc.dynamic_slice(x, (world.xp.asarray(4), 0), (3, 3)), 0.5)
    assert_same([on_host(y)], [(ROWS[:3].T + ROWS[4:7]) / 2])


@pytest.mark.ranks(2)
def test_wrong_ranks_and_arguments_are_refused_and_nothing_is_lost(world):
    with pytest.raises(cc.ArgumentError, match=r"written for 3 rank\(s\), but was given 2"):
        world.compile(cc.trace(ops.all_reduce, ROWS, ranks=3))
    with pytest.raises(cc.ArgumentError, match=r"takes a Program, not a str; .*from_hlo"):
        world.compile("HloModule m")
    executable, x = world.compile(cc.trace(ops.all_reduce, ROWS)), world.xp.asarray(ROWS)
    for arguments, message in [
        ((x, x), "takes 1 arguments, not 2"),
        ((x[:4],), r"argument 0 is f32\[4,3\], but must be f32\[8,3\]"),
        ((x.astype(np.int32),), r"argument 0 is s32\[8,3\]"),
        ((ROWS.tolist(),), "argument 0 is a list"),
    ]:
        with pytest.raises(cc.ArgumentError, match=message):
            executable(*arguments)
    assert_same([on_host(executable(x)[0])], [ROWS * 2])


def test_tensors_in_give_tensors_out():
    torch = pytest.importorskip("torch")
    x = torch.arange(3.0)
    program = cc.trace(lambda x: ops.all_reduce(x).astype(np.int32), x)
    for (y,) in cc.simulate(lambda world: world.compile(program)(x), 2):
        assert torch.equal(y, torch.tensor([0, 2, 4], dtype=torch.int32))


@pytest.mark.parametrize("differs", ["constant", "optimize"])
def test_ranks_that_compile_different_programs_are_told(differs):
    def compile_own(world):
        scale = world.rank if differs == "constant" else 1
        with pytest.raises(cc.MismatchError, match="compile"):
            world.compile(cc.trace(lambda x: x * scale, ROWS), optimize=scale == world.rank)

    cc.simulate(compile_own, 2)


def test_executables_share_their_groups_and_end_with_the_group():
    program = cc.trace(lambda x: ops.all_reduce(x, groups=[[0, 2], [3, 1]]), ROWS)

    def compile_twice(world):
        with world.split([[3, 2, 1, 0]]) as group:
            executables = [group.compile(program) for _ in range(2)]
            splits = [call for call in group.recent_calls() if call.collective == "split"]
            assert len(splits) == 1
            (total,) = executables[1](ROWS * group.rank)
            assert_same([total], [ROWS * (4 if group.rank % 2 else 2)])
        with pytest.raises(cc.CollectiveError, match="closed"):
            executables[0](ROWS)

    cc.simulate(compile_twice, 4)


def test_a_second_thread_is_kept_from_the_buffers_of_a_running_program():
    def on_rank(world):
        executable, x = world.compile(cc.trace(cc.ops.all_reduce, np.ones(2))), np.ones(2)
        if world.rank:
            refused.wait(30)
            return executable(x)[0].tolist()
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(executable, x)
            wait_until(executable._in_call.locked)
            with pytest.raises(cc.ArgumentError, match="running in another thread"):
                executable(x)
            refused.set()
            return first.result()[0].tolist()

    refused = threading.Event()
    assert cc.simulate(on_rank, 2) == [[2, 2]] * 2
