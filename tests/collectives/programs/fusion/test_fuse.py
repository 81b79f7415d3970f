"""Which ops share a kernel, and what explain says of them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.array_type import BF16, DTYPES, F32, ArrayType
from collectives.programs.explanation import explain
from collectives.programs.fusion import describe, gemm_choice, gemm_cost
from collectives.programs.planning import plan_program
from collectives.programs.target import Target
from tests.support import fusion_cases as cases
from tests.support.cli import invoke


def array(*shape, dtype=F32):
    return ArrayType(np.dtype(dtype), shape)


def explained(fn, *examples, ranks=1):
    program = cc.trace(fn, *examples)
    return explain(plan_program(program, ranks, Target("cuda", cc.Topology()), optimize=True))


def kernels(fn, *examples, ranks=1):
    return explained(fn, *examples, ranks=ranks)["thunks"]


def kinds(thunks):
    return [thunk["kind"] for thunk in thunks]


def softmax(x):
    powers = ops.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def quantised(x, weights):
    return ops.ceil(ops.floor(x * 3.5) @ weights.astype(x.dtype))


def test_a_lone_op_is_a_fusion():
    (kernel,) = kernels(ops.floor, array(700, 5000))
    assert (kernel["kind"], kernel["ops"]) == ("fusion", ["floor"])
    assert kernel["num_blocks"] == np.prod(np.ceil(np.divide((700, 5000), kernel["tile_sizes"])))


def test_an_uneven_concatenate_is_one_kernel_with_a_block_range_for_each_piece():
    (kernel,) = kernels(lambda a, b: ops.concatenate([-a, b * 2]) + 1, array(4001), array(77))
    (size,) = kernel["tile_sizes"]
    first = -(-4001 // size)
    assert kernel["block_ranges"] == [[0, first], [first, kernel["num_blocks"]]]


def test_a_transposing_kernel_takes_neighbours_on_both_sides():
    (kernel,) = kernels(lambda x: ops.floor(x.T), array(8192, 8192))
    assert min(kernel["tile_sizes"]) >= 32


def test_a_softmax_is_one_kernel_while_a_row_fits_in_a_block():
    (kernel,) = kernels(softmax, array(1000, 5000))
    assert kernel["tile_sizes"][1] >= 5000
    assert [k["ops"].count("reduce") for k in kernels(softmax, array(1000, 50_000))] == [1, 0, 1, 0]


def test_a_long_sum_is_shared_out_and_floored_only_once_it_is_whole():
    parts, total = kernels(lambda x: ops.floor(x.sum()), array(1 << 24))
    assert parts["num_blocks"] > 132
    assert "floor" not in parts["ops"]
    assert total["ops"][-2:] == ["reduce", "floor"]


def test_work_that_two_kernels_need_is_done_once():
    def two_users(x):
        shared = ops.exp(x)
        return shared + 1, shared.sum(axis=0)

    assert sum(k["ops"].count("exponential") for k in kernels(two_users, array(9, 9))) == 1


def test_a_small_product_takes_its_prologue_and_epilogue():
    (kernel,) = kernels(quantised, array(64, 256, dtype=BF16), array(256, 96, dtype=np.int8))
    assert kernel["kind"] == "gemm-fusion"
    assert {"multiply", "floor", "convert", "dot", "ceil"} <= set(kernel["ops"])


def test_a_large_product_runs_its_prologue_apart():
    prologue, product = kernels(quantised, *[array(4096, 4096, dtype=BF16)] * 2)
    assert (prologue["ops"][-1], product["ops"]) == ("floor", ["dot", "ceil"])
    assert "prologue runs apart" in product["note"]


def test_cublas_takes_a_long_sum_with_few_results_and_ceil_waits_for_the_total():
    thunks = kernels(lambda a, b: ops.ceil(a @ b), array(64, 1 << 17), array(1 << 17, 64))
    assert [(k["kind"], k["ops"]) for k in thunks] == [("dot", ["dot"]), ("fusion", ["ceil"])]


@pytest.mark.parametrize("favoured", ["one kernel", "prologue apart", "cuBLAS"])
def test_every_route_of_a_product_gives_the_same_bits(favoured, monkeypatch):
    if favoured != "one kernel":
        monkeypatch.setattr(gemm_choice, "SMALL_PRODUCT", 0)
        monkeypatch.setattr(gemm_cost, "_LAUNCH", 0)
        monkeypatch.setattr(gemm_cost, "_CUBLAS_EXTRA", -1e9 if favoured == "cuBLAS" else 1e9)
    notes = []
    for seed in range(80):
        case = cases.random_graph(seed, with_products=True)
        case.check(cases.run_with_numpy)
        notes += [describe(x).get("note", "one kernel") for x in case.fusions()]
    assert sum(favoured.split()[0] in note for note in notes) > 10


def test_ceil_stays_behind_a_sum_over_ranks():
    def layer(x, weights):
        return ops.ceil(ops.all_reduce(x @ weights))

    thunks = kernels(layer, array(1, 1), array(1, 1), ranks=2)
    assert kinds(thunks) == ["gemm-fusion", "all-reduce-fusion"]
    assert [thunk["ops"] for thunk in thunks] == [["dot"], ["ceil"]]

    def run(world):
        share, one = np.float32([[(0.25, 0.5)[world.rank]]]), np.float32([[1]])
        return world.compile(cc.trace(layer, share, one))(share, one)[0].item()

    assert cc.simulate(run, 2) == [1, 1]  # the sum of the two ceils is 2


@pytest.mark.parametrize("size", [8, 2048])
def test_widened_int8_reaches_tensor_cores_even_if_the_wide_array_is_needed_too(size):
    def both(x):
        wide = x.astype(np.int32)
        return wide, wide @ wide

    assert kinds(kernels(both, array(size, size, dtype=np.int8))) == ["fusion", "gemm-fusion"]


def test_float64_products_go_to_cublas():
    (kernel,) = kernels(ops.matmul, *[array(8, 8, dtype=np.float64)] * 2)
    assert kernel["kind"] == "dot"
    assert "f64" in kernel["note"]


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [
        (lambda x: x * x, "c64", "do not compute in c64"),
        (lambda x: x @ x, "s32", "do not multiply s32 by s32"),
        (lambda x: ops.concatenate([x] * 65), "f32", "over 64 operands"),
    ],
)
def test_what_cannot_fuse_runs_alone_and_explain_says_why(fn, dtype, reason):
    x = np.arange(4).reshape(2, 2).astype(DTYPES[dtype])
    (rewrite,) = explained(fn, x)["rewrites"]
    assert reason in rewrite["detail"]
    program = cc.trace(fn, x)
    ((fused, plain),) = cc.simulate(
        lambda world: [world.compile(program, optimize=on)(x)[0] for on in (True, False)], 1
    )
    np.testing.assert_array_equal(fused, plain)


def test_a_long_chain_becomes_kernels_of_bounded_size():
    case = cases.Case()
    x = first = case.summable(BF16, (50,))
    for step in range(3000):
        x = cases.op("negate", x) if step % 2 else cases.op("maximum", x, first)
    assert 20 < len(case.giving(x).fusions()) < 60
    case.check(cases.run_with_numpy)


def test_reads_that_double_at_each_step_do_not_swamp_a_kernel():
    def halve_repeatedly(x):
        while len(x) > 1:
            x = x[::2] + x[1::2]
        return x

    x = np.ones(1 << 16, F32)
    assert 2 <= len(kernels(halve_repeatedly, x)) <= 6
    program = cc.trace(halve_repeatedly, x)
    assert cc.simulate(lambda world: world.compile(program)(x)[0].item(), 1) == [1 << 16]


def test_explain_prints_fusions_without_importing_a_gpu_package(tmp_path):
    path = tmp_path / "layer.hlo"
    path.write_text(str(cc.trace(quantised, array(8, 8), array(8, 8), ranks=1)))
    assert "gemm-fusion" in invoke("explain", path).output
    blocked = "import sys; sys.modules.update(triton=None, cupy=None, torch=None)"
    script = f"{blocked}; from collectives.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", script, "explain", path, "--json"])
    assert kinds(json.loads(printed)["thunks"]) == ["gemm-fusion"]
