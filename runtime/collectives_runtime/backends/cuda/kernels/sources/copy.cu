// Packs and unpacks: a copy between strided arrays at offsets that may live on the device.
// It touches only this rank's memory, so the stream orders it.
#include "pieces.cuh"
#include "shifts.cuh"

struct Copy {
  Arrays unshifted;
  i64 count;  // of units
  u32 unit;  // bytes; divides every address and stride
  u32 dimensions;
  u32 shift_count;
  struct {
    i64 extent, target_stride, source_stride;
  } innermost_first[MAX_COPY_DIMENSIONS];
  Shift shifts[MAX_COPY_SHIFTS][2];
};

template <class Unit, class Index>
inline void run(const Copy& copy, char* target, const char* source) {
  FOR_EACH_INDEX(i, copy.count) {
    Index rest = i;
    i64 to = 0, from = 0;
#pragma unroll 1
    for (u32 d = 0; d < copy.dimensions; ++d) {
      const auto& dimension = copy.innermost_first[d];
      Index index = rest;
      if (d + 1 < copy.dimensions) {
        rest /= static_cast<Index>(dimension.extent);
        index -= rest * dimension.extent;
      }
      to += index * dimension.target_stride;
      from += index * dimension.source_stride;
    }
    *reinterpret_cast<Unit*>(target + to) = *reinterpret_cast<const Unit*>(source + from);
  }
}

template <class Unit>
inline void run(const Copy& copy) {
  const auto [source, target] = shifted(copy.unshifted, copy.shifts, copy.shift_count);
  // Dividing 64-bit integers is several times slower.
  if (copy.count >> 32) run<Unit, u64>(copy, target, source);
  else run<Unit, u32>(copy, target, source);
}

KERNEL copy(const __grid_constant__ Copy copy) {
  switch (copy.unit) {
    case 16: return run<Packet>(copy);
    case 8: return run<u64>(copy);
    case 4: return run<u32>(copy);
    case 2: return run<u16>(copy);
    default: return run<u8>(copy);
  }
}
