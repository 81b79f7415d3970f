// The work on one rank that surrounds a benchmark's all-reduce. Rows are whole packets.
#include "reduction.cuh"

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
  FOR_EACH(lane, LANES) narrow(2 * widen(value.at[lane]), value.at[lane]);
  x[at] = value;
}

inline float warp_sum(float value) {
#pragma unroll
  for (u32 step = WARP / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// A block takes a row, and reads it once. `normed` may be `reduced`.
KERNEL add_rms_norm(const Packet* reduced, const Packet* residual, const Packet* weight,
                    Packet* normed, Packet* summed, u32 packets, float eps) {
  __shared__ float by_warp[WARP];
  const u64 row = u64{blockIdx.x} * packets;
  // Threads past the row's end read its last packet, so that no branch keeps the loads apart.
  const auto place = [&](u32 i) { return least(threadIdx.x + i * blockDim.x, packets - 1); };
  const auto is_inside = [&](u32 i) { return threadIdx.x + i * blockDim.x < packets; };
  Packet scales[HELD], totals[HELD], residuals[HELD];
  // This kernel waits for no peer, and no kernel writes the weight.
  admit_next_kernel();
  FOR_EACH(i, HELD) scales[i] = load<false>(weight + place(i));
  await_previous_kernel();
  FOR_EACH(i, HELD) {
    totals[i] = load<false>(reduced + row + place(i));
    residuals[i] = load<false>(residual + row + place(i));
  }

  Elements sums[HELD];
  float squares = 0;
  FOR_EACH(i, HELD) {
    const auto a = bit_cast<Elements>(totals[i]), b = bit_cast<Elements>(residuals[i]);
    float own = 0;
    FOR_EACH(lane, LANES) {
      narrow(widen(a.at[lane]) + widen(b.at[lane]), sums[i].at[lane]);
      own = fmaf(widen(sums[i].at[lane]), widen(sums[i].at[lane]), own);
    }
    squares += is_inside(i) ? own : 0;
    store_if(is_inside(i), summed + row + place(i), bit_cast<Packet>(sums[i]));
  }

  squares = warp_sum(squares);
  if (lane_id() == 0) by_warp[threadIdx.x / WARP] = squares;
  __syncthreads();
  squares = warp_sum(lane_id() < blockDim.x / WARP ? by_warp[lane_id()] : 0);
  const float factor = rsqrtf(__fdividef(squares, packets * LANES) + eps);

  FOR_EACH(i, HELD) {
    auto result = bit_cast<Elements>(scales[i]);
    FOR_EACH(lane, LANES) {
      narrow(widen(sums[i].at[lane]) * factor * widen(result.at[lane]), result.at[lane]);
    }
    store_if(is_inside(i), normed + row + place(i), bit_cast<Packet>(result));
  }
}
