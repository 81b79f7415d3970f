// Expert dispatch and combine for many tokens. A rank writes its tokens into the peers' inboxes, and
// reads their results from the peers' outboxes, so a row is copied once each way.
//
// Before: a rank's header follows its earlier kernels. So the handshake tells a sender that the
// receiver has finished with its last `got`, and a reader that the outbox is written.
// After: a kernel ends only once each of its blocks has met the same block of every peer, after
// that block's last access. So later kernels find the whole inbox, and may rewrite the outbox.
// Between the two, a slot has one writer. Which block that is matters to nobody, so ranks may have
// any numbers of tokens.
#include "tokens.cuh"

// Each rank's buffers are one allocation with one layout, and the call's first result lies in it.
class PeerBuffers {
 public:
  PeerBuffers(const Arguments& args, Addresses& shared) : args_(args), shared_(shared) {}

  bool learn(const Sync& sync, Translation translation) const {
    if (!sync.shake_hands<2>(translation, args_.unshifted, shared_).agreed) return false;
    FOR_EACH_RANK(r) if (!shared_.outputs[r]) return sync.refuse(NOT_MAPPED, {r});
    return true;
  }

  // From an address in this rank's buffers to the same place in those of a position.
  i64 shift(u32 position) const { return shared_.outputs[position] - args_.unshifted.output; }

 private:
  const Arguments& args_;
  Addresses& shared_;
};

template <bool WHOLE>
inline void send_rows(const Dispatch& call, const PeerBuffers& peers, u32 me) {
  constexpr u32 DEPTH = WHOLE ? 4 : 1;
  for_each_tile<DEPTH>(call.tokens, call.row_bytes, [&](u32 token, u32 at) {
    const auto source = row_of<WHOLE>(call.x, token, call.row_bytes);
    Packet packets[DEPTH];
    FOR_EACH(k, DEPTH) packets[k] = source.get(at + k * TILE_STRIDE);
    const u32 goes = call.destinations(token), slot = call.slot(me, token);
    FOR_EACH_RANK(r) if (goes >> r & 1) {
      const auto target = row_of<WHOLE>(call.inbox + peers.shift(r), slot, call.row_bytes);
      FOR_EACH(k, DEPTH) target.set(at + k * TILE_STRIDE, packets[k]);
    }
    return true;
  });
}

inline bool send_tokens(const Sync& sync, const Dispatch& call, const PeerBuffers& peers) {
  const u32 me = sync.args.me();
  bool is_sound = true;
  if (aligned(call.x, call.row_bytes)) send_rows<true>(call, peers, me);
  else send_rows<false>(call, peers, me);
  for_each_tile<1>(call.max_tokens, call.extra_bytes(), [&](u32 token, u32 at) {
    const Packet packet = call.extra(sync, token, at, is_sound);
    const u32 goes = call.destinations(token), slot = call.slot(me, token);
    FOR_EACH_RANK(r) call.set_extra(r, peers.shift(r), slot, at, packet, goes >> r & 1);
    if (at == 0) call.set_went(me, token, goes);
    return true;
  });
  return !__syncthreads_or(!is_sound);
}

KERNEL dispatch_tokens(const __grid_constant__ Arguments args,
                       const __grid_constant__ Dispatch call) {
  __shared__ Addresses shared;
  const Translation translation(args);
  const Sync sync(args);
  const PeerBuffers peers(args, shared);
  sync.end(peers.learn(sync, translation) && send_tokens(sync, call, peers) && sync.finish());
}

template <bool WHOLE>
inline void fetch_results(const Combine& call, const PeerBuffers& peers, u32 me) {
  constexpr u32 DEPTH = WHOLE ? 8 / RANKS : 1;
  for_each_tile<DEPTH>(call.tokens, call.row_bytes, [&](u32 token, u32 at) {
    u32 bytes[RANKS];
    FOR_EACH_RANK(r) bytes[r] = call.went_to(r, token) ? call.row_bytes : 0;
    Packet parts[DEPTH][RANKS];
    FOR_EACH_RANK(r) {
      auto source = row_of<WHOLE>(call.outbox + peers.shift(r), call.slot(me, token), call.row_bytes);
      source.bytes = bytes[r];
      FOR_EACH(k, DEPTH) parts[k][r] = source.get(at + k * TILE_STRIDE);
    }
    FOR_EACH(k, DEPTH) call.set_total<WHOLE>(token, at + k * TILE_STRIDE, parts[k]);
    return true;
  });
}

KERNEL combine_tokens(const __grid_constant__ Arguments args,
                      const __grid_constant__ Combine call) {
  __shared__ Addresses shared;
  const Translation translation(args);
  const Sync sync(args);
  const PeerBuffers peers(args, shared);
  if (!peers.learn(sync, translation)) return sync.end(false);
  if (aligned(call.out, call.row_bytes)) fetch_results<true>(call, peers, args.me());
  else fetch_results<false>(call, peers, args.me());
  sync.end(sync.finish());
}
