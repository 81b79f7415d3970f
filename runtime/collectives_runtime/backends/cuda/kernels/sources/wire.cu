// Elements as a type on which NCCL's reduction keeps our contract, and back. nccl/reductions.py
// names the same types. It touches only this rank's memory, so the stream orders it.
#include "reduction.cuh"

constexpr Operator OP = Operator::OPERATOR;
constexpr bool COMPARES = OP == Operator::MIN || OP == Operator::MAX;

// Turns a float's bits into an integer that sorts as the float does. It is its own inverse.
template <class Key>
inline Key flipped(Key bits) { return bits < 0 ? bits ^ ~(Key{1} << (8 * sizeof(Key) - 1)) : bits; }

template <class Key, class Float>
inline auto float_to_wire(Float value) {
  constexpr Key LOWEST = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (!COMPARES) return value;
  else return value == value ? flipped(bit_cast<Key>(value))
                             : OP == Operator::MIN ? LOWEST : ~LOWEST;  // so that NaN wins
}

inline auto on_wire(float value) { return float_to_wire<i32>(value); }
inline auto on_wire(double value) { return float_to_wire<i64>(value); }
inline i32 on_wire(i16 value) { return value; }
inline i32 on_wire(u16 value) { return value; }
inline u8 on_wire(Bool value) { return widen(value); }
template <class Narrow>
inline auto on_wire(Narrow value) { return on_wire(widen(value)); }

using Wire = decltype(on_wire(Element{}));

inline void off_wire(Wire total, u64, i16& to) { to = total; }
inline void off_wire(Wire total, u64, u16& to) { to = total; }
inline void off_wire(Wire total, u64, Bool& to) { to.byte = u32(total) & 1; }  // xor is a sum
template <class Float, class Total>
inline void off_wire(Total total, u64 ranks, Float& to) {
  using Wide = decltype(widen(to));
  if constexpr (COMPARES) narrow(bit_cast<Wide>(flipped(total)), to);
  else narrow(OP == Operator::AVG ? total / Wide(ranks) : total, to);
}

KERNEL to_wire(const Element* x, Wire* wire, i64 count) {
  FOR_EACH_INDEX(i, count) wire[i] = on_wire(x[i]);
}

KERNEL from_wire(const Wire* wire, Element* out, i64 count, u64 ranks) {
  FOR_EACH_INDEX(i, count) off_wire(wire[i], ranks, out[i]);
}
