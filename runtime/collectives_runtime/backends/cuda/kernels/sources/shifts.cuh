// Window offsets that live in device memory, read and clamped where they are used.
#pragma once
#include "primitives.cuh"

struct Shift {
  const void* start;
  u64 limit;
  i64 stride;
  u64 width;  // of the start, in bytes; 0 for a shift that is not used
  u64 sign_bit;  // 0 for an unsigned start

  i64 bytes(u64 raw_start) const {
    const i64 clamped = raw_start < limit ? raw_start : limit;
    return raw_start & sign_bit ? 0 : clamped * stride;
  }
};

struct Arrays {
  char* input;
  char* output;
};

// Both sides together, so that their loads overlap.
inline void apply(const Shift (&pair)[2], Arrays& arrays) {
  const u64 input_start = load_unsigned(pair[0].start, pair[0].width);
  const u64 output_start = load_unsigned(pair[1].start, pair[1].width);
  arrays.input += pair[0].bytes(input_start);
  arrays.output += pair[1].bytes(output_start);
}

inline Arrays shifted(Arrays arrays, const Shift (*shifts)[2], u32 count) {
  if (count) {
    apply(shifts[0], arrays);  // the usual case, and quicker outside the loop
#pragma unroll 1
    for (u32 k = 1; k < count; ++k) apply(shifts[k], arrays);
  }
  return arrays;
}
