// Window offsets that live in device memory, read and clamped where they are used.
#pragma once
#include "primitives.cuh"

struct Shift {
  const void* start;
  i64 limit;
  i64 stride;
  i64 width;  // of the start, in bytes; negative for a signed type
};

inline u64 non_negative_start(const Shift& shift) {
  i64 start;
  switch (shift.width) {
    case 1: return *static_cast<const u8*>(shift.start);
    case 2: return *static_cast<const u16*>(shift.start);
    case 4: return *static_cast<const u32*>(shift.start);
    case 8: return *static_cast<const u64*>(shift.start);
    case -1: start = *static_cast<const i8*>(shift.start); break;
    case -2: start = *static_cast<const i16*>(shift.start); break;
    case -4: start = *static_cast<const i32*>(shift.start); break;
    default: start = *static_cast<const i64*>(shift.start);
  }
  return start < 0 ? 0 : start;
}

inline char* shifted(char* base, const Shift* shifts, u32 count) {
#pragma unroll 1
  for (u32 k = 0; k < count; ++k) {
    const u64 start = non_negative_start(shifts[k]), limit = shifts[k].limit;
    base += static_cast<i64>(start < limit ? start : limit) * shifts[k].stride;
  }
  return base;
}
