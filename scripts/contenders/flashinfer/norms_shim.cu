// A C entry point to FlashInfer's launcher for all-reduce, residual and RMSNorm, for one ELEMENT
// type and number of RANKS. build.py edits a temporary copy of its header to use the
// three definitions that precede the #include.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <exception>
#include <string>

namespace shim {

// A poll is a round trip to L2 or further, so these take several seconds. Counting reads no clock.
struct SpinBound {
  unsigned left = 1u << 25;
  __device__ __forceinline__ void count() {
    if (--left == 0) __trap();
  }
};

static int ranks_per_gpu = 1;

// A grid that triggers early lets its successor in while it still waits for its peers. Where ranks
// share a GPU, both grids must fit in the rank's share, or they take the room of those peers.
static int most_blocks(int share, int threads, int registers, bool triggers_early) {
  constexpr int REGISTERS_PER_SM = 65536, GRANULE = 8;
  const int per_block = threads * ((registers + GRANULE - 1) / GRANULE * GRANULE);
  const bool fills_an_sm = 2 * per_block > REGISTERS_PER_SM;
  return ranks_per_gpu > 1 && triggers_early && fills_an_sm ? share / 2 : share;
}

}  // namespace shim

#include "trtllm_allreduce_fusion.cuh"

// Returns null, or what went wrong.
extern "C" [[gnu::visibility("default")]] const char* all_reduce_rms_norm(
    void* x, void* residual, void* weight, void* normed, void* summed, void** workspace,
    cudaStream_t stream, int rank, int ranks_per_gpu, int rows, int width, int one_shot,
    int triggers_at_end, float eps) {
  using namespace flashinfer::trtllm_allreduce_fusion;
  constexpr auto PATTERN = AllReduceFusionPattern::kARResidualRMSNorm;
  constexpr bool WIDENS = sizeof(ELEMENT) < sizeof(float), WITH_PDL = true;

  AllReduceFusionParams<ELEMENT> call{};
  call.pattern = PATTERN;
  call.nranks = RANKS, call.rank = rank;
  call.size = rows * width, call.hidden_dim = width;
  call.allreduce_in = x, call.residual_in = residual;
  call.rms_gamma = weight, call.rms_eps = eps;
  call.norm_out = normed, call.residual_out = summed;
  call.workspace = workspace, call.stream = stream;
  call.use_oneshot = one_shot, call.trigger_completion_at_end = triggers_at_end;
  shim::ranks_per_gpu = ranks_per_gpu;
  try {
    const cudaError_t status =
        allreduce_fusion_kernel_launcher<PATTERN, ELEMENT, RANKS, WIDENS>(call, WITH_PDL);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
  } catch (const std::exception& error) {  // It must not unwind through Python.
    static std::string message;
    message = error.what();
    return message.c_str();
  }
}
