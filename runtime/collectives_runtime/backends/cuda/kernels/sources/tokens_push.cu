// Expert dispatch and combine for few tokens, with no handshake, fence or barrier. Results go
// through the mailbox. So do tokens, unless they are posted, which writes each just once.
//
// Ordering and reuse are the channel's, and only a rank's own kernels touch its inbox and outbox.
// Every tile of every token that there could be is either sent to a peer or skipped, so a receiver
// needs to know nothing beforehand, and empties exactly the slots that were filled. All ranks use
// one grid. So a block that has taken a tile knows that its peers run, and admits the next kernel.
#include "flagged.cuh"
#include "tokens.cuh"

using PushedTile = Tile<1, TOKEN_SWEEPS_ONCE>;

// The way of one tile of a token. `take` calls `visit(r, packet, comes)` for each peer r.
#if TOKEN_POSTS
struct TokenChannel : Exchange<POST_TOKENS> {
  TokenChannel(const Sync& sync, PushedTile tile)
      : Exchange(sync, tile.offset(), Stamp::of(sync.args, tile.offset())) {}

  void send(Packet packet, u32 positions) const { Exchange::send<1>({packet}, positions); }

  template <class Visit>
  bool take(Visit visit) const {
    if (!take_each(visit)) return false;
    admit_next_kernel();
    record();
    return true;
  }
};
#else
struct TokenChannel {
  const Sync& sync;
  PushedTile tile;

  void send(Packet packet, u32 positions) const {
    Packet packets[RANKS];
    FOR_EACH_RANK(r) packets[r] = packet;
    Mailbox(sync).send_or_skip(tile.offset(), packets, tile.at < TOKEN_BYTES, positions);
  }

  template <class Visit>
  bool take(Visit visit) const {
    Packet packets[RANKS];
    u32 came;
    if (!Mailbox(sync).take_unless_skipped(tile.offset(), packets, tile.at < TOKEN_BYTES, came)) {
      return false;
    }
    admit_next_kernel();
    FOR_EACH_RANK(r) if (r != sync.args.me()) visit(r, packets[r], came >> r & 1);
    return true;
  }
};
#endif

inline bool push_tokens(const Sync& sync, const Dispatch& call, PushedTile first) {
  const u32 me = sync.args.me();
  bool is_sound = true;
  FOR_EACH_TILE(tile, first) {
    const TokenChannel channel{sync, tile};
    const TokenPacket place(call, tile.row, tile.at);
    const i32 id = call.id(tile.row);
    const Packet packet = place.load();
    const u32 goes = call.destinations(tile.row, id);
    if (sync.failed_before()) break;
    channel.send(packet, goes);
    place.store(me, me, 0, packet, goes >> me & 1);
    if (tile.at < TILE_STRIDE) call.set_went(sync, tile.row, goes);
    is_sound &= place.check(sync, packet);
  }
  sync.send_header();
  if (!sync.compare_headers(!is_sound)) return false;

  FOR_EACH_TILE(tile, first) {
    const TokenPacket place(call, tile.row, tile.at);
    const auto store = [&](u32 r, Packet packet, bool comes) {
      place.store(r, me, 0, packet, comes);
    };
    if (!TokenChannel{sync, tile}.take(store)) return false;
  }
  return true;
}

KERNEL dispatch_tokens(const __grid_constant__ Arguments args,
                       const __grid_constant__ Dispatch call) {
  const PushedTile first(call.max_tokens, TOKEN_BYTES);
  const Sync sync(args, call.origin());
  sync.end(push_tokens(sync, call, first));
}

inline bool push_results(const Sync& sync, const Combine& call, PushedTile first) {
  const Mailbox mailbox(sync);
  const u32 me = sync.args.me();
  const auto result = [&](u32 position, PushedTile tile) {
    return token_row<STREAMS>(call.outbox, call.slot(position, tile.row)).get(tile.at);
  };

  FOR_EACH_TILE(tile, first) {
    // Rows that did not come are loaded too, and dropped, so that no load waits for another.
    const i32 came = call.came_from(tile.row);
    Packet packets[RANKS] = {};
    FOR_EACH_RANK(r) if (r != me) packets[r] = result(r, tile);
    if (sync.failed_before()) break;
    mailbox.send_or_skip(tile.offset(), packets, tile.at < ROW_BYTES, call.positions(came));
  }
  sync.send_header();
  if (!sync.compare_headers()) return false;

  FOR_EACH_TILE(tile, first) {
    const i32 went = call.went_to(tile.row);
    Packet parts[RANKS];
    FOR_EACH_RANK(r) if (r == me) parts[r] = result(r, tile);
    u32 senders;
    if (!mailbox.take_unless_skipped(tile.offset(), parts, tile.at < ROW_BYTES, senders)) {
      return false;
    }
    admit_next_kernel();
    const u32 due = call.positions(went);
    if (tile.row < call.tokens) call.set_total(tile.row, tile.at, parts, due);
    if (senders != (due & ~(1 << me))) return sync.refuse(MISMATCH, {});
  }
  return true;
}

KERNEL combine_tokens(const __grid_constant__ Arguments args,
                      const __grid_constant__ Combine call) {
  const PushedTile first(call.max_tokens, ROW_BYTES);
  warm_up_peers(args);
  if (threadIdx.x == 0 && call.tokens) prefetch(call.out);  // for its page's translation
  const Sync sync(args, call.origin());
  sync.end(push_results(sync, call, first));
}
