// What an epilogue's generated code calls. ops/pointwise.py says what each op must give.
#pragma once
#include "reduction.cuh"

template <class T>
inline Pair<T> pair_of(T first, T second) {
  const struct {
    T first, second;
  } both = {first, second};
  return bit_cast<Pair<T>>(both);
}

template <class T>
inline Pair<T> twice(T value) { return pair_of(value, value); }

template <u32 BYTES>
struct UnsignedOf;
template <> struct UnsignedOf<1> { using Type = u8; };
template <> struct UnsignedOf<2> { using Type = u16; };
template <> struct UnsignedOf<4> { using Type = u32; };
template <> struct UnsignedOf<8> { using Type = u64; };
template <u32 BYTES>
using Unsigned = typename UnsignedOf<BYTES>::Type;

template <class T>
inline auto bits_of(T value) { return bit_cast<Unsigned<sizeof(T)>>(value); }

template <class T>
inline T from_bits(u64 bits) { return bit_cast<T>(Unsigned<sizeof(T)>(bits)); }

template <class T>
inline T add(T a, T b) { return a + b; }

template <class T>
inline T multiply(T a, T b) { return a * b; }

// NaN wins. Equal floats differ at most in the sign of zero, and +0 is the larger.
template <class T>
inline T maximum(T a, T b) {
  return a == b ? from_bits<T>(bits_of(a) & bits_of(b)) : a > b || a != a ? a : b;
}

template <class T>
inline T minimum(T a, T b) {
  return a == b ? from_bits<T>(bits_of(a) | bits_of(b)) : a < b || a != a ? a : b;
}

template <class T>
inline T sign_of(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

// A float as an integer. NaN becomes 0.
template <class T, class Real>
inline T saturated(Real x) {
  constexpr bool SIGNED = T(-1) < 0;
  constexpr T MOST = T(~0ull >> (64 - 8 * sizeof(T) + SIGNED)), LEAST = SIGNED ? -MOST - 1 : 0;
  constexpr Real BEYOND = 2 * Real(MOST / 2 + 1);
  return x != x ? 0 : x >= BEYOND ? MOST : x <= Real(LEAST) ? LEAST : T(x);
}
