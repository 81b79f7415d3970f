// The push channel of calls that only move data. A packet is its own signal, so needs no fence.
//
// Visibility: a slot's first word is EMPTY until a peer stores a packet there, in one atomic
// 128-bit write. Any bit pattern gets through: a first word from EMPTY to ESCAPE travels as ESCAPE,
// behind a byte that tells which it was, and a fence on each side.
// Reuse: the reader empties the slot. Calls alternate between two halves, and a peer refills this
// one in call k + 2, after it has had our header for k + 1, so after our kernel k has finished.
// No peer writes to a rank's own row, which flagged.cuh borrows. Nothing else touches the mailbox.
#pragma once
#include "sync.cuh"

// SKIPPED in a warp's first slot says that none of its packets come.
constexpr u32 SKIPPED = EMPTY + 1, ESCAPE = EMPTY + 3;
static_assert(EMPTY % 4 == 0, "they differ in their lowest two bits alone");

#define FOR_EACH_PEER(r) FOR_EACH_RANK(r) if (r != args_.me())

class Mailbox {
 public:
  explicit Mailbox(const Sync& sync) : sync_(sync), args_(sync.args) {}

  // Sends packets[r] to every peer r for which wanted(r) holds, as the packet at `at` in a piece.
  template <class Wanted>
  void send(u32 at, const Packet (&packets)[RANKS], Wanted wanted) const {
    send(at, packets, wanted, [](u32) { return false; });
  }

  // For peers that cannot know what comes. A whole warp calls this, on neighbouring packets, of
  // which the first `exists`. They go to the positions that have a bit, and the others are told so.
  void send_or_skip(u32 at, const Packet (&packets)[RANKS], bool exists, u32 positions) const {
    const auto skips = [&](u32 r) { return !(positions >> r & 1); };
    send(at, packets, [&](u32 r) { return skips(r) ? lane_id() == 0 : exists; }, skips);
  }

  // Takes the packet at `at` from every peer r for which expected(r) holds, with all loads in
  // flight at once. The other entries of `packets` stay as they are.
  template <class Expected>
  bool take(u32 at, Packet (&packets)[RANKS], Expected expected) const {
    const auto from = [&](u32 r) { return (r != args_.me()) & expected(r); };
    Packet* const slots = own_slots(at);
    u32 missing = 0;
    FOR_EACH_RANK(r) missing |= from(r) << r;
    const bool came = sync_.wait([&] {
      FOR_EACH_RANK(r) load_relaxed_if(missing >> r & 1, slots + r * ROW, packets[r]);
      FOR_EACH_RANK(r) missing &= ~((first_word(packets[r]) != EMPTY) << r);
      return !missing;
    });
    if (came) clear(at, packets, from);
    return came;
  }

  // The other end of `send_or_skip`. `senders` gets a bit for each peer that did not skip.
  bool take_unless_skipped(u32 at, Packet (&packets)[RANKS], bool exists, u32& senders) const {
    Packet* const slots = own_slots(at);
    bool sent[RANKS] = {}, is_due[RANKS];
    FOR_EACH_PEER(r) is_due[r] = true, packets[r] = {};
    const bool came = sync_.wait([&] {
      bool is_missing = false;
      FOR_EACH_PEER(r) load_relaxed_if(is_due[r], slots + r * ROW, packets[r]);
      FOR_EACH_PEER(r) {
        sent[r] = __all_sync(~0u, first_word(packets[r]) != SKIPPED);
        is_missing |= is_due[r] = exists & sent[r] & (first_word(packets[r]) == EMPTY);
      }
      const bool have_all = __all_sync(~0u, !is_missing);
      if (STREAMS && !have_all) back_off(BACK_OFF_NS);
      return have_all;
    });
    if (!came) return false;
    senders = 0;
    FOR_EACH_RANK(r) senders |= sent[r] << r;
    clear(at, packets, [&](u32 r) { return first_word(packets[r]) != EMPTY; });
    return true;
  }

  // The slot for `at` in a position's own row.
  Packet* spare_slot(u32 owner, u32 at) const {
    return args_.peers[owner].workspace->mailbox + first_slot(at) + owner * ROW;
  }

 private:
  const Sync& sync_;
  const Arguments& args_;

  // Of a call so large that it STREAMS. Its polls would slow the ranks that it waits for.
  static constexpr u32 BACK_OFF_NS = 250;

  static u32 first_word(Packet packet) { return packet.low; }

  // From one sender's slot to the next. A thread needs one address for all its loads.
  static constexpr u32 ROW = STRIPE_BYTES / PACKET;

  // Halves and senders take turns in stripes, so that a small call lies in few pages.
  u32 first_slot(u32 at) const {
    const u32 stripe = (at / STRIPE_BYTES * 2 + sync_.parity()) * RANKS;
    return stripe * ROW + at % STRIPE_BYTES / PACKET;
  }

  Packet* own_slots(u32 at) const { return args_.own->mailbox + first_slot(at); }

  template <class Wanted, class Skips>
  void send(u32 at, const Packet (&packets)[RANKS], Wanted wanted, Skips skips) const {
    const u32 index = first_slot(at) + args_.me() * ROW;
    u32 words[RANKS];
    bool escapes = false;
    FOR_EACH_PEER(r) escapes |= ((words[r] = first_word(packets[r])) | 3) == ESCAPE;
    if (__builtin_expect(escapes, false)) {
      FOR_EACH_PEER(r) if ((words[r] | 3) == ESCAPE) {
        if (wanted(r)) args_.peers[r].workspace->escaped_bits[index] = words[r] ^ ESCAPE;
        words[r] = ESCAPE;
      }
      fence();
    }
    FOR_EACH_PEER(r) {
      const u64 low = packets[r].low >> 32 << 32 | (skips(r) ? SKIPPED : words[r]);
      store_relaxed_if(wanted(r), args_.peers[r].workspace->mailbox + index, {low, packets[r].high});
    }
  }

  // Empties the slots that were `filled`, and undoes the escape of their packets.
  template <class Filled>
  void clear(u32 at, Packet (&packets)[RANKS], Filled filled) const {
    const auto is_escaped = [&](u32 r) { return filled(r) & (first_word(packets[r]) == ESCAPE); };
    bool escapes = false;
    FOR_EACH_PEER(r) {
      store_if(filled(r), own_slots(at) + r * ROW, {EMPTY, 0});
      escapes |= is_escaped(r);
    }
    if (__builtin_expect(escapes, false)) {
      fence();
      const u8* const bits = args_.own->escaped_bits + first_slot(at);
      FOR_EACH_PEER(r) if (is_escaped(r)) packets[r].low ^= bits[r * ROW];
    }
  }
};
