// Two-shot's push channel. A packet is its own signal, as in mailbox.cuh, but nobody has to empty
// its slot, which saves three eighths of what the call writes.
//
// Visibility: a packet's lowest bit is a flag that flips with each use of its slot, and the packet
// arrives in one atomic 128-bit write. The 32 bits that a warp's flags displace follow in a word
// with a flag of its own. Every rank fills the same slots in a call, so each keeps its own table
// of the flags, and all tables agree.
// Reuse: a peer refills a slot of the first phase after it has had the total that we made from the
// packet there. It refills one of the second phase with a total of our next call's packet, which we
// send after this kernel has finished. No other protocol touches these slots.
#pragma once
#include "turn.cuh"

// For the packets at `at` in every piece. A whole warp makes each call, on neighbouring packets.
class FlaggedSlots {
 public:
  static u32 next_flag(const Arguments& args, u32 at) {
    return at < args.span ? args.own->last_flags[at / CHUNK_BYTES] ^ 1 : 0;
  }

  FlaggedSlots(const Turn& turn, u32 at, u32 flag)
      : turn_(turn), args_(turn.args), at_(at), flag_(flag) {}

  // Sends packet_for(r) to every peer r.
  template <class PacketFor>
  void send(u32 phase, PacketFor packet_for) const {
    const u32 offset = offset_of(phase, args_.me());
    FOR_EACH_RANK(r) if (r != args_.me()) {
      Workspace* const peer = args_.peers[r].workspace;
      const Packet packet = packet_for(r);
      const u64 displaced = __ballot_sync(~0u, packet.low & 1);
      store_relaxed(slot(peer, offset), with_lowest_bit(packet, flag_));
      // Four copies fill a sector of the cache, which then need not be read to be written.
      if (lane() < 4) store_relaxed(word(peer, offset) + lane(), displaced << 32 | flag_);
    }
  }

  // Every peer's packet, with `own` in this rank's place.
  bool take(u32 phase, Packet own, Packet (&packets)[RANKS]) const {
    u64 words = flag_;  // lane r has position r's
    FOR_EACH_RANK(r) packets[r] = own;
    const auto poll_words = [&] {
      if (lane() < RANKS && lane() != args_.me()) {
        words = load_relaxed(word(args_.own, offset_of(phase, lane())));
      }
      return (words & 1) == flag_;
    };
    // Polling every packet takes bandwidth from a large call, so that first waits for the words.
    if (STREAMS && !__all_sync(~0u, turn_.wait(poll_words))) return false;
    const bool came = turn_.wait([&] {
      FOR_EACH_RANK(r) {
        load_relaxed_if(r != args_.me(), slot(args_.own, offset_of(phase, r)), packets[r]);
      }
      u32 stale = !STREAMS && !poll_words();
      FOR_EACH_RANK(r) if (r != args_.me()) stale |= packets[r].low ^ flag_;
      return !(stale & 1);
    });
    if (!__all_sync(~0u, came)) return false;
    FOR_EACH_RANK(r) if (r != args_.me()) {
      packets[r] = with_lowest_bit(packets[r], __shfl_sync(~0u, u32(words >> 32), r) >> lane());
    }
    return true;
  }

  // After the call's last `take`, in which all lanes have met with their flag in hand.
  void flip() const {
    if (lane() == 0) args_.own->last_flags[at_ / CHUNK_BYTES] = flag_;
  }

 private:
  const Turn& turn_;
  const Arguments& args_;
  u32 at_, flag_;

  static constexpr u32 ROW_BYTES = MAILBOX_BYTES / (2 * RANKS * CHUNK_BYTES) * CHUNK_BYTES;

  static u32 lane() { return threadIdx.x % 32; }
  static u32 offset_of(u32 phase, u32 sender) { return (phase * RANKS + sender) * ROW_BYTES; }

  static Packet with_lowest_bit(Packet packet, u32 bit) {
    return {packet.low & ~1ull | bit & 1, packet.high};
  }

  Packet* slot(Workspace* owner, u32 offset) const {
    return owner->flagged + at_ / PACKET + offset / PACKET;
  }

  u64* word(Workspace* owner, u32 offset) const {
    return owner->displaced[at_ / CHUNK_BYTES + offset / CHUNK_BYTES];
  }
};
