"""`wire_for` and wire.cu keep the numeric contract, around a stand-in for NCCL's reduction."""

import ctypes
import functools

import ml_dtypes
import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.backends.cuda.nccl.reductions import wire_for
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops import numerics
from collectives_runtime.ops.numerics import kind_of, reduce_in_order, simplest_form
from tests.support.emulator import EmulatedLaunch, load

#: Nothing promises that NCCL's minimum and maximum keep NaN.
ON_NCCL = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}
#: So that one build holds both kernels.
BOTH_WAYS = (
    "wire.cu",
    "  FOR_EACH_INDEX(i, count) off_wire(wire[i], ranks, out[i]);\n}",
    """FOR_EACH_INDEX(i, count) off_wire(wire[i], ranks, out[i]); }
    KERNEL convert(void* from, void* to, i64 count, u64 ranks) {
      if (ranks) from_wire((Wire*)from, (Element*)to, count, ranks);
      else to_wire((Element*)from, (Wire*)to, count);
    }""",
)


def is_defined(dtype, op):
    try:
        numerics.check_reducible(dtype, op)
    except ArgumentError:
        return False
    return True


CASES = [(t.name, op) for t in numerics.REDUCIBLE for op in numerics.OPERATORS if is_defined(t, op)]


def nccl_reduces(parts, wire):
    """In the wire's own type, from the last rank to the first."""
    if wire.op == "avg":
        parts = parts * wire.dtype.type(1 / len(parts))
    return functools.reduce(ON_NCCL[wire.op], parts[::-1])


def convert(array, dtype, variant, ranks=0):
    out = np.full(array.size + 1, 77, dtype)
    values = map(ctypes.c_uint64, (array.ctypes.data, out.ctypes.data, array.size, ranks))
    EmulatedLaunch(load(variant, "convert", edit=BOTH_WAYS), 1, 4, *values).launch()
    assert out[-1] == np.array(77).astype(dtype), "the wire's type is wider than wire_for says"
    return out[:-1].reshape(array.shape)


@np.errstate(all="ignore")
def through_nccl(parts, op):
    dtype, ranks = parts.dtype, len(parts)
    wire, variant = wire_for(dtype, op, ranks), KernelVariant.reducing("wire", dtype, op)
    if wire.converts:
        return convert(
            nccl_reduces(convert(parts, wire.dtype, variant), wire), dtype, variant, ranks
        )
    total = nccl_reduces(parts.view(wire.dtype), wire)
    if wire.divides:
        total = (total.astype(numerics.arithmetic_dtype(wire.dtype)) / ranks).astype(wire.dtype)
    return total.view(dtype)


def values_of(dtype, op):
    """Those whose sums and products are exact in any order."""
    if dtype.kind == "b":
        return np.uint8([0, 1, 2, 255]).view(bool)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([0, 1, 3, limits.min, limits.max, limits.max // 3], dtype)
    values = [0.0, -0.0, 1, -2, 3, 0.5, np.nan, -np.nan, np.inf, -np.inf]
    if op in ("min", "max"):
        limits = ml_dtypes.finfo(dtype)
        values += [limits.min, limits.max, limits.smallest_subnormal, -limits.smallest_subnormal]
    return np.array(values, np.float64).astype(dtype)


def assert_same_values(got, wanted):
    if kind_of(got.dtype) == "f":
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(*(a.view("u1") if a.dtype == bool else a for a in (got, wanted)))


@pytest.mark.parametrize(("dtype", "op"), CASES)
def test_every_type_and_operator_gives_the_reference_values(dtype, op):
    form, simplest_op = simplest_form(dtype := np.dtype(dtype), op)
    if form.kind == "c" or (dtype.kind in "iu" and simplest_op in ("and", "or", "xor")):
        assert wire_for(dtype, op, 2) is None
        return
    values = values_of(form, op)
    for ranks in (2, 3):
        parts = values[np.indices([len(values)] * ranks).reshape(ranks, -1)].view(dtype)
        assert_same_values(through_nccl(parts, op), reduce_in_order(parts, op))


@pytest.mark.parametrize("ranks", [2, 3, 4, 6])
def test_a_float16_average_does_not_overflow(ranks):
    parts = np.tile(np.float16([65504, -65504, 49152]), (ranks, 1))
    assert_same_values(through_nccl(parts, "avg"), parts[0])


@pytest.mark.parametrize("ranks", [255, 256, 257])
def test_an_xor_of_bools_survives_the_wrapping_of_its_sum(ranks):
    assert through_nccl(np.ones((ranks, 1), bool), "xor").tolist() == [ranks % 2 == 1]


def test_the_codes_are_those_of_nccls_header():
    calls = ("bfloat16", "avg"), ("float64", "prod"), ("int8", "min"), ("float32", "max")
    codes = [wire_for(np.dtype(dtype), op, 8).codes for dtype, op in calls]
    assert codes == [(9, 4), (8, 1), (0, 3), (2, 2)]
