#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

// What a thread moves at once.
struct alignas(16) Packet {
  u64 low, high;
};
constexpr u32 PACKET = sizeof(Packet), WARP = 32;

inline bool operator==(Packet a, Packet b) { return a.low == b.low && a.high == b.high; }

inline Packet select(bool first, Packet a, Packet b) {
  return {first ? a.low : b.low, first ? a.high : b.high};
}

inline u32 least(u32 a, u32 b) { return a < b ? a : b; }

template <class To, class From>
inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
