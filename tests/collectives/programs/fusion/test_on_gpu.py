"""Generated kernels and cuBLAS on a GPU, against the NumPy interpreter."""

import numpy as np
import pytest

from collectives.programs.array_type import DTYPES, F32, ArrayType
from collectives.programs.fusion import load
from collectives.programs.fusion.gemm_choice import plan_cublas, tiled_plans
from collectives.programs.ir import Computation, Instruction, parameter
from collectives.programs.local_ops import evaluate_computation
from tests.support import fusion_cases as cases
from tests.support.fusion_cases import Case, assert_same, cast, dot, op

pytestmark = pytest.mark.gpu


def upload(array, offset=0):
    import cupy

    memory = cupy.empty(offset + array.nbytes, np.uint8)[offset:]
    memory.set(array.reshape(-1).view(np.uint8))
    return cupy.ndarray(array.shape, array.dtype, memory.data)


def run_on_gpu(fusion, inputs, out, *, misaligned=False, captured=False):
    import cupy

    with cupy.cuda.Stream() as stream:
        *arrays, result = (upload(x, x.itemsize * misaligned) for x in (*inputs, out))
        thunk = load(fusion, cupy)
        if captured:
            stream.begin_capture()
        thunk(*arrays, out=result)
        if captured:
            graph = stream.end_capture()
            graph.launch(stream)
        stream.synchronize()
        result.data.copy_to_host(out.ctypes.data, out.nbytes)


def check_plan(case, plan, **options):
    """Run all of the case as one fusion with the given plan."""
    fusion = Instruction("fusion", case.parameters, body=case.computation, plan=plan)
    (want,) = evaluate_computation(case.computation, case.arguments)
    got = np.full_like(want, 77, order="C")
    run_on_gpu(fusion, case.arguments, got, **options)
    assert_same(got, want)


@pytest.mark.parametrize("type_name", cases.REAL_TYPES)
def test_exact_ops_and_conversions_match_bit_for_bit(type_name):
    cases.every_op(type_name).check(run_on_gpu)
    cases.every_conversion(type_name).check(run_on_gpu)


@pytest.mark.parametrize("type_name", ["bf16", "f32", "f64"])
def test_transcendental_ops_are_close(type_name):
    cases.every_op(type_name, approximate=True).check(run_on_gpu)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    cases.random_graph(seed, with_products=seed >= 30).check(run_on_gpu)


@pytest.mark.parametrize("name", [*cases.products(), *cases.reductions()])
def test_products_and_reductions(name):
    (cases.products() | cases.reductions())[name].check(run_on_gpu)


@pytest.mark.parametrize("flip", [(False, False), (True, True)])
@pytest.mark.parametrize(("lhs", "rhs"), [("bf16", "bf16"), ("f16", "s8"), ("f32", "f32")])
def test_large_products_with_ragged_edges(lhs, rhs, flip):
    case = cases.quantised_product(528, 1040, 1200, lhs, rhs, flip=flip)
    case.check(lambda *arrays: run_on_gpu(*arrays, captured=True))


@pytest.mark.parametrize("seed", range(24))
def test_large_products_of_random_shapes(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.choice([1, 7, 48, 200, 777, 1024, 2056], 2).tolist()
    k = min(max((1 << 28) // (m * n), 512), 8192) + int(rng.choice([0, 0, 8, 5]))
    lhs, rhs = rng.choice(["bf16 bf16", "bf16 s8", "f16 f16", "f32 f32", "f32 s8"]).split()
    flip, batch = rng.integers(2, size=2).tolist(), (2,) * (seed % 4 == 0)
    cases.quantised_product(m, n, k, lhs, rhs, flip=flip, batch=batch).check(run_on_gpu)


@pytest.mark.parametrize("rhs_contracting", [0, 1])
def test_large_integer_products(rhs_contracting):
    case = Case()
    a, b = (case.awkward(DTYPES["s8"], (rows, 1040)) for rows in (200, 1040))
    case.giving(dot(a, b, DTYPES["s32"], ((1,), (rhs_contracting,)))).check(run_on_gpu)


@pytest.mark.parametrize("weights", ["bf16", "s8"])
@pytest.mark.parametrize("prologue", [False, True])
def test_the_largest_and_smallest_tiles_agree(prologue, weights):
    case, bf16 = Case(), DTYPES["bf16"]
    a, b = case.summable(bf16, (400, 2064)), case.summable(DTYPES[weights], (2064, 528))
    case.giving(op("ceil", dot(op("floor", a) if prologue else a, cast(b, bf16))))
    plans = [plan for _, plan in tiled_plans(case.computation, 132)]
    for plan in (*plans[:3], plans[-1]):
        check_plan(case, plan)


def test_float32_products_keep_their_precision():
    case = Case()
    a, b = (case.given(case.rng.standard_normal((256, 512), F32)) for _ in range(2))
    (got,) = case.giving(dot(a, b, contracting=((1,), (1,)))).run(run_on_gpu)
    want = case.arguments[0].astype(np.float64) @ case.arguments[1].T
    assert np.linalg.norm(got - want) < 1e-6 * np.linalg.norm(want)  # TF32 gives 3e-4


def test_float32_products_take_extreme_numbers():
    case, limits = Case(), np.finfo(F32)
    barely_nan = np.uint32(0x7F800001).view(F32)
    column = [limits.max, limits.min, 1e-30, 1 + limits.eps, -np.inf, barely_nan]
    a, b = case.given(np.array(column, F32)[:, None]), case.given(np.float32([[1, -0.5]]))
    case.giving(dot(a, b)).check(run_on_gpu)


@pytest.mark.parametrize("type_name", ["u8", "bf16", "f64"])
def test_pieces_that_start_off_alignment(type_name):
    cases.uneven_pieces(type_name).check(run_on_gpu)


@pytest.mark.parametrize("contracting", [((2,), (1,)), ((1,), (2,))])
@pytest.mark.parametrize("types", ["bf16 bf16", "f16 f32", "f32 f32", "f64 f64", "c64 c64"])
def test_cublas_in_a_graph(types, contracting):
    case, (source, result) = Case(), (DTYPES[name] for name in types.split())
    shapes = [(3, 24, 40), (3, 40, 56)] if contracting[0] == (2,) else [(3, 40, 24), (3, 56, 40)]
    a, b = (case.summable(source, shape) for shape in shapes)
    case.giving(dot(a, b, result, contracting, ((0,), (0,))))
    check_plan(case, plan_cublas(case.computation), captured=True)


def test_arrays_need_no_alignment():
    case = cases.quantised_product(70, 33, 50)
    case.check(lambda *arrays: run_on_gpu(*arrays, misaligned=True))


def test_indices_beyond_32_bits():
    import cupy

    x = parameter(ArrayType(np.dtype(np.uint8), ((1 << 31) + 48,)))
    case = Case()
    case.computation = Computation([x], [op("not", op("reverse", x, dimensions=(0,)))])
    (fusion,) = case.fusions()
    source, out = cupy.zeros(x.shape, np.uint8), cupy.zeros(x.shape, np.uint8)
    source[:3].set(np.uint8([1, 2, 3]))
    source[-1:].set(np.uint8([4]))
    load(fusion, cupy)(source, out=out)
    assert out[:2].get().tolist() + out[-4:].get().tolist() == [251, 255, 255, 252, 253, 254]
