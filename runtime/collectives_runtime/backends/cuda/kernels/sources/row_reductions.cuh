// A reduction R along rows, among the threads that hold their packets.
//
// It is a binary tree of neighbours over each TREE_PACKETS, and those trees follow in order.
// Padding is neutral, so no bit depends on the grid or on the number of rows. ops/epilogues.py is
// the same in NumPy. Each way takes N rows at once, of which `wanted(n)` says which count.
#pragma once
#include "row_operands.cuh"
#include "sync.cuh"

template <class R, class T, u32 COUNT>
inline T reduce_tree(T (&leaves)[COUNT]) {
#pragma unroll
  for (u32 count = COUNT / 2; count; count /= 2) {
    FOR_EACH(k, COUNT / 2) if (k < count) leaves[k] = R::combine(leaves[2 * k], leaves[2 * k + 1]);
  }
  return leaves[0];
}

// Among each COUNT neighbours of a warp, which all get the result.
template <class R, u32 COUNT, class T>
inline T reduce_warp(T value) {
#pragma unroll
  for (u32 distance = 1; distance < COUNT && distance < WARP; distance *= 2) {
    value = R::combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

constexpr u32 power_of_two_from(u32 count) {
  return count > 1 ? 2 * power_of_two_from((count + 1) / 2) : 1;
}

// Among each THREADS neighbours of a block, all of whose threads make the same calls. Buffers
// alternate, so one barrier is enough for each call.
template <u32 THREADS, u32 MOST_ROWS>
class BlockReduction {
 public:
  template <class R, class T, u32 N, class Wanted>
  bool join_warps(T (&values)[N], Wanted wanted) {
    constexpr u32 WARPS = THREADS / WARP, LEAVES = power_of_two_from(WARPS);
    // One wide load is quicker than the shuffles that it saves.
    constexpr u32 EACH = LEAVES < 4 ? LEAVES : 4;
    if constexpr (WARPS > 1) {
      const auto partials = [sync = sync_ ^= 1](u32 n) { return (T*)buffer(sync, n); };
      const u32 warp = threadIdx.x / WARP, first = threadIdx.x % (LEAVES / EACH) * EACH;
      FOR_EACH(n, N) if (wanted(n) && lane_id() == 0) partials(n)[warp] = values[n];
      __syncthreads();
      FOR_EACH(n, N) if (wanted(n)) {
        const T* team = partials(n) + warp / WARPS * WARPS;
        T leaves[EACH];
        FOR_EACH(k, EACH) leaves[k] = first + k < WARPS ? team[first + k] : R::neutral();
        values[n] = reduce_warp<R, LEAVES / EACH>(reduce_tree<R>(leaves));
      }
    }
    return true;
  }

 private:
  u32 sync_ = 0;

  // Outside the template above, so that all reductions share it.
  static Packet* buffer(u32 sync, u32 row) {
    __shared__ Packet memory[2][MOST_ROWS][WARP * sizeof(double) / PACKET];
    return memory[sync][row];
  }
};

// Among a TEAM that spans blocks, through this rank's workspace.
//
// Visibility: a warp's partial travels with its call and step in one atomic 128-bit write, so it
// is its own signal. Reuse: steps alternate between two buffers. A warp posts step s + 2 after it
// has had every partial of s + 1, which each warp posts after it has read those of s.
class GridReduction {
 public:
  explicit GridReduction(const Sync& sync) : sync_(sync) {}

  template <class R, class T, u32 N, class Wanted>
  bool join_warps(T (&values)[N], Wanted wanted) {
    constexpr u32 WARPS = TEAM / WARP;
    const u64 tag = sync_.step_word(++step_);
    auto& partials = sync_.args.own->partials[step_ % 2];
    const u32 warp = thread_index() / WARP, lane = lane_id();
    FOR_EACH(n, N) {
      store_relaxed_if(wanted(n) && lane == 0, &partials[n][warp], {bits_of(values[n]), tag});
      values[n] = R::neutral();
    }
#pragma unroll 1
    for (u32 leaf = lane; leaf - lane < WARPS; leaf += WARP) {
      Packet seen[N];
      FOR_EACH(n, N) seen[n] = {bits_of(R::neutral()), tag};
      const bool came = sync_.wait([&] {
        FOR_EACH(n, N) {
          const Packet* slot = &partials[n][warp / WARPS * WARPS + leaf];
          load_relaxed_if(wanted(n) && leaf < WARPS, slot, seen[n]);
        }
        bool all = true;
        FOR_EACH(n, N) all &= seen[n].high == tag;
        return all;
      });
      if (!came) return false;
      FOR_EACH(n, N) if (wanted(n)) {
        values[n] = R::combine(values[n], reduce_warp<R, WARP>(from_bits<T>(seen[n].low)));
      }
    }
    return true;
  }

 private:
  const Sync& sync_;
  u32 step_ = 0;
};
