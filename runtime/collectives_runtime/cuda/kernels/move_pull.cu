// Any call that only moves data, for large arrays: each rank reads its pieces from the
// peers, and writes only its own output. The handshake tells all ranks whether every input is
// mapped, and so which of two paths they take together.
#include "turn.cuh"

// Fills offsets [begin, end) of every received piece, with several loads in flight.
// fetch(r, at) gives a packet of the piece from position r.
template <bool WHOLE, class Fetch>
inline void collect(const Arguments& args, char* output, u32 begin, u32 end, Fetch fetch) {
  if (args.only_source >= 0) {
    constexpr u32 DEPTH = 4;
    const u32 r = args.only_source, stride = thread_count() * PACKET;
#pragma unroll 1
    for (u32 first = begin + thread_index() * PACKET; first < end; first += DEPTH * stride) {
      const auto offset = [&](u32 k) { return first + k * stride < end ? first + k * stride : NOWHERE; };
      Packet packets[DEPTH];
#pragma unroll
      for (u32 k = 0; k < DEPTH; ++k) packets[k] = fetch(r, offset(k));
#pragma unroll
      for (u32 k = 0; k < DEPTH; ++k) args.received<WHOLE, true>(output, r).set(offset(k), packets[k]);
    }
    return;
  }
  FOR_EACH_PACKET(at, begin, end) {
    Packet packets[RANKS];
    FOR_EACH_RANK(r) packets[r] = fetch(r, at);
    FOR_EACH_RANK(r) args.received<WHOLE, true>(output, r).set(at, packets[r]);
    args.zeroed<WHOLE>(output).set(at, {});
  }
}

// Visibility: the handshake follows the kernels that wrote the inputs. Completion: the barrier
// keeps this rank's kernel alive until every peer has finished reading its input.
template <bool WHOLE>
inline bool run_direct(const Turn& turn, const Addresses& arrays, char* output) {
  const Arguments& args = turn.args;
  collect<WHOLE>(args, output, 0, args.span, [&](u32 r, u32 at) {
    const Peer& peer = args.peers[r];
    return Piece<WHOLE>{arrays.inputs[r] + peer.source_start, peer.receive_bytes}.get(at);
  });
  return turn.barrier(1);
}

// In rounds, each rank copies what it sends to its own staging area, for the peers to read.
//
// Visibility: a block reads what the same block of a peer staged before the barrier. Reuse: rounds
// alternate between two buffers, and a peer has read round s before it enters the barrier of
// s + 1, which precedes our round s + 2. The next call's handshake guards the last ones.
template <bool WHOLE>
inline bool run_staged(const Turn& turn, char* input, char* output) {
  const Arguments& args = turn.args;
  const u32 me = args.position;
  const auto stages = [&](u32 r) { return args.one_copy ? r == 0 : r != me; };
  for (u32 round = 0, begin = 0; begin < args.span; ++round, begin += args.round) {
    const u32 end = least(begin + args.round, args.span);
    FOR_EACH_PACKET(at, begin, end) {
      Packet packets[RANKS];
      FOR_EACH_RANK(r) packets[r] = args.sent<WHOLE, true>(input, r).get(stages(r) ? at : NOWHERE);
      FOR_EACH_RANK(r) {
        if (!stages(r) || at >= args.peers[r].send_bytes) continue;
        store<false>(args.staged(me, round, r, at - begin), packets[r]);
      }
    }
    if (!turn.barrier(round + 1)) return false;
    collect<WHOLE>(args, output, begin, end, [&](u32 r, u32 at) {
      char* row = reinterpret_cast<char*>(args.staged(r, round, args.one_copy ? 0 : me, 0));
      char* base = r == me ? input + args.peers[r].source_start : row - begin;
      return Piece<WHOLE>{base, args.peers[r].receive_bytes}.get(at);
    });
  }
  return true;
}

inline bool run(const Turn& turn) {
  __shared__ Addresses arrays;
  char *input = turn.args.input_address(), *output = turn.args.output_address();
  const auto [agreed, all_mapped, whole] = turn.shake_hands<1>(input, output, arrays);
  if (!agreed) return false;
  if (all_mapped) {
    return whole ? run_direct<true>(turn, arrays, output) : run_direct<false>(turn, arrays, output);
  }
  return whole ? run_staged<true>(turn, input, output) : run_staged<false>(turn, input, output);
}

KERNEL move_pull(const __grid_constant__ Arguments args) {
  const Turn turn(args);
  if (!run(turn)) turn.fail();
}
