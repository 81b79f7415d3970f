"""The kernels that take an epilogue, on CPU threads."""

import numpy as np
import pytest

import collectives as cc
from collectives.programs import interpreter
from collectives.programs.communication import call_of
from collectives_runtime.algorithms.rows import RowShape
from collectives_runtime.backends.cuda.device.lone_epilogues import (
    epilogue_launch,
    epilogue_variant,
)
from collectives_runtime.backends.cuda.kernels import abi, launches
from collectives_runtime.ops.epilogues import EpilogueBuilder, Varies, rms_norm
from tests.support.emulator import EmulatedGroup, EmulatedLaunch, load, on_device
from tests.support.epilogues import (
    F32,
    every_op,
    expected_results,
    fused_call,
    ops_that_differ,
    random_arrays,
)
from tests.support.gpu import KERNELS
from tests.support.random_epilogues import optimized, random_epilogue


def norm(width, dtype, weight=None):
    return rms_norm(width, np.dtype(dtype), np.dtype(weight or dtype), 1e-5)


def quantised(width, dtype):
    """Each row, centred and scaled to int8, with its scale and the total itself."""
    make = EpilogueBuilder(width, np.dtype(dtype))
    x = make.apply("multiply", make.convert(make.total, F32), make.input(F32, Varies.BY_ROW))
    mean = make.apply("divide", make.reduce("add", x), make.constant(width, F32))
    x = make.apply("subtract", x, mean)
    scale = make.reduce("maximum", make.apply("abs", x))
    scale = make.apply("divide", scale, make.input(F32, Varies.NOWHERE))
    steps = make.apply("floor", make.apply("divide", make.apply("multiply", x, x), scale))
    return make.build(make.convert(steps, np.dtype("int8")), scale, make.total)


def biased(width, dtype):
    make = EpilogueBuilder(width, dtype := np.dtype(dtype))
    x = make.apply("add", make.total, make.input(dtype, Varies.BY_COLUMN))
    return make.build(make.apply("maximum", x, make.constant(0, dtype)))


def run_fused(group, plans, call, seed):
    """Seeds differ in alignment, in mapping, and in which ranks work in place."""
    rng, epilogue = np.random.default_rng(seed), call.spec.epilogue
    inputs = [random_arrays(call.operands, rng, seed // 2 % 2 * r) for r in range(group.size)]
    expected = expected_results(call, inputs)

    def work(rank):
        outs = random_arrays(call.results(rank), np.random.default_rng(rank), seed // 2 % 2)
        for index in range(len(outs) * (rank % 2)):
            if epilogue.may_overwrite(index):
                outs[index] = inputs[rank][index].view(outs[index].dtype)
        group.mapped[rank], group.memories[rank].capture = seed % 2, rank == 1
        plans[rank](list(map(on_device, inputs[rank])), out=list(map(on_device, outs)))
        return outs

    return group.on_each_rank(work), expected


def check_fused(group, epilogue, algorithm, grid, row_counts):
    for rows in row_counts:
        call = fused_call(epilogue, rows, group.size)
        plans = [group.plan(call, algorithm, rank, grid) for rank in range(group.size)]
        for seed in range(4):
            for found, expected in zip(*run_fused(group, plans, call, seed), strict=True):
                assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]
    assert not any(status.fault for status in group.statuses)


@pytest.mark.parametrize(
    ("algorithm", "size", "epilogue", "grid"),
    [
        ("one-shot", 2, norm(512, "bfloat16"), (2, 128)),  # two rows a block
        ("one-shot", 3, quantised(333, "float32"), (4, 32)),  # three blocks a row, and one idle
        ("two-shot-push", 3, norm(576, "float16", "float32"), (2, 96)),
        ("two-shot-push", 8, quantised(20, "bfloat16"), (2, 32)),  # eight rows a warp
        ("two-shot", 3, norm(256, "float32"), (5, 32)),
        ("two-shot", 2, quantised(500, "float16"), (1, 128)),
        ("two-shot", 5, biased(77, "bfloat16"), (2, 32)),
    ],
)
def test_fused_kernels_give_the_reference_bits(algorithm, size, epilogue, grid):
    check_fused(EmulatedGroup(size), epilogue, algorithm, grid, (1, 23))


@pytest.mark.parametrize("seed", range(1, 7))
def test_random_epilogues_match_the_interpreter(seed, monkeypatch):
    size, algorithm = 2 + seed % 2, KERNELS[seed % 3]
    program, arguments, tolerances = random_epilogue(seed, size)
    group, expected = EmulatedGroup(size), interpreter.interpret(program, arguments)

    def on_kernels(fusion, operands):
        call = call_of([fusion], tuple(range(size)))
        grid = RowShape.of(call.spec.epilogue).team // 128 + 1, 128
        plans = [group.plan(call, algorithm, rank, grid) for rank in range(size)]
        results = {rank: [np.empty(*info) for info in call.results(rank)] for rank in operands}

        def work(rank):
            inputs = [on_device(np.array(x, order="C")) for x in operands[rank]]
            plans[rank](inputs, out=list(map(on_device, results[rank])))

        group.on_each_rank(work)
        return results

    monkeypatch.setattr(interpreter, "_fused", on_kernels)
    found = interpreter.interpret(cc.Program(optimized(program), size), arguments)
    assert group.launches[0]
    for got, wanted, tolerance in zip(found[-1], expected[-1], tolerances, strict=True):
        np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), tolerance, tolerance)


def run_alone(epilogue, inputs, outs):
    addresses = (tuple(x.ctypes.data for x in side) for side in (inputs, outs))
    blocks, *rest = epilogue_launch(epilogue, inputs[0].size, *addresses)
    EmulatedLaunch(load(epilogue_variant(epilogue)), min(blocks, 2), *rest).launch()


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8"])
def test_every_op_gives_what_numpy_does(dtype):
    epilogue, names, inputs = every_op(np.dtype(dtype))
    ((expected,),) = expected_results(fused_call(epilogue, len(names), 1), [inputs])
    run_alone(epilogue, inputs, [found := np.empty_like(expected)])
    assert ops_that_differ(names, found, expected, np.dtype(dtype)) == []


def test_a_row_may_be_longer_than_a_tree():
    check_fused(EmulatedGroup(2), norm(2100, "float64"), "one-shot", (3, 384), (2,))


def test_rows_that_overflow_the_slots_take_several_launches(monkeypatch):
    monkeypatch.setattr(launches, "exchange_room", lambda size: 5000)
    group = EmulatedGroup(2)
    check_fused(group, norm(512, "bfloat16"), "one-shot", (2, 128), (9,))
    assert len(group.launches[0]) == 3


@pytest.mark.parametrize(
    ("epilogue", "grid"), [(norm(512, "bfloat16"), (2, 128)), (quantised(333, "float32"), (4, 32))]
)
def test_a_fused_kernel_finds_a_peer_in_another_call(epilogue, grid):
    size = 2 if grid[0] == 2 else 3
    group = EmulatedGroup(size, timeout=2)
    calls = [fused_call(epilogue, 5 - (rank == 0), size) for rank in range(size)]
    plans = [group.plan(call, "one-shot", rank, grid) for rank, call in enumerate(calls)]

    def work(rank):
        sides = calls[rank].operands, calls[rank].results(rank)
        x, out = (list(map(on_device, random_arrays(s, np.random.default_rng(0)))) for s in sides)
        plans[rank](x, out=out)

    group.on_each_rank(work)
    assert [status.fault for status in group.statuses] == [abi.MISMATCH] * size


@pytest.mark.parametrize(
    "epilogue", [norm(40, "bfloat16"), quantised(4500, "float32"), biased(77, "float16")]
)
def test_an_epilogue_by_itself_gives_the_reference_bits(epilogue):
    call, rng = fused_call(epilogue, 3, 1), np.random.default_rng(0)
    for shift in (0, 1):
        inputs, outs = (random_arrays(s, rng, shift) for s in (call.operands, call.results(0)))
        (expected,) = expected_results(call, [inputs])
        run_alone(epilogue, inputs, outs)
        assert [x.tobytes() for x in outs] == [x.tobytes() for x in expected]
