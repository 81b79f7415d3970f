// Expert dispatch and combine for at most 64 tokens a rank, through the mailbox: one crossing each,
// with no handshake, fence or barrier.
//
// Ordering and reuse are the mailbox's, and only a rank's own kernels touch its inbox and outbox.
// But a slot must be emptied exactly if it was filled. So a header carries a bit for each token
// that follows it. A dispatch takes those tokens, and a combine fails unless they are the ones due.
#include "mailbox.cuh"
#include "tokens.cuh"

// `positions(token)` has a bit for each position that gets the token.
template <class Positions>
inline void announce(const Sync& sync, u32 tokens, Positions positions) {
  if (thread_index() + WARP < thread_count()) return;
  u64 note = 0;
#pragma unroll 1
  for (u32 first = 0; first < tokens; first += WARP) {
    const u32 own = first + lane_id() < tokens ? positions(first + lane_id()) : 0;
    FOR_EACH_RANK(r) {
      const u64 some = __ballot_sync(~0u, own >> r & 1);
      if (lane_id() == r) note |= some << first;
    }
  }
  sync.send_header(note);
}

// In the mailbox, a token's extras follow its row.
template <bool WHOLE>
inline bool push_tokens(const Sync& sync, const Dispatch& call, u64 (&coming)[RANKS]) {
  const Mailbox mailbox(sync);
  const u32 me = sync.args.me(), extras_start = in_whole_packets(call.row_bytes);
  const u32 bytes = extras_start + call.extra_bytes();
  const auto keep = [&](u32 sender, u32 token, u32 at, Packet packet, bool comes) {
    const u32 slot = call.slot(sender, token);
    if (at >= extras_start) call.set_extra(me, 0, slot, at - extras_start, packet, comes);
    else if (comes) row_of<WHOLE>(call.inbox, slot, call.row_bytes).set(at, packet);
  };

  announce(sync, call.tokens, [&](u32 token) {
    u32 mask = 0;
#pragma unroll 1
    for (u32 first = 0; first < call.top_k; first += 8) {
      i64 ids[8];
      FOR_EACH(k, 8) ids[k] = call.id(token, first + k);
      FOR_EACH(k, 8) FOR_EACH_RANK(r) mask |= u32{call.owns(r, ids[k])} << r;
    }
    return mask;
  });
  bool is_sound = true;
  for_each_tile<1>(call.max_tokens, bytes, [&](u32 token, u32 at) {
    const auto row = row_of<WHOLE>(call.x, token, call.row_bytes);
    const Packet packet = at >= extras_start ? call.extra(sync, token, at - extras_start, is_sound)
                                             : row.get(token < call.tokens ? at : NOWHERE);
    const u32 goes = call.destinations(token);
    const bool sends = at < bytes && !sync.failed_before();
    Packet packets[RANKS];
    FOR_EACH_RANK(r) packets[r] = packet;
    mailbox.send(token * bytes + at, packets, [&](u32 r) { return sends & goes >> r; });
    keep(me, token, at, packet, goes >> me & 1);
    if (at == extras_start) call.set_went(me, token, goes);
    return true;
  });

  if (threadIdx.x < RANKS && threadIdx.x != me && !sync.failed_before()) {
    is_sound &= sync.hear_header(threadIdx.x, coming[threadIdx.x]);
  }
  return sync.count_block(!is_sound) &&
         for_each_tile<1>(call.max_tokens, bytes, [&](u32 token, u32 at) {
           const auto comes = [&](u32 r) { return r != me && at < bytes && coming[r] >> token & 1; };
           Packet packets[RANKS] = {};
           if (!mailbox.take(token * bytes + at, packets, comes)) return false;
           FOR_EACH_RANK(r) if (r != me) keep(r, token, at, packets[r], comes(r));
           return true;
         });
}

KERNEL dispatch_tokens(const __grid_constant__ Arguments args,
                       const __grid_constant__ Dispatch call) {
  __shared__ u64 coming[RANKS];
  const Sync sync(args);
  const bool whole = __builtin_expect(aligned(call.x, call.row_bytes), true);
  sync.end(whole ? push_tokens<true>(sync, call, coming) : push_tokens<false>(sync, call, coming));
}

// The grid's last warp compares what each peer sends with what this rank expects.
inline bool are_the_tokens_due(const Sync& sync, const Combine& call) {
  const u32 peer = lane_id();
  if (thread_index() + WARP < thread_count()) return true;
  u64 due = 0, sent;
#pragma unroll 1
  for (u32 first = 0; first < call.tokens; first += WARP) {
    const u32 token = first + lane_id();
    FOR_EACH_RANK(r) {
      const u64 some = __ballot_sync(~0u, token < call.tokens && call.went_to(r, token));
      if (peer == r) due |= some << first;
    }
  }
  if (peer >= RANKS || peer == sync.args.me()) return true;
  return sync.hear_header(peer, sent) && (sent == due || sync.refuse(MISMATCH, {}));
}

template <bool WHOLE>
inline bool push_results(const Sync& sync, const Combine& call) {
  const Mailbox mailbox(sync);
  const u32 me = sync.args.me(), bytes = in_whole_packets(call.row_bytes);
  const auto result = [&](u32 position, u32 token, u32 at) {
    return row_of<WHOLE>(call.outbox, call.slot(position, token), call.row_bytes).get(at);
  };
  const auto senders = [&](u32 token) {
    u32 mask = 0;
    FOR_EACH_RANK(r) mask |= u32{call.came_from(r, token)} << r;
    return mask;
  };

  announce(sync, call.max_tokens, senders);
  for_each_tile<1>(call.max_tokens, bytes, [&](u32 token, u32 at) {
    // Rows that did not come are loaded too, and dropped, so that no load waits for another.
    Packet packets[RANKS];
    FOR_EACH_RANK(r) packets[r] = result(r, token, r == me ? NOWHERE : at);
    const u32 came = senders(token);
    const bool sends = at < bytes && !sync.failed_before();
    mailbox.send(token * bytes + at, packets, [&](u32 r) { return sends & came >> r; });
    return true;
  });

  return sync.count_block() && are_the_tokens_due(sync, call) &&
         for_each_tile<1>(call.tokens, bytes, [&](u32 token, u32 at) {
           const Packet own = result(me, token, at);
           const auto is_due = [&](u32 r) { return (at < bytes) & call.went_to(r, token); };
           Packet parts[RANKS] = {};
           if (!mailbox.take(token * bytes + at, parts, is_due)) return false;
           FOR_EACH_RANK(r) if (r == me) parts[r] = select(is_due(r), own, {});
           call.set_total<WHOLE>(token, at, parts);
           return true;
         });
}

KERNEL combine_tokens(const __grid_constant__ Arguments args,
                      const __grid_constant__ Combine call) {
  const Sync sync(args);
  const bool whole = __builtin_expect(aligned(call.out, call.row_bytes), true);
  sync.end(whole ? push_results<true>(sync, call) : push_results<false>(sync, call));
}
