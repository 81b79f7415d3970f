// The push channel of reductions, and of posted tokens. A packet is its own signal, as in
// mailbox.cuh, but nobody has to empty its slot, which halves what the channel writes.
//
// Each chunk of offsets sees a sequence of exchanges, in which every rank gives each peer a chunk
// and takes one from each. One-shot and a dispatch are one exchange, and two-shot is two. Exchanges
// alternate between two halves of the slots. One that posts gives all peers the same chunk: it
// stores it once, in its own workspace, and they fetch it from there.
//
// Visibility: a packet's lowest bit is a flag that flips with each use of its slot, and a packet is
// written and read in one atomic 128-bit access. The 32 bits that a warp's flags displace are
// pushed in one word with the exchange's stamp. Every rank makes the same exchanges, so each keeps
// its own table of the stamps, and all tables agree.
// A dispatch's word may tell a peer to skip the post. Its flag flips all the same, and is visible
// by the end of its kernel. A peer loads the next only after that one's word, so finds none older.
// Reuse: what exchange n wrote is rewritten in n + 2 at the soonest. The writer has then taken
// n + 1 from the reader, who sent that after taking n: it is computed from n, or comes from a later
// kernel. Totals are posted only in a call's second exchange, so one place serves them. Tokens are
// posted in the mailbox, whose halves take turns by call: what call k posted is rewritten in k + 2,
// after the reader's header for k + 1. No other protocol touches these slots.
#pragma once
#include "mailbox.cuh"

enum Way { PUSH, POST_TOTALS, POST_TOKENS };

// What an exchange finds. From HALF up, its bits count the earlier ones. The lowest two are the
// flags that pushes last stored in its half and in the other. Then comes that of totals, and
// those of tokens in calls of either parity.
struct Stamp {
  static constexpr u32 HALF = MAILBOX_BYTES / 2;
  static_assert((HALF & HALF - 1) == 0);
  u32 bits;

  static Stamp of(const Arguments& args, u32 at) { return {args.own->stamps[at / CHUNK_BYTES]}; }
  static Stamp first(const Arguments& args, u32 at) {
    return at < args.span ? of(args, at) : Stamp{};
  }

  Stamp next(u32 flag_bit = 0) const {
    const u32 flipped = bits ^ 1 << flag_bit;
    return {(flipped & ~3u | (flipped & 1) << 1 | flipped >> 1 & 1) + HALF};
  }
};

// Of the packets at `at` in every piece. A whole warp makes each call, on neighbouring packets.
template <Way WAY = PUSH>
class Exchange {
  static constexpr bool POSTS = WAY != PUSH;

 public:
  Exchange(const Sync& sync, u32 at, Stamp stamp)
      : sync_(sync), args_(sync.args), at_(at), stamp_(stamp) {}

  // A packet for each peer, or one for all. Only `take_each` heeds the bits of `positions`.
  template <u32 COUNT>
  void send(const Packet (&packets)[COUNT], u32 positions = ~0u) const {
    const u32 me = args_.me();
    if (POSTS) store_relaxed(slot(me, me), flagged(packets[0]));
    else FOR_EACH_RANK(r) store_relaxed_if(r != me, slot(r, me), flagged(packets[r % COUNT]));

    // Four lanes serve a peer. Their copies fill a sector, which need not be read to be written.
    const u32 peer = lane_id() / 4;
    u32 displaced = 0;
    FOR_EACH(r, COUNT) if (COUNT == 1 || r != me) {
      const u32 lowest_bits = __ballot_sync(~0u, u32(packets[r].low) & 1);
      if (COUNT == 1 || r == peer) displaced = lowest_bits;
    }
    if (peer < RANKS && peer != me) {
      const u32 theirs = signature() & ~(positions >> peer & 1 ? 0 : WANTED);
      store_relaxed(word(peer, me) + lane_id() % 4, u64{displaced} << 32 | theirs);
    }
  }

  // Every peer's packet, with `own` in this rank's place.
  bool take(Packet own, Packet (&packets)[RANKS]) const {
    const u32 me = args_.me();
    u64 words = signature();  // lane r has position r's
    const auto poll_words = [&] {
      if (lane_id() < RANKS && lane_id() != me) words = load_relaxed(word(me, lane_id()));
      return u32(words) == signature();
    };
    const auto poll_all = [&] {
      FOR_EACH_RANK(r) load_relaxed_if(r != me, source(r), packets[r]);
      const bool has_words = poll_words();
      u32 stale = 0;
      FOR_EACH_RANK(r) if (r != me) stale |= packets[r].low ^ flag();
      return has_words & !(stale & 1);
    };
    const auto all_get = [&](auto poll) { return __all_sync(~0u, sync_.wait(poll)); };
    FOR_EACH_RANK(r) packets[r] = select(r == me, own, {});
    // Posts lie across the link, so after one try they are left alone until the words have come.
    if (!POSTS || !__all_sync(~0u, poll_all())) {
      if (POSTS && !all_get(poll_words)) return false;
      if (!all_get(poll_all)) return false;
    }
    FOR_EACH_RANK(r) if (r != me) packets[r] = restored(packets[r], words, r);
    return true;
  }

  // Calls `visit(r, packet, is_wanted)` as soon as peer r's word and any packet have come. A post
  // that is not wanted never crosses the link.
  template <class Visit>
  bool take_each(Visit visit) const {
    const u32 me = args_.me();
    u32 missing = (1 << RANKS) - 1 ^ 1 << me;
    u64 words = 0;
    return sync_.wait([&] {
      if (missing >> lane_id() & 1) words = load_relaxed(word(me, lane_id()));
      const u32 heard = missing & __ballot_sync(~0u, (u32(words) | WANTED) == signature());
      const u32 wanted = heard & __ballot_sync(~0u, words & WANTED);
      Packet packets[RANKS] = {};
      u32 stale = 0;
      FOR_EACH_RANK(r) if (r != me) load_relaxed_if(wanted >> r & 1, source(r), packets[r]);
      FOR_EACH_RANK(r) if (r != me) stale |= ((packets[r].low ^ flag()) & 1) << r;
      const u32 came = heard & ~__reduce_or_sync(~0u, stale & wanted);
      FOR_EACH_RANK(r) if (r != me && came >> r & 1) {
        visit(r, restored(packets[r], words, r), wanted >> r & 1);
      }
      return !(missing ^= came);
    });
  }

  // After the call's last `take`, in which all lanes have met with their stamps in hand.
  void record() const {
    if (lane_id() == 0) args_.own->stamps[at_ / CHUNK_BYTES] = stamp_.next(flag_bit()).bits;
  }

 private:
  const Sync& sync_;
  const Arguments& args_;
  u32 at_;
  Stamp stamp_;

  static constexpr u32 ROW_BYTES = Stamp::HALF / (RANKS * CHUNK_BYTES) * CHUNK_BYTES;
  // No stamp has this bit, so every signature does.
  static constexpr u32 WANTED = 32;

  // Inverted, because a new workspace is all zeros.
  u32 signature() const { return ~stamp_.bits; }
  u32 flag_bit() const { return WAY == POST_TOKENS ? 3 + sync_.parity() : POSTS ? 2 : 0; }
  u32 flag() const { return signature() >> flag_bit(); }
  u32 in_half() const { return stamp_.bits & Stamp::HALF | at_; }

  static Packet with_lowest_bit(Packet packet, u32 bit) {
    return {packet.low & ~1ull | bit & 1, packet.high};
  }

  Packet flagged(Packet packet) const { return with_lowest_bit(packet, flag()); }

  // Lane r has the word of position r.
  static Packet restored(Packet packet, u64 words, u32 sender) {
    return with_lowest_bit(packet, __shfl_sync(~0u, u32(words >> 32), sender) >> lane_id());
  }

  // No peer writes to a rank's own row, so its posts lie there.
  Packet* slot(u32 owner, u32 sender) const {
    if (WAY == POST_TOKENS) return Mailbox(sync_).spare_slot(owner, at_);
    Packet* first = args_.peers[owner].workspace->flagged + (POSTS ? at_ : in_half()) / PACKET;
    return first + sender * ROW_BYTES / PACKET;
  }

  Packet* source(u32 sender) const { return slot(POSTS ? sender : args_.me(), sender); }

  u64* word(u32 owner, u32 sender) const {
    auto* first = args_.peers[owner].workspace->displaced + in_half() / CHUNK_BYTES;
    return first[sender * ROW_BYTES / CHUNK_BYTES];
  }
};
