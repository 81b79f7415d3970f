"""Triton functions that generated kernels call, where Triton leaves corner cases open."""
# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as part of a kernel, so only its own may appear here.

import triton
import triton.language as tl


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def bitwise_and(a, b):
    return a & b


@triton.jit
def bitwise_or(a, b):
    return a | b


@triton.jit
def bitwise_xor(a, b):
    return a ^ b


@triton.jit
def safe_divisor(b):
    """One in place of 0, and of the -1 that overflows the smallest integer."""
    undefined = b == 0
    if b.dtype.is_int_signed():
        undefined |= b == -1
    return tl.where(undefined, 1, b).to(b.dtype)


@triton.jit
def integer_divide(a, b):
    quotient = a // safe_divisor(b)
    if b.dtype.is_int_signed():
        quotient = tl.where(b == -1, -a, quotient)
    return tl.where(b == 0, ~b, quotient)


@triton.jit
def integer_remainder(a, b):
    return tl.where(b == 0, a, a % safe_divisor(b))


@triton.jit
def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result, square, bits = base * 0 + 1, base, exponent
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where(bits & 1 != 0, result * square, result)
        square *= square
        bits >>= 1
    if base.dtype.is_int_signed():
        result = tl.where((exponent < 0) & (tl.abs(base) != 1), 0, result)
    return result


@triton.jit
def saturate(x, dtype: tl.constexpr, lowest: tl.constexpr, highest: tl.constexpr):
    """Convert a float to an integer type; NaN becomes 0."""
    too_large = x >= (highest + 1) * 1.0
    inside = tl.where(too_large | (x != x), 0.0, tl.maximum(x, lowest * 1.0))
    return tl.where(too_large, tl.full((), highest, dtype), inside.to(dtype))


@triton.jit
def split_leading_bits(x):
    """A float32 as its leading 8 bits, in bfloat16, and the exact rest. Cutting cannot overflow."""
    bits = x.to(tl.uint32, bitcast=True)
    leading = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return leading, x - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def split_in_three(x):
    # Adding zero sets a NaN's leading bits, so that it is not cut down to an infinity.
    high, rest = split_leading_bits(x + 0.0)
    middle, rest = split_leading_bits(rest)
    low, _ = split_leading_bits(rest)
    return high, middle, low


@triton.jit
def float32_dot(a, b):
    """A product on tensor cores that keeps all 24 bits of its operands; TF32 would keep 11."""
    a_high, a_middle, a_low = split_in_three(a)
    b_high, b_middle, b_low = split_in_three(b)
    small = tl.dot(a_low, b_high)
    small = tl.dot(a_high, b_low, small)
    small = tl.dot(a_middle, b_middle, small)
    small = tl.dot(a_middle, b_high, small)
    small = tl.dot(a_high, b_middle, small)
    # The rest of an infinity is NaN. The high parts alone give the right result then.
    return tl.dot(a_high, b_high, tl.where(small == small, small, 0.0))
