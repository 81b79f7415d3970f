// Tokens as rows: how a grid shares them out, and how they are added.
#pragma once
#include "reduction.cuh"

// A tile is DEPTH packets for each lane of a warp, this far apart, and lies within one row.
constexpr u32 TILE_STRIDE = WARP * PACKET;

// A lane's place in the tiles that its warp takes. Blocks take turns, a run of tiles at a time:
// over gigabytes, runs of one tile or of a block's whole share are up to a fifth slower.
// ONCE promises a warp for each tile. Runs of one then save instructions.
template <u32 DEPTH = 1, bool ONCE = false>
class Tile {
 public:
  u32 row, at;  // the offset of the lane's first packet

  // The first. `backwards` begins with the warps that would otherwise be the last to get one.
  Tile(u32 rows, u32 row_bytes, bool backwards = false)
      : per_row_((row_bytes + BYTES - 1) / BYTES), count_(rows * per_row_),
        run_(ONCE ? 1 : least((count_ + gridDim.x - 1) / gridDim.x, LONGEST_RUN)),
        run_end_((blockIdx.x + 1) * run_) {
    const u32 warp = backwards ? blockDim.x / WARP - 1 - threadIdx.x / WARP : threadIdx.x / WARP;
    go_to(ONCE ? warp * gridDim.x + blockIdx.x : blockIdx.x * run_ + warp);
  }

  bool exists() const { return index_ < count_; }

  // Gives whether there is one.
  bool advance() { return !ONCE && (go_to(index_ + blockDim.x / WARP), exists()); }

  // If the rows lay one after another, each padded to whole tiles.
  u32 offset() const { return index_ * BYTES + lane_id() * PACKET; }

 private:
  static constexpr u32 BYTES = DEPTH * TILE_STRIDE, LONGEST_RUN = 128;
  u32 per_row_, count_, run_, run_end_, index_;

  // A run that is shorter than the block's warps is its only one, so no step passes over two.
  void go_to(u32 index) {
    if (!ONCE && index >= run_end_) index += (gridDim.x - 1) * run_, run_end_ += gridDim.x * run_;
    index_ = index;
    row = index_ / per_row_, at = index_ % per_row_ * BYTES + lane_id() * PACKET;
  }
};

#define FOR_EACH_TILE(tile, first)        \
  if (auto tile = (first); tile.exists()) \
    _Pragma("unroll 1") for (bool goes_on = true; goes_on; goes_on = tile.advance())

template <bool WHOLE, bool ONCE = false>
inline Piece<WHOLE, ONCE> row_of(char* array, u32 row, u32 row_bytes) {
  return {array + u64{row} * row_bytes, row_bytes};
}

constexpr u32 in_whole_packets(u32 bytes) { return (bytes + PACKET - 1) / PACKET * PACKET; }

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
    auto target = row_of<WHOLE && BYTES >= PACKET, STREAMS>(array, row, scaled(row_bytes));
    if (BYTES < PACKET) target.bytes = least(target.bytes, scaled(at) + BYTES);
    FOR_EACH(k, COUNT) target.set(scaled(at) + k * PACKET, packets[k]);
  }

 private:
  float totals_[LANES] = {};
};
