"""Computations with arguments, on which fused must equal unfused on every executor."""

import itertools
from types import SimpleNamespace

import numpy as np

from collectives.programs.array_type import DTYPES, F32, PRED, ArrayType
from collectives.programs.fusion import fuse
from collectives.programs.fusion.numpy_tiles import NumpyTiles
from collectives.programs.ir import Computation, Instruction, constant, fill, parameter, reshape
from collectives.programs.local_ops import evaluate, evaluate_computation
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.ops.numerics import kind_of
from collectives_runtime.ops.pointwise import COMPARISONS, POINTWISE

TARGET = SimpleNamespace(backend="cuda", topology=Topology())
REAL_TYPES = [name for name in DTYPES if not name.startswith(("c", "f8"))]
APPROXIMATE = {
    *("exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "cbrt", "erf"),
    *("sine", "cosine", "tan", "sinh", "cosh", "tanh", "asin", "acos", "asinh", "acosh", "atanh"),
    *("atan2", "power"),
}
_AWKWARD_FLOATS = (0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -0.5, 2.5, -1.5, 1e-40, -1e-40, 3e9)


def op(opcode, *operands, **attributes):
    return Instruction(opcode, operands, **attributes)


def cast(x, dtype):
    return x if x.dtype == dtype else op("convert", x, dtype=np.dtype(dtype))


def scaled(x, factor):
    return op("multiply", x, fill(constant(factor, x.dtype), x.shape))


def summed(x, dimensions, combiner="add", initial=0):
    return op("reduce", x, constant(initial, x.dtype), dimensions=dimensions, combiner=combiner)


def dot(lhs, rhs, dtype=None, contracting=((1,), (0,)), batch=((), ())):
    sides = {"lhs_contracting": contracting[0], "rhs_contracting": contracting[1]}
    sides |= {"lhs_batch": batch[0], "rhs_batch": batch[1]}
    return op("dot", lhs, rhs, dtype=dtype or lhs.dtype, **sides)


def softmax(x):
    def across_rows(column):
        return op("broadcast", column, shape=x.shape, dimensions=(0,))

    shifted = op("subtract", x, across_rows(summed(x, (1,), "maximum", -np.inf)))
    powers = op("exponential", shifted)
    return op("divide", powers, across_rows(summed(powers, (1,))))


class Case:
    """Collects parameters and their arguments while a computation is built."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.parameters, self.arguments = [], []
        self.tolerance = 0.0

    def given(self, array):
        self.arguments.append(np.array(array, order="C"))
        self.parameters.append(parameter(ArrayType(array.dtype, array.shape)))
        return self.parameters[-1]

    def awkward(self, dtype, shape):
        """Random numbers, a quarter of them corner cases."""
        if dtype == PRED:
            return self.given(np.asarray(self.rng.random(shape) < 0.5))
        if kind_of(dtype) == "f":
            usual, corners = self.rng.normal(0, 4, shape), np.array(_AWKWARD_FLOATS)
        else:
            limits = np.iinfo(dtype)
            usual = self.rng.integers(-70, 70, shape).astype(dtype)
            corners = np.array([0, 1, limits.max, limits.min, limits.max // 3], dtype)
            corners = np.append(corners, ~corners[:1])
        chosen = np.where(self.rng.random(shape) < 0.25, self.rng.choice(corners, shape), usual)
        with np.errstate(over="ignore"):
            return self.given(chosen.astype(dtype))

    def summable(self, dtype, shape):
        """Small multiples of a quarter, whose products add exactly in any order."""
        steps = np.asarray(self.rng.integers(-8, 9, shape))
        return self.given(np.asarray(steps / 4 if kind_of(dtype) == "f" else steps).astype(dtype))

    def giving(self, *results):
        self.computation = Computation(self.parameters, results)
        return self

    def fusions(self):
        fused, _ = fuse(self.computation, TARGET)
        return [x for x in fused.instructions if x.opcode == "fusion"]

    def run(self, run_fusion):
        """The results, with `run_fusion(fusion, inputs, out)` for each fusion."""
        fused, _ = fuse(self.computation, TARGET)
        values = dict(zip(fused.parameters, self.arguments, strict=True))
        for x in fused.instructions:
            inputs = [np.array(values[operand], order="C") for operand in x.operands]
            if x.opcode == "fusion":
                poison = np.full(x.type.nbytes, 1 if x.dtype == PRED else 0x5A, np.uint8)
                values[x] = poison.view(x.dtype).reshape(x.shape)
                run_fusion(x, inputs, values[x])
            elif x.opcode != "parameter":
                values[x] = evaluate(np, x, inputs)
        return [values[x] for x in fused.results]

    def check(self, run_fusion):
        expected = evaluate_computation(self.computation, self.arguments)
        for got, want in zip(self.run(run_fusion), expected, strict=True):
            assert_same(got, want, self.tolerance)


def run_with_numpy(fusion, inputs, out):
    NumpyTiles(fusion.attributes["plan"].tiled)(*inputs, out=out)


def assert_same(got, want, tolerance=0.0):
    """Bit for bit, but for the sign and payload of a NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if kind_of(got.dtype) == "f":
        with np.errstate(invalid="ignore"):
            got, want = got.astype(np.float64), want.astype(np.float64)
    if tolerance:
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * 1e-3)
        return
    np.testing.assert_array_equal(got, want)
    if got.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def every_op(type_name, *, approximate=False, without=()):
    """Each pointwise op on one type, a row of the result for each."""
    case, dtype = Case(), DTYPES[type_name]
    operands = [case.awkward(dtype, (1, 512)) for _ in range(3)]
    rows = []
    for opcode, (arity, kinds, compute) in POINTWISE.items():
        inexact = opcode in APPROXIMATE and kind_of(dtype) == "f"
        wanted = inexact == approximate and opcode not in ("complex", *without)
        if compute and wanted and kind_of(dtype) in kinds:
            rows.append(cast(op(opcode, *operands[:arity]), dtype))
    for direction in COMPARISONS:
        rows.append(op("select", op("compare", *operands[:2], direction=direction), *operands[1:]))
    case.tolerance = approximate * {2: 2**-7, 4: 1e-6, 8: 1e-14}.get(dtype.itemsize, 0)
    return case.giving(op("concatenate", *rows, dimension=0))


def every_conversion(type_name, sources=REAL_TYPES):
    case = Case()
    rows = [cast(case.awkward(DTYPES[name], (1, 256)), DTYPES[type_name]) for name in sources]
    return case.giving(op("concatenate", *rows, dimension=0))


def uneven_pieces(type_name):
    case = Case()
    pieces = [case.awkward(DTYPES[type_name], (3, length)) for length in (301, 718, 5)]
    return case.giving(op("concatenate", *pieces, dimension=1))


def random_graph(seed, type_names=("f32", "f16", "bf16", "s32", "s8"), *, with_products=False):
    """Exactly rounded pointwise ops, movements and exact reductions, on awkward shapes."""
    case = Case(seed)
    rng = case.rng

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def length():
        return pick((1, 2, 3, 4, 5, 7, 8, 12, 17, 33))

    def partner(x):
        alike = [y for y in values if y.type == x.type]
        return pick(alike) if rng.random() < 0.6 else case.awkward(x.dtype, x.shape)

    def unary(x):
        rounding = ("floor", "ceil", "sqrt") if kind_of(x.dtype) == "f" else ("not",)
        return op(pick(("negate", "abs", "sign", *rounding)), x)

    def binary(x):
        names = "add", "subtract", "multiply", "divide", "maximum", "minimum"
        return op(pick(names), x, partner(x))

    def multiply_add(x):
        return op("add", scaled(x, 3.3), partner(x))

    def select(x):
        return op("select", op("compare", x, partner(x), direction="LT"), x, partner(x))

    def convert(x):
        return cast(x, DTYPES[pick(type_names)])

    def add_iota(x):
        dimension = int(rng.integers(len(x.shape)))
        return op("add", x, op("iota", dtype=x.dtype, shape=x.shape, dimension=dimension))

    def broadcast(x):
        new = int(rng.integers(len(x.shape) + 1))
        kept = tuple(d + (d >= new) for d in range(len(x.shape)))
        return op("broadcast", x, shape=(*x.shape[:new], length(), *x.shape[new:]), dimensions=kept)

    def transpose(x):
        return op("transpose", x, dimensions=tuple(rng.permutation(len(x.shape)).tolist()))

    def reverse(x):
        return op("reverse", x, dimensions=(int(rng.integers(len(x.shape))),))

    def refactor(x):
        rest, shape = x.type.size, []
        for _ in range(rng.integers(3)):
            shape.append(pick([n for n in range(1, rest + 1) if rest % n == 0]))
            rest //= shape[-1]
        return reshape(x, (*shape, rest))

    def cut(x):
        ranges = (range(int(rng.integers((n + 1) // 2)), n, pick((1, 1, 2, 3))) for n in x.shape)
        return op("slice", x, ranges=tuple(ranges))

    def cut_at_run_time(x):
        dtypes = [pick((np.int32, np.uint32, np.int64, np.int8)) for _ in x.shape]
        starts = [case.given(np.array(rng.integers(-3, 9)).astype(dtype)) for dtype in dtypes]
        return op("dynamic-slice", x, *starts, shape=tuple(n - n // 3 for n in x.shape))

    def concatenate(x):
        d = int(rng.integers(len(x.shape)))
        other = case.awkward(x.dtype, (*x.shape[:d], pick((0, length())), *x.shape[d + 1 :]))
        return op("concatenate", *pick(([x, other], [other, x], [x, other, x])), dimension=d)

    def pad(x):
        edges = [(pick((0, 3, -(n > 2))), pick((0, 2, -(n > 2))), pick((0, 0, 1))) for n in x.shape]
        return op("pad", x, case.awkward(x.dtype, ()), padding=tuple(edges))

    def reduce(x):
        dimensions = tuple(d for d in range(len(x.shape)) if rng.random() < 0.5)
        if kind_of(x.dtype) != "f":
            total = summed(x, dimensions, pick(("add", "maximum", "and", "xor", "multiply")), 3)
        else:  # which zero is the larger depends on the order, so leave only one
            total = summed(op("abs", x), dimensions, pick(("maximum", "minimum")), 2)
        kept = tuple(d for d in range(len(x.shape)) if d not in dimensions)
        spread = op("broadcast", total, shape=x.shape, dimensions=kept)
        return op("subtract", x, spread) if rng.random() < 0.5 or not kept else total

    def product(x):
        """Of bytes, so that its sums are exact, over any batch and contracting dimensions."""
        order = rng.permutation(len(x.shape)).tolist()
        batch = tuple(order[: rng.integers(2)])
        contracting = tuple(order[len(batch) :][: rng.integers(3)])
        if rng.random() < 0.3:
            other, others = x, [*batch, *contracting]
        else:
            lengths = [*(x.shape[d] for d in batch + contracting), length()]
            others = rng.permutation(len(lengths)).tolist()
            other = case.summable(F32, tuple(lengths[others.index(d)] for d in range(len(others))))
        paired = tuple(others[: len(batch) + len(contracting)])
        wide = pick((F32, DTYPES["s32"]))
        lhs, rhs = (cast(cast(y, DTYPES["s8"]), wide) for y in (x, other))
        return dot(
            lhs, rhs, None, (contracting, paired[len(batch) :]), (batch, paired[: len(batch)])
        )

    steps = [unary, binary, binary, multiply_add, select, convert, add_iota, broadcast, transpose]
    steps += [reverse, refactor, cut, cut_at_run_time, concatenate, pad, reduce]
    steps += [product] * (4 * with_products)
    shape = tuple(length() for _ in range(rng.integers(1, 4)))
    values = [case.awkward(DTYPES[pick(type_names)], shape)]
    while len(values) < 9:
        x = pick(steps)(pick(values[-2:]) if rng.random() < 0.2 else values[-1])
        if x.type.size <= 3000 and 1 <= len(x.shape) <= 4:
            values.append(x)
    return case.giving(values[-1], *([pick(values)] if rng.random() < 0.3 else []))


def quantised_product(m, n, k, lhs="f32", rhs="f32", *, flip=(False, False), batch=(), seed=0):
    """floor(ceil(lhs * 1.5) @ rhs + bias), with an infinity and a NaN in the last rows of lhs."""
    case, dtype = Case(seed), DTYPES[lhs]
    shapes = [
        (*batch, *pair[:: -1 if f else 1]) for pair, f in zip(((m, k), (k, n)), flip, strict=True)
    ]
    a, b = case.summable(dtype, shapes[0]), case.summable(DTYPES[rhs], shapes[1])
    if m > 4:
        rows = case.arguments[0].swapaxes(-1, -2) if flip[0] else case.arguments[0]
        rows[..., -2:, 0] = -np.inf, np.nan
    rank, batched = len(batch), (tuple(range(len(batch))),) * 2
    contracting = (rank + 1 - flip[0],), (rank + flip[1],)
    product = dot(op("ceil", scaled(a, 1.5)), cast(b, dtype), None, contracting, batched)
    bias = op("broadcast", case.summable(dtype, (n,)), shape=product.shape, dimensions=(rank + 1,))
    return case.giving(op("floor", op("add", product, bias)))


def products(narrow="bf16"):
    """Products of every kind, by name."""
    cases = {
        f"{m}x{n}x{k} {lhs} {rhs}": quantised_product(m, n, k, lhs, rhs)
        for m, n, k, lhs, rhs in (
            (1, 1, 1, "f32", "f32"),
            (70, 33, 50, "f32", "f32"),
            (17, 130, 300, "f16", "f16"),
            (1, 96, 257, narrow, "s8"),
            (130, 1, 64, narrow, narrow),
            (128, 128, 512, narrow, "s8"),
        )
    }
    for flip in itertools.product((False, True), repeat=2):
        cases[f"batched, transposed {flip}"] = quantised_product(
            20, 70, 40, narrow, narrow, flip=flip, batch=(2, 3)
        )

    case = Case()
    a, b = case.summable(DTYPES["s8"], (40, 70)), case.summable(DTYPES["s8"], (70, 80))
    cases["integers"] = case.giving(op("abs", dot(a, b, DTYPES["s32"])))

    # The prologue turns the zeros beyond k into infinities.
    case = Case()
    a, b = case.given(np.full((5, 19), 0.5, F32)), case.given(np.full((19, 6), 4, F32))
    inverses = (op("divide", fill(constant(1, F32), x.shape), x) for x in (a, b))
    cases["prologues on both sides"] = case.giving(op("ceil", dot(*inverses)))

    case = Case()
    pieces = [case.summable(F32, (3, 5, n, 4)) for n in (2, 7)]
    weights = case.summable(F32, (4, 20, 9))
    zero, start = constant(0, np.int32), case.given(np.array(50, np.int32))
    window = op("dynamic-slice", weights, zero, start, zero, shape=(4, 11, 9))
    product = dot(op("concatenate", *pieces, dimension=2), window, None, ((2, 3), (2, 0)))
    cases["scattered dimensions"] = case.giving(op("floor", reshape(product, (5, 33))))
    return cases


def reductions():
    """Long and short, by rows and by columns, and broadcast back."""
    cases = {}
    for shape, dimensions in (
        ((100_003,), (0,)),
        ((3, 40_000), (1,)),
        ((9000, 5), (0,)),
        ((4, 5000), (1,)),
        ((6, 70, 9), (0, 2)),
    ):
        case = Case()
        total = summed(case.summable(F32, shape), dimensions, initial=0.25)
        cases[f"sum of {shape} over {dimensions}"] = case.giving(op("floor", total))
    case = Case()
    flags = case.given(case.rng.random((9, 20)) < 0.05)
    cases["any and all"] = case.giving(summed(flags, (1,), "or"), summed(flags, (0,), "and", 1))
    case = Case()
    case.tolerance = 1e-5
    cases["softmax"] = case.giving(softmax(case.summable(F32, (37, 1000))))
    return cases
