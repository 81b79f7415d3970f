// Where a reduction's totals go: into an array, or through an epilogue.
//
// A protocol opens a place before it waits for the total, so that an epilogue's other inputs are
// already on their way. It then sets it, which may wait and fail.
#pragma once
#if FUSED
#include "fused.cuh"
#else
#include "reduction.cuh"
#include "sync.cuh"

using Input = char*;

inline bool is_whole(const Arguments& args, char* input, char* output) {
  return aligned(input, output, args.alignment);
}

template <bool WHOLE, bool ONCE = false, class Array = char*>
class Output {
 public:
  Output(const Sync& sync, Array array) : args_(sync.args), array_(array) {}

  // At `at` in position r's slice.
  auto open(u32 r, u32 at) const {
    return [=, *this](Packet total) {
      args_.received<WHOLE, ONCE>(array_, r).set(at, total);
      return true;
    };
  }

  // At `at` in every peer's slice.
  auto open_peers(u32 at) const {
    return [=, *this](const Packet(&totals)[RANKS]) {
      FOR_EACH_RANK(r) open(r, r == args_.me() ? NOWHERE : at)(totals[r]);
      return true;
    };
  }

 private:
  const Arguments& args_;
  const Array array_;
};
#endif
