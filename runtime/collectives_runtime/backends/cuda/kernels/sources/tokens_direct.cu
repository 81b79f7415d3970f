// Expert dispatch and combine for many tokens. A rank writes its tokens into the peers' inboxes, and
// reads their results from the peers' outboxes, so a row is copied once each way.
//
// Before: a rank's header follows its earlier kernels. So the handshake tells a sender that the
// receiver has finished with its last `got`, and a reader that the outbox is written.
// After: a kernel ends only once each of its blocks has met the same block of every peer, after
// that block's last access to its peers. So later kernels find the whole inbox, and may rewrite the
// outbox.
// A combine's blocks have only read, and have stored the sums before they meet, so release nothing.
// Between the two, a slot has one writer. Which block that is matters to nobody, so ranks may have
// any numbers of tokens.
#include "tokens.cuh"

// Each rank's buffers are one allocation with one layout, and the call's first result lies in it.
class PeerBuffers {
 public:
  PeerBuffers(const Arguments& args, Addresses& shared)
      : args_(args), shared_(shared), translation_(args) {}

  bool learn(const Sync& sync) const {
    if (!sync.shake_hands<2>(translation_, args_.unshifted, shared_).agreed) return false;
    FOR_EACH_RANK(r) if (!shared_.outputs[r]) return sync.refuse(NOT_MAPPED, {r});
    return true;
  }

  // From an address in this rank's buffers to the same place in those of a position.
  i64 shift(u32 position) const { return shared_.outputs[position] - args_.unshifted.output; }

 private:
  const Arguments& args_;
  Addresses& shared_;
  const Translation translation_;
};

// A warp's first loads are under way during the handshake, and its last copy for this rank during
// the barrier.
inline bool send_tokens(const Sync& sync, const Dispatch& call, const PeerBuffers& peers) {
  constexpr u32 DEPTH = TOKEN_IS_WHOLE ? 4 : 1;
  const u32 me = sync.args.me();
  Tile<DEPTH> tile(call.tokens, ROW_BYTES);
  Packet packets[DEPTH];
  i32 id;
  const auto load_row = [&] {
    id = call.id(tile.row);
    FOR_EACH(k, DEPTH) packets[k] = token_row(call.x, tile.row).get(tile.at + k * TILE_STRIDE);
    return true;
  };
  // What follows a token's row is sent for every token that there could be.
  Tile<> rest(call.max_tokens, TOKEN_BYTES - SCALES_START, true);
  Packet rest_packet;
  i32 rest_id;
  const auto place = [&] { return TokenPacket(call, rest.row, SCALES_START + rest.at); };
  const auto load_rest = [&] {
    rest_id = call.id(rest.row), rest_packet = place().load();
    return true;
  };

  bool has_row = tile.exists() && load_row(), has_rest = rest.exists() && load_rest();
  if (!peers.learn(sync)) return false;
  bool is_sound = true;
#pragma unroll 1
  for (; has_rest; has_rest = rest.advance() && load_rest()) {
    const u32 goes = call.destinations(rest.row, rest_id);
    FOR_EACH_RANK(r) place().store(me, r, peers.shift(r), rest_packet, goes >> r & 1);
    if (rest.at < TILE_STRIDE) call.set_went(sync, rest.row, goes);
    is_sound &= place().check(sync, rest_packet);
  }
  u32 token, at, goes = 0;
  const auto store_row = [&](u32 r) {
    const auto target = token_row(call.inbox + peers.shift(r), call.slot(me, token));
    FOR_EACH(k, DEPTH) target.set(at + k * TILE_STRIDE, packets[k]);
  };
#pragma unroll 1
  for (; has_row; has_row = has_row && load_row()) {
    token = tile.row, at = tile.at, goes = call.destinations(token, id);
    has_row = tile.advance();
    FOR_EACH_RANK(r) if (goes >> r & 1 && (has_row || r != me)) store_row(r);
  }
  if (__syncthreads_or(!is_sound)) return false;
  return sync.finish([&] {
    if (goes >> me & 1) store_row(me);
  });
}

KERNEL dispatch_tokens(const __grid_constant__ Arguments args,
                       const __grid_constant__ Dispatch call) {
  __shared__ Addresses shared;
  const PeerBuffers peers(args, shared);
  const Sync sync(args, call.origin());
  sync.end(send_tokens(sync, call, peers));
}

// Where a token went is loaded a tile ahead, so that no load waits for another.
inline bool fetch_results(const Sync& sync, const Combine& call, const PeerBuffers& peers) {
  constexpr u32 DEPTH = TOKEN_IS_WHOLE ? 8 / RANKS : 1;
  const u32 me = sync.args.me();
  Tile<DEPTH> next(call.tokens, ROW_BYTES);
  i32 went = call.went_to(next.row);
  if (!peers.learn(sync)) return false;
#pragma unroll 1
  for (bool has_next = next.exists(); has_next;) {
    const u32 token = next.row, at = next.at, due = call.positions(went);
    Packet parts[DEPTH][RANKS];
    FOR_EACH_RANK(r) {
      auto source = token_row<STREAMS>(call.outbox + peers.shift(r), call.slot(me, token));
      if (!(due >> r & 1)) source.bytes = 0;
      FOR_EACH(k, DEPTH) parts[k][r] = source.get(at + k * TILE_STRIDE);
    }
    if ((has_next = next.advance())) went = call.went_to(next.row);
    FOR_EACH(k, DEPTH) call.set_total(token, at + k * TILE_STRIDE, parts[k], due);
  }
  return true;
}

KERNEL combine_tokens(const __grid_constant__ Arguments args,
                      const __grid_constant__ Combine call) {
  __shared__ Addresses shared;
  const PeerBuffers peers(args, shared);
  const Sync sync(args, call.origin());
  sync.end(fetch_results(sync, call, peers) && sync.finish<false>());
}
