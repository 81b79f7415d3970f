// Two-shot for large arrays: each rank reduces one slice, and all ranks get every slice. With
// SCATTER each keeps only its own, which is a reduce-scatter. The handshake tells all ranks
// whether every array is mapped, and so which of two paths they take together.
#include "outputs.cuh"

// Multiprocessors differ in their share of the bandwidth, so in a long call each block draws its
// next tile. Every tile draws one ticket, and the last one wraps the counter around to 0.
template <class Visit>
inline void for_each_drawn_packet(const Arguments& args, u32 bytes, Visit visit) {
  __shared__ u32 drawn[2];
  const u32 tile_bytes = blockDim.x * PACKET, tiles = (bytes + tile_bytes - 1) / tile_bytes;
  for (u32 tile = blockIdx.x, sync = 0; tile < tiles; tile = drawn[sync], sync ^= 1) {
    const u32 ticket = threadIdx.x ? 0 : atomicInc(&args.own->tickets, tiles - 1);
    visit(tile * tile_bytes + threadIdx.x * PACKET);
    if (threadIdx.x == 0) drawn[sync] = gridDim.x + ticket;
    __syncthreads();
  }
}

// Reads the peers' inputs and writes their outputs where they are.
//
// Visibility: the handshake follows the kernels that wrote the inputs, and the barrier publishes
// our writes. Completion: a kernel ends only when all its blocks have passed the barrier, so every
// block of every peer is done with this rank's arrays. In place is safe, because a packet of any
// rank's array is read and then written by one thread in the whole group.
template <bool WHOLE>
inline bool run_direct(const Sync& sync, const Addresses& shared, char* output) {
  constexpr u32 SWEEPS_WORTH_DRAWING = 6;
  const Addresses in_registers = shared;
  const Addresses& arrays = RANKS <= 4 ? in_registers : shared;  // more would spill
  const Arguments& args = sync.args;
  const u32 me = args.me(), bytes = args.peers[me].send_bytes;
  const auto reduce_at = [&](u32 at) {
    Packet parts[RANKS];
    FOR_EACH_RANK(r) parts[r] = args.sent<WHOLE, STREAMS_INPUT>(arrays.inputs[r], me).get(at);
    const Packet total = reduce(parts);
    if (SCATTER) args.received<WHOLE, STREAMS>(output, me).set(at, total);
    else FOR_EACH_RANK(r) args.received<WHOLE, STREAMS>(arrays.outputs[r], me).set(at, total);
  };
  if (STREAMS_INPUT && bytes > SWEEPS_WORTH_DRAWING * sweep_bytes()) {
    for_each_drawn_packet(args, bytes, reduce_at);
  } else {
    FOR_EACH_PACKET(at, 0, bytes) reduce_at(at);
  }
  return sync.finish();
}

// Goes through the staging areas in rounds, as a pipeline with one barrier a step: step s sends
// round s to the ranks that reduce it, reduces round s - 1, and collects round s - 2. If it PULLS,
// it reduces the peers' inputs where they are. Only totals are staged then, in longer rounds.
//
// Visibility: each stage reads what the same block of a peer wrote before the last barrier.
// Reuse: rounds alternate between two buffers. A buffer written in step s is read in s + 1 and
// rewritten in s + 2, with a barrier between each. The next call's handshake guards the last ones.
// A peer has pulled a round of our input before the barrier after which we collect that round.
template <bool WHOLE, bool PULLS>
inline bool run_staged(const Sync& sync, const Addresses& arrays, Input input,
                       Output<WHOLE, true> output) {
  const Arguments& args = sync.args;
  const u32 me = args.me(), round_bytes = args.round * (PULLS ? RANKS : 1);
  const auto bytes_of = [&](u32 round) {  // rounds -1 and -2 wrap around, and so are empty too
    const u32 begin = round * round_bytes;
    return begin < args.span ? least(round_bytes, args.span - begin) : 0;
  };
  const auto is_last = [&](u32 s) { return !bytes_of(s) && (SCATTER || !bytes_of(s - 1)); };
  // A rank's own part is never staged, so its row holds the total.
  const auto total_of = [&](u32 r, u32 round, u32 at) {
    return args.staged(r, round, PULLS ? 0 : r, at);
  };

  for (u32 step = PULLS;; ++step) {
    FOR_EACH_PACKET(at, 0, PULLS ? 0 : bytes_of(step)) {
      const u32 in_slice = step * round_bytes + at;
      Packet parts[RANKS];
      FOR_EACH_RANK(r) {
        parts[r] = args.sent<WHOLE, true>(input, r).get(r == me ? NOWHERE : in_slice);
      }
      FOR_EACH_RANK(r) if (r != me) store<false>(args.staged(r, step, me, at), parts[r]);
    }
    FOR_EACH_PACKET(at, 0, bytes_of(step - 1)) {
      const u32 in_slice = (step - 1) * round_bytes + at;
      auto set = output.open(me, in_slice);
      Packet parts[RANKS];
      if (PULLS) {
        FOR_EACH_RANK(r) {
          parts[r] = args.sent<WHOLE, true>(Input{arrays.inputs[r]}, me).get(in_slice);
        }
      } else {
        const Packet own = args.sent<WHOLE, true>(input, me).get(in_slice);
        FOR_EACH_RANK(r) {
          parts[r] = r == me ? Packet{} : load<false>(args.staged(me, step - 1, r, at));
        }
        FOR_EACH_RANK(r) parts[r] = select(r == me, own, parts[r]);
      }
      const Packet total = reduce(parts);
      if (!SCATTER) store<false>(total_of(me, step - 1, at), total);
      if (!set(total)) return false;
    }
    FOR_EACH_PACKET(at, 0, SCATTER ? 0 : bytes_of(step - 2)) {
      auto set = output.open_peers((step - 2) * round_bytes + at);
      Packet totals[RANKS];
      FOR_EACH_RANK(r) totals[r] = r == me ? Packet{} : load<false>(total_of(r, step, at));
      if (!set(totals)) return false;
    }
    if (is_last(step)) return true;
    if (!sync.barrier(step + 1, is_last(step + 1))) return false;
  }
}

// Every rank runs an epilogue for itself, so only the inputs of such a call are worth mapping.
template <bool WHOLE>
inline bool run(const Sync& sync, const Addresses& arrays, bool all_mapped, Arrays own) {
  const Input input{own.input};
  if (!all_mapped) return run_staged<WHOLE, false>(sync, arrays, input, {sync, own.output});
  if constexpr (FUSED) return run_staged<WHOLE, true>(sync, arrays, input, {sync, own.output});
  else return run_direct<WHOLE>(sync, arrays, own.output);
}

// The memory would be idle during the handshake, so fetch what is read first: about eight sweeps in
// all. Block 0 does not, because its release would wait for so much.
inline void prefetch_slices(const Arguments& args, char* input) {
  const u32 at = thread_index() * CACHE_LINE, most = sweep_bytes() * 8 / RANKS;
  FOR_EACH_RANK(r) {
    const Peer& peer = args.peers[r];
    if (blockIdx.x && at < least(most, peer.send_bytes)) prefetch(input + peer.send_start + at);
  }
}

inline bool run(const Sync& sync, Translation translation) {
  __shared__ Addresses arrays;
  const Arrays own = sync.args.arrays();
  if (STREAMS_INPUT && !FUSED) prefetch_slices(sync.args, own.input);
  const auto [agreed, all_mapped, whole] =
      sync.shake_hands<SCATTER || FUSED ? 1 : 2>(translation, own, arrays);
  if (!agreed) return false;
  return whole && is_whole(sync.args, own.input, own.output)
             ? run<true>(sync, arrays, all_mapped, own)
             : run<false>(sync, arrays, all_mapped, own);
}

KERNEL two_shot(const __grid_constant__ Arguments args) {
  const Translation translation(args);
  const Sync sync(args);
  sync.end(run(sync, translation));
}
