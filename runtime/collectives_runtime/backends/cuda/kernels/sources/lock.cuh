// Keeps a rank's calls off each other's memory where nothing orders them: a graph, and another one
// or an eager call. Nobody waits for it, because the order that won could differ between ranks.
//
// Exclusion: each block takes it before it reads or sends anything, so a call has it from its first
// block on. Visibility: blocks release their work as they count themselves out, and the last one
// acquires all that and unlocks. The next owner acquires that in turn, which stands for the
// boundary between two kernels. Its scope is this GPU, because the system's takes a microsecond:
// what a peer needs of a call that has ended, such as an emptied slot, lies in this GPU's memory.
#pragma once
#include "primitives.cuh"

// In the memory of the GPU that uses it. Whole blocks call both methods.
struct Lock {
  u64 owner;
  u32 finished;

  // False if another call has it.
  bool take(i64 number) {
    bool is_ours = true;
    if (threadIdx.x == 0) {
      const u64 name = number << 1 | 1, found = swap_acquire_on_gpu(&owner, 0, name);
      is_ours = !found || found == name;
    }
    return !__syncthreads_or(!is_ours);
  }

  void give_back(u32 blocks) {
    __syncthreads();
    if (threadIdx.x) return;
    fence_on_gpu();
    if (blocks > 1) {
      if (atomicInc(&finished, blocks - 1) < blocks - 1) return;
      fence_on_gpu();
    }
    store_relaxed(&owner, 0);
  }
};
