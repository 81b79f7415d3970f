// The work on one rank that surrounds a benchmark's all-reduce. Rows are whole packets.
#include "reduction.cuh"

constexpr u32 LANES = PACKET / sizeof(Element), WARP_SIZE = 32;
// Packets that a thread of add_rms_norm keeps in registers. local_kernels.py sizes blocks by it.
constexpr u32 HELD = 2;

struct alignas(PACKET) Elements {
  Element at[LANES];
};

// Stands for the layer that computes the all-reduce's input.
KERNEL write_doubled(const Elements* half, Elements* x, u64 packets) {
  const u64 at = u64{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at >= packets) return;
  Elements value = half[at];
#pragma unroll
  for (u32 lane = 0; lane < LANES; ++lane) narrow(2 * widen(value.at[lane]), value.at[lane]);
  x[at] = value;
}

inline float warp_sum(float value) {
#pragma unroll
  for (u32 step = WARP_SIZE / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// A block takes a row, and reads it once. `normed` may be `reduced`.
KERNEL add_rms_norm(const Elements* reduced, const Elements* residual, const Elements* weight,
                    Elements* normed, Elements* summed, u32 packets, float eps) {
  __shared__ float by_warp[WARP_SIZE];
  const u64 row = u64{blockIdx.x} * packets;
  Elements scales[HELD], sums[HELD], residuals[HELD];
  // This kernel waits for no peer, and no kernel writes the weight.
  admit_next_kernel();
#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < HELD; ++i, at += blockDim.x) {
    if (at < packets) scales[i] = weight[at];
  }
  await_previous_kernel();
#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < HELD; ++i, at += blockDim.x) {
    if (at < packets) sums[i] = reduced[row + at], residuals[i] = residual[row + at];
  }

  float squares = 0;
#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < HELD; ++i, at += blockDim.x) {
    if (at >= packets) continue;
#pragma unroll
    for (u32 lane = 0; lane < LANES; ++lane) {
      Element& sum = sums[i].at[lane];
      narrow(widen(sum) + widen(residuals[i].at[lane]), sum);
      squares = fmaf(widen(sum), widen(sum), squares);
    }
    summed[row + at] = sums[i];
  }

  const u32 in_warp = threadIdx.x % WARP_SIZE;
  squares = warp_sum(squares);
  if (in_warp == 0) by_warp[threadIdx.x / WARP_SIZE] = squares;
  __syncthreads();
  squares = warp_sum(in_warp < blockDim.x / WARP_SIZE ? by_warp[in_warp] : 0);
  const float factor = rsqrtf(__fdividef(squares, packets * LANES) + eps);

#pragma unroll
  for (u32 i = 0, at = threadIdx.x; i < HELD; ++i, at += blockDim.x) {
    if (at >= packets) continue;
    Elements result;
#pragma unroll
    for (u32 lane = 0; lane < LANES; ++lane) {
      narrow(widen(sums[i].at[lane]) * factor * widen(scales[i].at[lane]), result.at[lane]);
    }
    normed[row + at] = result;
  }
}
