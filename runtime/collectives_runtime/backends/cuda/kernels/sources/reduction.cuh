// The numeric contract, for one ELEMENT type and OPERATOR: combine in group order, hold narrow
// floats in float32, and round once. numerics.py is the same in NumPy.
#pragma once
#include "pieces.cuh"

// Any byte but 0 is true.
struct Bool {
  u8 byte;
};
struct E4M3 {
  u8 bits;
};
struct E5M2 {
  u8 bits;
};
struct Float16 {
  static constexpr u32 FRACTION_BITS = 10;
  u16 bits;
};
struct BFloat16 {
  static constexpr u32 FRACTION_BITS = 7;
  u16 bits;
};
template <class Real>
struct Complex {
  Real real, imag;
};

// Products are rounded before they are added: the kernels are compiled without contraction.
template <class Real>
inline Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// Sums and products of integers come here unsigned, so they wrap.
template <class T>
inline T widen(T value) { return value; }
inline u32 widen(Bool value) { return value.byte != 0; }
inline u32 widen(u8 value) { return value; }
inline u32 widen(u16 value) { return value; }
inline float widen(E5M2 value) { return from_float16(value.bits << 8); }
inline float widen(E4M3 value) {
  const u32 magnitude = value.bits & 0x7f, sign = value.bits & 0x80;
  return from_float16(magnitude == 0x7f ? 0x7e00 : sign << 8 | magnitude << 7) * 256;
}
inline float widen(Float16 value) { return from_float16(value.bits); }
inline float widen(BFloat16 value) { return bit_cast<float>(static_cast<u32>(value.bits) << 16); }

// The hardware's conversions saturate. This one overflows to the code MOST, as NumPy's does.
template <u32 FRACTION_BITS, u32 BIAS, u32 MOST>
inline u8 to_float8(float value) {
  constexpr u32 DROPPED = 23 - FRACTION_BITS, ROUNDER = (128 - BIAS + DROPPED) << 23;
  const u32 sign = bit_cast<u32>(value) >> 24 & 0x80, bits = bit_cast<u32>(value) & 0x7fffffff;
  // The rounder's last place is the smallest subnormal, so the addition does the rounding.
  const u32 subnormal = bit_cast<u32>(bit_cast<float>(bits) + bit_cast<float>(ROUNDER)) - ROUNDER;
  const u32 half = (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
  const u32 normal = least((bits - ((127 - BIAS) << 23) + half) >> DROPPED, MOST);
  return sign | (value != value ? 0x7f : bits < (128 - BIAS) << 23 ? subnormal : normal);
}

template <class Wide, class T>
inline void narrow(Wide value, T& to) { to = value; }
inline void narrow(u32 value, Bool& to) { to.byte = value; }
inline void narrow(float value, E4M3& to) { to.bits = to_float8<3, 7, 0x7f>(value); }
inline void narrow(float value, E5M2& to) { to.bits = to_float8<2, 15, 0x7c>(value); }
inline void narrow(float value, Float16& to) { to.bits = to_float16(value); }
inline void narrow(float value, BFloat16& to) { to.bits = to_bfloat16(value); }

template <class T>
constexpr bool IS_HALF = false;
template <>
constexpr bool IS_HALF<Float16> = true;
template <>
constexpr bool IS_HALF<BFloat16> = true;

// Two neighbours.
template <class T, bool = IS_HALF<T>>
struct Pair {
  T both[2];

  T operator[](u32 k) const { return both[k]; }

  template <class Wide>
  static Pair rounded(Wide first, Wide second) {
    Pair pair;
    narrow(first, pair.both[0]), narrow(second, pair.both[1]);
    return pair;
  }
};

// 16-bit floats stay in one word, which the hardware rounds, adds and multiplies at once. That has
// the bits of going through float32, which is wide enough that rounding twice changes nothing.
template <class T>
struct Pair<T, true> {
  static constexpr bool BFLOAT = T::FRACTION_BITS == 7;
  static constexpr u32 SIGNS = 0x80008000, ONES = BFLOAT ? 0x3f803f80 : 0x3c003c00;
  u32 bits;

  T operator[](u32 k) const { return {u16(bits >> 16 * k)}; }

  static Pair rounded(float first, float second) { return {to_halves<BFLOAT>(first, second)}; }
  static Pair rounded(double first, double second) {
    static_assert(!BFLOAT);
    return {to_float16(first) | u32{to_float16(second)} << 16};
  }

  Pair operator+(Pair other) const { return {multiply_add_halves<BFLOAT>(other.bits, ONES, bits)}; }
  Pair operator-(Pair other) const { return *this + Pair{other.bits ^ SIGNS}; }
  Pair operator*(Pair by) const { return {multiply_add_halves<BFLOAT>(bits, by.bits, SIGNS)}; }
};

enum class Operator { SUM, AVG, PROD, MIN, MAX, AND, OR, XOR };

template <Operator OP = Operator::OPERATOR, class T>
inline T combine(T a, T b) {
  if constexpr (OP == Operator::SUM || OP == Operator::AVG) return a + b;
  else if constexpr (OP == Operator::PROD) return a * b;
  else if constexpr (OP == Operator::MIN) return b < a || b != b ? b : a;  // NaN wins
  else if constexpr (OP == Operator::MAX) return b > a || b != b ? b : a;
  else if constexpr (OP == Operator::AND) return a & b;
  else if constexpr (OP == Operator::OR) return a | b;
  else return a ^ b;
}

using Element = ELEMENT;
constexpr u32 LANES = PACKET / sizeof(Element);

// Combines part(0) to part(count - 1), and does not round.
template <Operator OP = Operator::OPERATOR, class Part>
inline auto wide_total(u32 count, u32 divisor, Part part) {
  auto total = widen(part(0));
#pragma unroll 8
  for (u32 r = 1; r < count; ++r) total = combine(total, widen(part(r)));
  if constexpr (OP == Operator::AVG) total = total / static_cast<decltype(total)>(divisor);
  return total;
}

template <class T = Element>
inline Packet reduce(const Packet (&packets)[RANKS]) {
  if constexpr (IS_HALF<T>) {
    struct Pairs {
      Pair<T> at[LANES / 2];
    } parts[RANKS], result;
    FOR_EACH_RANK(r) parts[r] = bit_cast<Pairs>(packets[r]);
    FOR_EACH(k, LANES / 2) {
      const auto total = [&](u32 half) {
        return wide_total(RANKS, RANKS, [&](u32 r) { return parts[r].at[k][half]; });
      };
      const bool is_one_addition = RANKS == 2 && Operator::OPERATOR == Operator::SUM;
      result.at[k] = is_one_addition ? parts[0].at[k] + parts[RANKS - 1].at[k]
                                     : Pair<T>::rounded(total(0), total(1));
    }
    return bit_cast<Packet>(result);
  } else {
    struct Lanes {
      T at[LANES];
    } parts[RANKS], result;
    FOR_EACH_RANK(r) parts[r] = bit_cast<Lanes>(packets[r]);
    FOR_EACH(k, LANES) {
      narrow(wide_total(RANKS, RANKS, [&](u32 r) { return parts[r].at[k]; }), result.at[k]);
    }
    return bit_cast<Packet>(result);
  }
}
