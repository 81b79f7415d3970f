// C entry points to the launchers of FlashInfer's one-sided all-to-all, for bfloat16.
#include <exception>
#include <string>

#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"

using namespace tensorrt_llm::kernels::moe_comm;

constexpr int MOST_RANKS = 8;
// Several seconds, after which a wait traps.
constexpr int64_t WAIT_CYCLES = 8'000'000'000;

// As in experts.py.
struct Exchange {
  // By rank.
  uint8_t *inbox[MOST_RANKS], *results[MOST_RANKS];
  int *ids[MOST_RANKS], *weights[MOST_RANKS], *received[MOST_RANKS];
  uint32_t* flags[MOST_RANKS];
  // This rank's own.
  uint32_t* round;
  int *finished, *sent, *target_ranks, *target_rows;
  void* x;
  int *own_ids, *own_weights;
  void* out;
  cudaStream_t stream;
  int rank, ranks, tokens, width, top_k, experts, meets_first;
};

// Every block of its combine waits for the peers. On a shared GPU a long grid would leave them no
// room to arrive, so one warp first makes that same wait.
__global__ void meet(const __grid_constant__ Exchange call) {
  publish_round_flag(&call.flags[threadIdx.x][call.rank], *call.round);
  wait_round_flag(&call.flags[call.rank][threadIdx.x], *call.round, WAIT_CYCLES, call.rank,
                  threadIdx.x, "meet");
}

// Returns null, or what went wrong.
template <class Parameters, class Launch>
const char* with_parameters(const Exchange& call, Launch launch) {
  Parameters given{};
  given.ep_rank = call.rank, given.ep_size = call.ranks, given.top_k = call.top_k;
  given.local_num_tokens = given.max_tokens_per_rank = call.tokens;
  given.flag_val = call.round;
  given.topk_target_ranks = call.target_ranks, given.topk_target_indices = call.target_rows;
  given.timeout_cycles = WAIT_CYCLES, given.enable_pdl = true, given.stream = call.stream;
  std::copy_n(call.flags, call.ranks, given.completion_flags);
  try {
    launch(given);
    return nullptr;
  } catch (const std::exception& error) {  // It must not unwind through Python.
    static std::string message;
    message = error.what();
    return message.c_str();
  }
}

extern "C" [[gnu::visibility("default")]] const char* dispatch(const Exchange& call) {
  return with_parameters<MoeA2ADispatchParams>(call, [&](MoeA2ADispatchParams& given) {
    given.num_experts = call.experts, given.token_selected_experts = call.own_ids;
    given.local_token_counter = call.finished, given.send_counters = call.sent;
    given.num_payloads = 3;
    given.payloads[0] = {call.x, sizeof(__nv_bfloat16), call.width};
    given.payloads[1] = {call.own_ids, sizeof(int), call.top_k};
    given.payloads[2] = {call.own_weights, sizeof(float), call.top_k};
    for (int r = 0; r < call.ranks; ++r) {
      void** buffers = given.recv_buffers[r];
      buffers[0] = call.inbox[r], buffers[1] = call.ids[r], buffers[2] = call.weights[r];
      given.recv_counters[r] = call.received[r];
    }
    moe_a2a_prepare_dispatch_launch(given);
    moe_a2a_dispatch_launch(given);
  });
}

extern "C" [[gnu::visibility("default")]] const char* combine(const Exchange& call) {
  return with_parameters<MoeA2ACombineParams>(call, [&](MoeA2ACombineParams& given) {
    given.source_payload = call.results[call.rank], given.recv_counters = call.received[call.rank];
    given.output_data = call.out, given.elements_per_token = call.width;
    given.dtype = tensorrt_llm::DataType::kBF16;
    given.source_stride_per_token = given.workspace_stride_per_token = given.wire_bytes_per_token =
        given.reduce_stride_per_token = sizeof(__nv_bfloat16) * call.width;
    std::copy_n(call.results, call.ranks, given.combine_input_buffers);
    moe_a2a_prepare_combine_launch(given);
    if (call.meets_first) meet<<<1, call.ranks, 0, call.stream>>>(call);
    moe_a2a_combine_launch(given);
  });
}
