// What a rank does by itself around an exchange of tokens, as ops/row_steps.py defines it.
// Each array comes with its extent. A place outside its array counts as -1, so nothing strays even
// after a call has failed.
#include "token_rows.cuh"

struct Extent {
  u32 rows, row_bytes;

  u32 words() const { return row_bytes / sizeof(u32); }
};

template <bool WHOLE>
inline void scatter(char* rows, const u32* places, Extent of_places, char* target, Extent of_target) {
  constexpr u32 DEPTH = WHOLE ? 4 : 1;
  const u32 bytes = of_target.row_bytes;
  FOR_EACH_TILE(tile, Tile<DEPTH>(of_places.rows, bytes)) {
    const u32 row = tile.row, at = tile.at;
    Packet packets[DEPTH] = {};
    bool is_loaded = false;
#pragma unroll 1
    for (u32 column = 0; column < of_places.words(); ++column) {
      const u32 place = places[row * of_places.words() + column];
      if (place >= of_target.rows) continue;
      if (!is_loaded) {
        FOR_EACH(k, DEPTH) packets[k] = row_of<WHOLE>(rows, row, bytes).get(at + k * TILE_STRIDE);
      }
      is_loaded = true;
      FOR_EACH(k, DEPTH) row_of<WHOLE>(target, place, bytes).set(at + k * TILE_STRIDE, packets[k]);
    }
  }
}

KERNEL scatter_rows(char* rows, Extent, const u32* places, Extent of_places, char* target,
                    Extent of_target) {
  await_previous_kernel();
  if (aligned(rows, target, of_target.row_bytes)) scatter<true>(rows, places, of_places, target, of_target);
  else scatter<false>(rows, places, of_places, target, of_target);
}

template <bool WHOLE>
inline void sum(char* rows, Extent of_rows, const u32* places, Extent of_places,
                const float* weights, char* target) {
  constexpr u32 DEPTH = WHOLE ? 2 : 1;
  const u32 bytes = of_rows.row_bytes, columns = of_places.words();
  FOR_EACH_TILE(tile, Tile<DEPTH>(of_places.rows, bytes)) {
    const u32 row = tile.row, at = tile.at;
    Sums sums[DEPTH];
    bool has_places = false;
#pragma unroll 1
    for (u32 entry = row * columns; entry < (row + 1) * columns; ++entry) {
      if (places[entry] >= of_rows.rows) continue;
      has_places = true;
      const auto source = row_of<WHOLE>(rows, places[entry], bytes);
      Packet packets[DEPTH];
      FOR_EACH(k, DEPTH) packets[k] = source.get(at + k * TILE_STRIDE);
      FOR_EACH(k, DEPTH) sums[k].add(packets[k], weights[entry]);
    }
    if (!has_places) continue;
    FOR_EACH(k, DEPTH) sums[k].template store<WHOLE>(target, row, bytes, at + k * TILE_STRIDE);
  }
}

KERNEL sum_rows(char* rows, Extent of_rows, const u32* places, Extent of_places,
                const float* weights, Extent, char* target, Extent) {
  await_previous_kernel();
  if (aligned(rows, target, of_rows.row_bytes)) sum<true>(rows, of_rows, places, of_places, weights, target);
  else sum<false>(rows, of_rows, places, of_places, weights, target);
}

struct Prefix {
  u32 before, total;
};

// Adds up `own` over the earlier threads of the block, and over all.
inline Prefix block_prefix(u32 own) {
  __shared__ u32 of_warps[WARP];
  u32 within = own;
  FOR_EACH(step, 5) {
    const u32 earlier = __shfl_sync(~0u, within, (lane_id() - (1 << step)) % WARP);
    if (lane_id() >= 1 << step) within += earlier;
  }
  if (lane_id() == WARP - 1) of_warps[threadIdx.x / WARP] = within;
  __syncthreads();
  Prefix prefix = {within - own, 0};
  for (u32 warp = 0; warp < blockDim.x / WARP; ++warp) {
    prefix.before += warp < threadIdx.x / WARP ? of_warps[warp] : 0;
    prefix.total += of_warps[warp];
  }
  __syncthreads();
  return prefix;
}

// To sort, a block takes an expert, and each of its threads a run of the rows of ids.
struct Run {
  const i32* ids;
  u32 columns, begin, end;

  Run(const i32* ids, Extent extent) : ids(ids), columns(extent.words()) {
    const u32 length = (extent.rows + blockDim.x - 1) / blockDim.x;
    begin = least(threadIdx.x * length, extent.rows), end = least(begin + length, extent.rows);
  }

  bool names(u32 row, i32 expert) const {
    bool found = false;
    for (u32 column = 0; column < columns; ++column) found |= ids[row * columns + column] == expert;
    return found;
  }

  u32 count(i32 expert) const {
    u32 found = 0;
    for (u32 row = begin; row < end; ++row) found += names(row, expert);
    return found;
  }
};

KERNEL count_by_expert(const i32* ids, Extent of_ids, u32* counts, Extent, u32 first_expert) {
  await_previous_kernel();
  const u32 total = block_prefix(Run(ids, of_ids).count(first_expert + blockIdx.x)).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

KERNEL place_by_expert(const i32* ids, Extent of_ids, const u32* counts, Extent, u32* offsets,
                       Extent, i32* places, Extent, u32 first_expert, u32 align) {
  await_previous_kernel();
  u32 padded = 0;
  for (u32 earlier = threadIdx.x; earlier < blockIdx.x; earlier += blockDim.x) {
    padded += (counts[earlier] + align - 1) / align * align;
  }
  const u32 offset = block_prefix(padded).total;
  if (threadIdx.x == 0) offsets[blockIdx.x] = offset;
  const Run run(ids, of_ids);
  const i32 expert = first_expert + blockIdx.x;
  u32 place = offset + block_prefix(run.count(expert)).before;
  for (u32 row = run.begin; row < run.end; place += run.names(row++, expert)) {
    for (u32 entry = row * run.columns; entry < (row + 1) * run.columns; ++entry) {
      if (ids[entry] == expert) places[entry] = place;
      else if (ids[entry] < 0 && blockIdx.x == 0) places[entry] = -1;
    }
  }
}
