"""Epilogues for tests, and arrays for them."""

import ml_dtypes
import numpy as np

from collectives_runtime.ops.calls import ArrayInfo
from collectives_runtime.ops.epilogues import (
    TOTAL_TYPES,
    VALUE_TYPES,
    EpilogueBuilder,
    Varies,
    can_apply,
    run_with_numpy,
)
from collectives_runtime.ops.fused import check_fused
from collectives_runtime.ops.numerics import BOOL, kind_of, reduce_in_order
from collectives_runtime.ops.pointwise import COMPARISONS, POINTWISE, convert

F32, I32 = np.dtype("float32"), np.dtype("int32")


def infos_of(epilogue, indices, rows):
    def shape(varies):
        return (rows,) * (Varies.BY_ROW in varies) + (epilogue.width,) * (
            Varies.BY_COLUMN in varies
        )

    return [ArrayInfo(shape(epilogue.varies[k]), epilogue.values[k].dtype) for k in indices]


def fused_call(epilogue, rows, size, op="sum"):
    sides = (infos_of(epilogue, side, rows) for side in (epilogue.inputs, epilogue.results))
    return check_fused(epilogue, *sides, size, op)


def placed(values, shift):
    """A copy that starts `shift` elements after a 16-byte boundary."""
    memory = np.zeros(values.nbytes + 16 + shift * values.itemsize, np.uint8)
    start = -memory.ctypes.data % 16 + shift * values.itemsize
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def random_arrays(infos, rng, shift=0):
    def draw(shape, dtype):
        values = np.asarray(rng.normal(0, 3, shape))
        return (
            values > 0
            if dtype.kind == "b"
            else values.astype("i8" if dtype.kind in "iu" else dtype)
        )

    return [placed(np.asarray(draw(*info)).astype(info.dtype), shift) for info in infos]


def expected_results(call, inputs_by_rank):
    total = reduce_in_order([inputs[0] for inputs in inputs_by_rank], call.options["op"])
    results = [[np.empty(*info) for info in call.results(0)] for _ in inputs_by_rank]
    for inputs, outputs in zip(inputs_by_rank, results, strict=True):
        run_with_numpy(call.spec.epilogue, [total, *inputs[1:]], outputs)
    return results


def every_op(dtype, width=400):
    """Row i is op i of a row of the total and one of another input, as float64 or int64. Gives the
    epilogue, the ops' names, and inputs that hold every pair of some awkward values."""
    is_float = dtype in TOTAL_TYPES
    make, wide = (
        EpilogueBuilder(width, dtype if is_float else F32),
        np.dtype("f8" if is_float else "i8"),
    )
    a = make.convert(make.total, dtype)
    b, chosen = make.input(dtype, Varies.EVERYWHERE), make.input(I32, Varies.BY_ROW)
    less = make.apply("compare", a, b, dtype=BOOL, detail="LT")
    ops = {f"compare {d}": make.apply("compare", a, b, dtype=BOOL, detail=d) for d in COMPARISONS}
    ops |= {f"convert {to}": make.convert(a, to) for to in VALUE_TYPES}
    ops |= {"select": make.apply("select", less, a, b), "not bool": make.apply("not", less)}
    ops["is-finite"] = make.apply("is-finite", make.total, dtype=BOOL)
    for opcode, (arity, kinds, compute) in POINTWISE.items():
        if compute and opcode not in ops and kind_of(dtype) in kinds and can_apply(opcode, dtype):
            ops[opcode] = make.apply(opcode, *(b, a, make.constant(3, dtype))[:arity])
    result = make.constant(0, wide)
    for row, value in enumerate(ops.values()):
        is_row = make.apply("compare", chosen, make.constant(row, I32), dtype=BOOL, detail="EQ")
        result = make.apply("select", is_row, make.convert(value, wide), result)
    awkward = [
        0.0,
        -0.0,
        0.5,
        -0.5,
        1,
        -1,
        1.5,
        2.5,
        -2.5,
        0.3,
        7,
        127.5,
        -128,
        255,
        300,
        1e-7,
        1e30,
    ]
    pairs = np.array(np.meshgrid(*[[*awkward, np.inf, -np.inf, np.nan]] * 2)).reshape(2, 1, -1)
    with np.errstate(all="ignore"):
        x, y = np.repeat(pairs, len(ops), axis=1)
        arrays = [
            x.astype(make.values[0].dtype),
            convert(np, y, dtype),
            np.arange(len(ops), dtype=I32),
        ]
    return make.build(result), list(ops), arrays


def ops_that_differ(names, found, expected, dtype):
    """Those from a library of functions may differ in their last bits."""
    exact = (
        "compare",
        "convert",
        "select",
        "add",
        "subtract",
        "multiply",
        "divide",
        "sqrt",
        "rsqrt",
    )
    exact += (
        "floor",
        "ceil",
        "round",
        "maximum",
        "minimum",
        "clamp",
        "sign",
        "negate",
        "remainder",
    )

    def agrees(name, a, b):
        if dtype not in TOTAL_TYPES or name.startswith(exact):
            signs = (np.signbit(a) == np.signbit(b)) | (a != a)
            return np.array_equal(a, b, equal_nan=True) and signs.all()
        info = ml_dtypes.finfo(dtype)
        return np.allclose(a, b, 8 * float(info.eps), float(info.tiny), equal_nan=True)

    return [row[0] for row in zip(names, found, expected, strict=True) if not agrees(*row)]
