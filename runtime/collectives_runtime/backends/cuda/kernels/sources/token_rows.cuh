// Tokens as rows: how a grid shares them out, and how they are added.
#pragma once
#include "reduction.cuh"

// A tile is DEPTH packets for each lane of a warp, this far apart, and lies within one row.
constexpr u32 TILE_STRIDE = WARP * PACKET;

// Calls visit(row, offset of the lane's first packet), in whole warps, until that returns false.
// Neighbouring tiles go to different blocks, so that a few rows still use many multiprocessors.
template <u32 DEPTH, class Visit>
__forceinline__ bool for_each_tile(u32 rows, u32 row_bytes, Visit visit) {
  const u32 per_row = (row_bytes + DEPTH * TILE_STRIDE - 1) / (DEPTH * TILE_STRIDE);
  const u32 first = threadIdx.x / WARP * gridDim.x + blockIdx.x, warps = thread_count() / WARP;
#pragma unroll 1
  for (u32 tile = first; tile < rows * per_row; tile += warps) {
    const u32 at = tile % per_row * DEPTH * TILE_STRIDE + lane_id() * PACKET;
    if (!visit(tile / per_row, at)) return false;
  }
  return true;
}

template <bool WHOLE>
inline Piece<WHOLE> row_of(char* array, u32 row, u32 row_bytes) {
  return {array + u64{row} * row_bytes, row_bytes};
}

inline u32 in_whole_packets(u32 bytes) { return (bytes + PACKET - 1) / PACKET * PACKET; }

// Of packets of Elements. They start at zero, are held in float32, and are rounded once, to RESULT.
class Sums {
 public:
  void add(Packet packet, float weight = 1) {
    struct Pairs {
      Pair<Element> at[LANES / 2];
    };
    const Pairs pairs = bit_cast<Pairs>(packet);
    FOR_EACH(k, LANES) totals_[k] += weight * widen(pairs.at[k / 2][k % 2]);
  }

  // `row_bytes` and `at` are those of the rows that were added.
  template <bool WHOLE>
  void store(char* array, u32 row, u32 row_bytes, u32 at) const {
    const auto scaled = [](u32 bytes) -> u32 { return bytes / sizeof(Element) * sizeof(RESULT); };
    constexpr u32 BYTES = LANES * sizeof(RESULT), COUNT = (BYTES + PACKET - 1) / PACKET;
    Pair<RESULT> pairs[LANES / 2];
    FOR_EACH(k, LANES / 2) pairs[k] = Pair<RESULT>::rounded(totals_[2 * k], totals_[2 * k + 1]);
    Packet packets[COUNT] = {};
    memcpy(packets, pairs, BYTES);
    auto target = row_of<WHOLE && BYTES >= PACKET>(array, row, scaled(row_bytes));
    if (BYTES < PACKET) target.bytes = least(target.bytes, scaled(at) + BYTES);
    FOR_EACH(k, COUNT) target.set(scaled(at) + k * PACKET, packets[k]);
  }

 private:
  float totals_[LANES] = {};
};
