// An epilogue by itself, on a total that is already in memory. Rows may have any width, so each
// reduction is a pass over the row, and the results are a last one. In place is safe, because
// nothing is written before that pass, in which a thread reads its packet before it writes it.
#include "rows.cuh"

// The threads that share a row. They lie in one block.
constexpr u32 THREADS = TEAM < TREE_PACKETS ? TEAM : TREE_PACKETS;

template <bool WHOLE>
inline Stretch stretch_at(const EpilogueArrays& arrays, Place place, Reduced reduced) {
  Stretch stretch = {place, reduced};
  stretch.read<WHOLE, false, 0>(arrays);
  return stretch;
}

template <bool WHOLE>
inline void run_pointwise(const EpilogueArrays& arrays, u64 rows) {
  FOR_EACH_INDEX(i, rows * ROW_PACKETS) {
    const Place place = {u64(i), i / ROW_PACKETS, i % ROW_PACKETS, true};
    stretch_at<WHOLE>(arrays, place, {}).template write<WHOLE, false, false>(arrays);
  }
}

template <bool WHOLE>
inline void run_by_rows(const EpilogueArrays& arrays, u64 rows) {
  BlockReduction<THREADS, 1> block;
  const u64 height = blockDim.x / THREADS;
  for (u64 top = blockIdx.x * height; top < rows; top += gridDim.x * height) {
    const u64 row = top + threadIdx.x / THREADS;
    Reduced reduced = {};
    const auto pass = [&](auto visit) {
#pragma unroll 1
      for (u64 tree = 0; tree < ROW_PACKETS; tree += THREADS) {
        const u64 packet = tree + threadIdx.x % THREADS;
        const Place place = {row * ROW_PACKETS + packet, row, packet, row < rows};
        visit(stretch_at<WHOLE>(arrays, place, reduced));
      }
    };
    for_each_reduction([&](auto reduction) {
      using R = decltype(reduction);
      auto total = R::neutral();
      pass([&](const Stretch& stretch) {
        typename R::Type tree[] = {stretch.reduce<R, THREADS>()};
        block.join_warps<R>(tree, [](u32) { return true; });
        total = R::combine(total, tree[0]);
      });
      R::within(reduced) = total;
      return true;
    });
    pass([&](const Stretch& stretch) {
      stretch.write<WHOLE, false, false>(arrays);
      stretch.write<WHOLE, false, true>(arrays);
    });
  }
}

template <bool WHOLE>
inline void run(const EpilogueArrays& arrays, u64 rows) {
  if constexpr (REDUCES) run_by_rows<WHOLE>(arrays, rows);
  else run_pointwise<WHOLE>(arrays, rows);
}

KERNEL epilogue(const __grid_constant__ EpilogueArrays arrays, u64 rows) {
  await_previous_kernel();
  if (is_whole(arrays)) run<ROWS_ARE_WHOLE>(arrays, rows);
  else run<false>(arrays, rows);
}
