// Two-shot's push channel. A packet is its own signal, as in mailbox.cuh, but nobody has to empty
// its slot, which saves three eighths of what the call writes. A call that STREAMS writes less
// still: it posts each total once, in its own workspace, and the peers fetch it from there.
//
// Visibility: a packet's lowest bit is a flag that flips with each use of its slot, and a packet is
// written and read in one atomic 128-bit access. The 32 bits that a warp's flags displace are
// pushed in a word with a flag of its own. Every rank fills the same slots in a call, so each keeps
// its own table of the flags, and all tables agree.
// Reuse: a peer refills a slot for parts after it has had the total that we made from the packet
// there. It refills one for totals from our next call's packet, which we send after this kernel has
// finished. No other protocol touches these slots.
#pragma once
#include "turn.cuh"

enum Phase : u32 { PARTS, TOTALS };

constexpr bool is_posted(Phase phase) { return STREAMS && phase == TOTALS; }
// Every call uses the parts' slots and all words, but only one of the two places for totals.
constexpr u32 flag_number(Phase phase) { return phase + is_posted(phase); }

// For the packets at `at` in every piece. A whole warp makes each call, on neighbouring packets.
class FlaggedSlots {
 public:
  static u32 next_flags(const Arguments& args, u32 at) {
    constexpr u32 USED = 1 << flag_number(PARTS) | 1 << flag_number(TOTALS);
    return at < args.span ? args.own->last_flags[at / CHUNK_BYTES] ^ USED : 0;
  }

  FlaggedSlots(const Turn& turn, u32 at, u32 flags)
      : turn_(turn), args_(turn.args), at_(at), flags_(flags) {}

  // Gives packet_for(r) to every peer r.
  template <class PacketFor>
  void send(Phase phase, PacketFor packet_for) const {
    const u32 me = args_.me();
    if (is_posted(phase)) store_relaxed(slot(me, phase, me), flagged(phase, packet_for(me)));
    FOR_EACH_RANK(r) if (r != me) {
      const u64 displaced = __ballot_sync(~0u, packet_for(r).low & 1);
      if (!is_posted(phase)) store_relaxed(slot(r, phase, me), flagged(phase, packet_for(r)));
      // Four copies fill a sector of the cache, which then need not be read to be written.
      if (lane() < 4) store_relaxed(word(r, phase, me) + lane(), displaced << 32 | flags_ & 1);
    }
  }

  // Every peer's packet, with `own` in this rank's place.
  bool take(Phase phase, Packet own, Packet (&packets)[RANKS]) const {
    const u32 me = args_.me();
    u64 words = flags_;  // lane r has position r's
    const auto poll_words = [&] {
      if (lane() < RANKS && lane() != me) words = load_relaxed(word(me, phase, lane()));
      return ((words ^ flags_) & 1) == 0;
    };
    // Polling every packet takes bandwidth from a long call, so that first waits for the words.
    if (STREAMS && !__all_sync(~0u, turn_.wait(poll_words))) return false;
    FOR_EACH_RANK(r) packets[r] = own;
    const bool came = turn_.wait([&] {
      FOR_EACH_RANK(r) {
        load_relaxed_if(r != me, slot(is_posted(phase) ? r : me, phase, r), packets[r]);
      }
      u32 stale = !STREAMS && !poll_words();
      FOR_EACH_RANK(r) if (r != me) stale |= packets[r].low ^ flags_ >> flag_number(phase);
      return !(stale & 1);
    });
    if (!__all_sync(~0u, came)) return false;
    FOR_EACH_RANK(r) if (r != me) {
      packets[r] = with_lowest_bit(packets[r], __shfl_sync(~0u, u32(words >> 32), r) >> lane());
    }
    return true;
  }

  // After the call's last `take`, in which all lanes have met with their flags in hand.
  void flip() const {
    if (lane() == 0) args_.own->last_flags[at_ / CHUNK_BYTES] = flags_;
  }

 private:
  const Turn& turn_;
  const Arguments& args_;
  u32 at_, flags_;

  static constexpr u32 ROW_BYTES = MAILBOX_BYTES / (2 * RANKS * CHUNK_BYTES) * CHUNK_BYTES;

  static u32 lane() { return threadIdx.x % 32; }
  static u32 row_start(Phase phase, u32 sender) { return (phase * RANKS + sender) * ROW_BYTES; }

  static Packet with_lowest_bit(Packet packet, u32 bit) {
    return {packet.low & ~1ull | bit & 1, packet.high};
  }

  Packet flagged(Phase phase, Packet packet) const {
    return with_lowest_bit(packet, flags_ >> flag_number(phase));
  }

  Packet* slot(u32 owner, Phase phase, u32 sender) const {
    return args_.peers[owner].workspace->flagged + at_ / PACKET + row_start(phase, sender) / PACKET;
  }

  u64* word(u32 owner, Phase phase, u32 sender) const {
    const u32 chunk = at_ / CHUNK_BYTES + row_start(phase, sender) / CHUNK_BYTES;
    return args_.peers[owner].workspace->displaced[chunk];
  }
};
