// Any call that only moves data, for large arrays: each rank reads its pieces from the
// peers, and writes only its own output. The handshake tells all ranks whether every input is
// mapped, and so which of two paths they take together.
#include "sync.cuh"

// Copies offsets [begin, end) of one piece, with several loads in flight.
template <class Get, class Set>
inline void copy_piece(u32 begin, u32 end, Get get, Set set) {
  constexpr u32 DEPTH = 4;
  const u32 stride = thread_count() * PACKET;
#pragma unroll 1
  for (u32 first = begin + thread_index() * PACKET; first < end; first += DEPTH * stride) {
    const auto at = [&](u32 k) { return first + k * stride < end ? first + k * stride : NOWHERE; };
    Packet packets[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) packets[k] = get(at(k));
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) set(at(k), packets[k]);
  }
}

// Fills offsets [begin, end) of every received piece. fetch(r, at) reads position r's.
template <bool WHOLE, class Fetch>
inline void collect(const Arguments& args, char* input, char* output, u32 begin, u32 end,
                    Fetch fetch) {
  if (const i32 r = args.only_source; r >= 0) {
    const auto target = args.received<WHOLE, true>(output, r);
    // A root that broadcasts in place would hold up the others.
    if (r == args.me() && target.base == input + args.peers[r].source_start) return;
    return copy_piece(
        begin, end, [&](u32 at) { return fetch(r, at); },
        [&](u32 at, Packet packet) { target.set(at, packet); });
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
inline bool run_direct(const Sync& sync, const Addresses& arrays, char* output) {
  const Arguments& args = sync.args;
  collect<WHOLE>(args, arrays.inputs[args.me()], output, 0, args.span, [&](u32 r, u32 at) {
    const Peer& peer = args.peers[r];
    return Piece<WHOLE>{arrays.inputs[r] + peer.source_start, peer.receive_bytes}.get(at);
  });
  return sync.finish();
}

// In rounds, each rank copies what it sends to its own staging area, for the peers to read.
//
// Visibility: a block reads what the same block of a peer staged before the barrier. Reuse: rounds
// alternate between two buffers, and a peer has read round s before it enters the barrier of
// s + 1, which precedes our round s + 2. The next call's handshake guards the last ones.
template <bool WHOLE>
inline bool run_staged(const Sync& sync, char* input, char* output) {
  const Arguments& args = sync.args;
  const u32 me = args.me();
  for (u32 round = 0, begin = 0; begin < args.span; ++round, begin += args.round) {
    const u32 end = least(begin + args.round, args.span);
    // Where `owner` stages for `reader`, placed so that it takes the offsets of the whole piece.
    const auto staged = [&](u32 owner, u32 reader) {
      const u32 row = args.rows == 1 ? 0 : reader;
      return reinterpret_cast<char*>(args.staged(owner, round, row, 0)) - begin;
    };
    const auto stage = [&](u32 r, u32 at, Packet packet) {
      Piece<true>{staged(me, r), args.peers[r].send_bytes}.set(at, packet);
    };
    if (const u32 r = args.staged_peer; args.rows == 1) {
      const auto source = args.sent<WHOLE, true>(input, r);
      copy_piece(
          begin, r == me ? 0 : end, [&](u32 at) { return source.get(at); },
          [&](u32 at, Packet packet) { stage(r, at, packet); });
    } else {
      FOR_EACH_PACKET(at, begin, end) {
        Packet packets[RANKS];
        FOR_EACH_RANK(r) packets[r] = args.sent<WHOLE, true>(input, r).get(r == me ? NOWHERE : at);
        FOR_EACH_RANK(r) stage(r, r == me ? NOWHERE : at, packets[r]);
      }
    }
    if (!sync.barrier(round + 1)) return false;
    collect<WHOLE>(args, input, output, begin, end, [&](u32 r, u32 at) {
      char* base = r == me ? input + args.peers[r].source_start : staged(r, me);
      return Piece<WHOLE>{base, args.peers[r].receive_bytes}.get(at);
    });
  }
  return true;
}

inline bool run(const Sync& sync, Translation translation) {
  __shared__ Addresses arrays;
  const auto [input, output] = sync.args.arrays();
  const auto [agreed, all_mapped, whole] =
      sync.shake_hands<1>(translation, {input, output}, arrays);
  if (!agreed) return false;
  if (all_mapped) {
    return whole ? run_direct<true>(sync, arrays, output) : run_direct<false>(sync, arrays, output);
  }
  return whole ? run_staged<true>(sync, input, output) : run_staged<false>(sync, input, output);
}

KERNEL move_pull(const __grid_constant__ Arguments args) {
  const Translation translation(args);
  const Sync sync(args);
  sync.end(run(sync, translation));
}
