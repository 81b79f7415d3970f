"""Fused all-reduces give what the interpreter gives for the program as it was written."""

import ml_dtypes
import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.interpreter import interpret
from tests.support.programs import assert_same, explained, kinds, on_host, run
from tests.support.random_epilogues import optimized, random_epilogue

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
FUSED = "all-reduce-fusion"


def arguments_for(ranks, dtype, *shapes):
    """Multiples of 1/8, so that the all-reduce is exact in any order."""
    rng = np.random.default_rng(0)
    return [
        [np.asarray(rng.integers(-31, 32, shape) / 8).astype(dtype) for shape in shapes]
        for _ in range(ranks)
    ]


def check(world, function, dtype, *shapes, tolerance=0.0):
    """Returns the explanation."""
    arguments = arguments_for(world.size, dtype, *shapes)
    program = cc.trace(function, *arguments[0], ranks=world.size)
    expected = interpret(program, arguments)[world.rank]
    assert_same(run(world, program, arguments), expected, tolerance)
    return explained(program)


def relu(total, residual, weight):
    return ops.maximum(total + weight, 0) + residual


def gelu(total, residual, weight):
    x = total + weight
    return x / 2 * (1 + ops.tanh(0.79788 * (x + 0.044715 * x * x * x)))


def silu(total, residual, weight):
    return total * ops.sigmoid(total) * residual


def rms_norm(total, residual, weight):
    summed = total + residual
    x = summed.astype(F32)
    normed = x * ops.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + weight.astype(F32))
    return normed.astype(total.dtype), summed


def layer_norm(total, residual, weight):
    centred = total - total.mean(-1, keepdims=True)
    return centred / ops.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight, total


def softmax(total, residual, weight):
    powers = ops.exp(total - total.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def scale_to_int8(total, residual, weight):
    rounded = ops.floor(total * weight * 3.3), ops.ceil(total / 0.07)
    return tuple(ops.clip(x, -128, 127).astype(np.int8) for x in rounded)


def quantise_rows(total, residual, weight):
    scale = abs(total).max(-1, keepdims=True).astype(F32) / 127
    return ops.rint(total.astype(F32) / scale).astype(np.int8), scale


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("pattern", "dtype", "shape", "tolerance", "opcodes"),
    [
        (relu, F16, (1001,), 0, "add maximum"),
        (gelu, F32, (2, 3, 40), 1e-5, "add divide multiply tanh"),
        (silu, F16, (5, 64), 4e-3, "logistic multiply"),
        (rms_norm, BF16, (3, 4096), 2e-2, "add convert divide multiply reduce rsqrt"),
        (layer_norm, F32, (2, 1, 5000), 1e-5, "add divide multiply reduce sqrt subtract"),
        (softmax, F32, (300,), 1e-6, "add divide exponential reduce subtract"),
        (scale_to_int8, BF16, (4, 33), 0, "ceil clamp convert divide floor multiply"),
        (quantise_rows, F16, (2, 3, 576), 0, "abs convert divide reduce round-nearest-even"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_pattern_is_one_thunk(world, pattern, dtype, shape, tolerance, opcodes):
    def function(x, residual, weight):
        return pattern(ops.all_reduce(x), residual, weight)

    report = check(world, function, dtype, shape, shape, shape[-1:], tolerance=tolerance)
    (thunk,) = report["thunks"]
    assert (thunk["kind"], sorted(set(thunk["ops"]))) == (FUSED, opcodes.split())
    assert report["rewrites"] == []
    assert "all_reduce_fusion" in [call.collective for call in world.recent_calls(2)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", range(12))
def test_random_epilogues(world, seed):
    program, arguments, tolerances = random_epilogue(seed, world.size)
    assert set(kinds(explained(program))) - {"copy"} == {FUSED}
    results = run(world, program, arguments), interpret(program, arguments)[world.rank]
    for got, expected, tolerance in zip(*results, tolerances, strict=True):
        assert_same([got], [expected], tolerance)


@pytest.mark.parametrize("seed", range(100, 130))
def test_the_interpreter_runs_a_fused_program(seed):
    program, arguments, tolerances = random_epilogue(seed, 2)
    fused = cc.Program(optimized(program), 2)
    results = (interpret(each, arguments)[1] for each in (fused, program))
    for got, expected, tolerance in zip(*results, tolerances, strict=True):
        assert_same([got], [expected], tolerance)


@pytest.mark.ranks(2)
def test_the_bits_of_a_row_do_not_depend_on_the_number_of_rows(world):
    def function(x, weight):
        return layer_norm(ops.all_reduce(x), None, weight)[0]

    rng = np.random.default_rng(world.rank)
    x, weight = (rng.standard_normal(shape).astype(F32) for shape in ((70, 5000), 5000))
    results = []
    for rows in (1, 3, 70):
        executable = world.compile(cc.trace(function, x[:rows], weight))
        results.append(on_host(executable(*map(world.xp.asarray, (x[:rows], weight)))[0]))
    assert [y.tobytes() for y in results] == [results[-1][: len(y)].tobytes() for y in results]


@pytest.mark.ranks(4)
def test_subgroups_whose_totals_meet(world):
    def function(x, y):
        across = ops.all_reduce(x, groups=[[0, 1], [2, 3]]) * 0.5
        return ops.all_reduce(y, op="max", groups=[[0, 2], [3, 1]]) * 0.5 - across

    first, second = check(world, function, F32, (3, 8), (3, 8))["thunks"]
    assert (first["ops"], second["ops"]) == (["multiply"], ["multiply", "subtract"])
    assert (second["op"], second["replica_groups"]) == ("max", ((0, 2), (3, 1)))


@pytest.mark.ranks(2)
def test_a_loop_updates_its_state_in_place_and_replays(world):
    def function(x, residual, weights):
        def layer(i, state):
            summed = ops.all_reduce(state[0]) + state[1]
            return ops.floor(summed / abs(summed).max(-1, keepdims=True) * weights[i]), summed

        return ops.fori_loop(0, 3, layer, (x, residual))

    arguments = arguments_for(2, F32, (4, 10), (4, 10), (3, 10))
    program = cc.trace(function, *arguments[0], ranks=2)
    body = [t["kind"] for t in explained(program)["thunks"] if t.get("part") == "body"]
    assert [kind for kind in body if "host" not in kind] == ["address-computation", FUSED]
    executable, mine = world.compile(program), list(map(world.xp.asarray, arguments[world.rank]))
    expected = interpret(program, arguments)[world.rank]
    for _ in range(6):
        assert_same(list(map(on_host, executable(*mine))), expected)
    assert bool(executable.graph_replays) == (world.backend == "cuda")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("offsets", ["host", "device"])
def test_it_reads_and_writes_windows(world, offsets):
    def function(x, sums, shift):
        def add_row(i, sums):
            at = i if offsets == "host" else i + shift.astype(np.int32)
            row = ops.all_reduce(x[at]) + sums[at]
            return ops.dynamic_update_slice(sums, row[None], [at, 0, 0])

        return ops.fori_loop(0, 4, add_row, sums)

    thunks = check(world, function, F32, (4, 3, 5), (4, 3, 5), ())["thunks"]
    wrapper, thunk = (thunk for thunk in thunks if thunk.get("name") == "all-reduce.0")
    windows = [(window["role"], window["offsets"]) for window in wrapper["windows"]]
    assert windows == [("input", offsets), ("input", offsets), ("output", offsets)]
    assert thunk["kind"] == FUSED
