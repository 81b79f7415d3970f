// Any call that only moves data, for small arrays: each rank pushes each peer its piece.
//
// Ordering and reuse are the mailbox's. They hold in a broadcast or permute too, where data flows
// one way, because headers always flow both ways. With nothing to move, this is a barrier.
#include "mailbox.cuh"

template <bool WHOLE>
inline bool run(const Sync& sync, char* input, char* output) {
  const Arguments& args = sync.args;
  const Mailbox mailbox(sync);
  const u32 me = args.me();

  struct Outgoing {
    Packet packets[RANKS];
  };
  const auto fetch = [&](u32 at) {
    Outgoing outgoing;
    FOR_EACH_RANK(r) outgoing.packets[r] = args.sent<WHOLE>(input, r).get(at);
    return outgoing;
  };
  const auto deliver = [&](u32 at, const Outgoing& outgoing) {
    mailbox.send(at, outgoing.packets, [&](u32 r) { return at < args.peers[r].send_bytes; });
  };
  if (!sync.scatter(fetch(first_offset()), fetch, deliver)) return false;

  FOR_EACH_PACKET(at, 0, args.span) {
    const Packet own = args.sent<WHOLE>(input, me).get(at);
    const auto expected = [&](u32 r) { return at < args.peers[r].receive_bytes; };
    Packet packets[RANKS];
    FOR_EACH_RANK(r) packets[r] = own;
    if (!mailbox.take(at, packets, expected)) return false;
    FOR_EACH_RANK(r) args.received<WHOLE>(output, r).set(at, packets[r]);
    args.zeroed<WHOLE>(output).set(at, {});
  }
  return true;
}

KERNEL move_push(const __grid_constant__ Arguments args) {
  const Sync sync(args);
  const auto [input, output] = args.arrays();
  const bool whole = __builtin_expect(aligned(input, output, args.alignment), true);
  sync.end(whole ? run<true>(sync, input, output) : run<false>(sync, input, output));
}
